"""Where a request's tokens lie in a paged cache."""

from __future__ import annotations

import torch
from torch import Tensor


def slots_of(table: Tensor, page_size: int, requests: Tensor, positions: Tensor) -> Tensor:
    """As `append_kv` takes them. Negative for a position that `table` gives no page."""
    capacity = table.shape[1] * page_size
    if capacity == 0:
        return torch.full_like(positions + requests, -1)
    inside = positions.clamp(0, capacity - 1)
    slots = table[requests, inside // page_size].long() * page_size + inside % page_size
    return slots.masked_fill(inside != positions, -1)
