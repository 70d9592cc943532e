"""Reads what a mask function of Transformers means, by calling it on symbols.

The library describes a mask as a function of (batch, head, row, key). The usual ones only compare
the row with the key, so the result of such a call is a window, documents and chunks. Any other
operation is missing from the symbols, and so cannot be misread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_ROW, _KEY, _BATCH, _HEAD = "row", "key", "batch", "head"


class Rule:
    """Row p sees key j if `p - left <= j <= p + right`, and they share `documents` and a chunk.

    `chunks` is their size, and the left padding [batch] that they start after.
    """

    device = None  # with `to`, what the library's `and_masks` asks of a result

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        documents: tuple[Any, ...] = (),
        chunks: tuple[int, Any] | None = None,
        table: Any = None,
    ) -> None:
        self.left, self.right, self.documents, self.chunks = left, right, documents, chunks
        self.table = table  # in which p and j were looked up, such as `position_ids`

    def to(self, device: object) -> Rule:
        return self

    def __and__(self, other: Rule) -> Rule:
        _require(self.chunks is None or other.chunks is None)
        _require(self.table is None or other.table is None or self.table is other.table)
        return Rule(
            _nearer(self.left, other.left),
            _nearer(self.right, other.right),
            self.documents + other.documents,
            other.chunks if self.chunks is None else self.chunks,
            other.table if self.table is None else self.table,
        )


def read_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """None for a function that no `Rule` expresses."""
    try:
        with _Lookups():
            rule = mask_function(_Index(_BATCH), _Index(_HEAD), _Index(_ROW), _Index(_KEY))
    except (AttributeError, TypeError):
        return None
    if not isinstance(rule, Rule) or (rule.chunks is not None and rule.right != 0):
        return None
    if rule.table is None:
        return rule
    # Positions differ as indices do, within the documents that the library has found in them.
    return rule if len(rule.documents) == 1 and rule.documents[0] is not rule.table else None


def _nearer(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _require(understood: bool) -> None:
    if not understood:
        raise TypeError("this mask function is neither a window nor documents")


class _Symbol:
    """Python would answer these for any object, and wrongly."""

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    def __eq__(self, other: object) -> Any:
        raise TypeError("a symbol has no value")


class _Index(_Symbol):
    """The index along `axis`, or the entry of `table` there, less `lag`."""

    def __init__(self, axis: str, lag: int = 0, table: Any = None) -> None:
        self.axis, self.lag, self.table = axis, lag, table

    def is_plain(self, axis: str) -> bool:
        return self.axis == axis and self.lag == 0 and self.table is None

    def faces(self, other: Any, axis: str) -> bool:
        """Whether this is `axis` without a lag, and `other` the same thing for the other side."""
        if not isinstance(other, _Index) or self.table is not other.table or self.lag != 0:
            return False
        return self.axis == axis and other.axis == (_ROW if axis == _KEY else _KEY)

    def new_ones(self, shape: object, dtype: object) -> Rule:
        return Rule()

    def __sub__(self, other: Any) -> _Symbol:
        if isinstance(other, int):
            return _Index(self.axis, self.lag + other, self.table)
        if isinstance(other, _PerEntry):
            return _Chunk(self, other.values)
        _require(self.faces(other, _ROW) and other.lag == 0)
        return _Offset(self.table)

    def __le__(self, other: Any) -> Rule:
        _require(self.faces(other, _KEY) and other.lag == 0)
        return Rule(right=0, table=self.table)

    def __gt__(self, other: Any) -> Rule:
        _require(self.faces(other, _KEY) and other.lag > 0)
        return Rule(left=other.lag - 1, table=self.table)

    def __ge__(self, other: Any) -> Rule:
        _require(self.lag == 0 and isinstance(other, int) and other == 0)
        return Rule(table=self.table)

    def __eq__(self, other: Any) -> Any:
        _require(self.faces(other, _ROW) and other.lag == 0 and self.table is not None)
        return Rule(documents=(self.table,))


class _Lookups(torch.overrides.TorchFunctionMode):
    """Of all that tensors can do, permits `table[batch]` and `table[batch, row or key]`."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> _Symbol:
        _require(function == torch.Tensor.__getitem__)
        table, index = args
        if isinstance(index, _Index):
            _require(index.is_plain(_BATCH))
            return _PerEntry(table)
        _require(isinstance(index, tuple) and len(index) == 2)
        _require(isinstance(index[0], _Index) and isinstance(index[1], _Index))
        _require(index[0].is_plain(_BATCH) and index[1].is_plain(index[1].axis))
        return _Index(index[1].axis, 0, table)


class _PerEntry(_Symbol):
    def __init__(self, values: Any) -> None:
        self.values = values


class _Chunk(_Symbol):
    """`(index - padding[batch]) // size`."""

    def __init__(self, index: _Index, padding: Any, size: int = 1) -> None:
        self.index, self.padding, self.size = index, padding, size

    def __floordiv__(self, size: Any) -> _Chunk:
        _require(isinstance(size, int) and size > 0)
        return _Chunk(self.index, self.padding, self.size * size)

    def __eq__(self, other: Any) -> Any:
        _require(isinstance(other, _Chunk) and self.index.faces(other.index, _KEY))
        _require(other.index.lag == 0 and self.padding is other.padding and self.size == other.size)
        return Rule(chunks=(self.size, self.padding), table=self.index.table)


class _Offset(_Symbol):
    """The row less the key."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __abs__(self) -> _Distance:
        return _Distance(self.table)


class _Distance(_Offset):
    def __le__(self, reach: Any) -> Rule:
        _require(isinstance(reach, int) and reach >= 0)
        return Rule(reach, reach, table=self.table)
