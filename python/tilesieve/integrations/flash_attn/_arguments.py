"""FlashAttention's arguments, checked under its names and put in tilesieve's terms."""

from __future__ import annotations

from typing import Any

import torch

from tilesieve._arguments import flag, optional_number, window_sides


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> dict[str, Any]:
    """A negative side of the window is open, and a soft cap of 0 is none."""
    sides = window_sides(window_size, "window_size")
    return {
        "scale": optional_number(softmax_scale, "softmax_scale"),
        "causal": flag(causal, "causal"),
        "window": tuple(None if side is None or side < 0 else side for side in sides),
        "softcap": optional_number(softcap, "softcap") or None,
    }


def require_shape(x: Any, name: str, *axes: int | str) -> None:
    """An axis that is given by name may have any size."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(x).__name__}")
    pairs = zip(x.shape, axes, strict=False)
    if x.ndim != len(axes) or any(not isinstance(axis, str) and n != axis for n, axis in pairs):
        wanted = ", ".join(map(str, axes))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(x.shape)}")


def indices(x: Any, name: str, device: torch.device, *axes: int | str) -> torch.Tensor:
    """As int32."""
    require_shape(x, name, *axes)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} must be on q's device, {device}, got {x.device}")
    # Saturated, so that a bad value stays bad.
    return x if x.dtype == torch.int32 else x.clamp(-1, 2**31 - 1).int()  # type: ignore[no-any-return]
