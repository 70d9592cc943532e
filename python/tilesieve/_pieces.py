"""Evaluates a mask's function a piece at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilesieve._arrays import Array, adopt, device_of
from tilesieve._devices import Device, current_stream
from tilesieve._native import library

PairFunction = Callable[[Any, Any, Any, Any], Any]


def stream_of(array: Any) -> int:
    """Only PyTorch's tensors are ordered on PyTorch's stream."""
    return 0 if isinstance(array, Array) else current_stream(device_of(array))


def evaluate(fn: PairFunction, shape: Sequence[int], device: Device) -> Any:
    """The handle of the mask that `fn` describes."""
    torch = sys.modules.get("torch")
    pieces = library().mask_start_pieces(*shape, device.native(), current_stream(device))
    while bounds := tuple(library().mask_next_piece(pieces)):
        indices = []
        for axis in range(4):
            span = bounds[2 * axis : 2 * axis + 2]
            index = torch.arange(*span, device=str(device)) if torch else np.arange(*span)
            indices.append(index.reshape([-1 if other == axis else 1 for other in range(4)]))
        result = fn(*indices)
        if isinstance(result, bool | np.bool_):
            result = np.asarray(result)
        visible = adopt(result, "fn's result")
        library().mask_add_piece(pieces, visible, stream_of(visible))
    return library().mask_finish_pieces(pieces, current_stream(device))
