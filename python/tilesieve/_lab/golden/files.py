"""A file of ground truth, and which one belongs to a back end."""

from __future__ import annotations

import json
import platform
import re
from pathlib import Path

from tilesieve import _native
from tilesieve._lab import machine
from tilesieve._lab.files import read_json, write_atomically

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent / "truth"
# A release whose kernels give other bits takes the next number, and the old file goes.
GENERATIONS = {"sm90": 4, "sm80": 2, "sim": 4, "sim-sm80": 2, "cpu": 3}

Hashes = dict[str, dict[str, str]]  # by case and tensor


def _kernels_of(backend: str) -> str:
    return "sim-sm80" if backend == "sim" and machine.kernels_of(backend) == "sm80" else backend


def generation(backend: str) -> int:
    return GENERATIONS[_kernels_of(backend)]


def path_of(backend: str, folder: Path) -> Path:
    """AVX2 and AVX-512 agree with each other, but not with code that has no fused multiply-add."""
    portable = backend == "cpu" and _native.library().cpu_instruction_set() == "portable"
    return folder / f"{_kernels_of(backend)}{'-portable' * portable}-{generation(backend)}.json"


def latest_beside(path: Path) -> Path | None:
    """`path`, or else its back end's file of the latest other generation in that folder."""
    if path.exists():
        return path
    name = re.compile(rf"{path.stem.rpartition('-')[0]}-\d+\.json")
    others = (other for other in path.parent.glob("*.json") if name.fullmatch(other.name))
    return max(others, key=generation_of, default=None)


def generation_of(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def read(path: Path, backend: str) -> Hashes:
    content = read_json(path)
    if not isinstance(content, dict) or "version" not in content:
        raise ValueError(f"{path} is no file of ground truth: it names no version")
    for key, expected in (("version", FORMAT_VERSION), ("backend", backend)):
        if content.get(key) != expected:
            raise ValueError(f"{path}: {key} is {content.get(key)!r}; expected {expected!r}")
    cases = content.get("cases")
    if not isinstance(cases, dict) or not all(isinstance(each, dict) for each in cases.values()):
        raise ValueError(f"{path}: `cases` must give each case's hashes by tensor")
    return cases


def write(path: Path, backend: str, cases: Hashes) -> None:
    """A line for each case, so that a diff shows which have changed."""
    toolchain = [str(_native.library().compiler()), " ".join(platform.libc_ver())]
    if machine.is_on_gpu(backend):
        toolchain.append(f"CUDA {machine.cuda_version_text(_native.cuda_versions()[0])}")
    about = {
        "version": FORMAT_VERSION,
        "backend": backend,
        "generation": generation(backend),
        "device": machine.device_name(backend),
        "toolchain": ", ".join(toolchain),
    }
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in about.items())
    body = ",\n".join(f"  {json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases))
    write_atomically(path, f'{{\n{head} "cases": {{\n{body}\n }}\n}}\n')
