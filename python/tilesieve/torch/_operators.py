"""Attention as PyTorch operators, for the compiler and for whatever else watches the dispatcher.

Both end in the fields of `Options`, with the mask as its token.
"""

from __future__ import annotations

from typing import Any

import torch

from tilesieve import _ops
from tilesieve._mask_handle import referent_of
from tilesieve._ops import Inputs, Options
from tilesieve.torch._autograd import NO_SECOND_ORDER, require_unchanged, result_gradients

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? sinks"
_TYPES = {
    "Tensor?": ("mask", "cu_seqlens_q", "cu_seqlens_k"),
    "SymInt?": ("left", "right"),
    "float?": ("scale", "softcap"),
    "bool": ("causal", "deterministic"),
    "str": ("backend", "precision"),
}
_TYPE_OF = {name: kind for kind, names in _TYPES.items() for name in names}
_OPTIONS = ", ".join(f"{_TYPE_OF[name]} {name}" for name in Options._fields)
# The compiler's CUDA graphs would replay the first mask for ever, since they cannot see a token.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _options(token: Any, *rest: Any) -> Options:
    if token is None:
        return Options(None, *rest)
    referent = referent_of(token)
    require_unchanged(referent.handle, referent.version)
    return Options(referent.handle, *rest)


@torch.library.custom_op(
    "tilesieve::attention",
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    tags=_TAGS,
)
def attention(q: Any, k: Any, v: Any, sinks: Any, *options: Any) -> tuple[Any, Any]:
    return _ops.forward(Inputs(q, k, v, sinks), _options(*options))


@attention.register_fake
def _(q: Any, k: Any, v: Any, sinks: Any, *options: Any) -> tuple[Any, Any]:
    axes = 4 if Options(*options).cu_seqlens_q is None else 3
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, got shape {list(x.shape)}")
    return _ops.allocate_results(q, v)


@torch.library.custom_op(
    "tilesieve::attention_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS})"
    " -> Tensor[]",
    tags=_TAGS,
)
def attention_backward(
    q: Any, k: Any, v: Any, sinks: Any, out: Any, lse: Any, d_out: Any, d_lse: Any, *options: Any
) -> list[Any]:
    gradients = _ops.backward(Inputs(q, k, v, sinks), out, lse, d_out, d_lse, _options(*options))
    return [x for x in gradients if x is not None]


@attention_backward.register_fake
def _(q: Any, k: Any, v: Any, sinks: Any, *rest: Any) -> list[Any]:
    return [x for x in _ops.empty_gradients(Inputs(q, k, v, sinks)) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    tensors = len(Inputs._fields) + len(_TYPES["Tensor?"])
    ctx.save_for_backward(*output, *inputs[:tensors])
    ctx.settings = inputs[tensors:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
    out, lse, q, k, v, sinks, *options = ctx.saved_tensors
    seeds = result_gradients(out, d_out, d_lse)
    gradients = attention_backward(q, k, v, sinks, out, lse, *seeds, *options, *ctx.settings)
    return *Inputs(*gradients), *(None for _ in Options._fields)


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(NO_SECOND_ORDER)


attention.register_autograd(_differentiate, setup_context=_remember)
attention_backward.register_autograd(_refuse)
