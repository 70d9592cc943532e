"""Attention on PyTorch tensors: autocast, and the way that a call takes to the library."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling
from torch.nn import functional

from tilesieve import _ops
from tilesieve._arrays import adopt_integers
from tilesieve._options import FIRST_PLAIN, Inputs, Options, checked_plain
from tilesieve.torch._autograd import Attention, empty_out

_PLAIN = (Tensor, torch.nn.Parameter)
_CAST = (torch.float32, torch.float16, torch.bfloat16)
_PYTORCHS_OWN = torch._C._nn.scaled_dot_product_attention
# `apply` without the Python wrapper that serves torch.func.
_record: Any = super(torch.autograd.Function, Attention).apply


def attend(inputs: Sequence[Any], options: Options, with_lse: bool) -> Any:
    """`out`, or `(out, lse)`. Every line on the way of a plain eager call costs host time."""
    if functional.scaled_dot_product_attention is not _PYTORCHS_OWN:
        _refuse_context_parallel(functional.scaled_dot_product_attention)
    compiling = is_compiling()
    if compiling or _is_any_autocast_enabled():
        inputs = _autocast(*inputs)
    # The dispatcher costs more than all the rest of a call, so it is used only if someone watches:
    # the compiler, a tensor subclass, or a mode such as selective checkpointing's.
    watched = compiling or _len_torch_dispatch_stack()
    differentiable = irregular = False
    for x in inputs:
        if x is not None:
            differentiable = differentiable or x.requires_grad
            watched = watched or type(x) not in _PLAIN
            irregular = irregular or (not watched and x.is_neg())
    differentiable = differentiable and torch.is_grad_enabled()
    if differentiable and options.precision != "native":
        raise ValueError(
            f"precision must be 'native' for inputs that require a gradient, got "
            f"{options.precision!r}; the 8-bit modes are forward only, so call them under "
            "torch.no_grad()"
        )
    if watched:
        return _attend_watched(inputs, options, with_lse, differentiable)
    if _are_functorch_transforms_active():
        raise RuntimeError(
            "tilesieve's attention does not support torch.func transforms such as vmap and grad; "
            "use its batch axis, and torch.autograd"
        )
    if irregular:
        inputs, options = _ops.adopt_all(inputs, options)
    if options.cu_seqlens_q is not None:
        options = _with_offsets_as_tensors(options)
    try:
        if differentiable:
            return _record(options, with_lse, *inputs)
        if with_lse:
            return _ops.forward(Inputs(*inputs), options)[:2]
        out = empty_out(inputs[0], inputs[2])
        _ops.forward_into(inputs, (out,), options)
    except Exception:
        _explain(inputs, options)
        raise
    return out


def _explain(inputs: Sequence[Any], options: Options) -> None:
    """The checks that a good call skips: without them it fails too, but less clearly."""
    try:
        _ops.check_inputs(*_ops.adopt_all(inputs, options))
    except (TypeError, ValueError) as cause:
        raise cause from None


def _with_offsets_as_tensors(options: Options) -> Options:
    rows, keys = options.cu_seqlens_q, options.cu_seqlens_k
    if type(rows) is Tensor and (keys is None or type(keys) is Tensor):
        return options
    rows, keys = _offsets_tensor(rows, "cu_seqlens_q"), _offsets_tensor(keys, "cu_seqlens_k")
    return options._replace(cu_seqlens_q=rows, cu_seqlens_k=keys)


def _offsets_tensor(given: Any, name: str) -> Any:
    offsets = None if given is None else adopt_integers(given, name)
    if offsets is None or isinstance(offsets, Tensor):
        return offsets
    # A copy, since autograd cannot watch another framework's memory.
    return torch.utils.dlpack.from_dlpack(offsets).clone()


def _refuse_context_parallel(replacement: Any) -> None:
    """It shards the model's inputs, and joins the shards only inside PyTorch's own attention."""
    if str(getattr(replacement, "__module__", "")).startswith("torch.distributed."):
        raise RuntimeError(
            "under PyTorch's context_parallel, tilesieve's attention would see only this rank's "
            "tokens; use tilesieve.distributed.ContextParallel in its place"
        )


def _autocast(q: Any, k: Any, v: Any, sinks: Any) -> tuple[Any, ...]:
    """As for PyTorch's own attention. Sinks keep their precision."""
    if (q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.dtype in _CAST else x for x in (q, k, v))
        if sinks is not None and sinks.dtype != dtype and sinks.dtype in _CAST:
            sinks = sinks.float()
    return q, k, v, sinks


def _attend_watched(
    inputs: Sequence[Any], options: Options, with_lse: bool, differentiable: bool
) -> Any:
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding is not None and any(isinstance(x, sharding.DTensor) for x in inputs):
        from tilesieve.torch import _dtensor

        return _dtensor.attend(attend, Inputs(*inputs), options, with_lse)
    from tilesieve.torch import _operators

    token = None if options.mask is None else options.mask._token
    offsets = options.cu_seqlens_q, options.cu_seqlens_k
    rows, keys = (x if x is None else torch.as_tensor(x) for x in offsets)
    plain = checked_plain(options[FIRST_PLAIN:])
    out, lse, _ = _operators.attention(*inputs, token, rows, keys, *plain, differentiable)
    return (out, lse) if with_lse else out
