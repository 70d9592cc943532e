"""A benchmark's rows, and the CSV file that holds them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tilesieve._lab.files import write_atomically
from tilesieve._lab.tables import Row, format_csv, parse_table, readings
from tilesieve._lab.workloads.cases import BACKWARD_COST, Case, heads_label, length_label

FORMAT_VERSION = 1
PASSES = ("forward", "backward", "total")
OK, SKIPPED, WRONG, FAILED = "ok", "skipped", "wrong", "failed"
_BACKEND = re.compile(r"tilesieve \S+ (\w+);")


@dataclass(frozen=True)
class Setting:
    """The columns that say which case a row is of."""

    mask: str
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    sinks: int
    packing: str

    @classmethod
    def of(cls, case: Case) -> Setting:
        shape = case.batch, case.q_len, case.heads, case.kv_heads, case.head_dim, case.value_dim
        return cls(case.mask, *shape, case.dtype, int(case.sinks), case.packing_name)

    @property
    def sequences_label(self) -> str:
        return f"{self.batch} x {length_label(self.length)}"

    @property
    def heads_label(self) -> str:
        return heads_label(self)

    def __str__(self) -> str:
        return f"{self.mask} {self.sequences_label}"


@dataclass(frozen=True)
class Measurement:
    """One method on one case. Times are medians; only a row that is `ok` has them."""

    status: str
    forward_ms: float | None = None
    backward_ms: float | None = None
    spread: float | None = None  # the interquartile range of the rounds, over their median
    plan_us: float | None = None
    error: float | None = None  # the largest relative L2 error among the checked tensors
    note: str = ""


@dataclass(frozen=True)
class Result:
    method: str
    setting: Setting
    forward_flop: float
    measured: Measurement
    device: str
    software: str

    @property
    def backend(self) -> str | None:
        """The back end that tilesieve used in this row's run, if the table says."""
        return named[1] if (named := _BACKEND.match(self.software)) else None

    def milliseconds(self, which: str) -> float | None:
        forward, backward = self.measured.forward_ms, self.measured.backward_ms
        total = forward + backward if forward and backward else None
        return {"forward": forward, "backward": backward, "total": total}[which]

    def flop(self, which: str) -> float:
        cost = {"forward": 1, "backward": BACKWARD_COST, "total": 1 + BACKWARD_COST}
        return self.forward_flop * cost[which]

    def tflops(self, which: str) -> float | None:
        milliseconds = self.milliseconds(which)
        return self.flop(which) / milliseconds / 1e9 if milliseconds else None

    def cells(self) -> dict[str, object]:
        return {
            "method": self.method,
            **asdict(self.setting),
            "status": self.measured.status,
            **{f"{which}_tflops": self.tflops(which) for which in PASSES},
            **{f"{which}_ms": self.milliseconds(which) for which in PASSES},
            "forward_flop": int(self.forward_flop),
            **asdict(self.measured),
            "device": self.device,
            "software": self.software,
            "format": FORMAT_VERSION,
        }


def write_results(path: Path, results: Iterable[Result]) -> None:
    rows = [result.cells() for result in results]
    write_atomically(path, format_csv(list(rows[0]), rows))


def positive(row: Row, column: str) -> float | None:
    """A time or a count, or None for an empty cell."""
    if not row.has(column):
        return None
    if row.number(column) <= 0:
        raise ValueError(f"{row.where}: {column} is {row.text(column)}; expected more than 0")
    return row.number(column)


def _result(row: Row) -> Result:
    if row.integer("format") != FORMAT_VERSION:
        raise ValueError(
            f"{row.where}: format is {row.text('format')}; this tilesieve reads {FORMAT_VERSION}"
        )
    setting: dict[str, Any] = {
        field.name: row.integer(field.name) if field.type == "int" else row.text(field.name)
        for field in fields(Setting)
    }
    # Some rows have no packing, so pandas saves the others' as 2.0.
    if readings(setting["packing"]):
        setting["packing"] = str(row.integer("packing"))
    figures = {
        name: row.number(name) if row.has(name) else None for name in ("spread", "plan_us", "error")
    }
    measured = Measurement(
        row.text("status").lower(),
        positive(row, "forward_ms"),
        positive(row, "backward_ms"),
        note=row.text("note"),
        **figures,
    )
    where_measured = row.text("device"), row.text("software")
    flop = row.number("forward_flop")
    return Result(row.text("method"), Setting(**setting), flop, measured, *where_measured)


def parse_results(text: str, path: Path) -> list[Result]:
    required = ["method", *(field.name for field in fields(Setting))]
    required += ["status", "forward_ms", "forward_flop", "format"]
    optional = [*(field.name for field in fields(Measurement)), "device", "software"]
    return [_result(row) for row in parse_table(text, path, required, optional)]
