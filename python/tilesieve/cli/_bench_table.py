"""The table of a suite that runs apart from the attention suites."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from tilesieve._lab.files import write_atomically
from tilesieve._lab.tables import format_csv
from tilesieve.cli._output import print_json

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Row = TypeVar("_Row", bound="DataclassInstance")


class SuiteTable(Generic[_Row]):
    """`where` names the machine and the format: beside each row in the file, and once in JSON."""

    def __init__(self, row_type: type[_Row], where: Mapping[str, object], path: Path) -> None:
        self.rows: list[_Row] = []
        self._columns = [*(field.name for field in fields(row_type)), *where]
        self._where, self._path = dict(where), path

    def add(self, rows: Iterable[_Row]) -> None:
        """Saves at once, so that a run that is cut short loses nothing."""
        self.rows += rows
        records = [asdict(row) | self._where for row in self.rows]
        write_atomically(self._path, format_csv(self._columns, records))

    def print_json(self, **more: object) -> None:
        print_json({**self._where, "rows": [asdict(row) for row in self.rows], **more})
