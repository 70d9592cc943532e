"""The three benchmark masks that intervals cannot hold, each a rule of a row and a key."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilesieve._lab.workloads.masks import Convert, Integers, Pattern, Rule, window_of

_DILATION = 2
_NEIGHBOURHOOD = 13
_TREE_NODES = 63
_COUNTED_TILE = 128


def _dilated(length: int, _: Convert) -> Rule:
    """Every second key of a window on both sides."""
    window = window_of(length)
    return lambda i, j: (abs(i - j) <= window) & ((i - j) % _DILATION == 0)


def _neighbourhood(length: int, _: Convert) -> Rule:
    """The nearest 13 by 13 pixels of a square image, which lies row by row."""
    width = math.isqrt(length)
    height, half = -(-length // width), _NEIGHBOURHOOD // 2

    def near(pixel: Integers, other: Integers, size: int) -> Any:
        return abs(pixel.clip(half, max(size - 1 - half, half)) - other) <= half

    return lambda i, j: near(i // width, j // width, height) & near(i % width, j % width, width)


def _tree(length: int, convert: Convert) -> Rule:
    """A binary tree of uneven texts, level by level. Causal over a node and its ancestors."""
    shares = np.random.default_rng(0).uniform(1, 3, _TREE_NODES).cumsum()
    number = 1 + np.searchsorted(shares / shares[-1], (np.arange(length) + 0.5) / length)
    # An earlier node is an ancestor if its leaves include the first of the later node's.
    levels_below = _TREE_NODES.bit_length() - 1 - np.log2(number).astype(np.int64)
    first, end = (convert((n << levels_below).astype(np.int32)) for n in (number, number + 1))
    return lambda i, j: (j <= i) & (first[j] <= first[i]) & (first[i] < end[j])


RULES: dict[str, Callable[[int, Convert], Rule]] = {
    "dilated": _dilated,
    "tree": _tree,
    "neighbourhood": _neighbourhood,
}


@dataclass(frozen=True, eq=False)
class RulePattern(Pattern):
    name: str = ""

    def rule(self, convert: Convert = np.asarray) -> Rule:
        return RULES[self.name](self.q_len, convert)

    def visible_pairs(self) -> int:
        return int(self._counted.sum())

    def pairs_by_tile(self, size: int) -> Integers:
        return self._counted if size == _COUNTED_TILE else self._count(size)

    @cached_property
    def _counted(self) -> Integers:
        return self._count(_COUNTED_TILE)

    def _count(self, size: int) -> Integers:
        rule, tokens = self.rule(), np.arange(self.q_len, dtype=np.int32)
        starts = tokens[::size]
        # Only the tree reaches far, and it only backwards.
        reach = max(window_of(self.q_len), _NEIGHBOURHOOD * math.isqrt(self.q_len))
        by_key = np.zeros(self.q_len, np.int64)
        tiles = []
        for top in starts:
            keys = slice(0 if self.name == "tree" else max(top - reach, 0), top + size + reach)
            by_key[:] = 0
            by_key[keys] = rule(tokens[top : top + size, None], tokens[keys]).sum(0)
            tiles.append(np.add.reduceat(by_key, starts))
        return np.stack(tiles)
