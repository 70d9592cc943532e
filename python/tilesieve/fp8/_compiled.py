"""The products and the quantizer as PyTorch operators, which `torch.compile` does not look into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilesieve.fp8 import _quantize
from tilesieve.fp8._options import scalar_like
from tilesieve.fp8._products import Call

_ARRAYS = Call._fields.index("activation")


def _call(arrays: Sequence[Tensor | None], *settings: Any) -> Call:
    return Call._make((*arrays, *settings))


@torch.library.custom_op("tilesieve::fp8_multiply", mutates_args=())
def _multiply(
    arrays: Sequence[Tensor | None],
    dtype: str,
    activation: str,
    fast: bool,
    batch_invariant: bool,
    backend: str,
) -> Tensor:
    call = _call(arrays, activation, fast, batch_invariant, backend)
    out: Tensor = call.run_into(call.empty_output(dtype))
    return out


@_multiply.register_fake
def _(arrays: Sequence[Tensor | None], dtype: str, *settings: Any) -> Any:
    return _call(arrays, *settings).empty_output(dtype)


def multiply(call: Call, dtype: str) -> Any:
    given: tuple[Any, ...] = call[:_ARRAYS]
    arrays = [
        scalar_like(call.a, x) if isinstance(x, float) else None if x is None else x.detach()
        for x in given
    ]
    return _multiply(arrays, dtype, *call[_ARRAYS:])


@torch.library.custom_op("tilesieve::fp8_quantize", mutates_args=())
def quantize(
    x: Tensor, scale: Tensor | None, scaling: str, dtype: str, backend: str
) -> list[Tensor]:
    return _quantize.run(x, scale, scaling, dtype, backend)


@quantize.register_fake
def _(x: Tensor, scale: Tensor | None, scaling: str, dtype: str, backend: str) -> list[Tensor]:
    return _quantize.empty_results(x, scale, scaling, dtype)
