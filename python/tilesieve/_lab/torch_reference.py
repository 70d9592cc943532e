"""Attention by its definition in float64 PyTorch, on any device and with autograd.

`reference.py` is its twin for machines without PyTorch, and a test holds the two together.
Tensors are [batch, tokens, heads, channels], and weights [batch, heads, rows, keys].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def visible_scores(
    q: Tensor,
    k: Tensor,
    visible: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    stored: Callable[[Tensor], Tensor] = lambda values: values,
) -> Tensor:
    """-inf where hidden. Each step passes through `stored`, which may round as a kernel would."""
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    groups = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    scores = stored(torch.einsum("bihgd,bjhd->bhgij", groups, k).flatten(1, 2) * scale)
    if softcap is not None:
        scores = stored(softcap * torch.tanh(scores / softcap))
    if bias is not None:
        scores, visible = stored(scores + bias), visible & (bias != -math.inf)
    return scores.masked_fill(~visible, -math.inf)


def weights_and_lse(
    q: Tensor,
    k: Tensor,
    visible: Tensor,
    *,
    sinks: Tensor | None = None,
    stored: Callable[[Tensor], Tensor] = lambda values: values,
    **scoring: Any,
) -> tuple[Tensor, Tensor]:
    """The other arguments are those of `visible_scores`."""
    scores = visible_scores(q, k, visible, stored=stored, **scoring)
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    lse = logits.masked_fill(blind, 0).logsumexp(-1, keepdim=True)
    return stored((logits - lse).exp()[..., :-1]), lse.masked_fill(blind, -math.inf)[..., 0]


def alibi_bias(slopes: Tensor, positions: Tensor, kv_len: int) -> Tensor:
    """What ALiBi adds, for rows at `positions`. `slopes` is [heads] or [batch, heads]."""
    distances = positions[:, None] - torch.arange(kv_len, device=positions.device)
    return -slopes.double()[..., None, None] * distances.abs()


def dropout_factors(
    share: float, seed: int, batch: int, heads: int, rows: Tensor, kv_len: int
) -> Tensor:
    """What dropout multiplies the weights of `rows` by. See src/attention/score/dropout.hpp."""

    def stream(entry: int, head: int) -> tuple[int, int]:
        bits = (seed + (entry + 1) * 0x9E3779B97F4A7C15 + head * 0xD1B54A32D192ED03) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return divmod(bits ^ bits >> 31, 2**32)

    streams = [stream(entry, head) for entry in range(batch) for head in range(heads)]
    salt, start = rows.new_tensor(streams).view(batch, heads, 1, 1, 2).unbind(-1)
    keys = torch.arange(kv_len, device=rows.device)
    counter = (start + rows[:, None] * 0xC13FA9A9 + keys * 0x91E10DA5) % 2**32
    word = (counter ^ counter >> 16 ^ salt) * counter % 2**32
    return (word >= int(share * 2**32)).double() / (1 - share if share < 1 else 1)


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    groups = weights.unflatten(1, (v.shape[2], weights.shape[1] // v.shape[2]))
    return torch.einsum("bhgij,bjhd->bihgd", groups, v).flatten(2, 3)


def relative_error(got: Tensor, expected: Tensor) -> float:
    return float((got.double() - expected).norm() / expected.norm())
