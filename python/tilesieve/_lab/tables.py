"""Tables as people save them: any separator, a title above the header, numbers of any locale."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilesieve._lab.files import read_text

_SEPARATORS = ",\t;| "
_HEADER_WITHIN_LINES = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TOTALS = {"total", "totals", "sum", "grandtotal"}
_NO_VALUE = {"", "-", "--", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "none", "null"}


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
    cells: Mapping[str, str]
    decimal_marks: Mapping[str, str | None]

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


def _find_header(lines: Sequence[str], required: Sequence[str], path: Path) -> tuple[int, str]:
    missing = list(required)
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in _SEPARATORS:
            for _, cells in _records([line], separator, path):
                found = set(map(simplified, cells))
                absent = [name for name in required if simplified(name) not in found]
                if not absent:
                    return index, separator
                missing = min(missing, absent, key=len)
    message = f"{path}: found no header line with the columns {', '.join(required)}"
    if len(missing) < len(required):
        message += f"; the nearest lacks {', '.join(missing)}"
    raise ValueError(message)


def has_columns(text: str, columns: Sequence[str]) -> bool:
    """Whether `text` is a table with these columns."""
    try:
        _find_header(text.split("\n", _HEADER_WITHIN_LINES), columns, Path())
    except ValueError:
        return False
    return True


def parse_table(
    text: str,
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    skipped: int = 0,
) -> list[Row]:
    """The rows under the first line that names all `required` columns.

    Columns match in any order, case and punctuation. Other columns, blank lines, `#` comments,
    rules, a row of totals and repeats of the header are passed over.
    `skipped` lines of the file precede `text`.
    """
    lines = text.splitlines(keepends=True)
    start, separator = _find_header(lines, required, path)
    records = _records(lines[start:], separator, path)
    header = [simplified(cell) for cell in next(records)[1]]
    positions = {}
    for name in (*required, *optional):
        if header.count(simplified(name)) > 1:
            raise ValueError(f"{path}, line {skipped + start + 1}: the column {name} appears twice")
        if simplified(name) in header:
            positions[name] = header.index(simplified(name))

    found = {}
    for line, cells in records:
        where = f"{path}, line {skipped + start + line}"
        is_comment = bool(cells) and re.match(r"#(?!N/A|[A-Z/0]+[!?])", cells[0]) is not None
        is_blank_or_rule = not re.search(r"[^-=:+\s]", "".join(cells))
        is_total = simplified(next(filter(None, cells), "")) in _TOTALS
        if is_comment or is_blank_or_rule or is_total or list(map(simplified, cells)) == header:
            continue
        if any(cell and not cell.startswith("#") for cell in cells[len(header) : len(header) + 1]):
            raise ValueError(
                f"{where}: {len(cells)} cells under {len(header)} headings; "
                f"a cell that holds {separator!r} needs quotes"
            )
        cells.extend([""] * (len(header) - len(cells)))
        found[where] = {name: cells[position] for name, position in positions.items()}
    marks = _decimal_marks(list(found.values()), separator)
    return [Row(where, cells, marks) for where, cells in found.items()]


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """`parse_table` of a file."""
    return parse_table(read_text(path), path, required, optional)


def _guarded(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith((*_FORMULA_STARTS, "'")):
        return f"'{cell}"
    return f"{cell:.6g}" if isinstance(cell, float) else cell


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """CSV in which no text can become a spreadsheet's formula. `read_table` undoes the guard."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_guarded(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()
