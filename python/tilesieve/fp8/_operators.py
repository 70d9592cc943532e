"""The products and the quantizer as PyTorch operators, for `torch.compile` and for autograd.

They have no gradient. They still join the graph, so that a backward pass that needs one raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilesieve.fp8._calls import CALL_ARRAYS, Call, empty_quantized, run_quantizer
from tilesieve.fp8._options import scalar_like


# The compiler traces a backward pass before it knows whether one will run. So it is an operator
# that raises, when it does run.
@torch.library.custom_op("tilesieve::fp8_no_gradient", mutates_args=())
def _no_gradient(
    gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str
) -> Tensor:
    raise RuntimeError(message)


@_no_gradient.register_fake
def _(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def note_wanted_gradients(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.wanted = [
        (x.shape, x.dtype) if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
    ]


def refused_gradients(wanted: Sequence[Any], gradient: Tensor, message: str) -> tuple[Any, ...]:
    return tuple(like and _no_gradient(gradient, *like, message) for like in wanted)


def _refuse(ctx: Any, gradients: Tensor | list[Tensor]) -> tuple[Any, ...]:
    return refused_gradients(
        ctx.wanted,
        gradients if isinstance(gradients, Tensor) else gradients[0],
        "tilesieve.fp8's products and quantizer are forward only, and a gradient has reached one. "
        "Detach its inputs, or use fp8.Linear, which passes a gradient to its input",
    )


@torch.library.custom_op("tilesieve::fp8_multiply", mutates_args=())
def _multiply(
    a: Tensor,
    b: Tensor,
    up: Tensor | None,
    scale_a: Tensor,
    scale_b: Tensor,
    scale_up: Tensor | None,
    bias: Tensor | None,
    bias_up: Tensor | None,
    offsets: Tensor | None,
    out_scale: Tensor | None,
    activation: str,
    fast: bool,
    batch_invariant: bool,
    backend: str,
    dtype: str,
) -> Tensor:
    arrays = (a, b, up, scale_a, scale_b, scale_up, bias, bias_up, offsets, out_scale)
    call = Call(*arrays, activation, fast, batch_invariant, backend)
    out: Tensor = call.run_into(call.empty_output(dtype))
    return out


@_multiply.register_fake
def _(*arguments: Any) -> Any:
    return Call(*arguments[:-1]).empty_output(arguments[-1])


_multiply.register_autograd(_refuse, setup_context=note_wanted_gradients)


def multiply(call: Call, dtype: str) -> Any:
    given: tuple[Any, ...] = call[:CALL_ARRAYS]
    arrays = [scalar_like(call.a, x) if isinstance(x, float) else x for x in given]
    return _multiply(*arrays, *call[CALL_ARRAYS:], dtype)


@torch.library.custom_op("tilesieve::fp8_quantize", mutates_args=())
def quantize(
    x: Tensor, scale: Tensor | None, scaling: str, dtype: str, backend: str
) -> list[Tensor]:
    return run_quantizer(x, scale, scaling, dtype, backend)


@quantize.register_fake
def _(x: Tensor, scale: Tensor | None, scaling: str, dtype: str, backend: str) -> list[Tensor]:
    return empty_quantized(x, scale, scaling, dtype)


quantize.register_autograd(_refuse, setup_context=note_wanted_gradients)
