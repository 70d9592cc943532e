"""Attention as PyTorch operators, for the compiler and for whatever else watches the dispatcher.

Both take the fields of `Options`, with the mask as its token. An operator cannot return None, so
an empty `out_residual` stands for none.
"""

from __future__ import annotations

from typing import Any

import torch

from tilesieve import _ops
from tilesieve._mask_handle import referent_of
from tilesieve._options import FIRST_PLAIN, PLAIN, Inputs, Options, Results
from tilesieve.torch._eager import NO_SECOND_ORDER, require_unchanged, result_gradients

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? sinks"
_OPTIONS = ", ".join(
    f"{PLAIN[name].in_schema if name in PLAIN else 'Tensor?'} {name}" for name in Options._fields
)
# The compiler's CUDA graphs would replay the first mask for ever, since they cannot see a token.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _options(token: Any, *rest: Any) -> Options:
    if token is None:
        return Options(None, *rest)
    referent = referent_of(token)
    require_unchanged(referent.handle, referent.version)
    return Options(referent.handle, *rest)


def _as_tensors(results: Results) -> tuple[Any, Any, Any]:
    out, lse, residual = results
    return out, lse, out.new_empty(0, dtype=torch.int8) if residual is None else residual


@torch.library.custom_op(
    "tilesieve::attention",
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}, bool for_backward) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def attention(q: Any, k: Any, v: Any, sinks: Any, *rest: Any) -> tuple[Any, Any, Any]:
    *options, for_backward = rest
    inputs = Inputs(q, k, v, sinks)
    return _as_tensors(_ops.forward(inputs, _options(*options), for_backward=for_backward))


@attention.register_fake
def _(q: Any, k: Any, v: Any, sinks: Any, *rest: Any) -> tuple[Any, Any, Any]:
    *options, for_backward = rest
    axes = 4 if Options(*options).cu_seqlens_q is None else 3
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, got shape {list(x.shape)}")
    return _as_tensors(_ops.allocate_results(q, v, for_backward=for_backward))


@torch.library.custom_op(
    "tilesieve::attention_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor out, Tensor lse, Tensor out_residual, Tensor d_out, Tensor? d_lse, "
    f"{_OPTIONS}) -> Tensor[]",
    tags=_TAGS,
)
def attention_backward(q: Any, k: Any, v: Any, sinks: Any, *rest: Any) -> list[Any]:
    out, lse, residual, d_out, d_lse, *options = rest
    results = Results(out, lse, residual.contiguous() if residual.numel() else None)
    gradients = _ops.backward(Inputs(q, k, v, sinks), results, d_out, d_lse, _options(*options))
    return [x for x in gradients if x is not None]


@attention_backward.register_fake
def _(q: Any, k: Any, v: Any, sinks: Any, *rest: Any) -> list[Any]:
    return [x for x in _ops.empty_gradients(Inputs(q, k, v, sinks)) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any, Any]) -> None:
    tensors = len(Inputs._fields) + FIRST_PLAIN
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.plain = inputs[tensors:-1]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Any, d_lse: Any, _: Any) -> tuple[Any, ...]:
    out, lse, residual, q, k, v, sinks, *options = ctx.saved_tensors
    seeds = result_gradients(out, d_out, d_lse)
    gradients = attention_backward(q, k, v, sinks, out, lse, residual, *seeds, *options, *ctx.plain)
    return *Inputs(*gradients), *(None for _ in Options._fields), None


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(NO_SECOND_ORDER)


attention.register_autograd(_differentiate, setup_context=_remember)
attention_backward.register_autograd(_refuse)
