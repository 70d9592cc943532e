"""Runs examples/cuda on the simulator and under NVIDIA's tools, and prints both sides' findings.

Needs a GPU with nvcc, compute-sanitizer and Nsight Compute. docs/tools/cuda-files.md has the table.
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
_OTHER_FORMS = {"transpose": ["padded"], "pipeline": ["early"]}
_SEEDS = 6


class Row(NamedTuple):
    command: list[str]  # on the GPU
    verdicts: list[str]
    conflicts: int | None  # simulated, for a right kernel


def _sanitize(tool: str, command: list[str]) -> str:
    run = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *command], capture_output=True, text=True, check=False
    )
    summary = re.search(r"SUMMARY: (\d+) ", run.stdout)
    if summary is None:
        raise RuntimeError(f"{tool} gave no summary:\n{run.stdout}{run.stderr}")
    if "Invalid __" in run.stdout:
        return "out of bounds"
    if "Race reported" in run.stdout:
        return "race" if "Error: Race" in run.stdout else "race (warning)"
    return "-" if summary[1] == "0" else "error"


def _on_gpu(command: list[str]) -> list[str]:
    status = subprocess.run(command, capture_output=True, check=False).returncode
    tools = [_sanitize(tool, command) for tool in ("racecheck", "memcheck")]
    return [*tools, "right" if status == 0 else "wrong"]


def _rows(folder: Path, source: Path) -> list[Row]:
    executable = str(folder / source.stem)
    subprocess.run(["nvcc", "-arch=native", "-lineinfo", source, "-o", executable], check=True)
    forms = [[], *([form] for form in _OTHER_FORMS.get(source.stem, []))]
    rows = []
    with program.built(source) as built:
        for arguments in [[*form, *fault] for form in forms for fault in ([], ["fault"])]:
            if arguments == ["early"]:  # only its fault differs
                continue
            runs = [built.run(arguments, seed, count_banks=True) for seed in range(_SEEDS)]
            verdict = ", ".join({run.finding.hazard if run.finding else "-" for run in runs})
            command = [executable, *arguments]
            gpu = ["not run"] * 3 if verdict == "deadlock" else _on_gpu(command)
            conflicts = sum(line.conflicts for line in runs[0].banks) if verdict == "-" else None
            rows.append(Row(command, [verdict, *gpu], conflicts))
    return rows


def _name(row: Row) -> str:
    return " ".join([Path(row.command[0]).name, *row.command[1:]])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        groups = pool.map(partial(_rows, Path(folder)), sorted(_EXAMPLES.glob("*.cu")))
        rows = [row for group in groups for row in group]
        print_table(
            ["program", "simulator", "racecheck", "memcheck", "result"],
            [[_name(row), *row.verdicts] for row in rows],
            left=range(5),
        )
        right = [row for row in rows if row.conflicts is not None]
        script = " && ".join(shlex.join(row.command) for row in right)
        measured = profiling.profile(["sh", "-c", script], note)
    print_table(
        ["program", "simulated conflicts", "Nsight", "by kind", "kernel"],
        [
            [_name(row), row.conflicts, kernel.total, kernel.conflicts, kernel.name]
            for row, kernel in zip(right, measured, strict=True)
        ],
        left=(0, 3, 4),
    )


if __name__ == "__main__":
    main()
