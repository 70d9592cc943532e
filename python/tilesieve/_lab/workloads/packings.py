"""How documents fill a sequence: the built-in packings."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import accumulate, cycle, pairwise
from typing import Any

MAX_LENGTH = 1 << 24
BUILT_IN_COUNT = 5
DEFAULT_PACKING = 2


@dataclass(frozen=True)
class Packing:
    """For each document: its tokens, how many are its prefix, and whether `qk_sparse` drops it."""

    name: str
    lengths: tuple[int, ...]
    prefixes: tuple[int, ...]
    dropped: tuple[bool, ...]

    @property
    def total(self) -> int:
        return sum(self.lengths)


@cache
def _documents() -> Any:
    return json.loads(resources.files(__package__).joinpath("documents.json").read_text())


def built_in_packing(length: int, number: int = DEFAULT_PACKING) -> Packing:
    """A packing drawn for 8K, 32K or 128K tokens; for other lengths the next one, scaled."""
    if not 0 <= number < BUILT_IN_COUNT:
        raise ValueError(f"packing is {number}; the built-in ones are 0 to {BUILT_IN_COUNT - 1}")
    drawn_for = sorted(map(int, _documents()["packings"]))
    source = next((size for size in drawn_for if size >= length), drawn_for[-1])
    drawn = _documents()["packings"][str(source)][number]
    ends = [end * length // source for end in accumulate(drawn["lengths"], initial=0)]
    documents = [
        (end - start, min(prefix * length // source, end - start), bool(dropped))
        for (start, end), prefix, dropped in zip(
            pairwise(ends), drawn["prefixes"], drawn["dropped"], strict=True
        )
        if end > start
    ]
    return Packing(str(number), *zip(*documents, strict=True))


def short_document_lengths(length: int) -> tuple[int, ...]:
    """Documents of about 300 tokens, the last one cut to fit."""
    drawn = _documents()["short"]
    lengths = []
    for size in cycle(drawn.get(str(length), drawn["131072"])):
        if length == 0:
            break
        lengths.append(min(size, length))
        length -= lengths[-1]
    return tuple(lengths)
