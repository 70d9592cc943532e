"""Collectives with gradients, along the first axis, for shares of any sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.autograd.function import once_differentiable


class Shares(NamedTuple):
    """Which rank holds which tokens."""

    group: Any
    rank: int
    counts: list[int]
    order: Tensor  # the tokens of rank 0, then those of rank 1, and so on
    slots: Tensor  # where each token lands when the shares are padded to one size and joined

    @classmethod
    def of(cls, group: Any, tokens: Sequence[Tensor], device: torch.device) -> Shares:
        counts = [len(own) for own in tokens]
        slots = torch.empty(sum(counts), dtype=torch.int64, device="cpu")
        for rank, own in enumerate(tokens):
            slots[own] = rank * max(counts) + torch.arange(len(own), device="cpu")
        order = torch.cat(list(tokens))
        return cls(group, dist.get_rank(group), counts, order.to(device), slots.to(device))

    @property
    def own(self) -> Tensor:
        return self.order.narrow(0, sum(self.counts[: self.rank]), self.counts[self.rank])

    @property
    def own_count_each(self) -> list[int]:
        return [self.counts[self.rank]] * len(self.counts)


def _all_to_all(x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    result = x.new_empty((sum(received), *x.shape[1:]))
    dist.all_to_all_single(result, x.contiguous(), received, sent, group=group)
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _all_to_all(x, sent, received, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shares: Shares) -> Tensor:
        ctx.shares = shares
        padded = x.new_zeros((max(shares.counts), *x.shape[1:]))
        padded[: len(x)] = x
        joined = x.new_empty((len(shares.counts) * len(padded), *x.shape[1:]))
        dist.all_gather_into_tensor(joined, padded, group=shares.group)
        return joined[shares.slots]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        # A reduce-scatter would send as much, but add in 16 bits and in an order of its own.
        shares = ctx.shares
        each = shares.own_count_each
        parts = _all_to_all(gradient[shares.order], shares.counts, each, shares.group)
        return parts.unflatten(0, (len(each), each[0])).sum(0), None


def gather(x: Tensor, shares: Shares) -> Tensor:
    """[own tokens, ...] to [all tokens, ...], in the sequence's order."""
    return _Gather.apply(x, shares)  # type: ignore[no-any-return, no-untyped-call]


def _exchange(x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    return _Exchange.apply(x, sent, received, group)  # type: ignore[no-any-return, no-untyped-call]


def tokens_for_heads(x: Tensor, shares: Shares) -> Tensor:
    """[batch, own tokens, all heads, dim] to [batch, all tokens, own heads, dim]."""
    ranks = len(shares.counts)
    by_rank = x.unflatten(2, (ranks, x.shape[2] // ranks)).permute(2, 1, 0, 3, 4).flatten(0, 1)
    return _exchange(by_rank, shares.own_count_each, shares.counts, shares.group).transpose(0, 1)


def heads_for_tokens(x: Tensor, shares: Shares) -> Tensor:
    """The inverse of `tokens_for_heads`."""
    each = shares.own_count_each
    by_rank = _exchange(x.transpose(0, 1), shares.counts, each, shares.group)
    return torch.unflatten(by_rank, 0, (len(each), each[0])).permute(2, 1, 0, 3, 4).flatten(2, 3)
