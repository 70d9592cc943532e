"""The one rule for packing: where documents start and end, in every kind of layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class Packing(NamedTuple):
    """What a caller said about its documents. Offsets, where given, decide alone."""

    positions: Any = None
    cu_q: Any = None
    cu_k: Any = None


def packing_of(arguments: Mapping[str, Any]) -> Packing:
    cu_q, cu_k = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if cu_q is None and cu_k is not None:
        raise ValueError("cu_seq_lens_k is given without cu_seq_lens_q; tilesieve needs both")
    return Packing(arguments.get("position_ids"), cu_q, cu_q if cu_k is None else cu_k)


class Layout(NamedTuple):
    """How a step's new tokens, its rows, lie among its keys."""

    batch: int
    q_len: int
    kv_len: int
    first_row: Any  # as a key's index: an int, or a tensor
    device: torch.device

    def key_rows(self) -> torch.Tensor:
        """The row of each key: negative in the cache, past the last in unwritten slots."""
        return torch.arange(self.kv_len, device=self.device) - self.first_row  # type: ignore[no-any-return]


class Documents(NamedTuple):
    """For each key [batch, kv_len]: its document's rows, from `begin` to `end`, and its own row."""

    begin: torch.Tensor
    end: torch.Tensor
    row: torch.Tensor


def positions_of_rows(positions: torch.Tensor | None, layout: Layout) -> torch.Tensor | None:
    """[batch, q_len], or None if `positions` does not hold a number for each row."""
    if not isinstance(positions, torch.Tensor):
        return None
    if positions.ndim == 3:  # multimodal: a document starts where all axes do
        positions = positions.amax(0)
    if positions.ndim == 1:
        positions = positions[None]
    if positions.shape not in ((1, layout.q_len), (layout.batch, layout.q_len)):
        return None
    return positions.to(layout.device, torch.int64).expand(layout.batch, -1)


def starts_of_positions(positions: torch.Tensor, keep: Any, layout: Layout) -> torch.Tensor:
    """True where `positions` return to their row's smallest. Padding has no say."""
    real = torch.ones_like(positions, dtype=torch.bool)
    if keep is not None:
        own_keys = torch.arange(layout.q_len, device=layout.device) + layout.first_row
        real = real & keep[:, own_keys.clamp(0, layout.kv_len - 1)]
    smallest = positions.masked_fill(~real, torch.iinfo(torch.int64).max).amin(1, keepdim=True)
    lowest = real & (positions == smallest)
    later = real.cumsum(1) > 1  # the first token goes on with whatever is cached
    repeats = later & real & real.roll(1, 1) & (positions == positions.roll(1, 1))
    # The smallest twice in a row is a document of one token, unless this row just repeats itself.
    stutters = (repeats & ~lowest).any(1, keepdim=True) | ((smallest > 0) & (layout.first_row > 0))
    return torch.where(repeats & stutters, False, later & lowest)


def documents_of_starts(starts: torch.Tensor, layout: Layout) -> Documents:
    """Cached keys are in the first document."""
    numbers, row = starts.cumsum(1), layout.key_rows()
    of_keys = numbers.index_select(1, row.clamp(0, layout.q_len - 1))
    begin, end = (torch.searchsorted(numbers, of_keys, right=side) for side in (False, True))
    return Documents(begin, end, row.expand_as(end))


def documents_of_offsets(packing: Packing, layout: Layout) -> Documents:
    """Both offsets index the flattened batch."""
    cu_q, cu_k = (x.to(layout.device, torch.int64) for x in (packing.cu_q, packing.cu_k))
    entry = torch.arange(layout.batch, device=layout.device)[:, None]
    keys = entry * layout.kv_len + torch.arange(layout.kv_len, device=layout.device)
    rows_before, row = entry * layout.q_len, layout.key_rows()
    # A collator knows nothing of a cache. Its keys are the rows, and the cache joins the first.
    counts_cache = cu_k[-1] != cu_q[-1] if layout.kv_len != layout.q_len else cu_k[-1] >= 0
    tokens = torch.where(counts_cache, keys, rows_before + row.clamp(0, layout.q_len - 1))
    after = torch.searchsorted(cu_k, tokens, right=True)
    before, after = (after - 1).clamp(min=0), after.clamp(max=len(cu_k) - 1)
    begin, end = cu_q[before] - rows_before, cu_q[after] - rows_before
    return Documents(begin, end, torch.where(counts_cache, end - (cu_k[after] - keys), row))
