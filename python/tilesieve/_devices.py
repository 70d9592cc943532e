"""Devices, named as PyTorch names them, without needing PyTorch."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from tilesieve._native import library

_DLPACK_CPU_TYPES = (1, 3)  # plain and pinned host memory


class Device(str):
    """Either "cpu" or "cuda:N". PyTorch accepts it, and it equals that `torch.device`."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self.type == "cpu" else int(self.partition(":")[2])

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, str(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def native(self) -> Any:
        import tvm_ffi

        return tvm_ffi.device(self.type, self.index or 0)


CPU = Device("cpu")


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def parse_device(device: object) -> Device:
    """From a name, a `torch.device` or a GPU's number. Plain "cuda" is the current GPU."""
    name = f"cuda:{device}" if type(device) is int else str(device)
    if name in ("cpu", "cpu:0"):
        return CPU
    if name == "cuda":
        torch = _torch_with_cuda()
        return Device(f"cuda:{torch.cuda.current_device() if torch else 0}")
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", name):
        return Device(f"cuda:{int(match[1])}")
    raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")


def from_dlpack_device(kind: int, index: int) -> Device:
    return CPU if kind in _DLPACK_CPU_TYPES else Device(f"cuda:{index}")


def context_on(device: Device) -> Any:
    """A tensor that brings PyTorch's current stream and allocator on `device` into a mask's call.

    None, for the default stream and the library's own memory, unless PyTorch uses GPUs.
    """
    torch = _torch_with_cuda() if device.type == "cuda" else None
    if torch is None or (device.index or 0) >= torch.cuda.device_count():
        return None
    return torch.empty(0, device=str(device))


def synchronize(device: object) -> None:
    library().synchronize(parse_device(device).native())


def gpu_seconds(device: object, work: Callable[[], object]) -> float:
    """The GPU's time for what `work` enqueues on the default stream, by CUDA events."""

    def without_result() -> None:
        work()

    return float(library().gpu_seconds(parse_device(device).native(), without_result))
