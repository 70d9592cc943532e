"""The FP8 suites of `tilesieve bench`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import typer

from tilesieve._lab import machine
from tilesieve._lab.gemm.bench import measure, seconds_to_tune, sizes_of
from tilesieve._lab.gemm.contenders import Row
from tilesieve.cli._bench_table import SuiteTable
from tilesieve.cli._output import (
    CHECK_FAILED,
    note,
    print_table,
    progress,
    say,
    significant,
    warn,
)

_FORMAT_VERSION = 2
_FEW_TOKENS = 64
_TUNED_MODEL, _TUNED_MAX_M = "llama3-8b", 8192


def run(
    suites: Sequence[str], backend: str, rounds: int | None, output: Path, as_json: bool
) -> None:
    machine.refuse_to_time_simulator(backend)
    device = "cuda" if machine.is_on_gpu(backend) else "cpu"
    if "layer" in suites and device == "cuda" and backend != machine.require_backend("auto"):
        raise ValueError(f"the suite layer cannot run on {backend}: a layer takes the card's own")
    name = torch.cuda.get_device_name() if device == "cuda" else machine.cpu_name()
    platform = {
        "device": name,
        "backend": backend,
        "torch": torch.__version__,
        "format": _FORMAT_VERSION,
    }
    table = SuiteTable(Row, platform, output)
    cells = [(suite, sizes) for suite in suites for sizes in sizes_of(suite, device)]
    with progress(len(cells)) as start:
        for suite, sizes in cells:
            start(f"{suite} {tuple(filter(None, sizes))}")
            table.add(measure(suite, sizes, device, backend, rounds or 9))
            torch.cuda.empty_cache()

    rows = table.rows
    costs = _costs(rows)
    if "gemm" in suites and device == "cuda":
        note(f"Tuning {_TUNED_MODEL}")
        costs["tuning_seconds"] = seconds_to_tune(_TUNED_MODEL, _TUNED_MAX_M, device, backend)

    if as_json:
        table.print_json(summary=_summary(rows), **costs)
    else:
        say(name, "bold")
        for suite in suites:
            _print_times([row for row in rows if row.suite == suite])
        _print_summary(_summary(rows))
        _print_costs(costs)
    note(f"The rows are in {output}")
    wrong = [row for row in rows if row.status == "wrong"]
    for row in wrong:
        warn(f"wrong result: {row}")
    if any(row.method != "torch" for row in wrong):
        raise typer.Exit(CHECK_FAILED)


def _summary(rows: Sequence[Row]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str, str, str], list[tuple[int, float]]] = {}
    for row in rows:
        if row.speed is not None:
            key = (row.suite, row.method, row.scaling, row.accumulate)
            groups.setdefault(key, []).append((row.m, row.speed))
    summary = []
    for key, cells in groups.items():
        few = [speed for m, speed in cells if m <= _FEW_TOKENS]
        summary.append(
            dict(zip(("suite", "method", "scaling", "accumulate"), key, strict=True))
            | {
                "cells": len(cells),
                "speed": statistics.geometric_mean(speed for _, speed in cells),
                "speed_up_to_m_64": statistics.geometric_mean(few) if few else None,
                "slowest": min(speed for _, speed in cells),
            }
        )
    return summary


def _costs(rows: Sequence[Row]) -> dict[str, float]:
    """Of not tuning, as a ratio of times, and in memory."""
    times: dict[tuple[Any, ...], dict[str, float]] = {}
    for row in rows:
        if row.variant and row.microseconds is not None:
            case = (row.suite, row.m, row.n, row.k, row.scaling, row.accumulate)
            times.setdefault(case, {})[row.method] = row.microseconds
    ratios = [t["tilesieve untuned"] / t["tilesieve"] for t in times.values() if len(t) == 2]
    if not ratios:
        return {}
    return {
        "untuned_over_tuned": statistics.geometric_mean(ratios),
        "worst_untuned_over_tuned": max(ratios),
        "largest_workspace_bytes": max(row.workspace_bytes or 0 for row in rows),
    }


def _print_costs(costs: dict[str, float]) -> None:
    if "untuned_over_tuned" in costs:
        say(
            f"\nUntuned products take {costs['untuned_over_tuned']:.2f}x the time of tuned ones, "
            f"and {costs['worst_untuned_over_tuned']:.2f}x at most"
        )
        say(f"Their largest workspace is {costs['largest_workspace_bytes']} bytes")
    if "tuning_seconds" in costs:
        say(
            f"Tuning {_TUNED_MODEL} for M up to {_TUNED_MAX_M} took {costs['tuning_seconds']:.1f} s"
        )


def _print_times(rows: Sequence[Row]) -> None:
    cells: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        of_torch = row.method == "torch" and (row.scaling == "tensor" or row.experts)
        if row.method not in ("tilesieve", "product") and not of_torch:
            continue
        heading = (f"torch, {row.scaling}" if row.experts else "torch") if of_torch else row.scaling
        heading += ", product alone" if row.method == "product" else ""
        heading += ", fast" if row.accumulate == "fast" else ""
        sizes = {"M": row.m, "N": row.n or "", "K": row.k}
        cell = cells.setdefault((*sizes.values(), row.experts), sizes)
        cell |= {"experts": row.experts} if row.experts else {}
        cell[heading] = significant(row.microseconds) or row.status
    say(f"\n{rows[0].suite}: microseconds a call")
    lines = [list(cell.values()) for cell in cells.values()]
    print_table(list(next(iter(cells.values()))), lines, left=())


def _print_summary(summary: Sequence[dict[str, Any]]) -> None:
    say("\nSpeed against each suite's baseline, torch, a product or a copy: geometric means")
    print_table(
        ["suite", "method", "scaling", "accumulate", "cells", "all", "M <= 64", "slowest"],
        [[f"{v:.2f}" if isinstance(v, float) else v for v in line.values()] for line in summary],
        left=range(4),
    )
