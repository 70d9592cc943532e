"""What `torch.compile` needs from code that must also run without PyTorch.

A graph holds only tensors, so a mask crosses it as a token: a CPU tensor with one number, under
which an operator finds the mask when it runs. Guards see the token's shape and never its number,
which is why a new mask compiles nothing.
"""

from __future__ import annotations

import functools
import itertools
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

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
        from tilesieve import _mask_operator

        mask = _mask_operator.record(name, arguments, options)
        return otherwise(*arguments, **options) if mask is None else cast(_Result, mask)

    return call


class Referent(np.ndarray[Any, Any]):
    """A token's memory. It holds the mask's parts, which so live as long as any view of it."""

    handle: Any
    device_name: Any
    version: int  # of the mask, when the token was issued


_referents: weakref.WeakValueDictionary[int, Referent] = weakref.WeakValueDictionary()
# From a random start, so that a token saved by another process finds nothing here.
_numbers = itertools.count(secrets.randbits(62))


def issue_token(handle: Any, device: Any, version: int = 0) -> Any:
    """A new token, or None without PyTorch."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    referent = Referent(1, np.int64)
    referent.handle, referent.device_name, referent.version = handle, device, version
    referent[0] = number = next(_numbers)
    _referents[number] = referent
    return torch.from_numpy(referent)


def referent_of(token: Any) -> Referent:
    referent = _referents.get(token.item())
    if referent is None:
        raise RuntimeError(
            "the Mask that this graph refers to no longer exists. Keep it until the backward pass "
            "is over; in a program that is saved, build it inside the program"
        )
    return referent
