"""Reads bank conflicts from Nsight Compute's output: text or CSV; details, raw or source page.

One file may hold several. Each table's reader blanks the lines that it took, and the reader of
text gets all others, so no line with a counter goes unread.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilesieve._lab.files import read_bytes, read_text
from tilesieve._lab.nsight import metrics
from tilesieve._lab.nsight.counts import EXCESS_COLUMN, UNNAMED, Kernel, Launches, by_kernel, count
from tilesieve._lab.tables import Row, has_columns, parse_whole_table, readings, simplified

_NAME = ("Kernel Name", "Demangled Name", "Function Name")
_IDENTITY = ("Process ID", "ID", "Block Size", "Grid Size")

_METRIC_NAME = re.compile(r"\b[a-z]\w+_bank_conflicts_\w+(?:\.\w+)*(?: ?\[[a-z%/]*\])?", re.I)
_UNIT = re.compile(r"\b(?:inst\w*|cycles?|conflicts?)\b")
_CELL_BREAK = re.compile(r'\s\s+|[\t|;"*`=:()]|<[^>]*>|,\s|^,|,$|-+>|\u2192')
_NOT_A_COUNT = re.compile(r"--metrics\b|\bregex:|\\\s*$")  # a command line
_LISTED = re.compile(r"\W*(?:Counter|Ratio|Throughput)\b")  # by `--query-metrics`
_LAUNCH_HEADING = re.compile(
    r"(?P<name>\S.*?)(?:\s+\([\d,\s]+\)x\([\d,\s]+\)|,\s+\d{4}-\w+-\d+\s+[\d:]+)?"
    r",\s+(?:Context\s+\d+|Device\s+\d+,\s+CC)"
)
_NAME_LINE = re.compile(r'"?(?:Kernel|Function) Name"?[\s,;|]+(?P<name>.*)', re.IGNORECASE)


def _invocations(row: Row) -> int:
    if not row.has("Invocations"):
        return 1
    return round(count(row.text("Invocations"), f"{row.where}: Invocations"))


def _long_table(rows: Sequence[Row]) -> list[Launches]:
    """A row for each metric of each launch."""
    launches: dict[tuple[str, ...], Launches] = {}
    for row in rows:
        name = row.text(_NAME[0]) or UNNAMED
        launch = launches.setdefault(
            (name, *map(row.text, _IDENTITY)),
            Launches(name, _invocations(row), row.text("CC"), is_identified=row.has("ID")),
        )
        value = row.text("Metric Value") or row.text("Average")
        launch.add_metric(row.text("Metric Name"), value.strip("*`"), row.where)
        launch.add_advice(row.text("Rule Description"), row.where)
    return list(launches.values())


def _wide_table(rows: Sequence[Row], columns: Sequence[str]) -> list[Launches]:
    """A row for each launch."""
    launches = []
    for row in rows:
        launches.append(Launches(row.text(_NAME[0]) or UNNAMED, 1, row.text("CC")))
        for column in columns:
            launches[-1].add_metric(column, row.text(column).strip("*`"), row.where)
    return launches


def _counter_columns(line: str) -> list[str]:
    return [name for name in _METRIC_NAME.findall(line) if metrics.parse(name)]


def _is_table_header(line: str) -> bool:
    if "name" not in line.casefold() or not has_columns(line, [_NAME]):
        return False
    return has_columns(line, [_NAME, "Metric Name"]) or bool(_counter_columns(line))


def _is_launch(row: Row, columns: Sequence[str]) -> bool:
    """The row of units is not, nor is a line of the program's output."""
    cells = [row.text(column) for column in columns]
    return any(map(readings, cells)) or (row.has(_NAME[0]) and (row.has("ID") or any(cells)))


def _is_metric_or_advice(row: Row) -> bool:
    return row.has("Metric Name") or row.has("Rule Description")


def _take_tables(lines: list[str], path: Path) -> list[Launches]:
    """The details or raw page as CSV, among whatever else the profiled program printed."""
    headers = [i for i, line in enumerate(lines) if _is_table_header(line)]
    launches = []
    for start, limit in itertools.pairwise([*headers, len(lines)]):
        end = next((i for i in range(start + 1, limit) if _name_in(lines[i])), limit)
        text = "\n".join(lines[start:end])
        if columns := _counter_columns(lines[start]):
            table = parse_whole_table(text, path, [_NAME, *columns], ["ID", "CC"], skipped=start)
            rows = [row for row in table.rows if _is_launch(row, columns)]
            launches += _wide_table(rows, columns)
        else:
            optional = [*_IDENTITY, "CC", "Invocations", "Rule Description"]
            optional += ["Metric Value", "Average"]
            table = parse_whole_table(text, path, [_NAME, "Metric Name"], optional, skipped=start)
            rows = [row for row in table.rows if _is_metric_or_advice(row)]
            launches += _long_table(rows)
        for line in (table.header_line, *(row.line for row in rows)):
            lines[line - 1] = ""
    return launches


def _ruled_rows(lines: Sequence[str], first: int) -> Iterator[tuple[int, list[str]]]:
    """The rows of a text table, in the columns of its rule. A blank first cell continues a row."""
    rule = next(line for line in lines if line.lstrip().startswith("--"))
    spans = [match.span() for match in re.finditer("-+", rule)]
    rows: list[tuple[int, list[str]]] = []
    for number, line in enumerate(lines, first + 1):
        cells = [line[begin:end] for begin, end in spans]
        if cells[0].strip() or not rows:
            rows.append((number, cells))
        else:
            rows[-1][1][:] = map(str.__add__, rows[-1][1], cells)
    return ((number, [cell.strip() for cell in cells]) for number, cells in rows)


def _source_text(lines: Sequence[str], first: int, path: Path) -> Launches:
    rows = _ruled_rows(lines, first)
    launch = Launches(next(rows)[1][1])
    for _, headings in rows:
        header = [simplified(cell) for cell in headings]
        if simplified(EXCESS_COLUMN) in header and "source" in header:
            sass, excess = header.index("source"), header.index(simplified(EXCESS_COLUMN))
            launch.add_instructions((c[sass], c[excess], f"{path}, line {n}") for n, c in rows)
    return launch


def _take_source_pages(lines: list[str], path: Path) -> list[Launches]:
    """For each launch, its name and then a table of its instructions."""
    starts = [i for i, line in enumerate(lines) if _name_in(line)]
    columns = ["Source", EXCESS_COLUMN]
    launches = []
    for start, end in itertools.pairwise([0, *starts, len(lines)]):
        own = [i for i in range(start, end) if not _METRIC_NAME.search(lines[i])]
        text = "\n".join("" if _METRIC_NAME.search(line) else line for line in lines[start:end])
        if has_columns(text, columns):
            rows = parse_whole_table(text, path, columns, skipped=start).rows
            launches.append(Launches(_name_in(lines[start]) or UNNAMED))
            cells = ((row.text("Source"), row.text(EXCESS_COLUMN), row.where) for row in rows)
            launches[-1].add_instructions(cells)
        elif start in starts and re.search(r"^\s*-+ -+ .*\n\s*Address\s+Source", text, re.M):
            launches.append(_source_text(text.split("\n"), start, path))
        else:
            continue
        for index in own:
            lines[index] = ""
    return launches


def _name_in(line: str) -> str | None:
    line = line.strip().lstrip("#>*` ")
    match = _NAME_LINE.match(line) or _LAUNCH_HEADING.match(line)
    return " ".join(match["name"].strip('",;| \t').split()) if match else None


def _counters_in(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each metric on a line of text, a Markdown table or a note, and the cells that follow it."""
    if _NOT_A_COUNT.search(line):
        return
    found = list(_METRIC_NAME.finditer(line))
    for metric, after in itertools.zip_longest(found, found[1:]):
        rest = line[metric.end() : after.start() if after else None]
        stands_first = not re.search(r"[^\W\d]", line[: metric.start()])
        is_mere_name = not re.search(r"\d", rest) and not (stands_first and "." in metric[0])
        if _LISTED.match(rest) or is_mere_name:
            continue
        cells = (cell.strip(" ,!") for cell in _CELL_BREAK.split(_UNIT.sub("", rest)))
        yield metric[0], [cell for cell in cells if cell] or [""]


def _text_pages(lines: Sequence[str], path: Path) -> list[Launches]:
    """A heading for each launch, then a line for each metric. An excerpt may lack the heading."""
    starts = [i for i, line in enumerate(lines) if _name_in(line)]
    launches = []
    for start, end in itertools.pairwise([0, *starts, len(lines)]):
        name = _name_in(lines[start]) if start < end else None
        heading = lines[start] if name else ""
        averaged = re.search(r"Invocations\s+(\d+)", heading)
        chip = re.search(r"\bCC\s+([\d.]+)", heading)
        launch = Launches(
            name or UNNAMED,
            int(averaged[1]) if averaged else 1,
            chip[1] if chip else "",
            bool(name),
        )
        for number, line in enumerate(lines[start:end], start + 1):
            for metric, cells in _counters_in(line):
                if averaged:  # minimum, maximum, average
                    cells = cells[-1].split()[-1:] or cells
                # A remark may stand beside the values, but not in place of one.
                for value in [cell for cell in cells if re.search(r"\d", cell)] or cells[:1]:
                    launch.add_metric(metric, value, f"{path}, line {number}")
        launch.add_advice(" ".join(lines[start:end]), f"{path}, line {start + 1}")
        if name or launch.measurements or launch.unsummed:
            launches.append(launch)
    return launches


def parse(text: str, path: Path) -> list[Kernel]:
    lines = text.replace("\\_", "_").split("\n")  # Markdown may escape the names
    launches = _take_tables(lines, path) + _take_source_pages(lines, path)
    launches += _text_pages(lines, path)
    if not any(launch.measurements for launch in launches):
        errors = [line for line in lines if line.startswith("==ERROR==")]
        raise ValueError(
            f"{path} holds no count of shared-memory bank conflicts"
            + (f" (it says: {errors[0]})" if errors else "")
            + ". Export them with `ncu --set full --page raw`, or ask for "
            "`--metrics l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum` and the like."
        )
    return by_kernel(launches)


def read(path: Path) -> list[Kernel]:
    if path.is_file() and read_bytes(path).startswith(b"NVR\0"):
        raise ValueError(
            f"{path} is Nsight's own binary report. Export it first: ncu --import FILE --page raw"
        )
    return parse(read_text(path), path)
