"""Attention by its definition in float64 PyTorch, on any device and with autograd.

`reference.py` is its twin for machines without PyTorch, and a test holds the two together.
Tensors are [batch, tokens, heads, channels], and weights [batch, heads, rows, keys].
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor


def weights_and_lse(
    q: Tensor,
    k: Tensor,
    visible: Tensor,
    *,
    sinks: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    stored: Callable[[Tensor], Tensor] = lambda values: values,
) -> tuple[Tensor, Tensor]:
    """Each step's result passes through `stored`, which may round it as a plain kernel would."""
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    groups = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    scores = stored(torch.einsum("bihgd,bjhd->bhgij", groups, k).flatten(1, 2) * scale)
    if softcap is not None:
        scores = stored(softcap * torch.tanh(scores / softcap))
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat(
        [scores.masked_fill(~visible, -math.inf), sink.expand(*scores.shape[:3], 1)], -1
    )
    blind = (logits == -math.inf).all(-1, keepdim=True)
    lse = logits.masked_fill(blind, 0).logsumexp(-1, keepdim=True)
    return stored((logits - lse).exp()[..., :-1]), lse.masked_fill(blind, -math.inf)[..., 0]


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    groups = weights.unflatten(1, (v.shape[2], weights.shape[1] // v.shape[2]))
    return torch.einsum("bhgij,bjhd->bihgd", groups, v).flatten(2, 3)
