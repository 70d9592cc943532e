"""Attention over a paged cache, and what an engine needs around it."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilesieve import _serving_calls as calls
from tilesieve._arguments import Window, flag, optional_number, text, window_sides
from tilesieve._arrays import adopt, adopt_integers, dtype_of, is_torch, restore
from tilesieve._native import library
from tilesieve._tracing import is_compiling


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    cu_seqlens_q: Any = None,
    *,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    parents: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    out: Any = None,
    backend: str = "auto",
) -> Any:
    """Attention of each request's new tokens over its cached keys. It is forward only.

    One call serves any mix of decoding, draft trees and prefill chunks, and one captured graph any
    lengths and page tables. The options that `attention` also has mean the same here.

    Args:
        q: [tokens, heads, head_dim].
        k_cache, v_cache: [pages, page_size, kv_heads, head_dim] and [..., value_dim], with any
            strides but the last. q's dtype, or e4m3 with scales. For latent attention `v_cache`
            is `k_cache[..., :512]`.
        page_table: int32 or int64 [requests, max_pages]. Only pages with visible keys are used.
        kv_lens: [requests], the new tokens included: `append_kv` comes first.
        cu_seqlens_q: [requests + 1], from 0; by default each request has one token. Tokens past
            the last offset see nothing.
        parents: [tokens], for draft trees: each token's parent among its request's earlier new
            tokens, or -1. It sees the old keys, its ancestors and itself. A request of more than
            64 new tokens must be a chain: -1, 0, 1 and so on.
        k_scale, v_scale: What an e4m3 cache's values are multiplied by: a positive number, or a
            tensor of one value or [kv_heads].
        return_lse: Also return each row's log-sum-exp, fp32 [heads, tokens].
        batch_invariant: Gives a token the bits that `attention` gives it with this option, whatever
            the batch, the chunks and the pages. No request's keys are then split between SMs.
        out: Where to write the result, [tokens, heads, value_dim].

    Returns:
        `out`, or `(out, lse)`.
    """
    call = calls.Paged(
        _array(q, "q"),
        _array(k_cache, "k_cache"),
        _array(v_cache, "v_cache"),
        _integers(page_table, "page_table"),
        _integers(kv_lens, "kv_lens"),
        None if cu_seqlens_q is None else _integers(cu_seqlens_q, "cu_seqlens_q"),
        None if sinks is None else _array(sinks, "sinks"),
        None if parents is None else _integers(parents, "parents"),
        _scale(k_scale, "k_scale"),
        _scale(v_scale, "v_scale"),
        flag(causal, "causal"),
        *window_sides(window, "window"),
        optional_number(scale, "scale"),
        optional_number(softcap, "softcap"),
        flag(batch_invariant, "batch_invariant"),
        text(backend, "backend"),
    )
    with_lse = flag(return_lse, "return_lse")
    _require_axes(call.q, "q", "tokens, heads, head_dim")
    _require_axes(call.v_cache, "v_cache", "pages, page_size, kv_heads, value_dim")
    for name, array in zip(call._fields[: calls.PAGED_ARRAYS], call, strict=False):
        if _needs_gradient(array):
            raise RuntimeError(
                f"{name} needs a gradient, but paged_attention is forward only; call it under "
                "torch.no_grad(), and train with attention or attention_varlen"
            )
    target = None if out is None else _written(out, "out")
    if _is_watched(call.q):
        from tilesieve.torch import _serving_operators

        result, lse = _serving_operators.paged_attention(call, target)
    else:
        result = call.empty_out() if target is None else target
        lse = call.empty_lse() if with_lse else None
        call.run_into(result, lse)
    result = restore(result, q) if out is None else out
    return (result, restore(lse, q)) if with_lse else result


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    backend: str = "auto",
) -> None:
    """Stores new tokens' keys and values in a paged cache. No gradient passes through it.

    Args:
        k, v: [tokens, kv_heads, head_dim] and [tokens, kv_heads, value_dim]. Where `v_cache` is
            the first channels of `k_cache`, only `k` is stored.
        k_cache, v_cache: As for `paged_attention`.
        slots: int32 or int64 [tokens], distinct: `page * page_size + offset`. A negative one is
            skipped.
        k_scale, v_scale: An e4m3 cache gets `value / scale`, rounded to nearest and saturated.
        backend: "auto", "sm90", "sm80", "cpu" or "sim".
    """
    arguments = (
        _detached(_array(k, "k")),
        _detached(_array(v, "v")),
        _written(k_cache, "k_cache"),
        _written(v_cache, "v_cache"),
        _integers(slots, "slots"),
        _detached(_scale(k_scale, "k_scale")),
        _detached(_scale(v_scale, "v_scale")),
        text(backend, "backend"),
    )
    if _is_watched(arguments[0]):
        from tilesieve.torch import _serving_operators

        _serving_operators.append_kv(*arguments)
    else:
        library().append_kv(*arguments)


def merge(outs: Sequence[Any], lses: Sequence[Any], *, backend: str = "auto") -> tuple[Any, Any]:
    """`(out, lse)` over all keys, from attention's results over disjoint parts of them.

    Args:
        outs: Each [batch, rows, heads, value_dim] or [tokens, heads, value_dim], of one dtype.
        lses: Each fp32 [batch, heads, rows] or [heads, tokens]. Give `sinks` to one part only.
        backend: "auto", "sm90", "sm80", "cpu" or "sim".
    """
    parts, sums = _arrays(outs, "outs"), _arrays(lses, "lses")
    if len(parts) != len(sums) or not parts:
        raise ValueError(
            f"outs and lses must have one length, at least 1, got {len(parts)} and {len(sums)}"
        )
    if len(parts[0].shape) != 3:
        _require_axes(parts[0], "outs[0]", "batch, rows, heads, value_dim")
    for part in parts:
        if part.dtype != parts[0].dtype:
            raise TypeError(
                f"outs must have one dtype, got {dtype_of(parts[0])} and {dtype_of(part)}"
            )
    backend = text(backend, "backend")
    if _is_watched(parts[0]) or any(_needs_gradient(x) for x in (*parts, *sums)):
        from tilesieve.torch import _serving_operators

        out, lse = _serving_operators.merge(parts, sums, backend)
    else:
        out, lse = calls.merge(parts, sums, backend)
    return restore(out, outs[0]), restore(lse, outs[0])


def _is_watched(array: Any) -> bool:
    """Whether the compiler or a dispatch mode must see the call."""
    if not is_torch(array):
        return False
    return is_compiling() or sys.modules["torch"]._C._len_torch_dispatch_stack() > 0


def _needs_gradient(array: Any) -> bool:
    if not getattr(array, "requires_grad", False):
        return False
    import torch  # not from sys.modules, which changes while the compiler reads it

    return torch.is_grad_enabled()


def _detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def _array(value: Any, name: str) -> Any:
    return value if _is_watched(value) else adopt(value, name)


def _arrays(values: Any, name: str) -> list[Any]:
    if not isinstance(values, list | tuple) and len(getattr(values, "shape", ())) == 0:
        raise TypeError(f"{name} must be a sequence of arrays, got {type(values).__name__}")
    return [_array(value, f"{name}[{index}]") for index, value in enumerate(values)]


def _written(value: Any, name: str) -> Any:
    """Refuses an array of which only a copy could be shared."""
    if isinstance(value, np.ndarray) and not (
        value.flags.writeable and value.flags.aligned and value.dtype.isnative
    ):
        raise ValueError(f"{name} must be writable, aligned and in this machine's byte order")
    return _array(value, name)


def _integers(value: Any, name: str) -> Any:
    return value if _is_watched(value) else adopt_integers(value, name)


def _scale(value: Any, name: str) -> Any:
    if value is None or isinstance(value, numbers.Real):
        return optional_number(value, name)
    return _array(value, name)


def _require_axes(array: Any, name: str, axes: str) -> None:
    if len(array.shape) != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], got {list(array.shape)}")
