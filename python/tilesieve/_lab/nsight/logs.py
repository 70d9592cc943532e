"""Reads bank conflicts from Nsight Compute's output: text or CSV; details, raw or source page."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilesieve._lab.files import read_bytes, read_text
from tilesieve._lab.nsight import metrics
from tilesieve._lab.tables import Row, has_columns, parse_table, readings, simplified

_UNNAMED = "(unnamed kernel)"
_NAME_COLUMNS = ("Kernel Name", "Demangled Name", "Function Name")
_EXCESS_COLUMN = "L1 Wavefronts Shared Excessive"
_NOT_COLLECTED = {"na", "nan", "none"}

_METRIC_NAME = re.compile(r"\w+_bank_conflicts_[\w.]+(?: ?\[[^\]]*\])?", re.IGNORECASE)
_LAUNCH_HEADING = re.compile(
    r"(?P<name>\S.*?)(?:\s+\([\d,\s]+\)x\([\d,\s]+\)|,\s+\d{4}-\w+-\d+\s+[\d:]+)?"
    r",\s+(?:Context\s+\d+|Device\s+\d+,\s+CC)"
)
_NAME_LINE = re.compile(r'"?(?:Kernel|Function) Name"?[\s,;|]+(?P<name>.*)', re.IGNORECASE)
_ADVICE = re.compile(
    r"shared (load|store) requests\.\s*This results in (\d(?:[\d,.]*\d)?) bank conflicts"
)


class Kernel(NamedTuple):
    """A kernel's conflicts, summed over its launches. load and store include their matrix forms."""

    name: str
    launches: int
    conflicts: dict[str, int]

    @property
    def total(self) -> int | None:
        """None if the log has no count for this kernel."""
        counts = self.conflicts
        if not counts:
            return None
        parts = [
            counts.get("load", counts.get("ldmatrix", 0)),
            counts.get("store", counts.get("stmatrix", 0)),
            counts.get("cp.async", 0),
            counts.get("atomic", 0),
        ]
        return counts.get(metrics.ALL, sum(parts))


def _count(text: str, where: str) -> float:
    # Nsight never prints three decimals, so 7,000 and 7.000 are both seven thousand.
    values = readings(text).values()
    if not values or max(values) < 0:
        raise ValueError(f"{where} is {text[:40]!r}; expected a count")
    return max(values)


@dataclass
class _Launches:
    """One launch, or several that Nsight has averaged."""

    name: str
    count: int = 1
    found: dict[tuple[str, int], float] = field(default_factory=dict)  # by kind and source

    def add_metric(self, name: str, value: str, where: str) -> None:
        metric = metrics.parse(name)
        if metric and metric.rollup in ("sum", None) and simplified(value) not in _NOT_COLLECTED:
            self.found[metric.kind, metric.source] = _count(value, f"{where}: {name}") * self.count

    def add_advice(self, text: str, where: str) -> None:
        for kind, value in _ADVICE.findall(" ".join(text.split())):
            self.found[kind, metrics.ADVICE] = _count(value, where) * self.count

    def add_instruction(self, sass: str, excess: str, where: str) -> None:
        for kind in metrics.kinds_of_instruction(sass):
            key = (kind, metrics.SOURCE_PAGE)
            self.found[key] = self.found.get(key, 0) + _count(excess, f"{where}: {_EXCESS_COLUMN}")

    def conflicts(self) -> dict[str, int]:
        most_trusted_last = sorted(self.found.items(), key=lambda item: -item[0][1])
        return {kind: round(value) for (kind, _), value in most_trusted_last}


def _invocations(row: Row) -> int:
    if not row.has("Invocations"):
        return 1
    return round(_count(row.text("Invocations"), f"{row.where}: Invocations"))


def _long_table(rows: Sequence[Row], name_column: str) -> list[_Launches]:
    """A row for each metric of each launch."""
    launches: dict[tuple[str, ...], _Launches] = {}
    for row in rows:
        name = row.text(name_column) or _UNNAMED
        if not (row.text("Metric Name") or row.text("Rule Description")):
            continue
        key = (name, *map(row.text, ("Process ID", "ID", "Block Size", "Grid Size")))
        launch = launches.setdefault(key, _Launches(name, _invocations(row)))
        value = row.text("Metric Value") or row.text("Average")
        launch.add_metric(row.text("Metric Name"), value, row.where)
        launch.add_advice(row.text("Rule Description"), row.where)
    return list(launches.values())


def _wide_table(rows: Sequence[Row], name_column: str, columns: Sequence[str]) -> list[_Launches]:
    """A row for each launch, under a row of units."""
    launches = []
    for row in rows:
        if row.text(name_column):
            launches.append(_Launches(row.text(name_column)))
            for column in columns:
                launches[-1].add_metric(column, row.text(column), row.where)
    return launches


def _table(lines: Sequence[str], path: Path) -> list[_Launches] | None:
    """The details or raw page as CSV, after whatever else the profiled program printed."""
    for start, line in enumerate(lines):
        if "name" not in line.casefold():
            continue
        for name in (column for column in _NAME_COLUMNS if has_columns(line, [column])):
            text = "\n".join(lines[start:])
            if has_columns(line, [name, "Metric Name"]):
                optional = ["Process ID", "ID", "Block Size", "Grid Size", "Invocations"]
                optional += ["Metric Value", "Average", "Rule Description"]
                rows = parse_table(text, path, [name, "Metric Name"], optional, skipped=start)
                return _long_table(rows, name)
            if columns := [found for found in _METRIC_NAME.findall(line) if metrics.parse(found)]:
                rows = parse_table(text, path, [name, *columns], skipped=start)
                return _wide_table(rows, name, columns)
    return None


def _ruled_rows(rule: str, lines: Sequence[str], first: int) -> Iterator[tuple[int, list[str]]]:
    """The rows of a text table with `rule`'s columns. A blank first cell continues a row."""
    spans = [match.span() for match in re.finditer("-+", rule)]
    rows: list[tuple[int, list[str]]] = []
    for number, line in enumerate(lines, first + 1):
        cells = [line[begin:end] for begin, end in spans]
        if cells[0].strip() or not rows:
            rows.append((number, cells))
        else:
            rows[-1][1][:] = map(str.__add__, rows[-1][1], cells)
    return ((number, [cell.strip() for cell in cells]) for number, cells in rows)


def _source_text(lines: Sequence[str], start: int, end: int, path: Path) -> _Launches:
    rule = next(line for line in lines[start:end] if line.lstrip().startswith("--"))
    rows = _ruled_rows(rule, lines[start:end], start)
    launch = _Launches(next(rows)[1][1])
    wanted = None
    for number, cells in rows:
        headings = [simplified(cell) for cell in cells]
        if simplified(_EXCESS_COLUMN) in headings and "source" in headings:
            wanted = headings.index("source"), headings.index(simplified(_EXCESS_COLUMN))
        elif wanted:
            launch.add_instruction(cells[wanted[0]], cells[wanted[1]], f"{path}, line {number}")
    return launch


def _source_page(lines: Sequence[str], path: Path) -> list[_Launches] | None:
    """For each launch, its name and then a table of its instructions."""
    starts = [i for i, line in enumerate(lines) if _NAME_LINE.match(line.strip())]
    columns = ["Source", _EXCESS_COLUMN]
    launches = []
    for start, end in itertools.pairwise([*(starts or [0]), len(lines)]):
        text = "\n".join(lines[start:end])
        if has_columns(text, columns):
            launches.append(_Launches(_name_in(lines[start]) or _UNNAMED))
            for row in parse_table(text, path, columns, skipped=start):
                launches[-1].add_instruction(
                    row.text("Source"), row.text(_EXCESS_COLUMN), row.where
                )
        elif starts and re.search(r"^\s*-+ -+ .*\n\s*Address\s+Source", text, re.MULTILINE):
            launches.append(_source_text(lines, start, end, path))
    return launches or None


def _name_in(line: str) -> str | None:
    match = _NAME_LINE.match(line.strip()) or _LAUNCH_HEADING.match(line.strip())
    return " ".join(match["name"].strip('",;| \t').split()) if match else None


def _text_page(lines: Sequence[str], path: Path) -> list[_Launches]:
    """A heading for each launch, then a line for each metric. An excerpt may lack the heading."""
    starts = [i for i, line in enumerate(lines) if _name_in(line)]
    launches = []
    for start, end in itertools.pairwise([0, *starts, len(lines)]):
        name = _name_in(lines[start]) if start < end else None
        averaged = re.search(r"Invocations\s+(\d+)", lines[start]) if name else None
        launch = _Launches(name or _UNNAMED, int(averaged[1]) if averaged else 1)
        seen: set[str] = set()
        for number, line in enumerate(lines[start:end], start + 1):
            metric = _METRIC_NAME.match(line.lstrip('"| \t'))
            if not metric:
                continue
            if name is None and metric[0] in seen:  # the next launch of an excerpt
                launches.append(launch)
                launch, seen = _Launches(_UNNAMED), set()
            seen.add(metric[0])
            value = re.sub(r"^\W*(?:inst\w*|cycles?)\b", "", metric.string[metric.end() :])
            value = value.strip('",;|=: \t')
            if averaged or re.search(r"\d\s\s+\d", value):  # minimum, maximum, average
                value = value.rpartition(" ")[2].rpartition("\t")[2]
            launch.add_metric(metric[0], value, f"{path}, line {number}")
        launch.add_advice(" ".join(lines[start:end]), f"{path}, line {start + 1}")
        if name or launch.found:
            launches.append(launch)
    return launches


def parse(text: str, path: Path) -> list[Kernel]:
    lines = re.sub(r"\x1b\[[\d;]*m", "", text).split("\n")
    launches = _table(lines, path) or _source_page(lines, path) or _text_page(lines, path)
    if not any(launch.found for launch in launches):
        errors = [line for line in lines if line.startswith("==ERROR==")]
        raise ValueError(
            f"{path} holds no count of shared-memory bank conflicts"
            + (f" (it says: {errors[0]})" if errors else "")
            + ". Export them with `ncu --set full --page raw`, or ask for "
            "`--metrics l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum` and the like."
        )
    counts: Counter[str] = Counter()
    conflicts: dict[str, Counter[str]] = {}
    for launch in launches:
        counts[launch.name] += launch.count
        conflicts.setdefault(launch.name, Counter()).update(launch.conflicts())
    return [Kernel(name, n, dict(sorted(conflicts[name].items()))) for name, n in counts.items()]


def read(path: Path) -> list[Kernel]:
    if path.is_file() and read_bytes(path).startswith(b"NVR\0"):
        raise ValueError(
            f"{path} is Nsight's own binary report. Export it first: ncu --import FILE --page raw"
        )
    return parse(read_text(path), path)
