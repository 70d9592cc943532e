"""A benchmark's rows, and the CSV file that holds them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tilesieve._lab.files import write_atomically
from tilesieve._lab.tables import Row, format_csv, parse_table, readings
from tilesieve._lab.workloads.cases import BACKWARD_COST, Case, heads_label, length_label

FORMAT_VERSION = 2
PASSES = ("forward", "step")
# How the times were taken. Format 1's methods took turns call by call, and lent each other power.
STEADY, IN_TURNS = "under steady load", "call by call in turns"
_TIMING_OF_FORMAT = {1: IN_TURNS, 2: STEADY}
OK, SKIPPED, WRONG, FAILED = "ok", "skipped", "wrong", "failed"
REFUSED = "refused"  # by a back end of PyTorch
_FIGURES = ("spread", "plan_us", "error")
_TEXTS = ("device", "software", "suite", "case")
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
    window: int = 0  # where it is not the mask's default

    @classmethod
    def of(cls, case: Case) -> Setting:
        shape = case.batch, case.q_len, case.heads, case.kv_heads, case.head_dim, case.value_dim
        rest = case.dtype, int(case.sinks), case.packing_name, case.window or 0
        return cls(case.mask, *shape, *rest)

    @property
    def sequences_label(self) -> str:
        return f"{self.batch} x {length_label(self.length)}"

    @property
    def heads_label(self) -> str:
        return heads_label(self)

    @property
    def mask_label(self) -> str:
        return f"{self.mask} of {self.window}" if self.window else self.mask

    def __str__(self) -> str:
        return f"{self.mask_label} {self.sequences_label}"


@dataclass(frozen=True)
class Measurement:
    """One method on one case. Times are medians; only a row that is `ok` has them."""

    status: str
    forward_ms: float | None = None
    step_ms: float | None = None  # forward and backward
    backward_ms: float | None = None  # in place of that, from tables that timed the two apart
    spread: float | None = None  # the range of the rounds, over their median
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
    suite: str = ""  # these two for a case that has a name
    case: str = ""
    timing: str = STEADY

    @property
    def label(self) -> str:
        return self.case or str(self.setting)

    @property
    def backend(self) -> str | None:
        """The back end that tilesieve used in this row's run, if the table says."""
        return named[1] if (named := _BACKEND.match(self.software)) else None

    def milliseconds(self, which: str) -> float | None:
        """Of a pass. "backward" and "total" exist only where the two were timed apart."""
        forward, backward = self.measured.forward_ms, self.measured.backward_ms
        total = forward + backward if forward and backward else None
        step = self.measured.step_ms or total
        return {"forward": forward, "step": step, "backward": backward, "total": total}[which]

    def flop(self, which: str) -> float:
        cost = {"forward": 1, "backward": BACKWARD_COST}.get(which, 1 + BACKWARD_COST)
        return self.forward_flop * cost

    def tflops(self, which: str) -> float | None:
        milliseconds = self.milliseconds(which)
        return self.flop(which) / milliseconds / 1e9 if milliseconds else None

    def cells(self) -> dict[str, object]:
        return {
            "method": self.method,
            "suite": self.suite,
            "case": self.case,
            **asdict(self.setting),
            "status": self.measured.status,
            **{f"{which}_tflops": self.tflops(which) for which in PASSES},
            **{f"{which}_ms": self.milliseconds(which) for which in PASSES},
            "forward_flop": int(self.forward_flop),
            **{name: getattr(self.measured, name) for name in (*_FIGURES, "note")},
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
    timing = _TIMING_OF_FORMAT.get(row.integer("format"))
    if timing is None:
        raise ValueError(
            f"{row.where}: format is {row.text('format')}; "
            f"this tilesieve reads 1 to {FORMAT_VERSION}"
        )
    setting: dict[str, Any] = {
        field.name: row.integer(field.name) if field.type == "int" else row.text(field.name)
        for field in fields(Setting)
        if field.default is MISSING or row.has(field.name)
    }
    # Some rows have no packing, so pandas saves the others' as 2.0.
    if readings(setting["packing"]):
        setting["packing"] = str(row.integer("packing"))
    figures = {name: row.number(name) if row.has(name) else None for name in _FIGURES}
    times = {f"{which}_ms": positive(row, f"{which}_ms") for which in (*PASSES, "backward")}
    measured = Measurement(row.text("status").lower(), note=row.text("note"), **times, **figures)
    texts = {name: row.text(name) for name in _TEXTS}
    if not row.has("case"):  # then only its shape tells it from the suite's other cases
        texts["suite"] = texts["case"] = ""
    flop = row.number("forward_flop")
    return Result(row.text("method"), Setting(**setting), flop, measured, **texts, timing=timing)


def parse_results(text: str, path: Path) -> list[Result]:
    required = ["method", *(field.name for field in fields(Setting) if field.default is MISSING)]
    required += ["status", "forward_ms", "forward_flop", "format"]
    optional = ["window", *(field.name for field in fields(Measurement)), *_TEXTS]
    return [_result(row) for row in parse_table(text, path, required, optional)]
