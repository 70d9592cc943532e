"""Reads what a mask function of Transformers means, by calling it on symbols.

The library describes a mask as a function of (batch, head, row, key). The usual ones only compare
the row with the key, so the result of such a call is a window and a list of documents. Any other
operation is missing from the symbols, and so cannot be misread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_ROW, _KEY, _BATCH, _HEAD = "row", "key", "batch", "head"


class Rule:
    """Row p sees key j if `p - left <= j <= p + right` and all `documents` agree at p and j."""

    device = None  # with `to`, what the library's `and_masks` asks of a result

    def __init__(
        self, left: int | None = None, right: int | None = None, documents: tuple[Any, ...] = ()
    ) -> None:
        self.left, self.right, self.documents = left, right, documents

    def to(self, device: object) -> Rule:
        return self

    def __and__(self, other: Rule) -> Rule:
        sides = _nearer(self.left, other.left), _nearer(self.right, other.right)
        return Rule(*sides, self.documents + other.documents)


def read_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """None for a function that no `Rule` expresses."""
    try:
        with _Lookups():
            rule = mask_function(_Index(_BATCH), _Index(_HEAD), _Index(_ROW), _Index(_KEY))
    except (AttributeError, TypeError):
        return None
    return rule if isinstance(rule, Rule) else None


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
    """The index along `axis`, less `lag`."""

    def __init__(self, axis: str, lag: int = 0) -> None:
        self.axis, self.lag = axis, lag

    def is_plain(self, axis: str) -> bool:
        return self.axis == axis and self.lag == 0

    def new_ones(self, shape: object, dtype: object) -> Rule:
        return Rule()

    def __sub__(self, other: Any) -> _Index | _Offset:
        if isinstance(other, int):
            return _Index(self.axis, self.lag + other)
        _require(isinstance(other, _Index) and self.is_plain(_ROW) and other.is_plain(_KEY))
        return _Offset()

    def __le__(self, other: Any) -> Rule:
        _require(isinstance(other, _Index) and self.is_plain(_KEY) and other.is_plain(_ROW))
        return Rule(right=0)

    def __gt__(self, other: Any) -> Rule:
        _require(isinstance(other, _Index) and self.is_plain(_KEY))
        _require(other.axis == _ROW and other.lag > 0)
        return Rule(left=other.lag - 1)

    def __ge__(self, other: Any) -> Rule:
        _require(self.lag == 0 and isinstance(other, int) and other == 0)
        return Rule()


class _Lookups(torch.overrides.TorchFunctionMode):
    """Of all that tensors can do, permits `ids[batch, row]` and `ids[batch, key]`."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> _Document:
        _require(function == torch.Tensor.__getitem__ and isinstance(args[1], tuple))
        ids, index = args
        _require(len(index) == 2 and isinstance(index[0], _Index) and isinstance(index[1], _Index))
        _require(index[0].is_plain(_BATCH) and index[1].lag == 0)
        return _Document(ids, index[1].axis)


class _Offset(_Symbol):
    """The row less the key."""

    def __abs__(self) -> _Distance:
        return _Distance()


class _Distance(_Symbol):
    def __le__(self, reach: Any) -> Rule:
        _require(isinstance(reach, int) and reach >= 0)
        return Rule(reach, reach)


class _Document(_Symbol):
    def __init__(self, ids: Any, axis: str) -> None:
        self.ids, self.axis = ids, axis

    def __eq__(self, other: Any) -> Any:
        _require(isinstance(other, _Document) and self.ids is other.ids)
        _require(self.axis == _ROW and other.axis == _KEY)
        return Rule(documents=(self.ids,))
