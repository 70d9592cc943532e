"""FP8 matrix products, their quantizers, and their tuner."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilesieve.fp8._products import gated_matmul, matmul
from tilesieve.fp8._quantize import quantize
from tilesieve.fp8._tuning import TuningResult, cache_path, tune, tuning

if TYPE_CHECKING:
    from tilesieve.fp8._convert import convert as convert
    from tilesieve.fp8._linear import Linear as Linear

# Without Linear and convert, so that `import *` needs no PyTorch.
__all__ = ["TuningResult", "cache_path", "gated_matmul", "matmul", "quantize", "tune", "tuning"]


def __getattr__(name: str) -> Any:
    if name == "Linear":
        from tilesieve.fp8._linear import Linear

        return Linear
    if name == "convert":
        from tilesieve.fp8._convert import convert

        return convert
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
