"""The forms in which several peers take a mask."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tilesieve._lab.workloads.cases import Case
from tilesieve._lab.workloads.masks import Rule

Attend = Callable[..., Tensor]


def rule_on(case: Case, device: str) -> Rule:
    return case.pattern.rule(lambda table: torch.from_numpy(table).to(device))


def offsets_of(case: Case, device: str) -> Tensor:
    """`cu_seqlens`, for the documents of the whole batch."""
    ends = accumulate(case.document_lengths * case.batch, initial=0)
    return torch.tensor(list(ends), dtype=torch.int32, device=device)


def varlen_options(case: Case, device: str) -> dict[str, object]:
    offsets, longest = offsets_of(case, device), max(case.document_lengths)
    options = {"cu_seqlens": offsets, "max_seqlen": longest}
    return {f"{name}_{side}": value for name, value in options.items() for side in "qk"}


def on_tokens(case: Case, attend: Attend) -> Attend:
    """For a function that takes [tokens, heads, dim]."""
    shape = case.shapes["d_out"]
    return lambda q, k, v, *rest: attend(*(x.flatten(0, 1) for x in (q, k, v)), *rest).view(shape)


def block_lists(
    case: Case, device: str, rows: int, keys: int, by_keys: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Counts and indices of each row's partly visible blocks, then of its whole ones.

    `rows` is a multiple of `keys`. With `by_keys`, they list each column's blocks.
    """
    squares = case.pattern.pairs_by_tile(keys)
    counted = np.add.reduceat(squares, np.arange(0, len(squares), rows // keys))
    pairs = torch.from_numpy(counted.T.copy() if by_keys else counted).to(device)[None, None]
    whole = pairs == rows * keys

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen_first = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int(), chosen_first.int()

    return *listed((pairs > 0) & ~whole), *listed(whole)
