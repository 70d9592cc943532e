"""`tilesieve check`."""

from __future__ import annotations

import shlex
from collections import Counter
from typing import Annotated

import typer

from tilesieve._lab import simulated
from tilesieve._lab.cuda import program
from tilesieve.cli import _program
from tilesieve.cli._output import CHECK_FAILED, JsonFlag, print_json, print_table, progress, say

_STYLES = 6  # of schedule; that many consecutive seeds meet them all
_MAX_SEED = 2**62

KernelsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        help="Kernels or variants, such as `forward` or `'*/bf16/128x128'`; by default all. "
        "Or a CUDA file of your own, and after `--` the arguments of its `main`.",
        metavar="[KERNEL... | FILE.cu]",
        show_default=False,
    ),
]
CasesOption = Annotated[
    list[str] | None, typer.Option("--case", help="Only this case. May be given several times.")
]
AllFlag = Annotated[
    bool, typer.Option("--all", help="Every variant, also those that synchronise alike.")
]


def _list(cases: list[simulated.Case], *, as_json: bool) -> None:
    names: dict[str, list[str]] = {}
    for case in cases:
        names.setdefault(case.variant, []).append(case.name)
    if as_json:
        print_json(names)
    else:
        rows = [(variant, " ".join(its)) for variant, its in names.items()]
        print_table(["variant", "cases"], rows, left=(0, 1))


def _replay(case: simulated.Case, finding: simulated.Finding, first_seed: int) -> str:
    words = ["tilesieve", "check", case.variant, "--case", case.name, "--seed"]
    if finding.hazard == "unrepeatable":  # it takes two schedules to differ
        schedules = finding.seed - first_seed + 1
        return shlex.join([*words, str(first_seed), "--schedules", str(schedules)])
    return shlex.join([*words, str(finding.seed)])


def _check_file(request: _program.Request, seeds: range, *, as_json: bool) -> None:
    with program.built(request.path, request.options) as built, progress(len(seeds)) as announce:
        for seed in seeds:
            announce(f"{request.path}, seed {seed}")
            run = built.run(request.arguments, seed)
            if run.finding is not None:
                break
    faults = []
    if run.finding is not None:
        words = ["tilesieve", "check", str(request.path), *request.options, "--seed", str(seed)]
        words += ["--", *request.arguments] if request.arguments else []
        faults.append({**run.finding._asdict(), "replay": shlex.join(words)})
    _program.show_output(run)
    tried = seed - seeds.start + 1
    if as_json:
        print_json(
            {
                "launches": run.launches,
                "first_seed": seeds.start,
                "schedules": tried,
                "faults": faults,
            }
        )
    elif faults:
        say(f"{faults[0]['report']}\n  replay: {faults[0]['replay']}")
    else:
        rows = [(kernel, launches, tried) for kernel, launches in run.launches.items()]
        print_table(["kernel", "launches", "schedules"], rows)
        say("\nno faults found")
    if faults:
        raise typer.Exit(CHECK_FAILED)


def command(
    kernels: KernelsArgument = None,
    *,
    case: CasesOption = None,
    every_variant: AllFlag = False,
    seed: Annotated[
        int | None, typer.Option(min=0, max=_MAX_SEED, help="Replay this schedule.")
    ] = None,
    schedules: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, help="Seeds to try on each case: 6, or 1 with `--seed`."),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Name the variants and cases.")] = False,
    include: _program.IncludeOption = None,
    define: _program.DefineOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find races and deadlocks in our kernels or in a CUDA file, on the simulator. Needs no GPU."""
    first_seed = seed or 0
    count = schedules or (_STYLES if seed is None else 1)
    if request := _program.requested(kernels or [], include, define):
        if case or every_variant or list_only:
            raise ValueError("--case, --all and --list are for tilesieve's kernels, not for a file")
        _check_file(request, range(first_seed, first_seed + count), as_json=as_json)
        return
    cases = simulated.select(kernels or [], case or [], every_variant=every_variant)
    if list_only:
        _list(cases, as_json=as_json)
        return
    with progress(len(cases)) as announce:
        results = simulated.run_all(
            cases, lambda c: simulated.check(c, first_seed, count), announce
        )
        faults = [
            {
                "variant": c.variant,
                "case": c.name,
                **f._asdict(),
                "replay": _replay(c, f, first_seed),
            }
            for c, f in results
            if f is not None
        ]

    checked = Counter(c.variant for c in cases)
    if as_json:
        print_json(
            {"cases": checked, "first_seed": first_seed, "schedules": count, "faults": faults}
        )
    else:
        failed = Counter(fault["variant"] for fault in faults)
        rows = [(name, total, count, failed[name]) for name, total in checked.items()]
        print_table(["variant", "cases", "schedules", "faults"], rows)
        # A variant's other cases mostly meet the same fault again.
        for fault in {(f["variant"], f["hazard"]): f for f in reversed(faults)}.values():
            say(f"\n{fault['variant']}, case {fault['case']}", "bold red")
            say(f"{fault['report']}\n  replay: {fault['replay']}")
        say(f"\n{len(faults)} of {len(cases)} cases failed" if faults else "\nno faults found")
    if faults:
        raise typer.Exit(CHECK_FAILED)
