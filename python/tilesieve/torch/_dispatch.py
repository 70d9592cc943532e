"""Attention on PyTorch tensors: autocast, and the way that a call takes to the library."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn import functional

from tilesieve import _ops, _seeds
from tilesieve._options import FIRST_PLAIN, Inputs, Options, Wanted, checked_plain
from tilesieve.torch import _eager

_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attend(inputs: Inputs, options: Options, wanted: Wanted) -> Any:
    if functional.scaled_dot_product_attention is not _eager.PYTORCHS_ATTENTION:
        _refuse_context_parallel(functional.scaled_dot_product_attention)
    slopes = options.alibi_slopes
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes has no gradient, but this one requires it; detach it, or learn the "
            "slopes through bias"
        )
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        inputs, options = _autocast(inputs, options)
    if _eager.is_watched(*inputs, slopes, options.seed):
        return _attend_watched(inputs, options, wanted)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "tilesieve's attention does not support torch.func transforms such as vmap and grad; "
            "use its batch axis, and torch.autograd"
        )
    inputs, options = _ops.adopt_all(inputs, options)
    rows, keys = _as_tensor(options.cu_seqlens_q), _as_tensor(options.cu_seqlens_k)
    q = inputs.q
    seed = _seeds.for_tensors(options.seed, options.dropout, q.device)
    arrays = *inputs, options.mask, rows, keys, options.alibi_slopes, seed
    if not wanted.max_logit:
        return _eager.attend(arrays, options[FIRST_PLAIN:], wanted.lse)
    max_logit = q.new_empty(q.shape[-2:-1], dtype=torch.float32)
    results = _eager.attend(arrays, options[FIRST_PLAIN:], wanted.lse, max_logit)
    return (*results, max_logit) if wanted.lse else (results, max_logit)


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


def _autocast(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """As for PyTorch's own attention. Sinks, the bias and slopes keep their precision."""
    q, k, v, sinks, bias = inputs
    if not ((q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type)):
        return inputs, options
    dtype = torch.get_autocast_dtype(q.device.type)
    q, k, v = (x.to(dtype) if x.dtype in _CAST else x for x in (q, k, v))
    sinks, bias, slopes = (
        x.float() if x is not None and x.dtype != dtype and x.dtype in _CAST else x
        for x in (sinks, bias, options.alibi_slopes)
    )
    return Inputs(q, k, v, sinks, bias), options._replace(alibi_slopes=slopes)


def _attend_watched(inputs: Inputs, options: Options, wanted: Wanted) -> Any:
    mask, rows, keys, slopes, seed = options[:5]
    plain = checked_plain(options[FIRST_PLAIN:])
    options = Options(mask, rows, keys, slopes, seed, *plain)
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding is not None and any(
        isinstance(x, sharding.DTensor) for x in (*inputs, slopes, seed)
    ):
        from tilesieve.torch import _dtensor

        return _dtensor.attend(attend, inputs, options, wanted)
    from tilesieve.torch import _operators

    token = None if mask is None else mask._token
    rows, keys = (x if x is None else torch.as_tensor(x) for x in (rows, keys))
    seed = _seeds.for_tensors(seed, options.dropout, inputs.q.device)
    out, lse, _, max_logit = _operators.attention(
        **_operators.by_name(inputs, Options(token, rows, keys, slopes, seed, *plain)),
        for_backward=_eager.needs_gradients(*inputs, tuple(plain)),
        with_max_logit=wanted.max_logit,
    )
    return wanted.of(out, lse, max_logit)
