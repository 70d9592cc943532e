"""A linear layer with FP8 weights, for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilesieve._arrays import dtype_of
from tilesieve._tracing import is_compiling
from tilesieve.fp8 import _options as options
from tilesieve.fp8._products import matmul
from tilesieve.fp8._quantize import quantize, scale_shape

# Casts of a module pass over integers, so these buffers go through them as such.
_KEPT_AS = {"weight": torch.uint8, "weight_scale": torch.int32, "input_scale": torch.int32}


class _NoGradient(torch.autograd.Function):
    """Lets a model run forward in grad mode, but no backward pass end here in silence."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        return compute(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("tilesieve.fp8.Linear is forward only: it has no gradient")


def _scale_tensor(scale: Any, name: str, weight: Tensor) -> Tensor:
    scale = options.adopt_scale(scale, name)
    if isinstance(scale, float):
        scale = options.scalar_like(weight, scale)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        raise TypeError(f"{name} must be a number or a floating-point tensor, got {scale!r}")
    return scale.detach().to(weight.device, torch.float32)


class Linear(torch.nn.Module):
    """`x @ weight.T + bias` through FP8, forward only. The result has the dtype of `x`.

    Each call quantizes `x`: with `input_scale` if there is one, else by group for block-scaled
    weights, else by row. `.to(dtype)` leaves the weight and the scales alone.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor | float,
        *,
        input_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        accumulate: str = "precise",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        for name, value in (("weight", weight), ("bias", weight if bias is None else bias)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
        if dtype_of(weight) not in options.FP8_DTYPES.values():
            raise TypeError(
                f"weight must be float8_e4m3fn or float8_e5m2, got {weight.dtype}; "
                "Linear.from_float quantizes other weights"
            )
        if weight.dim() != 2:
            raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        self.accumulate = accumulate
        self.batch_invariant = batch_invariant
        if input_scale is not None:
            input_scale = _scale_tensor(input_scale, "input_scale", weight)
            if input_scale.numel() != 1:
                raise ValueError(f"input_scale must be one value, got {list(input_scale.shape)}")
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale", _scale_tensor(weight_scale, "weight_scale", weight))
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("bias", None if bias is None else bias.detach())
        if not weight.is_meta:
            self._check_by_an_empty_product()

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor,
        weight_scale: Tensor | float,
        *,
        input_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        **more: Any,
    ) -> Linear:
        """From a checkpoint's FP8 `weight [N, K]` and its tensor, row or block scales.

        `more` may hold `matmul`'s `accumulate` and `batch_invariant`.
        """
        return cls(weight, weight_scale, input_scale=input_scale, bias=bias, **more)

    @classmethod
    def from_float(
        cls, linear: torch.nn.Linear, *, scaling: str = "row", dtype: Any = "e4m3", **more: Any
    ) -> Linear:
        """Quantize a layer's weight by "tensor", "row" or "block". The layer is left as it was."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        options.one_of(scaling, "scaling", options.OF_WEIGHTS)
        weight, scale = quantize(linear.weight.detach(), scaling, dtype)
        return cls(weight, scale, bias=None if linear.bias is None else linear.bias.clone(), **more)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a PyTorch tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        if x.requires_grad and torch.is_grad_enabled() and not is_compiling():
            y: Tensor = _NoGradient.apply(x, self._compute)  # type: ignore[no-untyped-call]
            return y
        return self._compute(x)

    def _compute(self, x: Tensor) -> Tensor:
        if x.dim() == 1:
            return self._compute(x[None]).squeeze_(0)
        by_block = self.weight_scale.shape == scale_shape(self.weight.shape, "block")
        xq, scale = quantize(x, "group" if by_block else "row", scale=self.input_scale)
        return self._multiply(xq, scale, x.dtype)

    def _multiply(self, xq: Tensor, scale: Any, out_dtype: torch.dtype) -> Tensor:
        y: Tensor = matmul(
            xq,
            self.weight,
            scale,
            self.weight_scale,
            bias=self.bias,
            out_dtype=out_dtype,
            accumulate=self.accumulate,
            batch_invariant=self.batch_invariant,
        )
        return y

    def _check_by_an_empty_product(self) -> None:
        try:
            self._multiply(self.weight[:0], 1.0, torch.float32)
        except ValueError as error:
            message = str(error).replace("scale_b", "weight_scale").replace("for b ", "for weight ")
            raise ValueError(message) from None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        kept = {name: x.dtype for name in _KEPT_AS if (x := getattr(self, name)) is not None}
        for name in kept:
            setattr(self, name, getattr(self, name).view(_KEPT_AS[name]))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, dtype in kept.items():
                setattr(self, name, getattr(self, name).view(dtype))
        return self

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight_scale={list(self.weight_scale.shape)}"
        )
