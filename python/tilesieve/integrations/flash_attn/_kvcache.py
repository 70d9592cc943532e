"""A step of decoding: rotates the new tokens, appends them to a cache, and attends over it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilesieve._arguments import Window, flag, integer
from tilesieve._serving import append_kv
from tilesieve.integrations._slots import slots_of
from tilesieve.integrations.flash_attn import _pages
from tilesieve.integrations.flash_attn._arguments import indices, require_shape, score_options


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention of q [batch, q_len, heads, dim] over a cache. It has no gradient.

    Args:
        k_cache, v_cache: [entries, length, kv_heads, dim], or with `block_table` [batch, pages],
            [pages, page_size, kv_heads, dim] for any page size.
        k, v: [batch, new, kv_heads, dim], written to the cache from `cache_seqlens` on.
        rotary_cos, rotary_sin: [positions, rotary_dim / 2], which rotate k and q from position
            `cache_seqlens` on. Without `causal` or a window, all of q stands at that position.
        cache_seqlens: Where each entry's keys end before this call. By default the cache is full.
        cache_batch_idx: [batch]: the entry of the cache for each of q's.
        cache_leftpad: [batch]: where each entry's keys start.
        rotary_interleaved: Channels 2i and 2i + 1 are a pair; otherwise i and i + rotary_dim / 2.
        num_splits: Has no effect.

    Returns:
        `out` [batch, q_len, heads, dim], or `(out, lse)` with an `lse` [batch, heads, q_len].
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    with_lse = flag(return_softmax_lse, "return_softmax_lse")
    _check_tensors(q, k_cache, v_cache, k, v, alibi_slopes)
    (batch, q_len, heads, _), device, page_size = q.shape, q.device, k_cache.shape[1]
    table = _page_table(q, len(k_cache), cache_batch_idx, block_table)
    capacity = table.shape[1] * page_size
    ends = _lengths(q, cache_seqlens, capacity, 0 if k is None else k.shape[1])
    if cache_leftpad is not None:
        cache_leftpad = indices(cache_leftpad, "cache_leftpad", device, batch)
    requests = torch.arange(batch, device=device)[:, None]

    def counting_from(firsts: Tensor, count: int) -> Tensor:
        return firsts[:, None] + torch.arange(count, device=device)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply to new tokens, so k must be given")
        angles = _checked_angles(q, rotary_cos, rotary_sin)
        interleaved = flag(rotary_interleaved, "rotary_interleaved")
        ordered = options["causal"] or options["window"] != (None, None)
        q = _rotated(q, *angles, counting_from(ends, q_len if ordered else 1), interleaved)
        k = _rotated(k, *angles, counting_from(ends, k.shape[1]), interleaved)
    if k is not None and v is not None:
        slots = slots_of(table, page_size, requests, counting_from(ends, k.shape[1]))
        append_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
        ends = torch.where(ends < 0, ends, ends + k.shape[1])  # a bad length stays bad
    if cache_leftpad is not None:  # Only pages of one token can start anywhere.
        table = slots_of(table, page_size, requests, counting_from(cache_leftpad, capacity))
        table = table.clamp(-1, 2**31 - 1).int()
        k_cache, v_cache = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
        ends = ends - torch.minimum(cache_leftpad, ends.clamp(min=0))

    rows = torch.arange(batch + 1, dtype=torch.int32, device=device) * q_len
    arguments = q.flatten(0, 1), k_cache, v_cache, table, ends, rows
    result = _pages.attend(*arguments, alibi_slopes=alibi_slopes, return_lse=with_lse, **options)
    if not with_lse:
        return result.unflatten(0, (batch, q_len))
    out, lse = result
    return out.unflatten(0, (batch, q_len)), lse.view(heads, batch, q_len).transpose(
        0, 1
    ).contiguous()


def _check_tensors(q: Any, k_cache: Any, v_cache: Any, k: Any, v: Any, slopes: Any) -> None:
    """Before the cache is written."""
    require_shape(q, "q", "batch", "q_len", "heads", "dim")
    batch, _, heads, dim = q.shape
    require_shape(k_cache, "k_cache", "entries or pages", "length", "kv_heads", dim)
    require_shape(v_cache, "v_cache", *k_cache.shape[:3], "dim")
    if k_cache.shape[2] == 0 or heads % k_cache.shape[2]:
        raise ValueError(f"q's {heads} heads must be a multiple of k_cache's {k_cache.shape[2]}")
    if k is not None or v is not None:
        require_shape(k, "k", batch, "new", *k_cache.shape[2:])
        require_shape(v, "v", *k.shape[:3], v_cache.shape[3])
    for name, x in (("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if x is not None and x.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
        if x is not None and x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")
    if slopes is not None:
        require_shape(slopes, "alibi_slopes", *[batch][: getattr(slopes, "ndim", 1) - 1], heads)


def _page_table(q: Tensor, entries: int, cache_batch_idx: Any, block_table: Any) -> Tensor:
    """An entry of a cache without pages is one long page."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with a block_table, which replaces it")
        return indices(block_table, "block_table", q.device, len(q), "pages")
    if cache_batch_idx is not None:
        return indices(cache_batch_idx, "cache_batch_idx", q.device, len(q))[:, None]
    if entries < len(q):
        raise ValueError(f"k_cache must have an entry for each of q's {len(q)}, got {entries}")
    return torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None]


def _lengths(q: Tensor, given: Any, capacity: int, new: int) -> Tensor:
    if isinstance(given, Tensor):
        return indices(given, "cache_seqlens", q.device, len(q))
    length = capacity if given is None else integer(given, "cache_seqlens")
    if not 0 <= length <= capacity - new:
        raise ValueError(
            f"cache_seqlens must be from 0 to {capacity - new}, for {new} new keys in a cache of "
            f"{capacity}, got {given}"
        )
    return torch.full((len(q),), length, dtype=torch.int32, device=q.device)


def _checked_angles(q: Tensor, cos: Any, sin: Any) -> tuple[Tensor, Tensor]:
    require_shape(cos, "rotary_cos", "positions", "rotary_dim / 2")
    require_shape(sin, "rotary_sin", *cos.shape)
    if len(cos) == 0 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos must have a row for each position and at most {q.shape[3] // 2} columns, "
            f"got shape {list(cos.shape)}"
        )
    for name, x in (("rotary_cos", cos), ("rotary_sin", sin)):
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")
    return cos, sin


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """In fp32, and rounded once. A position that has no angles gives NaN."""
    known = positions.clamp(0, len(cos) - 1)
    cos, sin = (table[known][:, :, None].float() for table in (cos, sin))
    cos = cos.masked_fill((known != positions)[..., None, None], torch.nan)
    width = 2 * cos.shape[-1]
    axis, sizes = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x[..., :width].unflatten(-1, sizes).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)
