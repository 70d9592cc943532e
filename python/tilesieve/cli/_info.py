"""`tilesieve info`"""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Annotated

import typer

from tilesieve import _native, fp8
from tilesieve._lab import machine
from tilesieve._lab.files import read_json
from tilesieve.cli._output import JsonFlag, print_json, say


def command(
    version: Annotated[bool, typer.Option("--version", help="Print only the version.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show versions, devices, back ends and the tuning cache."""
    library = _native.library()
    if version:
        say(f"tilesieve {library.version()}")
        return
    runtime, driver = map(machine.cuda_version_text, _native.cuda_versions())
    packages = {name: _installed_version(name) for name in ("numpy", "apache-tvm-ffi", "torch")}
    versions = {"tilesieve": str(library.version()), "python": platform.python_version()} | packages
    cpu = {
        "name": machine.cpu_name(),
        "cores": len(os.sched_getaffinity(0)),
        "instruction_set": str(library.cpu_instruction_set()),
    }
    gpus, backends = _native.gpus(), _native.backends()
    path = str(_native.library_path("tilesieve_python"))
    why_no_gpu = str(library.why_no_gpu()) or None
    cache = _tuning_cache()
    if as_json:
        cuda = {"cuda_runtime": runtime, "cuda_driver": driver}
        devices = {"cpu": cpu, "gpus": [gpu._asdict() for gpu in gpus], "why_no_gpu": why_no_gpu}
        about = {"versions": versions | cuda, "library": path, **devices, "backends": backends}
        print_json(about | {"cache": cache})
        return

    lines = {name: number or "not installed" for name, number in versions.items()}
    lines["library"] = path
    lines["CUDA"] = "built without it"
    if runtime:
        lines["CUDA"] = f"built with {runtime}; {f'driver {driver}' if driver else 'no driver'}"
    lines["CPU"] = "{name}, {cores} cores, {instruction_set}".format_map(cpu)
    lines |= {f"GPU {gpu.ordinal}": _describe(gpu) for gpu in gpus}
    if not gpus:
        lines["GPU"] = f"none: {why_no_gpu}"
    lines["back ends"] = ", ".join(backends)
    state = cache["problem"] or f"{cache['entries']} entries"
    lines["tuning cache"] = f"{cache['path']} ({state})"
    for name, text in lines.items():
        say(f"{name:16}{text}")


def _tuning_cache() -> dict[str, object]:
    path, entries, problem = fp8.cache_path(), 0, None
    try:
        entries = len(read_json(path)["entries"]) if path.exists() else 0
    except (OSError, ValueError, KeyError, TypeError):
        problem = "unreadable"
    return {"path": str(path), "entries": entries, "problem": problem}


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe(gpu: _native.Gpu) -> str:
    return (
        f"{gpu.name}, sm{gpu.compute_capability}, {gpu.multiprocessors} SMs, "
        f"{gpu.memory_bytes / 2**30:.0f} GiB, {gpu.l2_bytes / 2**20:.0f} MiB of L2"
    )
