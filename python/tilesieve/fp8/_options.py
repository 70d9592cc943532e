"""The names that FP8 options go by, and scales as the library takes them."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilesieve._arguments import optional_number
from tilesieve._arrays import Array, adopt, is_torch
from tilesieve._native import library

SCALINGS = ("tensor", "row", "group", "block")
OF_WEIGHTS = ("tensor", "row", "block")
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
FP8_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
OUT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", **FP8_DTYPES}


def one_of(value: Any, name: str, accepted: Sequence[str | None]) -> str:
    """`value` as the library spells it."""
    if (value is None or isinstance(value, str)) and value in accepted:
        return value or "none"
    raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}; got {value!r}")


def is_fast(accumulate: Any) -> bool:
    return one_of(accumulate, "accumulate", ("precise", "fast")) == "fast"


def backend_name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"backend must be a name such as 'auto', got {value!r}")
    return value


def dtype_name(value: Any, name: str, accepted: dict[str, str]) -> str:
    """The full name of a dtype that is given by its short or full name, or as a framework's."""
    text = value.__name__ if isinstance(value, type) else str(value).rpartition(".")[2]
    full = accepted.get(text, text)
    if full in accepted.values():
        return full
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"{name} must be one of {', '.join(map(repr, accepted))}, or such a dtype; got {value!r}"
    )


def adopt_scale(value: Any, name: str) -> Any:
    """A float, or an adopted array."""
    if isinstance(value, numbers.Real | np.generic):
        return optional_number(value.item() if isinstance(value, np.generic) else value, name)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name} must be a number or an array, got {type(value).__name__}")
    return adopt(value, name)


def scalar_like(array: Any, scale: float) -> Any:
    """`scale` as an fp32 array of no axes, beside `array`."""
    if not 2.0**-126 <= abs(scale) < 2.0**128:
        raise ValueError(f"a scale must be finite and not 0 in float32, got {scale}")
    if is_torch(array):
        import torch

        return array.new_full((), scale, dtype=torch.float32)
    return Array.from_numpy(np.array(scale, np.float32), device=array.device)


def is_recorded(arrays: Sequence[Any]) -> bool:
    """Whether the compiler or autograd must see a call on PyTorch tensors."""
    import torch  # not from sys.modules, which changes while the compiler reads it

    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    return False


def require_matrices(array: Any, name: str) -> None:
    if len(array.shape) < 2:
        raise ValueError(f"{name} must have at least 2 axes, got shape {list(array.shape)}")


def raise_warnings(stacklevel: int) -> None:
    """Pass on what the library has warned this thread of."""
    for text in library().fp8_take_warnings():
        warnings.warn(str(text), RuntimeWarning, stacklevel=stacklevel + 1)
