"""The 13 benchmark masks in FlashMask's form, and exact counts of the pairs that they show.

Row i is a query and column j a key. Nothing here builds a dense matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesieve._lab.tables import simplified
from tilesieve._lab.workloads.packings import Packing, short_document_lengths

Integers = NDArray[np.int64]
Rule = Callable[[Any, Any], Any]  # whether rows see keys
Convert = Callable[[NDArray[Any]], Any]  # takes a rule's tables to the framework of its indices
GLOBAL_TOKENS = 16


def window_of(length: int) -> int:
    return max(length // 16, 1)


def is_visible(causal: bool, bounds: Sequence[Any], row: Any, key: Any, shift: int = 0) -> Any:
    """What a key's index values say of each pair, in any framework that has the operators."""
    if len(bounds) == 4:
        return ((row < bounds[0]) | (row >= bounds[1])) & ((row < bounds[2]) | (row >= bounds[3]))
    if not causal:
        return (row < bounds[0]) & (row >= bounds[1]) if bounds else (row >= 0) & (key >= 0)
    past = key <= (row + shift if shift else row)
    if len(bounds) == 2:
        return past & ((row < bounds[0]) | (row >= bounds[1]))
    return past & (row < bounds[0]) if bounds else past


@dataclass(frozen=True, eq=False)
class Pattern:
    """One mask for all batch entries and heads."""

    q_len: int
    kv_len: int
    causal: bool
    indices: NDArray[np.int32] | None = None  # [kv_len, 1 | 2 | 4]

    @property
    def columns(self) -> list[NDArray[np.int32]]:
        return [] if self.indices is None else [column.copy() for column in self.indices.T]

    def rule(self, convert: Convert = np.asarray) -> Rule:
        causal, shift = self.causal, self.kv_len - self.q_len
        columns = [convert(column) for column in self.columns]
        return lambda row, key: is_visible(causal, [c[key] for c in columns], row, key, shift)

    def visible(self, rows: Integers) -> NDArray[np.bool_]:
        """[rows, kv_len]"""
        return np.asarray(self.rule()(rows[:, None], np.arange(self.kv_len)))

    def _visible_runs(self) -> tuple[Integers, Integers]:
        """Begins and ends, [3, kv_len], of the disjoint runs of rows that see each key."""
        top, bottom = np.zeros(self.kv_len, np.int64), np.full(self.kv_len, self.q_len)
        bounds: list[Any] = self.columns
        if len(bounds) == 2 and not self.causal:
            bounds = [bounds[0], bottom, top, bounds[1]]
        hidden = np.stack([*bounds, *[bottom] * (4 - len(bounds))]).clip(0, self.q_len)
        hidden = np.where(hidden[0] <= hidden[2], hidden, hidden[[2, 3, 0, 1]])
        if self.causal:
            top = (np.arange(self.kv_len) + self.q_len - self.kv_len).clip(0)
        after_upper = np.maximum(top, hidden[:2].max(axis=0))
        begins = np.stack([top, after_upper, np.maximum(after_upper, hidden[2:].max(axis=0))])
        return begins, np.maximum(begins, [hidden[0], hidden[2], bottom])

    def visible_pairs(self) -> int:
        begins, ends = self._visible_runs()
        return int((ends - begins).sum())

    def pairs_by_tile(self, size: int) -> Integers:
        """The visible pairs of each square tile: [row tiles, key tiles]."""
        shape = (self.q_len // size + 1, -(-self.kv_len // size))
        key_tile = np.arange(self.kv_len) // size

        def rows_above(bounds: Integers) -> Integers:
            # A bound covers a part of the tile in which it lies, and all of the tiles above it.
            tile = (bounds // size * shape[1] + key_tile).ravel()
            parts = np.bincount(tile, (bounds % size).ravel(), np.prod(shape)).reshape(shape)
            lying_in = np.bincount(tile, minlength=np.prod(shape)).reshape(shape)
            return np.asarray(parts + size * (lying_in.sum(0) - lying_in.cumsum(0)), np.int64)

        begins, ends = self._visible_runs()
        return (rows_above(ends) - rows_above(begins))[: -(-self.q_len // size)]


def _ends(lengths: Sequence[int]) -> Integers:
    """For each token, where its document ends."""
    return np.cumsum(lengths, dtype=np.int64).repeat(lengths)


def _starts(lengths: Sequence[int]) -> Integers:
    return np.cumsum([0, *lengths[:-1]], dtype=np.int64).repeat(lengths)


def _pattern(causal: bool, *columns: Integers | int) -> Pattern:
    indices = np.stack(np.broadcast_arrays(*columns), axis=-1)
    length = len(indices)
    return Pattern(length, length, causal, indices.clip(0, length).astype(np.int32))


def sliding_window(length: int, window: int) -> Pattern:
    return _pattern(True, np.arange(length) + window)


def _causal_document(_: Integers, packing: Packing) -> Pattern:
    return _pattern(True, _ends(packing.lengths))


def _document(_: Integers, packing: Packing) -> Pattern:
    return _pattern(False, _ends(packing.lengths), _starts(packing.lengths))


def _share_question(key: Integers, packing: Packing) -> Pattern:
    """Document d is a question, seen by all of it, and 2 + d % 5 answers of one length."""
    lengths = np.array(packing.lengths)
    answers = 2 + np.arange(len(lengths)) % 5
    answer_length = np.repeat(lengths // (answers + 1), lengths)
    end = _ends(packing.lengths)
    later_answers = (end - 1 - key) // np.maximum(answer_length, 1)
    in_answer = later_answers < np.repeat(answers, lengths)
    return _pattern(True, end - in_answer * later_answers * answer_length)


def _global_sliding_window(key: Integers, _: Packing) -> Pattern:
    length, window = len(key), window_of(len(key))
    below_window = np.where(key < GLOBAL_TOKENS, length, key + window + 1)
    window_top = np.maximum(key - window, GLOBAL_TOKENS)
    return _pattern(False, below_window, length, GLOBAL_TOKENS, window_top)


def _causal_blockwise(key: Integers, packing: Packing) -> Pattern:
    end = _ends(packing.lengths)
    return _pattern(True, end, np.maximum(end, len(key) - packing.lengths[-1]))


def _prefix_lm_document(key: Integers, packing: Packing) -> Pattern:
    start = _starts(packing.lengths)
    in_prefix = key < start + np.repeat(packing.prefixes, packing.lengths)
    return _pattern(False, _ends(packing.lengths), np.where(in_prefix, start, key))


def _prefix_lm_causal(key: Integers, _: Packing) -> Pattern:
    return _pattern(False, len(key), key * (key >= len(key) // 2))


def _qk_sparse(key: Integers, packing: Packing) -> Pattern:
    """A dropped document does not see itself."""
    dropped = np.repeat(packing.dropped, packing.lengths)
    return _pattern(True, key, np.where(dropped, _ends(packing.lengths), key))


def _random_eviction(key: Integers, _: Packing) -> Pattern:
    """Each row of the second half evicts one key, though never before that key's own row."""
    length, count = len(key), len(key) // 2
    victims = np.random.default_rng(0).choice(length - 1, count, replace=False)
    evicted_at = np.full(length, length)
    evicted_at[victims] = np.maximum(key[length - count :], victims + 1)
    return _pattern(True, evicted_at)


def _short_documents(key: Integers, _: Packing) -> Pattern:
    return _pattern(True, _ends(short_document_lengths(len(key))))


_INTERVAL_MASKS: dict[str, Callable[[Integers, Packing], Pattern]] = {
    "sliding_window": lambda key, _: sliding_window(len(key), window_of(len(key))),
    "causal_document": _causal_document,
    "document": _document,
    "share_question": _share_question,
    "global_sliding_window": _global_sliding_window,
    "causal_blockwise": _causal_blockwise,
    "prefix_lm_document": _prefix_lm_document,
    "prefix_lm_causal": _prefix_lm_causal,
    "qk_sparse": _qk_sparse,
    "random_eviction": _random_eviction,
    "short_documents": _short_documents,
}
DENSE = ("full", "causal")
SPARSE = tuple(_INTERVAL_MASKS)
NAMES = DENSE + SPARSE
USING_A_PACKING = (
    "causal_document",
    "document",
    "share_question",
    "causal_blockwise",
    "prefix_lm_document",
    "qk_sparse",
)
# Rules that need no table, from a row, a key, the length and the window.
CLOSED_FORMS: dict[str, Callable[[Any, Any, int, int], Any]] = {
    "causal": lambda i, j, n, w: j <= i,
    "sliding_window": lambda i, j, n, w: (j <= i) & (i - j < w),
    "global_sliding_window": lambda i, j, n, w: (
        (i < GLOBAL_TOKENS) | (j < GLOBAL_TOKENS) | ((i - j <= w) & (j - i <= w))
    ),
    "prefix_lm_causal": lambda i, j, n, w: (j <= i) | (j < n // 2),
}


def known_name(spelling: str) -> str | None:
    """Our name for `causal-document`, `Causal Document Mask` and the like."""
    wanted = simplified(spelling).removesuffix("mask")
    return next((name for name in NAMES if simplified(name) == wanted), None)


def require_name(spelling: str) -> str:
    if name := known_name(spelling):
        return name
    raise ValueError(f"mask is {spelling!r}; expected one of {', '.join(NAMES)}")


def pattern_of(name: str, packing: Packing) -> Pattern:
    """The mask `name` over the tokens of `packing`."""
    if name in DENSE:
        return Pattern(packing.total, packing.total, causal=name == "causal")
    return _INTERVAL_MASKS[name](np.arange(packing.total), packing)
