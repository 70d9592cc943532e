"""What the layers below `Mask` know of one: the library's object, and its token.

A graph holds only tensors, so a mask crosses it as a token: a CPU tensor with one number, under
which an operator finds the mask when it runs. Guards see the token's shape and never its number,
which is why a new mask compiles nothing.
"""

from __future__ import annotations

import itertools
import secrets
import sys
import weakref
from typing import Any, ClassVar

import numpy as np

from tilesieve._devices import Device
from tilesieve._native import library


class MaskHandle:
    __slots__ = ("__weakref__", "_device", "_from_numpy", "_handle", "_token")

    _handle: Any
    _device: Device
    _from_numpy: bool
    _token: Any

    _public: ClassVar[Any]  # `Mask`, whose constructors a graph calls by name

    def __tvm_ffi_object__(self) -> Any:
        return self._handle

    def _version(self) -> int:
        """How often `copy_` has overwritten the mask."""
        return int(library().mask_version(self._handle))

    def _fresh_token(self) -> Any:
        return issue_token(self._handle, self._device, self._version())


def mask_of_token(token: Any) -> Any:
    """A `Mask` that finds the rest of itself when it is first used."""
    mask = MaskHandle._public.__new__(MaskHandle._public)
    mask._token = token
    return mask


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
