"""Attention on PyTorch tensors: autocast, and the way that a call takes to the library."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn import functional

from tilesieve import _ops
from tilesieve._options import FIRST_PLAIN, Inputs, Options, checked_plain
from tilesieve.torch import _eager

_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attend(inputs: Inputs, options: Options, with_lse: bool) -> Any:
    """`out`, or `(out, lse)`."""
    if functional.scaled_dot_product_attention is not _eager.PYTORCHS_ATTENTION:
        _refuse_context_parallel(functional.scaled_dot_product_attention)
    compiling = torch.compiler.is_compiling()
    if compiling or torch._C._is_any_autocast_enabled():
        inputs = _autocast(*inputs)
    # The dispatcher costs more than all the rest of a call, so it is used only if someone watches:
    # the compiler, a tensor subclass, or a mode such as selective checkpointing's.
    if (
        compiling
        or torch._C._len_torch_dispatch_stack()
        or any(x is not None and type(x) not in _eager.PLAIN_TYPES for x in inputs)
    ):
        return _attend_watched(inputs, options, with_lse)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "tilesieve's attention does not support torch.func transforms such as vmap and grad; "
            "use its batch axis, and torch.autograd"
        )
    inputs, options = _ops.adopt_all(inputs, options)
    rows, keys = _as_tensor(options.cu_seqlens_q), _as_tensor(options.cu_seqlens_k)
    return _eager.attend(*inputs, options.mask, rows, keys, options[FIRST_PLAIN:], with_lse)


def _as_tensor(offsets: Any) -> Any:
    if offsets is None or isinstance(offsets, torch.Tensor):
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


def _autocast(q: Any, k: Any, v: Any, sinks: Any) -> Inputs:
    """As for PyTorch's own attention. Sinks keep their precision."""
    if (q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.dtype in _CAST else x for x in (q, k, v))
        if sinks is not None and sinks.dtype != dtype and sinks.dtype in _CAST:
            sinks = sinks.float()
    return Inputs(q, k, v, sinks)


def _attend_watched(inputs: Inputs, options: Options, with_lse: bool) -> Any:
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding is not None and any(isinstance(x, sharding.DTensor) for x in inputs):
        from tilesieve.torch import _dtensor

        return _dtensor.attend(attend, inputs, options, with_lse)
    from tilesieve.torch import _operators

    token = None if options.mask is None else options.mask._token
    offsets = options.cu_seqlens_q, options.cu_seqlens_k
    rows, keys = (x if x is None else torch.as_tensor(x) for x in offsets)
    plain = checked_plain(options[FIRST_PLAIN:])
    differentiable = _eager.needs_gradients(*inputs, tuple(plain))
    out, lse, _ = _operators.attention(*inputs, token, rows, keys, *plain, differentiable)
    return (out, lse) if with_lse else out
