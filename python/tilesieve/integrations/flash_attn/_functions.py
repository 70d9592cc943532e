"""The functions for training: on batches and on packed sequences, with q, k and v apart or stacked.

`return_attn_probs` gives `(out, lse, None)`, since the weights are never formed. Results are
reproducible whatever `deterministic` is, and `max_seqlen_q` and `max_seqlen_k` are not needed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tilesieve._arguments import Window, flag, share
from tilesieve._attention import attention, attention_varlen
from tilesieve.integrations.flash_attn import _pages
from tilesieve.integrations.flash_attn._arguments import indices, require_shape, score_options


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`attention` on [batch, length, heads, dim]."""
    scores = softmax_scale, causal, window_size, softcap
    return _run(partial(attention, q, k, v), dropout_p, scores, alibi_slopes, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is [batch, length, 2, kv_heads, dim]."""
    require_shape(kv, "kv", "batch", "length", 2, "kv_heads", "dim")
    call = partial(attention, q, *kv.unbind(2))
    scores = softmax_scale, causal, window_size, softcap
    return _run(call, dropout_p, scores, alibi_slopes, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [batch, length, 3, heads, dim]."""
    require_shape(qkv, "qkv", "batch", "length", 3, "heads", "dim")
    call = partial(attention, *qkv.unbind(2))
    scores = softmax_scale, causal, window_size, softcap
    return _run(call, dropout_p, scores, alibi_slopes, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`attention_varlen` on [tokens, heads, dim].

    With `block_table` [sequences, pages], k and v are caches [pages, page_size, kv_heads, dim], and
    `cu_seqlens_k` gives only the sequences' lengths.
    """
    call = partial(attention_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k)
    if block_table is not None:
        require_shape(q, "q", "tokens", "heads", "dim")
        require_shape(k, "k", "pages", "page_size", "kv_heads", "dim")
        require_shape(v, "v", *k.shape[:3], "dim")
        rows = indices(cu_seqlens_q, "cu_seqlens_q", q.device, "sequences + 1")
        keys = indices(cu_seqlens_k, "cu_seqlens_k", q.device, len(rows))
        table = indices(block_table, "block_table", q.device, len(rows) - 1, "pages")
        call = partial(_pages.attend, q, k, v, table, keys.diff(), rows)
    scores = softmax_scale, causal, window_size, softcap
    return _run(call, dropout_p, scores, alibi_slopes, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is [tokens, 2, kv_heads, dim]."""
    require_shape(kv, "kv", "tokens", 2, "kv_heads", "dim")
    k, v = kv.unbind(1)
    call = partial(attention_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k)
    scores = softmax_scale, causal, window_size, softcap
    return _run(call, dropout_p, scores, alibi_slopes, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is [tokens, 3, heads, dim]."""
    require_shape(qkv, "qkv", "tokens", 3, "heads", "dim")
    q, k, v = qkv.unbind(1)
    call = partial(attention_varlen, q, k, v, cu_seqlens)
    scores = softmax_scale, causal, window_size, softcap
    return _run(call, dropout_p, scores, alibi_slopes, return_attn_probs)


def _run(
    call: Callable[..., Any], dropout_p: Any, scores: tuple[Any, ...], slopes: Any, with_lse: Any
) -> Any:
    with_lse = flag(with_lse, "return_attn_probs")
    dropout = share(dropout_p, "dropout_p")
    result = call(
        dropout=dropout, alibi_slopes=slopes, return_lse=with_lse, **score_options(*scores)
    )
    return (*result, None) if with_lse else result
