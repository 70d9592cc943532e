"""What `tilesieve bench --case` keeps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

_Case = TypeVar("_Case")


def named_by(
    words: Sequence[str], cases: Collection[_Case], name_of: Callable[[_Case], str]
) -> list[_Case]:
    """The cases whose name holds one of the words; all, if there are no words."""
    names = dict.fromkeys(map(name_of, cases))
    for word in words:
        if not any(word in name for name in names):
            raise ValueError(f"--case is {word!r}, which is in none of {', '.join(names)}")
    return [case for case in cases if not words or any(word in name_of(case) for word in words)]
