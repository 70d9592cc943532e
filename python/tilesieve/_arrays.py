"""Adapts the caller's arrays to the library, and results back.

Inside the package an array is a PyTorch tensor or an `Array`. Both have a `shape` and can be
passed to the library's functions as they are.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesieve._devices import CPU, Device, from_dlpack_device, parse_device
from tilesieve._native import library

# How NumPy holds the dtypes that it lacks.
_STORED_AS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_LEGACY_DEFAULT_STREAM = 1
_NO_STREAM = -1


class Array:
    """A DLPack array that needs no framework. On a GPU it lives on the default stream.

    Dtypes are named as in PyTorch: "bfloat16", "float32", "float8_e4m3fn".
    """

    __slots__ = ("_tensor", "foreign")

    def __init__(self, tensor: Any, *, foreign: bool = False) -> None:
        self._tensor = tensor
        self.foreign = foreign  # whether another framework uses the memory, on streams of its own

    @classmethod
    def empty(
        cls, shape: Sequence[int], dtype: str, device: object = CPU, *, foreign: bool = False
    ) -> Array:
        where = parse_device(device).native()
        return cls(library().empty_array(tuple(shape), dtype, where, foreign), foreign=foreign)

    @classmethod
    def from_numpy(
        cls, values: NDArray[Any], dtype: str | None = None, device: object = CPU
    ) -> Array:
        """`values` rounded to `dtype`. uint16 is taken for bfloat16's bits, and uint8 for FP8's."""
        if dtype == "bfloat16":
            values = values if values.dtype == np.uint16 else _bfloat16_bits(values)
        elif dtype is not None:
            values = values.astype(_STORED_AS.get(dtype, dtype), copy=False)
        return _share_numpy(np.require(values, requirements="C"), dtype).to(device)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self._tensor.dtype)

    @property
    def device(self) -> Device:
        return from_dlpack_device(*self.__dlpack_device__())

    def to(self, device: object) -> Array:
        """This array if it is on `device`, or else a copy of it, which must be contiguous."""
        if parse_device(device) == self.device:
            return self
        copy = Array.empty(self.shape, self.dtype, device)
        library().copy_array(copy, self)
        return copy

    def numpy(self) -> NDArray[Any]:
        """The values on the CPU; bfloat16 comes as float32, and FP8 as its bits."""
        stored = self.to(CPU).stored()
        if self.dtype == "bfloat16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored

    def stored(self) -> NDArray[Any]:
        """A writable view of a CPU array's memory, as integers where NumPy lacks the dtype."""
        dtype = np.dtype(_STORED_AS.get(self.dtype, self.dtype))
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * dtype.itemsize for stride in self._tensor.strides),
            "typestr": dtype.str,
            "data": (library().array_address(self), False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))

    def __tvm_ffi_object__(self) -> Any:
        return self._tensor

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if self.device != CPU and stream not in (None, 0, _LEGACY_DEFAULT_STREAM, _NO_STREAM):
            library().hand_over(self.device.native(), stream)
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._tensor.__dlpack_device__()
        return int(kind), int(index)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device})"


def _bfloat16_bits(values: NDArray[Any]) -> NDArray[np.uint16]:
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def _share_numpy(values: NDArray[Any], dtype: str | None = None) -> Array:
    import tvm_ffi

    if values.dtype.name in _STORED_AS:  # from ml_dtypes
        dtype = values.dtype.name
        values = values.view(_STORED_AS[dtype])
    if not (values.flags.aligned and values.dtype.isnative):
        values = values.astype(values.dtype.newbyteorder("="))
    try:
        # Only the versioned protocol can share read-only memory.
        capsule = values.__dlpack__(max_version=(1, 0))
    except (BufferError, TypeError):
        capsule = values.copy().__dlpack__()
    tensor = tvm_ffi.from_dlpack(capsule)
    return Array(library().reinterpret_array(tensor, dtype) if dtype in _STORED_AS else tensor)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def adopt(value: Any, name: str) -> Any:
    """The argument called `name` as a PyTorch tensor or an `Array`, sharing its memory."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{name} is on {value.device}; the CPU and CUDA GPUs are accepted")
        if value.is_nested or value.layout is not torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got a nested or sparse one")
        if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(value).__name__}; a plain tensor is accepted")
        return value.resolve_neg()
    if isinstance(value, Array):
        return value
    value = _without_gradient(value, name)
    if not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{name} must be a PyTorch tensor or a DLPack array, got {type(value).__name__}"
        )
    import tvm_ffi

    try:
        if isinstance(value, np.ndarray):
            return _share_numpy(value)
        return Array(tvm_ffi.from_dlpack(value), foreign=True)
    except BufferError as error:
        dtype = getattr(value, "dtype", "unknown")
        raise TypeError(f"{name}, of dtype {dtype}, cannot be shared: {error}") from None


def _without_gradient(value: Any, name: str) -> Any:
    """Refuses another framework's array whose gradient would be lost."""
    jax, paddle = sys.modules.get("jax"), sys.modules.get("paddle")
    if jax is not None and isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced by JAX; tilesieve takes concrete arrays, outside jax.jit, "
            "jax.grad and jax.vmap"
        )
    if paddle is not None and isinstance(value, paddle.Tensor) and not value.stop_gradient:
        if paddle.is_grad_enabled():
            raise TypeError(
                f"{name} needs a gradient, but tilesieve is forward only for Paddle; call it under "
                "paddle.no_grad()"
            )
        return value.detach()
    return value


def unwrapped(value: Any) -> Any:
    """All values of a DTensor, or of a collective's pending result, as a plain tensor."""
    if type(value).__name__ == "DTensor":
        value = value.full_tensor()
    return value.wait() if type(value).__name__ == "AsyncCollectiveTensor" else value


def adopt_integers(value: Any, name: str) -> Any:
    """`adopt` for offsets, ids and the like, which may also come as lists or unsigned."""
    value = unwrapped(value)
    if isinstance(value, list | tuple | range):
        try:
            value = np.asarray(value)
        except ValueError:
            raise ValueError(f"the rows of {name} must have one length") from None
        if value.size == 0:
            value = value.astype(np.int64)
    if isinstance(value, np.ndarray) and value.dtype.kind == "u":
        value = value.astype(np.int64)
    return adopt(value, name)


def device_of(array: Any) -> Device:
    return parse_device(array.device)


def context_of(array: Any) -> Any:
    """As `context_on`, for an adopted array. Only PyTorch's tensors are ordered on its stream."""
    return None if isinstance(array, Array) else array


def dtype_of(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def empty_like(like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    """A contiguous array of `like`'s kind and device; of its dtype too, unless one is named."""
    if isinstance(like, Array):
        return Array.empty(shape, dtype or like.dtype, like.device, foreign=like.foreign)
    if dtype is None:
        return like.new_empty(shape)
    return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def restore(result: Any, given: Any) -> Any:
    """`result` in the framework of `given`, an argument as the caller passed it."""
    if not isinstance(result, Array) or isinstance(given, Array):
        return result
    if isinstance(given, np.ndarray):
        if result.dtype not in _STORED_AS:
            return result.stored()
        ml_dtypes = importlib.import_module("ml_dtypes")
        return result.stored().view(getattr(ml_dtypes, result.dtype))
    if hasattr(given, "__array_namespace__"):
        framework = given.__array_namespace__()
    else:
        framework = sys.modules.get(type(given).__module__.partition(".")[0])
    return framework.from_dlpack(result) if hasattr(framework, "from_dlpack") else result
