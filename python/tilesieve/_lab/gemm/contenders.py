"""What the FP8 suites are made of: sizes, contenders and their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tilesieve import fp8
from tilesieve.fp8._calls import Call

CHECKED_ROWS = 32


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    experts: int = 0  # which share out the M rows


@dataclass
class Row:
    suite: str
    m: int
    n: int
    k: int
    method: str
    scaling: str
    accumulate: str
    variant: str = ""
    microseconds: float | None = None
    speed: float | None = None  # the baseline's time over this one
    error: float | None = None
    status: str = "ok"
    workspace_bytes: int | None = None
    experts: int | None = None
    weight_bytes: int | None = None  # in FP8, of the experts that have rows

    @classmethod
    def of(cls, suite: str, sizes: Sizes, method: str, scaling: str, accumulate: str) -> Row:
        return cls(suite, *sizes[:3], method, scaling, accumulate, experts=sizes.experts or None)


@dataclass
class Contender:
    row: Row
    run: Callable[[int], Any]  # with that copy of the rotated data
    error_of: Callable[[Any], float]  # given the result for copy 0
    is_baseline: bool = False  # of its accumulation mode; the fastest of several counts


def ours(
    row: Callable[[str], Row], call: Callable[[int], Call], error_of: Callable[[Any], float]
) -> Iterator[Contender]:
    """Tuned, and as it would run with an empty cache."""
    out = call(0).empty_output("bfloat16")
    with fp8.tuning():
        call(0).run_into(out)
    explanation = call(0).explain(out)

    def run(variant: str | None, copy: int) -> Any:
        return call(copy).run_into(call(copy).empty_output("bfloat16"), variant)

    for method, forced in (("tilesieve", None), ("tilesieve untuned", explanation.candidates[0])):
        result = row(method)
        result.variant = forced or explanation.variant
        result.workspace_bytes = explanation.workspace_bytes
        yield Contender(result, partial(run, forced), error_of)
