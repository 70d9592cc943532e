"""The serving suite of `tilesieve bench`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
import typer

from tilesieve._lab import machine
from tilesieve._lab.bench import serving
from tilesieve._lab.bench.measure import find_platform
from tilesieve._lab.bench.results import WRONG
from tilesieve.cli import _output as out
from tilesieve.cli._bench_cases import named_by
from tilesieve.cli._bench_table import SuiteTable

_FORMAT_VERSION = 1


def run(
    words: Sequence[str], backend: str, rounds: int | None, output: Path, as_json: bool
) -> None:
    machine.refuse_to_time_simulator(backend)
    platform = find_platform(backend)
    cases = named_by(
        words, serving.cases_of(platform.device, platform.backend), lambda case: case.name
    )
    if shortage := machine.shortage(serving.BYTES_NEEDED[platform.device], platform.free_bytes):
        raise ValueError(f"the suite serving {shortage}")
    bandwidth = serving.copy_bandwidth(platform.device)
    where = {"device": platform.name, "software": platform.software, "format": _FORMAT_VERSION}
    table = SuiteTable(serving.Row, where, output)
    shares: list[float] = []
    with out.progress(len(cases)) as start:
        for case in cases:
            start(case.name)
            own = serving.measure(case, backend, platform.device, rounds or 3, bandwidth)
            table.add(own)
            if case.is_decoding and own[0].share_of_copy:
                shares.append(own[0].share_of_copy)
            torch.cuda.empty_cache()

    mean = statistics.geometric_mean(shares) if shares else None
    if as_json:
        summary = {
            "copy_terabytes_per_second": bandwidth / 1e6,
            "share_of_copy": mean,
            "least_share": min(shares, default=None),
        }
        table.print_json(summary=summary)
    else:
        out.say(f"{platform.name}: a copy moves {out.significant(bandwidth / 1e6)} TB/s", "bold")
        headings = ["case", "method", "microseconds", "speed", "TB/s", "of a copy", "TFLOP/s"]
        out.print_table(headings, map(_line, table.rows), left=(0, 1))
        if shares:
            out.say(f"Decoding on pages of 16: geometric mean {mean:.0%}, least {min(shares):.0%}")
    out.note(f"The rows are in {output}")
    if any(row.status == WRONG for row in table.rows):
        raise typer.Exit(out.CHECK_FAILED)


def _line(row: serving.Row) -> list[object]:
    return [
        row.case,
        row.method,
        out.significant(row.microseconds) or row.status,
        row.speed and f"{row.speed:.2f}",
        out.significant(row.terabytes_per_second),
        row.share_of_copy and f"{row.share_of_copy:.0%}",
        out.significant(row.tflops),
    ]
