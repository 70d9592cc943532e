"""FP8 matrix products, their quantizers, and their tuner."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tilesieve.fp8._products import gated_matmul, grouped_gated_matmul, grouped_matmul, matmul
from tilesieve.fp8._quantize import quantize
from tilesieve.fp8._tuning import TuningResult, cache_path, tune, tuning

if TYPE_CHECKING:
    from tilesieve.fp8._checkpoints import from_pretrained as from_pretrained
    from tilesieve.fp8._convert import convert as convert
    from tilesieve.fp8._experts import Experts as Experts
    from tilesieve.fp8._linear import Linear as Linear
    from tilesieve.fp8._report import report as report

# These need PyTorch, so they are imported on first use, and `import *` leaves them out.
_MODULES = {
    "Experts": "_experts",
    "Linear": "_linear",
    "convert": "_convert",
    "from_pretrained": "_checkpoints",
    "report": "_report",
}

__all__ = [
    "TuningResult",
    "cache_path",
    "gated_matmul",
    "grouped_gated_matmul",
    "grouped_matmul",
    "matmul",
    "quantize",
    "tune",
    "tuning",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
