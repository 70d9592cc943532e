"""Runs examples/cuda on the simulator and under NVIDIA's tools, and prints both sides' findings.

Needs a Hopper GPU with nvcc, compute-sanitizer and Nsight Compute.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tilesieve._lab.cuda import program
from tilesieve._lab.nsight import profiling
from tilesieve.cli._output import note, print_table

_EXAMPLES = Path(__file__).parents[1] / "examples/cuda"
_OTHER_FORMS = {"transpose": ["padded", "padded fault"], "pipeline": ["early fault"]}
_TOOLS = ("racecheck", "memcheck")
_SEEDS = 6


class Case(NamedTuple):
    command: list[str]  # on the GPU
    verdict: str  # the simulator's, or "-"
    conflicts: int

    @property
    def name(self) -> str:
        return " ".join([Path(self.command[0]).name, *self.command[1:]])


def _cases(folder: Path, source: Path) -> list[Case]:
    executable = str(folder / source.stem)
    subprocess.run(["nvcc", "-arch=sm_90", "-lineinfo", source, "-o", executable], check=True)
    cases = []
    with program.built(source) as built:
        for form in ["", "fault", *_OTHER_FORMS.get(source.stem, [])]:
            runs = [built.run(form.split(), seed, count_banks=True) for seed in range(_SEEDS)]
            verdict = ", ".join({run.finding.hazard if run.finding else "-" for run in runs})
            conflicts = sum(line.conflicts for line in runs[0].banks)
            cases.append(Case([executable, *form.split()], verdict, conflicts))
    return cases


def _sanitize(tool: str, case: Case) -> str:
    if case.verdict == "deadlock":  # it could hang the GPU
        return "not run"
    command = ["compute-sanitizer", "--tool", tool, *case.command]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    summary = re.search(r"SUMMARY: (\d+) ", output)
    if summary is None:
        raise RuntimeError(f"{shlex.join(command)} gave no summary:\n{output}")
    if "Invalid __" in output:
        return "out of bounds"
    if "Race reported" in output:
        return "race" if "Error: Race" in output else "race (warning)"
    return "-" if summary[1] == "0" else "error"


def _compare_conflicts(cases: list[Case]) -> None:
    script = " && ".join(shlex.join(case.command) for case in cases)
    measured = profiling.profile(["sh", "-c", script], note)
    rows = [
        [case.name, case.conflicts, kernel.total, kernel.conflicts, kernel.name]
        for case, kernel in zip(cases, measured, strict=True)
    ]
    print_table(["program", "simulator", "Nsight", "by kind", "kernel"], rows, left=(0, 3, 4))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        groups = pool.map(partial(_cases, Path(folder)), sorted(_EXAMPLES.glob("*.cu")))
        cases = [case for group in groups for case in group]
        _compare_conflicts([case for case in cases if case.verdict == "-"])
        verdicts = [pool.map(partial(_sanitize, tool), cases) for tool in _TOOLS]
        rows = [
            [case.name, case.verdict, *its] for case, *its in zip(cases, *verdicts, strict=True)
        ]
    print_table(["program", "simulator", *_TOOLS], rows, left=range(4))


if __name__ == "__main__":
    main()
