"""scikit-build-core's backend, which also fetches NVIDIA's compiler if there is no suitable one."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build as backend
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

NVCC = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2"  # as in the dependency group `nvcc`

_TOOLS = Path(__file__).parent
_VARIABLES = ("CMAKE_ARGS", "SKBUILD_CMAKE_ARGS", "SKBUILD_CMAKE_DEFINE")
_ALREADY_DECIDED = re.compile(
    r"TILESIEVE_CUDA(:BOOL)?=(OFF|NO?|FALSE|0)\b|CMAKE_CUDA_COMPILER[:=]|wheel\.cmake=false", re.I
)


def _is_ours_to_choose(settings: Settings) -> bool:
    words = [os.environ.get(name, "") for name in _VARIABLES]
    words += [f"{key}={value}" for key, value in (settings or {}).items()]
    return not _ALREADY_DECIDED.search(" ".join(words))


def _find_nvcc(*more: Path) -> str:
    return subprocess.check_output(["sh", _TOOLS / "find_nvcc.sh", *more], text=True).strip()


def _missing(settings: Settings) -> list[str]:
    return [NVCC] if _is_ours_to_choose(settings) and not _find_nvcc() else []


def _choose_nvcc(settings: Settings) -> None:
    if not _is_ours_to_choose(settings):
        return
    nvcc = _find_nvcc()
    if not nvcc and (nvcc := _find_nvcc(*(Path(p, "nvidia/cu13/bin/nvcc") for p in sys.path))):
        subprocess.check_call(["sh", _TOOLS / "link_pypi_toolkit.sh", Path(nvcc).parents[1]])
    if nvcc:  # otherwise CMake stops, and says why
        os.environ["CUDACXX"] = nvcc


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return backend.get_requires_for_build_wheel(config_settings) + _missing(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return backend.get_requires_for_build_editable(config_settings) + _missing(config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose_nvcc(config_settings)
    return backend.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose_nvcc(config_settings)
    return backend.build_editable(wheel_directory, config_settings, metadata_directory)
