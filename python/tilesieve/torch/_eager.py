"""Attention and its gradients on plain tensors, past PyTorch's dispatcher.

All of this is on the way of every eager call, whose host time is to be no more than that of
PyTorch's own attention (tools/host_cost.py). So arguments travel loose, and results are allocated
here in the forms that PyTorch parses fastest.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled, uint8
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.nn import functional

from tilesieve import _ops
from tilesieve._native import library
from tilesieve._ops import bound
from tilesieve._options import PLAIN, Inputs, Options

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
PYTORCHS_ATTENTION = torch._C._nn.scaled_dot_product_attention
_PRECISION = list(PLAIN).index("precision")
_DROPOUT = list(PLAIN).index("dropout")
_LSE_BYTES = 4
NO_SECOND_ORDER = (
    "tilesieve's attention has no second-order gradient: its backward pass cannot be differentiated"
)


def is_watched(*values: Any) -> bool:
    """Whether the compiler, a tensor subclass, or a mode such as selective checkpointing's must see
    a call. Only then is the dispatcher used, which costs more than all the rest of it."""
    return (
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack() > 0
        or any(isinstance(x, Tensor) and type(x) not in PLAIN_TYPES for x in values)
    )


def require_unchanged(mask: Any, version: int) -> None:
    if library().mask_version(mask) != version:
        raise RuntimeError(
            "the mask was overwritten by copy_ after the forward pass, so its gradients can no "
            "longer be computed; call backward first, or build a new mask"
        )


def result_gradients(out: Any, d_out: Any, d_lse: Any) -> tuple[Any, Any]:
    """What autograd hands over, as the library takes it."""
    d_out = torch.zeros_like(out) if d_out is None else d_out.resolve_neg()
    return d_out, None if d_lse is None else d_lse.resolve_neg()


def attend_if_usual(arrays: tuple[Any, ...], plain: tuple[Any, ...], with_lse: bool) -> Any:
    """`attend`, or None if the call needs `_dispatch` to prepare it."""
    q, k, v, sinks, bias, _, rows, keys, slopes, seed = arrays
    dropout = plain[_DROPOUT]
    if (
        not (bias is slopes is seed is None)
        or (type(dropout) is not int and type(dropout) is not float)
        or dropout
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or functional.scaled_dot_product_attention is not PYTORCHS_ATTENTION
        or q.is_neg()
        or k.is_neg()
        or v.is_neg()
        or (sinks is not None and (type(sinks) not in PLAIN_TYPES or sinks.is_neg()))
        or (rows is not None and type(rows) is not Tensor)
        or (keys is not None and type(keys) is not Tensor)
    ):
        return None
    return attend(arrays, plain, with_lse)


def _explain(inputs: Inputs, options: Options) -> None:
    """The checks that a good call skips: without them a bad one fails too, but less clearly."""
    try:
        _ops.check_inputs(*_ops.adopt_all(inputs, options))
    except (TypeError, ValueError) as cause:
        raise cause from None


def needs_gradients(q: Any, k: Any, v: Any, sinks: Any, bias: Any, plain: tuple[Any, ...]) -> bool:
    wanted = (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    if not (wanted and is_grad_enabled()):
        return False
    if plain[_PRECISION] != "native":
        raise ValueError(
            f"precision must be 'native' for inputs that require a gradient, got "
            f"{plain[_PRECISION]!r}; the 8-bit modes are forward only, so call them under "
            "torch.no_grad()"
        )
    return True


def attend(
    arrays: tuple[Any, ...], plain: tuple[Any, ...], with_lse: bool, max_logit: Any = None
) -> Any:
    """`out`, or `(out, lse)`. `arrays` holds the fields of `Inputs`, then `Options`' first ones."""
    q, k, v, sinks, bias, mask, rows, keys, slopes, seed = arrays
    differentiable = needs_gradients(q, k, v, sinks, bias, plain)
    lse = residual = saved = None
    try:
        shape = q.shape
        value_dim = v.shape[-1]
        if shape[-1] == value_dim and q.is_contiguous():
            out = empty_like(q)
        else:
            out = q.new_empty(*shape[:-1], value_dim)
        with_residual = differentiable and q.itemsize == 2
        if with_residual and not with_lse:
            # `out_residual`, alignment and `lse` in one allocation.
            count = out.numel()
            saved = q.new_empty(count + _LSE_BYTES * (1 + count // value_dim), dtype=uint8)
        elif with_lse or differentiable:
            *batch, tokens, heads, _ = shape
            lse = q.new_empty(*batch, heads, tokens, dtype=torch.float32)
            residual = empty_like(out, dtype=torch.int8) if with_residual else None
        mask_version = bound(*plain)(
            q,
            k,
            v,
            sinks,
            bias,
            mask,
            rows,
            keys,
            slopes,
            seed,
            out,
            lse,
            residual,
            max_logit,
            saved,
        )
    except Exception:
        _explain(Inputs(q, k, v, sinks, bias), Options(mask, rows, keys, slopes, seed, *plain))
        raise
    if not differentiable:
        return (out, lse) if with_lse else out
    # The results go in a tuple, so that autograd takes them for new tensors and not for inputs.
    call = mask, mask_version, plain
    if saved is not None and sinks is bias is rows is keys is slopes is seed is None:
        return _record_usual((call, out, saved), q, k, v)
    made = rows, keys, slopes, seed, out, lse, residual, saved
    return _record((call, with_lse, made), q, k, v, sinks, bias)


def _gradients(ctx: Any, tensors: Any, d_out: Any, d_lse: Any, with_d_bias: bool) -> Any:
    q, k, v, sinks, bias, rows, keys, slopes, seed, out, lse, residual, saved = tensors
    mask, mask_version, plain = ctx.call
    if mask is not None:
        require_unchanged(mask, mask_version)
    arrays = q, k, v, sinks, bias, mask, rows, keys, slopes, seed
    results = out, lse, residual, None, saved, *result_gradients(out, d_out, d_lse)
    arguments = plain, with_d_bias, *arrays, *results
    if is_grad_enabled():
        return _Gradients.apply(*arguments)  # type: ignore[no-untyped-call]
    return _Gradients.forward(None, *arguments)


class Attention(torch.autograd.Function):
    """Ties a call that has been made to its gradients."""

    @staticmethod
    def forward(ctx: Any, done: Any, *inputs: Any) -> Any:
        ctx.call, with_lse, made = done
        # Offsets, slopes and the seed are saved too, so that autograd notices if they change.
        ctx.save_for_backward(*inputs, *made)
        _, _, _, _, out, lse, _, _ = made
        if not with_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any = None) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.saved_tensors, d_out, d_lse, ctx.needs_input_grad[-1])


class UsualAttention(torch.autograd.Function):
    """The same for q, k and v alone. Autograd takes its time even over an absent tensor."""

    @staticmethod
    def forward(ctx: Any, done: Any, q: Any, k: Any, v: Any) -> Any:
        ctx.call, out, saved = done
        ctx.save_for_backward(q, k, v, out, saved)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Any) -> tuple[Any, ...]:
        q, k, v, out, saved = ctx.saved_tensors
        tensors = q, k, v, *[None] * 6, out, None, None, saved
        return None, *_gradients(ctx, tensors, d_out, None, with_d_bias=False)[:3]


# `apply` without the Python wrapper that serves torch.func.
_record: Any = super(torch.autograd.Function, Attention).apply
_record_usual: Any = super(torch.autograd.Function, UsualAttention).apply


class _Gradients(torch.autograd.Function):
    """The backward pass under `create_graph=True`, which fails only if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, plain: Any, with_d_bias: bool, *arguments: Any) -> tuple[Any, ...]:
        gradients = _ops.empty_gradients(Inputs(*arguments[: len(Inputs._fields)]), with_d_bias)
        bound(*plain)(*arguments, *gradients)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(NO_SECOND_ORDER)
