"""Checks the types of plain arguments. The library checks their values."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

Window = Sequence[int | None]

_INT64_MAX = 2**63 - 1


def flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a name, given as a string, got {value!r}")
    return value


def integer(value: Any, name: str) -> int:
    """`value`, saturated to int64."""
    try:
        if not isinstance(value, bool):
            return max(-_INT64_MAX, min(operator.index(value), _INT64_MAX))
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, got {value!r}")


def optional_number(value: Any, name: str) -> float | None:
    return None if value is None else number(value, name, "a number or None")


def number(value: Any, name: str, accepted: str = "a number") -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {accepted}, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got an integer past float's range") from None


def share(value: Any, name: str) -> float:
    number = optional_number(value, name) or 0.0
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")
    return number


def window_sides(value: Any, name: str, *, one_for_both: bool = False) -> tuple[Any, Any]:
    """(left, right), each an int or None. With `one_for_both`, `w` stands for `(w, w)`."""
    if value is None:
        return None, None
    if one_for_both and isinstance(value, numbers.Integral):
        value = (value, value)
    if not isinstance(value, tuple | list):
        accepted = "an integer or a pair" if one_for_both else "a pair"
        raise TypeError(f"{name} must be {accepted} (left, right), or None, got {value!r}")
    if len(value) != 2:
        raise ValueError(f"{name} must be a pair (left, right), got {value!r}")
    left, right = value
    return (
        None if left is None else integer(left, f"{name}'s left side"),
        None if right is None else integer(right, f"{name}'s right side"),
    )
