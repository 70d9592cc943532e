"""What this machine has."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from tilesieve import _native


def _field(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def cpu_name() -> str:
    return _field("/proc/cpuinfo", r"^model name\s*: (.+)") or platform.machine()


def free_host_bytes() -> int:
    """What a process can still take, within its container's limit."""
    free = int(_field("/proc/meminfo", r"^MemAvailable:\s*(\d+)") or 1 << 40) * 1024
    limit = _field("/sys/fs/cgroup/memory.max", r"^(\d+)")
    used = _field("/sys/fs/cgroup/memory.stat", r"^anon (\d+)")
    return min(free, int(limit) - int(used or 0)) if limit else free


def shortage(needed_bytes: int, free_bytes: int) -> str | None:
    if needed_bytes <= free_bytes:
        return None
    return f"needs {needed_bytes / 2**30:.1f} GiB of memory; {free_bytes / 2**30:.1f} are free"


def is_on_gpu(backend: str) -> bool:
    return backend not in ("cpu", "sim")


def refuse_to_time_simulator(backend: str) -> None:
    if backend == "sim":
        raise ValueError("the simulator's times say nothing about speed; use another --backend")


def kernels_of(backend: str) -> str:
    """The back end whose source runs."""
    return (os.environ.get("TILESIEVE_SIM_KERNELS") or "sm90") if backend == "sim" else backend


def device_of(backend: str) -> str:
    """For a GPU back end, the first card that runs it."""
    return f"cuda:{_gpu_of(backend).ordinal}" if is_on_gpu(backend) else "cpu"


def device_name(backend: str) -> str:
    return _gpu_of(backend).name if is_on_gpu(backend) else cpu_name()


def _gpu_of(backend: str) -> _native.Gpu:
    capabilities = range(90, 91) if backend == "sm90" else range(80, 1000)
    return next(gpu for gpu in _native.gpus() if gpu.compute_capability in capabilities)


def cuda_version_text(number: int) -> str | None:
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def require_backend(name: str) -> str:
    """The back end that `name` means here: for "auto", the fastest."""
    available = _native.backends()
    if name == "auto":
        return available[0]
    if name not in available:
        message = f"backend is {name!r}; this machine runs {', '.join(available)}"
        reason = _native.library().why_no_gpu() if name in ("sm90", "sm80") else ""
        raise ValueError(f"{message}, since {reason}" if reason else message)
    return name
