"""`tilesieve golden record` and `check`"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated

import typer

from tilesieve import _native
from tilesieve._lab import machine
from tilesieve._lab.files import require_writable
from tilesieve._lab.golden import files, grid
from tilesieve._lab.golden.runs import Run
from tilesieve._lab.trial import describe
from tilesieve.cli import _options as options
from tilesieve.cli._output import CHECK_FAILED, JsonFlag, print_json, progress, say

command = typer.Typer()

Backends = Annotated[
    list[str] | None, typer.Option("--backend", help="By default, all that run here.")
]
Folder = Annotated[
    Path | None, typer.Option("--dir", help="The files' folder; by default the package's own.")
]
Only = Annotated[str, typer.Option(help="Only the cases whose name holds this text.")]


@dataclass(frozen=True)
class Finding:
    case: str
    problem: str
    changed: list[str] = field(default_factory=list)
    within_tolerance: bool | None = None


@dataclass(frozen=True)
class Report:
    backend: str
    file: str
    generation: int  # of the file
    kernel_generation: int
    cases: int
    passed: int
    findings: list[Finding]

    @classmethod
    def of(cls, backend: str, path: Path, cases: int, findings: list[Finding]) -> Report:
        generations = files.generation_of(path), files.generation(backend)
        return cls(backend, str(path), *generations, cases, cases - len(findings), findings)


@command.command()
def record(
    backend: Backends = None, folder: Folder = None, only: Only = "", as_json: JsonFlag = False
) -> None:
    """Record the hashes of each case that matches the float64 reference."""
    reports = []
    for name in _backends(backend):
        path, cases = files.path_of(name, folder or files.SHIPPED), _cases(name, only)
        require_writable(path)
        known = grid.cases_for(name)
        old = files.read(path, name) if path.exists() else {}
        hashes = {case: recorded for case, recorded in old.items() if case in known}
        findings = []
        for case, run in _runs(name, cases):
            if fault := _fault(run):
                findings.append(Finding(case, f"not recorded: {fault}", within_tolerance=False))
            else:
                hashes[case] = run.hashes
        files.write(path, name, hashes)
        reports.append(Report.of(name, path, len(cases), findings))
    _finish(reports, "recorded in", as_json)


@command.command()
def check(
    backend: Backends = None, folder: Folder = None, only: Only = "", as_json: JsonFlag = False
) -> None:
    """Compare each case's bits with those recorded."""
    reports = []
    for name in _backends(backend):
        path, cases = files.path_of(name, folder or files.SHIPPED), _cases(name, only)
        if found := files.latest_beside(path):
            recorded = files.read(found, name)
            compared = (_compare(case, run, recorded) for case, run in _runs(name, cases))
            reports.append(Report.of(name, found, len(cases), list(filter(None, compared))))
        else:
            problem = f"{path} does not exist; `tilesieve golden record` makes it"
            report = Report.of(name, path, len(cases), [Finding("all cases", problem)])
            reports.append(replace(report, passed=0))
    _finish(reports, "match", as_json)


def _backends(names: Sequence[str] | None) -> list[str]:
    return [machine.require_backend(name) for name in options.words(names)] or _native.backends()


def _cases(backend: str, only: str) -> dict[str, Callable[[], Run]]:
    cases = grid.cases_for(backend)
    if chosen := {name: run for name, run in cases.items() if only in name}:
        return chosen
    raise ValueError(f"no case's name holds {only!r}; they read like {next(iter(cases))!r}")


def _runs(backend: str, cases: Mapping[str, Callable[[], Run]]) -> Iterator[tuple[str, Run]]:
    with progress(len(cases)) as start:
        for name, run in cases.items():
            start(f"{backend}: {name}")
            yield name, run()


def _fault(run: Run) -> str:
    return "; ".join(describe(verdict) for verdict in run.check() if not verdict.passed)


def _compare(case: str, run: Run, truth: files.Hashes) -> Finding | None:
    if case not in truth:
        return Finding(case, "missing from the file")
    names = dict.fromkeys([*run.hashes, *truth[case]])
    changed = [name for name in names if run.hashes.get(name) != truth[case].get(name)]
    if not changed:
        return None
    fault = _fault(run)
    verdict = f"out of tolerance: {fault}" if fault else "still within tolerance"
    return Finding(case, f"{', '.join(changed)} changed, {verdict}", changed, not fault)


def _finish(reports: Sequence[Report], verb: str, as_json: bool) -> None:
    passed = not any(report.findings for report in reports)
    if as_json:
        print_json({"passed": passed, "backends": [asdict(report) for report in reports]})
    else:
        for report in reports:
            for finding in report.findings:
                say(f"{report.backend}: {finding.case}: {finding.problem}", "red")
            say(f"{report.backend}: {report.passed} of {report.cases} cases {verb} {report.file}")
            if report.generation != report.kernel_generation:
                say(
                    f"{report.backend}: that file is of generation {report.generation}, and these "
                    f"kernels are of generation {report.kernel_generation}, whose bits may differ. "
                    "`tilesieve golden record` writes a new file beside it."
                )
    if not passed:
        raise typer.Exit(CHECK_FAILED)
