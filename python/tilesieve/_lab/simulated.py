"""The kernels that the simulator can check, and what it finds in them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from tilesieve import _native

_Result = TypeVar("_Result")
_MAX_WORKERS = 8


class Case(NamedTuple):
    """One variant of a kernel on one small problem."""

    variant: str
    name: str
    position: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.variant} {self.name}"


class Finding(NamedTuple):
    hazard: str
    report: str
    seed: int


class BankLine(NamedTuple):
    """What the instructions of one source line cost, summed over warps."""

    kernel: str
    file: str
    line: int
    instruction: str
    instructions: int
    wavefronts: int
    conflicts: int


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.rstrip("/") + "/*")


def _require_matches(patterns: Sequence[str], names: Iterable[str], what: str) -> None:
    known = list(dict.fromkeys(names))
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in known):
            # All variants would fill a screen, so they show only for the kernel that was named.
            kernel = pattern.partition("/")[0] + "/"
            shown = [name for name in known if name.startswith(kernel)] or dict.fromkeys(
                name.partition("/")[0] for name in known
            )
            raise ValueError(f"no {what} matches {pattern!r}; there are {', '.join(shown)}")


def select(kernels: Sequence[str], cases: Sequence[str], *, every_variant: bool) -> list[Case]:
    """The cases that match. Unless all are asked for, variants that synchronise alike run once."""
    variants = list(_native.library().simulated_variants())
    _require_matches(kernels, (str(name) for name, _, _ in variants), "kernel")
    chosen: set[int] = set()
    for pattern in kernels or ["*"]:
        named = [i for i, (name, _, _) in enumerate(variants) if _matches(str(name), pattern)]
        exact = [i for i in named if variants[i][0] == pattern]  # as a replay names it
        distinct = [i for i in named if variants[i][1]]
        chosen.update(named if every_variant else exact or distinct or named)
    found = [
        Case(str(variants[i][0]), str(name), (i, j))
        for i in sorted(chosen)
        for j, name in enumerate(variants[i][2])
    ]
    _require_matches(cases, (case.name for case in found), "case")
    return [case for case in found if any(_matches(case.name, p) for p in cases or ["*"])]


def check(case: Case, first_seed: int, schedules: int) -> Finding | None:
    for hazard, report, seed in _native.library().simulated_check(
        *case.position, first_seed, schedules
    ):
        return Finding(str(hazard), str(report), seed)
    return None


def _bank_lines(rows: Any) -> list[BankLine]:
    return [
        BankLine(str(kernel), str(file), line, str(instruction), *counts)
        for kernel, file, line, instruction, *counts in rows
    ]


def banks(case: Case) -> list[BankLine]:
    return _bank_lines(_native.library().simulated_banks(*case.position))


def banks_of(work: Callable[[], None]) -> list[BankLine]:
    """The cost of whatever `work` runs with backend="sim"."""
    return _bank_lines(_native.library().simulated_banks_of(work))


def merged(lines: Iterable[BankLine]) -> list[BankLine]:
    """One entry for each line and instruction."""
    totals: dict[tuple[str, str, int, str], list[int]] = {}
    for line in lines:
        earlier = totals.get(line[:4], [0, 0, 0])
        totals[line[:4]] = [a + b for a, b in zip(earlier, line[4:], strict=True)]
    return [BankLine(*place, *counts) for place, counts in sorted(totals.items())]


def run_all(
    cases: Sequence[Case], run: Callable[[Case], _Result], announce: Callable[[str], None]
) -> Iterator[tuple[Case, _Result]]:
    """Yield each case's result in order, working on as many at once as there are cores."""
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_WORKERS))
    try:
        for case, future in [(case, pool.submit(run, case)) for case in cases]:
            announce(str(case))
            yield case, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
