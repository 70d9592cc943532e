"""The decoding suite of `tilesieve bench`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
import typer

from tilesieve._lab import machine
from tilesieve._lab.bench import decode
from tilesieve._lab.bench.measure import find_platform
from tilesieve._lab.bench.methods import OURS
from tilesieve._lab.bench.results import WRONG
from tilesieve._lab.bench.suites import Choices
from tilesieve.cli import _output as out
from tilesieve.cli._bench_table import SuiteTable

_FORMAT_VERSION = 1


def run(choices: Choices, backend: str, rounds: int | None, output: Path, as_json: bool) -> None:
    machine.refuse_to_time_simulator(backend)
    platform = find_platform(backend)
    shapes = decode.shapes_of(platform.device, choices.lengths, choices.batch)
    for shape in shapes:
        if shortage := machine.shortage(decode.bytes_needed(shape), platform.free_bytes):
            raise ValueError(f"batch {shape.batch} on {shape.keys} keys {shortage}")
    where = {"device": platform.name, "software": platform.software, "format": _FORMAT_VERSION}
    table = SuiteTable(decode.Row, where, output)
    cells: list[list[decode.Row]] = []
    with out.progress(len(shapes)) as start:
        for shape in shapes:
            start(f"batch {shape.batch}, {shape.queries} queries on {shape.keys} keys")
            cells.append(decode.measure(shape, backend, platform.device, rounds or 5))
            table.add(cells[-1])
            torch.cuda.empty_cache()

    ours = [row for row in table.rows if row.method == OURS]
    speeds = [row.speed for row in ours if row.speed is not None]
    mean = statistics.geometric_mean(speeds) if speeds else None
    if as_json:
        summary = {"speed": mean, "slowest": min(speeds, default=None)}
        table.print_json(summary=summary)
    else:
        out.say(f"{platform.name}: microseconds a call", "bold")
        lines = map(_line, shapes, cells)
        out.print_table([*decode.Shape._fields, *decode.METHODS, "speed"], lines, left=())
        if speeds:
            out.say(f"Against the fastest peer: geometric mean {mean:.2f}, least {min(speeds):.2f}")
    out.note(f"The rows are in {output}")
    if any(row.status == WRONG for row in ours):
        raise typer.Exit(out.CHECK_FAILED)


def _line(shape: decode.Shape, cell: Sequence[decode.Row]) -> list[object]:
    times = [out.significant(row.microseconds) or row.status for row in cell]
    return [*shape, *times, cell[0].speed and f"{cell[0].speed:.2f}"]
