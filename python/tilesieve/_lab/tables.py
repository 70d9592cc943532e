"""Tables as people save them: any separator, a title above the header, numbers of any locale."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# Spaces come last, or a title's words would pass for a header.
_SEPARATORS = (",\t;|", " ")
_HEADER_WITHIN_LINES = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TOTALS = {"total", "totals", "sum", "grandtotal"}
_NO_VALUE = {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "none", "null"}
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # not a spreadsheet's error
_NUMBERED = re.compile(r"#\d")

# A name, or a name and then its synonyms, the best first.
Column = str | tuple[str, ...]


def simplified(name: str) -> str:
    """A name without the case, spaces and punctuation in which its spellings differ."""
    return re.sub(r"[\W_]", "", name).casefold()


@cache
def _number_pattern(decimal_mark: str) -> re.Pattern[str]:
    group_marks = "," if decimal_mark == "." else "."
    group = f"[{group_marks} '\u2019_]"
    whole = rf"[1-9]\d{{0,2}}(?:{group}\d\d)*(?:{group}\d{{3}})+|\d*"
    return re.compile(rf"([+-]?)({whole})(?:[{decimal_mark}](\d*))?([eE][+-]?\d+)?", re.ASCII)


def readings(text: str) -> dict[str, float]:
    """What `text` is worth under each decimal mark that makes a number of it."""
    values = {}
    for mark in ".,":
        match = _number_pattern(mark).fullmatch(text.replace("\u2212", "-"))
        if match and (match[2] or match[3]):
            whole = re.sub(r"\D", "", match[2])
            value = float(f"{match[1]}{whole}.{match[3] or 0}{match[4] or ''}")
            if math.isfinite(value):
                values[mark] = value
    return values


def whole_number(text: str, where: str, minimum: int = 0, maximum: int | None = None) -> int:
    """The integer that `text` spells, such as 4096, 4,096, 4.096 or 4096.0."""
    found = {int(value) for value in readings(text).values() if value.is_integer()}
    if len(found) > 1:
        raise ValueError(
            f"{where} is {text!r}, which may be {min(found)} or {max(found)}: "
            "write it without separators"
        )
    if not found or min(found) < minimum or (maximum is not None and min(found) > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{where} is {text[:40]!r}; expected a whole number {bounds}")
    return found.pop()


@dataclass(frozen=True)
class Row:
    """A line of a table. Its errors name the file, the line and the column."""

    where: str
    line: int
    cells: Mapping[str, str]
    decimal_marks: Mapping[str, str | None]
    is_called_total: bool

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def has(self, column: str) -> bool:
        return self.text(column).casefold() not in _NO_VALUE

    def integer(self, column: str, minimum: int = 0, maximum: int | None = None) -> int:
        text = self.text(column)
        values = readings(text)
        mark = self.decimal_marks.get(column)
        if mark in values and values[mark].is_integer() and len(set(values.values())) > 1:
            text = str(int(values[mark]))
        return whole_number(text, f"{self.where}: {column}", minimum, maximum)

    def number(self, column: str) -> float:
        text = self.text(column)
        values = readings(text)
        if not values:
            raise ValueError(f"{self.where}: {column} is {text[:40]!r}; expected a number")
        if len(set(values.values())) == 1:
            return next(iter(values.values()))
        mark = self.decimal_marks.get(column)
        if mark is None:
            raise ValueError(
                f"{self.where}: {column} is {text!r}, which may be {values['.']:g} or "
                f"{values[',']:g}: save the table without thousands separators"
            )
        return values[mark]


@dataclass(frozen=True)
class Table:
    """The rows, and an account of all that they leave out."""

    rows: list[Row]
    header_line: int
    other_columns: list[str]  # that hold something
    comments: list[str]  # where they are


def _evident_marks(cells: Iterable[str]) -> set[str]:
    return {next(iter(values)) for values in map(readings, cells) if len(values) == 1}


def _decimal_marks(rows: Sequence[Mapping[str, str]], separator: str) -> dict[str, str | None]:
    """Each column's decimal mark, from its own unambiguous cells or else the whole table's."""
    evident = {name: _evident_marks(row[name] for row in rows) for name in rows[0]} if rows else {}
    overall = set().union(*evident.values()) or ({"."} if separator == "," else set())
    chosen = {name: marks or overall for name, marks in evident.items()}
    return {name: next(iter(marks)) if len(marks) == 1 else None for name, marks in chosen.items()}


def _unguarded(cell: str) -> str:
    """A cell without what keeps a spreadsheet from interpreting it: 'text or ="text"."""
    cell = cell.strip()
    if match := re.fullmatch(r'="(.*)"', cell):
        return match[1]
    return cell[1:] if cell.startswith("'") else cell


def _records(lines: Sequence[str], separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_unguarded(cell) for cell in cells]
    except csv.Error as error:
        raise ValueError(f"{path}: not a table ({error})") from None


def _names(column: Column) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def _heading_of(column: Column, headings: Sequence[str]) -> str | None:
    return next((name for name in map(simplified, _names(column)) if name in headings), None)


def _find_header(lines: Sequence[str], required: Sequence[Column], path: Path) -> tuple[int, str]:
    missing = wanted = [_names(column)[0] for column in required]
    for separators in _SEPARATORS:
        numbered = enumerate(lines[:_HEADER_WITHIN_LINES])
        for (index, line), separator in itertools.product(numbered, separators):
            for _, cells in _records([line], separator, path):
                found = list(map(simplified, cells))
                absent = [_names(each)[0] for each in required if not _heading_of(each, found)]
                if not absent:
                    return index, separator
                missing = min(missing, absent, key=len)
    message = f"{path}: found no header line with the columns {', '.join(wanted)}"
    if len(missing) < len(required):
        message += f"; the nearest lacks {', '.join(missing)}"
    raise ValueError(message)


def has_columns(text: str, columns: Sequence[Column]) -> bool:
    """Whether `text` is a table with these columns."""
    try:
        _find_header(text.split("\n", _HEADER_WITHIN_LINES), columns, Path())
    except ValueError:
        return False
    return True


def _positions(columns: Iterable[Column], header: Sequence[str], where: str) -> dict[str, int]:
    positions = {}
    for column in columns:
        if heading := _heading_of(column, header):
            if header.count(heading) > 1:
                raise ValueError(f"{where}: the column {_names(column)[0]} appears twice")
            positions[_names(column)[0]] = header.index(heading)
    return positions


def parse_whole_table(
    text: str,
    path: Path,
    required: Sequence[Column],
    optional: Sequence[Column] = (),
    *,
    skipped: int = 0,
) -> Table:
    """The rows under the first line that names all `required` columns.

    Columns match in any order, case and punctuation. Blank lines, rules and repeats of the header
    are passed over. `skipped` lines of the file precede `text`.
    """
    lines = io.StringIO(text, newline="").readlines()
    start, separator = _find_header(lines, required, path)
    lines[start] = lines[start].removeprefix("# ")  # as numpy.savetxt writes it
    records = _records(lines[start:], separator, path)
    headings = next(records)[1]
    header = [simplified(cell) for cell in headings]
    header_line = skipped + start + 1
    positions = _positions((*required, *optional), header, f"{path}, line {header_line}")
    starts_with_names = 0 not in positions.values()

    found, totals, comments = {}, set(), []
    filled: set[int] = set()
    for number, cells in records:
        line = header_line + number - 1
        if not re.search(r"[^-=:+\s]", "".join(cells)) or list(map(simplified, cells)) == header:
            continue
        is_numbered = starts_with_names and len(cells) == len(header) and _NUMBERED.match(cells[0])
        if _COMMENT.match(cells[0]) and not is_numbered:
            comments.append(f"{path}, line {line}")
            continue
        if not next(filter(None, cells[len(header) :]), "#").startswith("#"):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} headings; "
                f"a cell that holds {separator!r} needs quotes"
            )
        if simplified(next(filter(None, cells))) in _TOTALS:
            totals.add(line)
        cells.extend([""] * (len(header) - len(cells)))
        filled.update(position for position in range(len(header)) if cells[position])
        found[line] = {name: cells[position] for name, position in positions.items()}
    marks = _decimal_marks(list(found.values()), separator)
    rows = [Row(f"{path}, line {n}", n, cells, marks, n in totals) for n, cells in found.items()]
    others = [headings[i] or f"number {i + 1}" for i in sorted(filled - set(positions.values()))]
    return Table(rows, header_line, others, comments)


def parse_table(
    text: str, path: Path, required: Sequence[Column], optional: Sequence[Column] = ()
) -> list[Row]:
    """The rows of `parse_whole_table`, without a row of totals."""
    rows = parse_whole_table(text, path, required, optional).rows
    return [row for row in rows if not row.is_called_total]


def _guarded(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith((*_FORMULA_STARTS, "'")):
        return f"'{cell}"
    return f"{cell:.6g}" if isinstance(cell, float) else cell


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """CSV in which no text can become a spreadsheet's formula. `parse_table` undoes the guard."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_guarded(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()
