"""Runs Nsight Compute, and explains its refusals."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tilesieve._lab.files import read_text
from tilesieve._lab.nsight import logs, metrics
from tilesieve._lab.nsight.counts import Kernel

_NO_PERMISSION = (
    "Nsight Compute may not read the GPU's counters (ERR_NVGPUCTRPERM). Run it as root, give the "
    "container CAP_SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0. "
    "Without --ncu, `tilesieve banks` counts conflicts on the simulator."
)


def _find_ncu() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", os.defpath), *(f"{home}/bin" for home in homes if home)]
    ncu = shutil.which("ncu", path=os.pathsep.join(folders))
    if ncu is None:
        raise ValueError(
            "Nsight Compute (ncu) is not on PATH or under $CUDA_HOME/bin. Install it with the CUDA "
            "toolkit, or profile on another machine and read the output with --log FILE."
        )
    return ncu


def _refusal(output: str, otherwise: str) -> ValueError:
    if "ERR_NVGPUCTRPERM" in output:
        return ValueError(_NO_PERMISSION)
    errors = [line for line in output.splitlines() if line.startswith("==ERROR==")]
    return ValueError("\n".join([otherwise, *errors[:5]]))


def _device_metrics(ncu: str) -> list[str]:
    query = subprocess.run(
        [ncu, "--query-metrics"], capture_output=True, text=True, errors="replace", check=False
    )
    names = [words[0] for line in query.stdout.splitlines() if (words := line.split())]
    chosen = metrics.choose(names)
    if not chosen:
        raise _refusal(
            query.stdout + query.stderr,
            "`ncu --query-metrics` lists no counter of bank conflicts: "
            "--ncu needs an NVIDIA GPU and a driver that this ncu supports.",
        )
    return chosen


def profile(command: Sequence[str], note: Callable[[str], None]) -> list[Kernel]:
    """The conflicts of each kernel that `command` launches. Its own output goes to stderr."""
    ncu = _find_ncu()
    if shutil.which(command[0]) is None:
        raise ValueError(f"cannot profile {command[0]!r}: it is not a program that can be run")
    wanted = _device_metrics(ncu)
    note(f"profiling {shlex.join(command)}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        options = ["--csv", "--print-units", "base", "--clock-control", "none"]
        options += ["--target-processes", "all", "--metrics", ",".join(wanted)]
        run = subprocess.run(
            [ncu, *options, "--log-file", str(log).replace("%", "%%"), *command],
            stdout=sys.__stderr__,
            check=False,
        )
        output = read_text(log) if log.exists() else ""
    if run.returncode != 0 or "ERR_NVGPUCTRPERM" in output:
        raise _refusal(output, f"profiling failed with exit status {run.returncode}")
    if "Metric Name" not in output:
        raise _refusal(output, f"{shlex.join(command)} launched no kernel")
    return logs.parse(output, Path("ncu's output"))
