"""A log's counts, gathered by kernel. Where a log is unclear, the larger count stands."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilesieve._lab.nsight import metrics
from tilesieve._lab.tables import readings, simplified

UNNAMED = "(unnamed kernel)"
EXCESS_COLUMN = "L1 Wavefronts Shared Excessive"

_NOT_COLLECTED = {"na", "nan", "none"}
_MATRIX_FORMS = {"load": "ldmatrix", "store": "stmatrix"}
_ADVICE = re.compile(
    r"shared (load|store) requests\.\s*This results in (\d(?:[\d,.]*\d)?) bank conflicts"
)


class Kernel(NamedTuple):
    """A kernel's conflicts, summed over its launches."""

    name: str
    launches: int
    conflicts: dict[str, int]  # by kind
    total: int | None  # None if the log has no count
    gap: str  # why the total may be too low, or nothing


def count(text: str, where: str) -> float:
    # Nsight never prints three decimals, so 7,000 and 7.000 are both seven thousand.
    values = readings(text).values()
    if not values or max(values) < 0:
        raise ValueError(f"{where} is {text[:40]!r}; expected a count")
    return max(values)


class _Counter(NamedTuple):
    kind: str
    name: str


@dataclass
class Launches:
    """One launch, or several that Nsight has averaged."""

    name: str
    count: int = 1
    capability: str = ""  # the chip's, such as 9.0, if the log tells
    is_identified: bool = True  # otherwise a counter's second value belongs to the next launch
    # A counter that comes again starts another measurement, as in a note on before and after.
    measurements: list[dict[_Counter, float]] = field(default_factory=list)
    unsummed: set[str] = field(default_factory=set)  # kinds with an average, a rate or the like

    def _add(self, counter: _Counter, value: float) -> None:
        if not self.measurements or counter in self.measurements[-1]:
            self.measurements.append({})
        self.measurements[-1][counter] = value * self.count

    def add_metric(self, name: str, value: str, where: str) -> None:
        metric = metrics.parse(name)
        if metric is None or simplified(value) in _NOT_COLLECTED:
            return
        if metric.rollup in ("sum", None):
            self._add(_Counter(metric.kind, metric.name), count(value, f"{where}: {name}"))
        elif re.search("[1-9]", value):
            self.unsummed.add(metric.kind)

    def add_advice(self, text: str, where: str) -> None:
        for kind, value in _ADVICE.findall(" ".join(text.split())):
            self._add(_Counter(kind, "advice"), count(value, where))

    def add_instructions(self, rows: Iterable[tuple[str, str, str]]) -> None:
        """The source page: each instruction's SASS, its excess wavefronts, and where it stands."""
        sums = dict.fromkeys(_MATRIX_FORMS, 0.0)
        for sass, excess, where in rows:
            kinds = metrics.kinds_of_instruction(sass)
            if kinds or re.search("[1-9]", excess):
                for kind in kinds or (metrics.OTHER,):
                    sums[kind] = sums.get(kind, 0) + count(excess, f"{where}: {EXCESS_COLUMN}")
        for kind, value in sums.items():
            self._add(_Counter(kind, "source"), value)

    def _total(self, conflicts: Mapping[str, int]) -> int:
        parts = Counter(conflicts)
        whole = parts.pop(metrics.ALL, 0)
        for plain, matrix in _MATRIX_FORMS.items():
            # Only Hopper's counters of loads and stores are known to include the matrix forms.
            if self.capability in ("", "9.0") and parts[plain] >= parts[matrix]:
                del parts[matrix]
        return max(whole, parts.total())

    def kernels(self) -> Iterator[Kernel]:
        if not self.measurements:
            yield Kernel(self.name, self.count, {}, None, "a launch has no count")
        for number, found in enumerate(self.measurements):
            name = self.name
            if self.is_identified and number:
                if found.items() <= self.measurements[number - 1].items():
                    continue  # two sections show the same counter
                name += f" [measurement {number + 1}]"
            conflicts: dict[str, int] = {}
            for counter, value in found.items():
                conflicts[counter.kind] = max(conflicts.get(counter.kind, 0), round(value))
            summed = {counter.kind for each in self.measurements for counter in each}
            lacking = [] if metrics.ALL in summed else sorted(self.unsummed - summed)
            gap = f"the log lacks the .sum of {', '.join(lacking)}" if lacking else ""
            yield Kernel(name, self.count, conflicts, self._total(conflicts), gap)


def by_kernel(launches: Iterable[Launches]) -> list[Kernel]:
    groups: dict[str, list[Kernel]] = {}
    for kernel in (kernel for each in launches for kernel in each.kernels()):
        groups.setdefault(kernel.name, []).append(kernel)
    kernels = []
    for name, parts in groups.items():
        conflicts: Counter[str] = Counter()
        for part in parts:
            conflicts.update(part.conflicts)
        totals = [part.total for part in parts if part.total is not None]
        kernels.append(
            Kernel(
                name,
                sum(part.launches for part in parts),
                dict(sorted(conflicts.items())),
                sum(totals) if totals else None,
                next((part.gap for part in parts if part.gap), ""),
            )
        )
    return kernels
