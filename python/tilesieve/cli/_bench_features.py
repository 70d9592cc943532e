"""The feature suite of `tilesieve bench`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import typer

from tilesieve._lab import machine
from tilesieve._lab.bench.feature_timing import Row, measure
from tilesieve._lab.bench.features import OUR_METHODS, features
from tilesieve._lab.bench.measure import find_platform
from tilesieve._lab.bench.results import OK
from tilesieve.cli import _output as out
from tilesieve.cli._bench_cases import named_by
from tilesieve.cli._bench_table import SuiteTable

_FORMAT_VERSION = 1


def run(
    words: Sequence[str], backend: str, rounds: int | None, output: Path, as_json: bool
) -> None:
    machine.refuse_to_time_simulator(backend)
    platform = find_platform(backend)
    chosen = named_by(words, features(platform.device), lambda feature: feature.name)
    for feature in chosen:
        needed = sum(work.bytes_needed() for work in feature.methods.values())
        if shortage := machine.shortage(needed, platform.free_bytes):
            raise ValueError(f"{feature.name} {shortage}; choose others with --case")
    where = {"device": platform.name, "software": platform.software, "format": _FORMAT_VERSION}
    table = SuiteTable(Row, where, output)
    with out.progress(len(chosen)) as start:
        for feature in chosen:
            start(feature.name)
            table.add(measure(feature, backend, platform.device, rounds or 2))

    if as_json:
        table.print_json()
    else:
        out.say(platform.name, "bold")
        headings = ["case", "pass", "method", "ms", "TFLOP/s", "speed", "plan us", ""]
        out.print_table(headings, map(_line, table.rows), left=(0, 1, 2, 7))
    out.note(f"The rows are in {output}")
    if any(row.status != OK for row in table.rows if row.method in OUR_METHODS):
        raise typer.Exit(out.CHECK_FAILED)


def _line(row: Row) -> list[object]:
    time, tflops, plan = map(out.significant, (row.milliseconds, row.tflops, row.plan_us))
    speed = row.speed and f"{row.speed:.3f}"
    return [row.case, row.timed, row.method, time or row.status, tflops, speed, plan, row.note]
