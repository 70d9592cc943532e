"""The tables of FlashMask's benchmark, which keep their method and shape in their names."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from tilesieve._lab.bench.results import OK, Measurement, Result, Setting, positive
from tilesieve._lab.tables import parse_table
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import BACKWARD_COST

_TIMING = "by FlashMask's benchmark"
_LAYOUTS = ("B_S_H_D_packing", "B_S_H_D_DV_packing", "B_S_H_HKV_D_DV_packing")
# Its scripts write `None` when they are given no time.
_TIMESTAMP = re.compile(r"(?:^|_)(None|\d{4}-?\d\d-?\d\d(?:[_T-]?\d\d(?:[:_-]?\d\d){1,2})?)$")
# What follows the numbers is a copy's mark or a suffix.
_NAME = re.compile(r"(.*?)((?:(?:^|_)\d+){5,})(?![\d_])")


@dataclass(frozen=True)
class _Reading:
    method: str
    timestamp: str
    sizes: dict[str, int]

    @property
    def is_plausible(self) -> bool:
        batch, length, heads, kv_heads, head_dim, value_dim = self.shape
        fits = batch >= 1 and length >= 128 and 1 <= kv_heads <= heads <= 512
        dims = 16 <= value_dim <= head_dim <= 1024 and head_dim % 8 == value_dim % 8 == 0
        return fits and dims and heads % kv_heads == 0

    @property
    def shape(self) -> tuple[int, int, int, int, int, int]:
        sizes = {"HKV": self.sizes["H"], "DV": self.sizes["D"]} | self.sizes
        return sizes["B"], sizes["S"], sizes["H"], sizes["HKV"], sizes["D"], sizes["DV"]

    def __str__(self) -> str:
        return f"{self.method} with {', '.join(f'{k} {v}' for k, v in self.sizes.items())}"


def _readings(path: Path) -> list[_Reading]:
    """One for each layout under which the name's last numbers are a shape."""
    named = _NAME.match(path.name)
    numbers = named[2].strip("_").split("_") if named else []
    readings = []
    for fields in (layout.split("_") for layout in _LAYOUTS):
        if named and len(numbers) >= len(fields):
            before = "_".join(filter(None, [named[1], *numbers[: -len(fields)]]))
            method, timestamp, *_ = *_TIMESTAMP.split(before), ""
            sizes = dict(zip(fields, map(int, numbers[-len(fields) :]), strict=True))
            readings.append(_Reading(method or path.absolute().parent.name, timestamp, sizes))
    return [reading for reading in readings if reading.is_plausible]


def run_of(path: Path) -> str:
    """What tells two runs of a method apart: the name's timestamp, or else its folders."""
    readings = _readings(path)
    return (readings[0].timestamp or str(path.parent)) if readings else ""


def _reading(path: Path) -> _Reading:
    readings = _readings(path)
    if len(readings) == 1:
        return readings[0]
    rename = f"rename it METHOD_{_LAYOUTS[-1]}.csv, as in flashmaskv3_4_8192_32_8_128_128_0.csv"
    if readings:
        raise ValueError(f"{path}: is this {', or '.join(map(str, readings))}? To say so, {rename}")
    raise ValueError(
        f"{path}: a FlashMask table's name ends in {' or '.join(_LAYOUTS)}, and this one gives "
        f"no likely shape as any of them: {rename}"
    )


def parse_results(text: str, path: Path) -> list[Result]:
    named = _reading(path)
    required, optional = ["Operation", "FW Time (ms)", "FW TFLOPs/s"], ["BW TFLOPs/s"]
    results = []
    for row in parse_table(text, path, required, optional):
        name = masks.known_name(row.text("Operation")) or row.text("Operation")
        forward_ms, forward, backward = (positive(row, c) for c in required[1:] + optional)
        if not (name and forward_ms and forward):
            continue
        flop = forward * forward_ms * 1e9
        backward_ms = BACKWARD_COST * flop / backward / 1e9 if backward else None
        setting = Setting(name, *named.shape, "bf16", 0, str(named.sizes["packing"]))
        measured = Measurement(OK, forward_ms, backward_ms=backward_ms)
        results.append(Result(named.method, setting, flop, measured, "", "", timing=_TIMING))
    return results
