"""Attention over pages, with the options of FlashAttention that `paged_attention` lacks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilesieve._attention import attention_varlen
from tilesieve._serving import paged_attention
from tilesieve.integrations._slots import slots_of


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor,
    *,
    alibi_slopes: Tensor | None,
    dropout: float = 0.0,
    **options: Any,
) -> Any:
    """`paged_attention`, or else `attention_varlen` on a packed copy of the requests' keys."""
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k_cache, v_cache))
    if alibi_slopes is None and not dropout and not recorded:
        return paged_attention(q, k_cache, v_cache, table, lengths, cu_seqlens_q, **options)
    pages, page_size = k_cache.shape[:2]
    offsets = functional.pad(lengths.cumsum(0), (1, 0))
    keys = torch.arange(table.numel() * page_size, device=q.device)
    requests = torch.searchsorted(offsets[1:-1], keys, right=True)
    slots = slots_of(table, page_size, requests, keys - offsets[requests])
    missing = ((slots < 0) | (slots >= pages * page_size)) & (keys < offsets[-1])
    # Offsets that `attention_varlen` refuses, so that a bad page is reported without a wait.
    offsets = offsets.masked_fill(missing.any(), -1)
    slots = slots.clamp(0, pages * page_size - 1)
    k, v = (cache[slots // page_size, slots % page_size] for cache in (k_cache, v_cache))
    return attention_varlen(
        q, k, v, cu_seqlens_q, offsets, alibi_slopes=alibi_slopes, dropout=dropout, **options
    )
