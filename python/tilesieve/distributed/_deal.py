"""Deals blocks of rows out to ranks, so that each gets as many live tiles as the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesieve._arguments import Window, flag, integer, window_sides
from tilesieve._mask import Mask, is_block_mask
from tilesieve._native import library

BLOCK = 128  # rows, and the side of the tiles that are counted
_GOOD_ENOUGH = 0.01
_TOLERATED = 0.05  # past this, equal work counts for more than equal numbers of tokens


@dataclass(frozen=True)
class Deal:
    """For each rank, its blocks of 128 rows in ascending order, and their live 128x128 tiles."""

    blocks: tuple[tuple[int, ...], ...]
    live_tiles: tuple[int, ...]

    @property
    def imbalance(self) -> float:
        """How far the busiest rank is above the mean: 0.02 for 2%."""
        return _imbalance(np.array(self.live_tiles))


def deal(
    mask: Any,
    length: int,
    ranks: int,
    *,
    causal: bool = False,
    window: Window | None = None,
) -> Deal:
    """The shares of self-attention over `length` tokens, from the mask's plan.

    Needs no process group, and waits for a mask on a GPU. Ranks get equal numbers of blocks, to
    within one, unless that leaves the busiest more than 5% above the mean.
    """
    mask = Mask.from_block_mask(mask) if is_block_mask(mask) else mask
    length, ranks = require_mask(mask, length), integer(ranks, "ranks")
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, got {ranks}")
    band = flag(causal, "causal"), *window_sides(window, "window")
    on_host = None if mask is None else mask.to("cpu")
    tiles = np.array(library().live_tiles_by_row_block(on_host, length, *band, BLOCK), np.int64)

    # Back and forth over the ranks, heaviest block first.
    turn, seat = np.divmod(np.arange(len(tiles)), ranks)
    owners = np.empty(len(tiles), np.int64)
    owners[np.argsort(-tiles, kind="stable")] = np.where(turn % 2, ranks - 1 - seat, seat)
    loads = np.bincount(owners, tiles, ranks).astype(np.int64)
    while _imbalance(loads) > _GOOD_ENOUGH and _swap(tiles, owners, loads):
        pass
    while _imbalance(loads) > _TOLERATED and (
        _move(tiles, owners, loads) or _swap(tiles, owners, loads)
    ):
        pass
    blocks = tuple(tuple(np.flatnonzero(owners == rank).tolist()) for rank in range(ranks))
    return Deal(blocks, tuple(loads.tolist()))


def require_mask(mask: Any, length: Any) -> int:
    """Checks that `mask` covers the whole sequence, and returns the length."""
    size = integer(length, "length")
    if not 0 <= size <= 2**24:
        raise ValueError(f"length must be from 0 to 2^24, got {size}")
    if mask is not None and not isinstance(mask, Mask):
        raise TypeError(f"mask must be a tilesieve.Mask or None, got {type(mask).__name__}")
    if mask is not None and (mask.kv_len != size or mask.q_len not in (None, size)):
        raise ValueError(f"mask must be that of the whole sequence, {size} tokens, got {mask}")
    return size


def _imbalance(loads: NDArray[np.int64]) -> float:
    return float(loads.max() / loads.mean() - 1) if loads.any() else 0.0


def _swap(tiles: NDArray[np.int64], owners: NDArray[np.int64], loads: NDArray[np.int64]) -> bool:
    """Trades the block of the busiest rank that evens it out best with another rank, if any."""
    busiest = int(loads.argmax())
    own = np.flatnonzero(owners == busiest)
    shifted = tiles[own, None] - tiles
    gains = np.minimum(shifted, loads[busiest] - loads[owners] - shifted)
    row, theirs = np.unravel_index(gains.argmax(), gains.shape)
    if gains[row, theirs] <= 0:
        return False
    other = int(owners[theirs])
    owners[own[row]], owners[theirs] = other, busiest
    loads[[busiest, other]] += [-shifted[row, theirs], shifted[row, theirs]]
    return True


def _move(tiles: NDArray[np.int64], owners: NDArray[np.int64], loads: NDArray[np.int64]) -> bool:
    """Gives a block of the busiest rank to the idlest, if that evens them out."""
    busiest, idlest = int(loads.argmax()), int(loads.argmin())
    own = np.flatnonzero(owners == busiest)
    gains = np.minimum(tiles[own], loads[busiest] - loads[idlest] - tiles[own])
    if gains.max() <= 0:
        return False
    block = own[gains.argmax()]
    owners[block] = idlest
    loads[[busiest, idlest]] += [-tiles[block], tiles[block]]
    return True
