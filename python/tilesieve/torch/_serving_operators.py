"""The serving calls as PyTorch operators, for the compiler and for `merge`'s gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilesieve import _serving_calls as calls
from tilesieve._native import library

# An operator's argument cannot be either a tensor or a number, so each scale is two.
_SCALES = "Tensor? k_scale, float? k_number, Tensor? v_scale, float? v_number"
_FIRST_SCALE = calls.Paged._fields.index("k_scale")


def _apart(scale: Any) -> tuple[Any, Any]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def _joined(k_scale: Any, k_number: Any, v_scale: Any, v_number: Any) -> tuple[Any, Any]:
    return k_number if k_scale is None else k_scale, v_number if v_scale is None else v_scale


def _paged_call(arguments: Sequence[Any]) -> calls.Paged:
    arrays, rest = arguments[:_FIRST_SCALE], arguments[_FIRST_SCALE:]
    return calls.Paged._make((*arrays, *_joined(*rest[:4]), *rest[4:]))


@torch.library.custom_op(
    "tilesieve::paged_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, "
    f"Tensor? cu_seqlens_q, Tensor? sinks, Tensor? parents, {_SCALES}, bool causal, SymInt? left, "
    "SymInt? right, float? scale, float? softcap, bool batch_invariant, str backend) "
    "-> (Tensor, Tensor)",
)
def _paged_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _paged_call(arguments)
    out, lse = call.empty_out(), call.empty_lse()
    call.run_into(out, lse)
    return out, lse


@_paged_attention.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _paged_call(arguments)
    return call.empty_out(), call.empty_lse()


def paged_attention(call: calls.Paged, target: Any) -> tuple[Any, Any]:
    scales = (*_apart(call.k_scale), *_apart(call.v_scale))
    out, lse = _paged_attention(*call[:_FIRST_SCALE], *scales, *call[calls.PAGED_ARRAYS :])
    if target is None:
        return out, lse
    if (target.shape, target.dtype, target.device) != (out.shape, out.dtype, out.device):
        raise ValueError(
            f"out must be {out.dtype} {list(out.shape)} on {out.device}, got {target.dtype} "
            f"{list(target.shape)} on {target.device}"
        )
    return target.copy_(out), lse


@torch.library.custom_op(
    "tilesieve::append_kv",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    f"{_SCALES}, str backend) -> ()",
)
def _append_kv(k: Any, v: Any, k_cache: Any, v_cache: Any, slots: Any, *rest: Any) -> None:
    library().append_kv(k, v, k_cache, v_cache, slots, *_joined(*rest[:4]), rest[4])


def append_kv(*arguments: Any) -> None:
    *arrays, k_scale, v_scale, backend = arguments
    _append_kv(*arrays, *_apart(k_scale), *_apart(v_scale), backend)


@torch.library.custom_op("tilesieve::merge", mutates_args=())
def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], backend: str) -> tuple[Tensor, Tensor]:
    return calls.merge(outs, lses, backend)


@merge.register_fake
def _(outs: Sequence[Tensor], lses: Sequence[Tensor], backend: str) -> tuple[Tensor, Tensor]:
    return calls.empty_merged(outs[0])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    outs, lses = saved[: len(saved) // 2], torch.stack(saved[len(saved) // 2 :])
    unseen = lses.isneginf()
    shares = lses.masked_fill(unseen.all(0), 0).softmax(0).masked_fill(unseen, 0)
    wide = d_out.float()
    d_shares = torch.stack([(wide * out).sum(-1).mT for out in outs]).masked_fill(unseen, 0)
    d_lses = shares * (d_shares - (shares * d_shares).sum(0) + d_lse)
    d_outs = [(share.mT[..., None] * wide).to(d_out.dtype) for share in shares.unbind()]
    return d_outs, list(d_lses.unbind()), None


merge.register_autograd(_differentiate, setup_context=_remember)
