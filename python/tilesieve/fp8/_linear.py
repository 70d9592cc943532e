"""A linear layer with FP8 weights, for PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilesieve.fp8 import _options as options
from tilesieve.fp8._projection import Projection
from tilesieve.fp8._quantize import quantize


# It is a torch.nn.Linear so that peft gives it adapters.
class Linear(Projection, torch.nn.Linear):  # type: ignore[misc]
    """`x @ weight.T + bias` through FP8. The result has the dtype of `x`.

    Each call quantizes `x`: with `input_scale` if there is one, else by group for block-scaled
    weights, else by row. A gradient passes to `x`; the layer itself is frozen. `.to(dtype)` leaves
    the weight and the scales alone.
    """

    compute_dtype = torch.float32  # peft would otherwise round new adapters to the weight's dtype

    def __init__(self, weight: Tensor, weight_scale: Tensor | float, **more: Any) -> None:
        if isinstance(weight, Tensor) and weight.dim() != 2:
            raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
        super().__init__(weight, weight_scale, **more)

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
        return self._call(x, None, None, None, None, "none")
