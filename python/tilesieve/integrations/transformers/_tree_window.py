"""A sliding window over sequences that share prefixes."""

from __future__ import annotations

from typing import Any

import torch

from tilesieve._mask import Mask
from tilesieve._mask_handle import mask_of_token
from tilesieve._tracing import is_compiling


def within_window(mask: Mask, positions: torch.Tensor, left: int | None, right: int | None) -> Mask:
    """`mask` under the window that each of its sequences would have alone. Waits for the GPU."""
    if is_compiling():
        return mask_of_token(_operator(mask._token, positions, left, right))  # type: ignore[no-any-return]
    length = positions.shape[1]
    # An answer to a shared prefix steps back, but not to the start.
    branches = (positions.diff() <= 0) & (positions[:, 1:] > positions.amin(1, keepdim=True))
    if not branches.any():
        return mask & Mask.band(length, length, 0, (left, right), positions.device)
    span = int((positions.amax(1) - positions.amin(1)).max())
    behind, ahead = (span if side is None else side for side in (left, right))
    if min(behind, ahead) >= span:
        return mask

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        distance = positions[b, i] - positions[b, j]
        return (distance <= behind) & (distance >= -ahead)

    return mask & Mask.from_function(near, len(positions), 1, length, length, positions.device)


@torch.library.custom_op(
    "tilesieve::within_window", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _operator(
    token: torch.Tensor, positions: torch.Tensor, left: int | None, right: int | None
) -> torch.Tensor:
    return within_window(mask_of_token(token), positions, left, right)._fresh_token()  # type: ignore[no-any-return]


@_operator.register_fake
def _(token: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(token)
