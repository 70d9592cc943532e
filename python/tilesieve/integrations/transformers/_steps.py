"""Turns all that is known about a step into the arguments of `attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilesieve._mask import Mask
from tilesieve.integrations.transformers._packing import (
    Documents,
    Layout,
    Packing,
    documents_of_offsets,
    documents_of_starts,
    positions_of_rows,
    starts_of_positions,
)
from tilesieve.integrations.transformers._rules import Rule
from tilesieve.integrations.transformers._tree_window import within_window

Sides = tuple[int | None, int | None]
OPEN: Sides = (None, None)


class Step(NamedTuple):
    """One kind of layer in one forward pass, before packing. A pair must pass every part."""

    layout: Layout
    rule: Rule
    causal: bool  # whether positions can start documents
    keep: Any = None  # [batch, kv_len], false for padding
    pattern: Mask | None = None  # what no rule expresses
    given: Mask | None = None  # the caller's, which stands for padding, packing and causality
    first_key: int = 0  # as a token's index


class Visibility(NamedTuple):
    mask: Mask | None
    window: Sides
    flat: bool = False  # whether the mask takes the batch as one long entry
    bias: Any = None  # what an additive mask holds besides


def visibility(step: Step, packing: Packing, may_flatten: bool = True) -> Visibility:
    layout, rule = step.layout, step.rule
    window = (rule.left, rule.right)
    parts = [step.pattern, None if step.keep is None else Mask.padding(step.keep)]
    if step.given is not None:
        window, given = _under_given_mask(step, packing)
        parts.append(given)

    if packing.cu_q is None:
        documents = _documents_of_positions(step, packing)
    else:
        sequences = _flat_sequences(packing, layout)  # which checks the offsets in any case
        if may_flatten and _flattens(step):
            padding = None if step.keep is None else _flat_padding(step)
            return Visibility(_intersection([sequences, padding]), window, flat=True)
        documents = documents_of_offsets(packing, layout)

    first_row = layout.first_row
    # `attention` aligns its window with the last key.
    aligned = not isinstance(first_row, torch.Tensor) and first_row == layout.kv_len - layout.q_len
    if documents is not None:
        folds = not aligned or (packing.cu_q is not None and layout.q_len != layout.kv_len)
        parts.append(_intervals(step, documents, window if folds else OPEN))
        window = OPEN if folds else window
    elif window != OPEN and not aligned:
        parts.append(Mask.band(layout.q_len, layout.kv_len, first_row, window, layout.device))
        window = OPEN
    return Visibility(_intersection(parts), window)


def _under_given_mask(step: Step, packing: Packing) -> tuple[Sides, Mask]:
    """The window that is left to apply, and the mask."""
    assert step.given is not None
    layout, rule, given = step.layout, step.rule, step.given.to(step.layout.device)
    window = (rule.left, None if rule.right == 0 else rule.right)
    positions = positions_of_rows(packing.positions, layout)
    if window == OPEN or positions is None or layout.q_len != layout.kv_len:
        return window, given
    return OPEN, within_window(given, positions, *window)


def _documents_of_positions(step: Step, packing: Packing) -> Documents | None:
    layout, starts = step.layout, []
    if step.causal and step.given is None and layout.q_len > 1:
        positions = positions_of_rows(packing.positions, layout)
        if positions is not None:
            starts.append(starts_of_positions(positions, step.keep, layout))
    # Those that the library has found itself.
    starts += [torch.diff(ids, prepend=ids[:, :1]) != 0 for ids in step.rule.documents]
    if not starts and step.rule.chunks is None:
        return None
    union = torch.zeros(layout.batch, layout.q_len, dtype=torch.bool, device=layout.device)
    for each in starts:
        union = union | each
    return documents_of_starts(union, layout)


def _flattens(step: Step) -> bool:
    layout, rule = step.layout, step.rule
    by_entry = step.pattern is not None or step.given is not None or rule.chunks is not None
    if by_entry or isinstance(layout.first_row, torch.Tensor) or layout.first_row != 0:
        return False
    return layout.q_len == layout.kv_len or (rule.left, rule.right) == OPEN


def _flat_sequences(packing: Packing, layout: Layout) -> Mask:
    rows, keys = layout.batch * layout.q_len, layout.batch * layout.kv_len
    cu_q, cu_k = (torch.as_tensor(x).to(layout.device) for x in (packing.cu_q, packing.cu_k))
    try:
        return Mask.from_cu_seqlens(cu_q, rows, False, cu_seqlens_k=cu_k, kv_length=keys)
    except ValueError as error:
        raise ValueError(
            f"tilesieve reads cu_seq_lens_q and cu_seq_lens_k as offsets into the flattened batch, "
            f"here of {rows} queries and {keys} keys: {error}"
        ) from None


def _flat_padding(step: Step) -> Mask:
    return Mask.padding(step.keep.expand(step.layout.batch, -1).reshape(1, -1))


def _intervals(step: Step, documents: Documents, window: Sides) -> Mask:
    begin, end, row = documents
    if step.rule.chunks is not None:  # They count from each document's first token.
        size, left_padding = step.rule.chunks
        token = torch.arange(step.layout.kv_len, device=row.device) + step.first_key
        depth = torch.where(begin > 0, row - begin, token - left_padding[:, None])
        end = torch.minimum(end, row + size - depth % size)
    if window[0] is not None:
        end = torch.minimum(end, row + window[0] + 1)
    if window[1] is not None:
        begin = torch.maximum(begin, row - window[1])
    return Mask.from_row_indices(torch.stack([end, begin], -1)[:, None], False)


def _intersection(parts: list[Mask | None]) -> Mask | None:
    mask = None
    for part in parts:
        if part is not None:
            mask = part if mask is None else mask & part
    return mask
