"""What `torch.compile` needs from code that must also run without PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def untraced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Has `torch.compile` break its graph around a function that calls the library."""

    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        target = sys.modules["torch"].compiler.disable(function) if is_compiling() else function
        return target(*arguments, **options)

    return call


def traceable(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Has `torch.compile` record a method of `Mask` that returns a mask as one operator."""
    name, otherwise = method.__name__, untraced(method)

    @functools.wraps(method)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if not is_compiling():
            return method(*arguments, **options)
        from tilesieve.torch import _mask_operator

        mask = _mask_operator.record(name, arguments, options)
        return otherwise(*arguments, **options) if mask is None else cast(_Result, mask)

    return call
