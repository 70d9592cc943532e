"""Evaluates a mask's function a piece at a time. The function is written for one pair."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilesieve._arrays import adopt, context_of
from tilesieve._devices import Device, context_on
from tilesieve._native import library

PairFunction = Callable[[Any, Any, Any, Any], Any]

_PAIRS_TRIED_ALONE = 16


def evaluate(fn: PairFunction, shape: Sequence[int], device: Device) -> Any:
    """The handle of the mask that `fn` describes."""
    torch = sys.modules.get("torch")
    pieces = library().mask_start_pieces(*shape, device.native(), context_on(device))
    while bounds := tuple(library().mask_next_piece(pieces)):
        spans = [range(*bounds[2 * axis : 2 * axis + 2]) for axis in range(4)]
        mapped = None
        if torch is not None:
            from tilesieve.torch import _flex

            # vmap cannot pass through NumPy, for one. Any other error comes again below.
            with contextlib.suppress(Exception):
                mapped = _flex.evaluate(fn, spans, str(device))
        result = _broadcast(fn, spans, device, torch) if mapped is None else mapped
        visible = adopt(result, "fn's result")
        library().mask_add_piece(pieces, visible, context_of(visible))
        if mapped is None:
            _require_pairwise(fn, spans, device, torch, result)
    return library().mask_finish_pieces(pieces, context_on(device))


def _broadcast(fn: PairFunction, spans: Sequence[range], device: Device, torch: Any) -> Any:
    indices = []
    for axis, span in enumerate(spans):
        ends = span.start, span.stop
        index = torch.arange(*ends, device=str(device)) if torch else np.arange(*ends)
        indices.append(index.reshape([-1 if other == axis else 1 for other in range(4)]))
    result = fn(*indices)
    return np.asarray(result) if isinstance(result, bool | np.bool_) else result


def _require_pairwise(
    fn: PairFunction, spans: Sequence[range], device: Device, torch: Any, result: Any
) -> None:
    """A function that reduces over its arrays mixes pairs, and so gives each another answer."""
    random = np.random.default_rng(0)
    for trial in range(_PAIRS_TRIED_ALONE):
        pair = [int(random.integers(span.start, span.stop)) for span in spans]
        if trial % 2 and pair[2] in spans[3]:
            pair[3] = pair[2]  # sparse masks show little but the diagonal
        alone = _broadcast(fn, [range(index, index + 1) for index in pair], device, torch)
        places = [index - span.start for index, span in zip(pair, spans, strict=True)]
        last_places = places[4 - result.ndim :]
        among_all = result[tuple(p % n for p, n in zip(last_places, result.shape, strict=True))]
        if bool(among_all) != bool(alone):
            if (_broadcast(fn, spans, device, torch) != result).any():
                return  # it draws random numbers
            raise ValueError(
                f"fn gives (b, h, i, j) = {tuple(pair)} one result alone and another among other "
                "pairs. It was called on whole arrays, because torch.vmap is absent or cannot run "
                "it; write it with PyTorch's operations, or reduce over named axes only"
            )
