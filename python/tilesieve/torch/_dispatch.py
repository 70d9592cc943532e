"""Attention on PyTorch tensors: autocast, and the way that a call takes to the library."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilesieve import _ops
from tilesieve._ops import Inputs, Options
from tilesieve.torch._autograd import Attention

_PLAIN = (Tensor, torch.nn.Parameter)
# `apply` without the Python wrapper that serves torch.func.
_record: Any = super(torch.autograd.Function, Attention).apply
_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attend(inputs: Inputs, options: Options, with_lse: bool) -> tuple[Any, Any]:
    compiling = torch.compiler.is_compiling()
    if compiling or torch._C._is_any_autocast_enabled():
        inputs = _autocast(inputs)
    q, k, v, sinks = inputs
    differentiable = torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
    )
    if differentiable and options.precision != "native":
        raise ValueError(
            f"precision must be 'native' for inputs that require a gradient, got "
            f"{options.precision!r}; the 8-bit modes are forward only, so call them under "
            "torch.no_grad()"
        )
    # The dispatcher costs more than all the rest of a call, so it is used only if someone watches:
    # the compiler, a tensor subclass, or a mode such as selective checkpointing's.
    if compiling or type(q) not in _PLAIN or torch._C._len_torch_dispatch_stack():
        return _by_operator(inputs, options)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "tilesieve's attention does not support torch.func transforms such as vmap and grad; "
            "use its batch axis, and torch.autograd"
        )
    inputs, options = _ops.adopt_all(inputs, options)
    if differentiable:
        return _record(options, *inputs)  # type: ignore[no-any-return]
    return _ops.forward(inputs, options, with_lse=with_lse)


def _autocast(inputs: Inputs) -> Inputs:
    """As for PyTorch's own attention. Sinks keep their precision."""
    q, k, v, sinks = inputs
    if not ((q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type)):
        return inputs
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (x.to(dtype) if x.dtype in _CAST else x for x in (q, k, v))
    if sinks is not None and sinks.dtype != dtype and sinks.dtype in _CAST:
        sinks = sinks.float()
    return Inputs(q, k, v, sinks)


def _by_operator(inputs: Inputs, options: Options) -> tuple[Any, Any]:
    from tilesieve.torch import _operators

    mask, rows, keys, *settings = options
    token = None if mask is None else mask._token
    rows, keys = (x if x is None else torch.as_tensor(x) for x in (rows, keys))
    return _operators.attention(*inputs, token, rows, keys, *settings)  # type: ignore[no-any-return]
