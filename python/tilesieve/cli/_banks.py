"""`tilesieve banks`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab import simulated
from tilesieve._lab.cuda import program as cuda
from tilesieve._lab.nsight import logs, metrics, profiling, workload
from tilesieve._lab.nsight.counts import Kernel
from tilesieve.cli import _program
from tilesieve.cli._output import (
    CHECK_FAILED,
    JsonFlag,
    note,
    print_json,
    print_table,
    progress,
    report_error,
    warn,
)


def _simulate_file(request: _program.Request) -> list[simulated.BankLine]:
    with cuda.built(request.path, request.options) as built:
        run = built.run(request.arguments, seed=0, count_banks=True)
    _program.show_output(run)
    if run.finding is not None:
        raise RuntimeError(f"a fault ended the count: {run.finding.report}")
    return simulated.merged(run.banks)


def _simulate(kernels: Sequence[str], *, every_variant: bool) -> list[simulated.BankLine]:
    cases = simulated.select(kernels, [], every_variant=every_variant)
    with progress(len(cases)) as announce:
        results = simulated.run_all(cases, simulated.banks, announce)
        return simulated.merged(line for _, its in results for line in its)


def _print_lines(lines: Sequence[simulated.BankLine], *, as_json: bool) -> Counter[str]:
    if as_json:
        print_json({"lines": [line._asdict() for line in lines]})
    else:
        print_table(
            ["kernel", "line", "instruction", "executed", "wavefronts", "conflicts"],
            [(line.kernel, f"{line.file}:{line.line}", *line[3:]) for line in lines],
            left=(0, 1, 2),
        )
    totals: Counter[str] = Counter()
    for line in lines:
        totals[line.kernel] += line.conflicts
    return totals


def _tabulate(
    kernels: Sequence[Kernel], predicted: Mapping[str, int], *, as_json: bool
) -> dict[str, int | None]:
    if as_json:
        entries = [{**k._asdict(), "simulated": predicted.get(k.name)} for k in kernels]
        print_json({"kernels": entries})
    else:
        kinds = [
            kind
            for kind in (*metrics.KINDS, metrics.OTHER)
            if any(kind in k.conflicts for k in kernels)
        ]
        extra = ["simulated"] if predicted else []
        rows = [
            [
                k.launches,
                *(k.conflicts.get(kind, "-") for kind in kinds),
                "-" if k.total is None else k.total,
            ]
            + [predicted.get(k.name, "-")] * len(extra)
            + [k.name]
            for k in kernels
        ]
        headings = ["launches", *kinds, "total", *extra, "kernel"]
        print_table(headings, rows, left=(len(headings) - 1,))
    for kernel in (kernel for kernel in kernels if kernel.gap):
        warn(f"{kernel.name}: {kernel.gap}")
    return {kernel.name: None if kernel.gap else kernel.total for kernel in kernels}


def _profile(program: Sequence[str], *, as_json: bool) -> dict[str, int | None]:
    if program:
        return _tabulate(profiling.profile(program, note), {}, as_json=as_json)
    kernels = profiling.profile(workload.COMMAND, note)
    note("simulating the same calls")
    return _tabulate(kernels, workload.predict([k.name for k in kernels]), as_json=as_json)


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            help="Kernels or a CUDA file, as for `check`. With `--ncu`: a command, after `--`.",
            metavar="[KERNEL... | FILE.cu | -- COMMAND...]",
            show_default=False,
        ),
    ] = None,
    *,
    every_variant: Annotated[bool, typer.Option("--all", help="Simulate every variant.")] = False,
    ncu: Annotated[bool, typer.Option("--ncu", help="Measure with Nsight Compute.")] = False,
    log: Annotated[
        Path | None, typer.Option(help="Read Nsight Compute's output, text or CSV; `-` for stdin.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--max", min=0, help="Exit with 1 if a kernel has more conflicts.")
    ] = None,
    include: _program.IncludeOption = None,
    define: _program.DefineOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Count shared-memory bank conflicts: for each source line on the simulator, or by Nsight."""
    if ncu and log is not None:
        raise ValueError("--ncu measures and --log reads a file: give one of them")
    if every_variant and (ncu or log is not None):
        raise ValueError("--all is for the simulator; it cannot go with --ncu or --log")
    if log is not None and words:
        raise ValueError(f"--log takes no kernels and no command, got {words[0]!r}")
    request = _program.requested([] if ncu else words or [], include, define)
    if request is not None and every_variant:
        raise ValueError("--all is for tilesieve's kernels, not for a file")
    totals: Mapping[str, int | None]  # None if the count is incomplete
    if request is not None:
        totals = _print_lines(_simulate_file(request), as_json=as_json)
    elif log is not None:
        source = Path("/dev/stdin") if str(log) == "-" else log
        totals = _tabulate(logs.read(source), {}, as_json=as_json)
    elif ncu:
        totals = _profile(words or [], as_json=as_json)
    else:
        lines = _simulate(words or [], every_variant=every_variant)
        totals = _print_lines(lines, as_json=as_json)
    if limit is None:
        return
    failed = {name: count for name, count in totals.items() if count is None or count > limit}
    for name, count in failed.items():
        found = "no complete count" if count is None else f"{count} conflicts"
        report_error(f"{name} has {found}; --max is {limit}")
    if failed:
        raise typer.Exit(CHECK_FAILED)
