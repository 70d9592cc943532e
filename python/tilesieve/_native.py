"""Finds and loads the compiled library, on first use."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    ordinal: int
    name: str
    compute_capability: int
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int


def library_path(name: str) -> Path:
    """Where `lib{name}.so` is: in $TILESIEVE_LIBRARY_DIR, or else in the package."""
    folder = os.environ.get("TILESIEVE_LIBRARY_DIR") or Path(__file__).parent / "_libs"
    path = Path(folder, f"lib{name}.so").absolute()
    if not path.is_file():
        raise ImportError(
            f"{path} does not exist. Install tilesieve with pip, or build it and set "
            "TILESIEVE_LIBRARY_DIR to the build's lib folder."
        )
    return path


@functools.cache
def library() -> Any:
    """The functions that src/bindings exports, as attributes."""
    # Imported late because it imports PyTorch, where that is installed.
    import tvm_ffi

    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", RuntimeError)
    tvm_ffi.register_error("tilesieve.OutOfMemory", out_of_memory)
    return tvm_ffi.load_module(str(library_path("tilesieve_python")))


def backends() -> list[str]:
    """The back ends that run on this machine, fastest first."""
    return [str(name) for name in library().backends()]


def gpus() -> list[Gpu]:
    return [Gpu(*row) for row in library().gpus()]


def cuda_versions() -> tuple[int, int]:
    """The runtime's and the driver's, as 13000 for 13.0; 0 for one that is absent."""
    runtime, driver = library().cuda_versions()
    return runtime, driver
