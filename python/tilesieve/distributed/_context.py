"""One batch's attention over a process group."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from tilesieve import _seeds
from tilesieve._arguments import Window, flag, number, window_sides
from tilesieve._attention import attention
from tilesieve._mask import Mask, is_block_mask
from tilesieve._options import Wanted
from tilesieve._tracing import untraced
from tilesieve.distributed._collectives import Shares, gather, heads_for_tokens, tokens_for_heads
from tilesieve.distributed._deal import BLOCK, Deal, deal, require_mask

_SCHEMES = ("gather", "all_to_all")


class ContextParallel:
    """Self-attention over a sequence whose tokens are spread over the ranks of `group`.

    Every rank builds one for each batch, from the same arguments, and uses it in every layer.

    Args:
        mask: The whole sequence's `Mask` or `BlockMask`, on this rank's device.
        length: The whole sequence's.
        scheme: "gather" deals blocks of tokens out so that ranks have equal work, and gathers K
            and V. "all_to_all" gives each rank one run of tokens, and trades them for a share of
            the heads during attention.
        causal, window: As in `tilesieve.attention`.
        group: By default, all ranks.
        device: By default the mask's; without one, the current GPU under NCCL, or else the CPU.

    Attributes:
        deal: Under "gather", who has which blocks and how evenly. Otherwise None.
    """

    def __init__(
        self,
        mask: Any,
        length: int,
        *,
        scheme: str = "gather",
        causal: bool = False,
        window: Window | None = None,
        group: Any = None,
        device: torch.device | str | None = None,
    ) -> None:
        if scheme not in _SCHEMES:
            raise ValueError(f"scheme must be 'gather' or 'all_to_all', got {scheme!r}")
        mask = Mask.from_block_mask(mask) if is_block_mask(mask) else mask
        self._length = length = require_mask(mask, length)
        causal, sides = flag(causal, "causal"), window_sides(window, "window")
        if not dist.is_initialized():
            raise RuntimeError("ContextParallel needs torch.distributed.init_process_group first")
        if dist.get_rank(group) < 0:
            raise ValueError(f"group must include this rank, {dist.get_rank()}")
        if device is None:
            device = _usual_device(group) if mask is None else str(mask.device)
        ranks = dist.get_world_size(group)

        # The deal also serves as the mask's fingerprint, so it is made under either scheme.
        dealt = deal(mask, length, ranks, causal=causal, window=sides)
        _require_agreement((scheme, length, causal, sides, dealt), group, torch.device(device))
        self.deal: Deal | None = dealt if scheme == "gather" else None
        if scheme == "gather":
            tokens = [_tokens_of(blocks, length) for blocks in dealt.blocks]
        else:
            tokens = list(torch.arange(length, device="cpu").tensor_split(ranks))
        self._shares = Shares.of(group, tokens, torch.device(device))

        self._mask = None if mask is None else mask.to(device)
        self._band: dict[str, Any] = {"causal": causal, "window": sides}
        if scheme == "gather":
            whole = self._mask or Mask.band(length, length, 0, None, device)
            self._mask, self._band = whole._take_rows(self.positions, length, causal, sides), {}
        self._mask_heads = 1 if mask is None else mask.heads
        if scheme == "all_to_all" and self._mask is not None and self._mask_heads > 1:
            self._mask = _share_of_heads(self._mask, self._shares.rank, ranks)

    @property
    def positions(self) -> Tensor:
        """The indices of this rank's tokens in the whole sequence, ascending."""
        return self._shares.own

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor that holds all of them along `dim`."""
        _require_tokens(x, "x", dim, self._length, "the whole sequence's")
        return x.index_select(dim, self.positions.to(x.device))

    @untraced
    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """Every rank's tokens, in the sequence's order. Its gradient is summed over the ranks."""
        _require_tokens(x, "x", dim, len(self.positions), "this rank's")
        return gather(x.movedim(dim, 0), self._shares).movedim(0, dim)

    @untraced
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        return_lse: bool = False,
        precision: str = "native",
        backend: str = "auto",
        bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        dropout: float = 0.0,
        seed: int | Tensor | None = None,
        return_max_logit: bool = False,
        batch_invariant: bool = False,
    ) -> Any:
        """`tilesieve.attention` on this rank's tokens of q, k and v. All ranks must call it.

        `sinks`, `bias` and `alibi_slopes` are whole on each rank, and a gradient is that rank's
        part of the sum. The last two and `dropout` need the scheme "all_to_all". `max_logit` is
        that of the whole sequence.
        """
        for name, x in (("q", q), ("k", k), ("v", v)):
            _require_tokens(x, name, 1, len(self.positions), "this rank's")
            if x.ndim != 4:
                raise ValueError(f"{name} must be [batch, tokens, heads, dim], got {list(x.shape)}")
        if self._mask is not None:  # under gloo, nothing else says where the tensors will be
            self._mask = self._mask.to(q.device)
        options = {"scale": scale, "softcap": softcap, "precision": precision, "backend": backend}
        wanted = Wanted(flag(return_lse, "return_lse"), flag(return_max_logit, "return_max_logit"))
        settings: dict[str, Any] = {**options, **self._band, "batch_invariant": batch_invariant}
        settings |= {"return_lse": True, "return_max_logit": wanted.max_logit}
        dropout = number(dropout, "dropout")
        if self.deal is not None:
            _refuse_under_gather(bias=bias, alibi_slopes=alibi_slopes, dropout=dropout or None)
            k, v = (gather(x.transpose(0, 1), self._shares).transpose(0, 1) for x in (k, v))
            out, lse, *more = attention(q, k, v, self._mask, sinks=sinks, **settings)
            return wanted.of(out, lse, self._of_all_ranks(more[0]).amax(0) if more else None)

        shares, ranks = self._shares, len(self._shares.counts)
        self._require_heads(q.shape[2], k.shape[2], sinks)
        first = shares.rank * q.shape[2] // ranks
        own = slice(first, first + q.shape[2] // ranks)
        settings |= {
            "sinks": None if sinks is None else sinks[own],
            "bias": _own_heads(bias, "bias", -3, own, q.shape[2]),
            "alibi_slopes": _own_heads(alibi_slopes, "alibi_slopes", -1, own, q.shape[2]),
            "dropout": dropout,
            "seed": _seeds.of_shard(_seeds.for_tensors(seed, dropout, q.device), 0, first),
        }
        if (copies := ranks // math.gcd(k.shape[2], ranks)) > 1:
            k, v = (x.repeat_interleave(copies, dim=2) for x in (k, v))
        q, k, v = (tokens_for_heads(x, shares) for x in (q, k, v))
        out, lse, *more = attention(q, k, v, self._mask, **settings)
        if wanted.lse:
            lse = heads_for_tokens(lse.transpose(1, 2)[..., None], shares)[..., 0].transpose(1, 2)
        max_logit = self._of_all_ranks(more[0]).flatten() if more else None
        return wanted.of(heads_for_tokens(out, shares), lse.contiguous(), max_logit)

    def _of_all_ranks(self, own: Tensor) -> Tensor:
        """[ranks, len(own)]."""
        every = own.new_empty(len(self._shares.counts), len(own))
        dist.all_gather_into_tensor(every.view(-1), own, group=self._shares.group)
        return every

    def _require_heads(self, heads: int, kv_heads: int, sinks: Tensor | None) -> None:
        ranks = len(self._shares.counts)
        if heads % ranks:
            raise ValueError(
                f"scheme 'all_to_all' needs heads that are a multiple of the {ranks} ranks, but q "
                f"has {heads}; scheme 'gather' takes any number"
            )
        if kv_heads == 0 or heads % kv_heads:
            raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {kv_heads}")
        if self._mask_heads not in (1, kv_heads, heads):
            raise ValueError(
                f"mask must have 1, {kv_heads} or {heads} heads, got {self._mask_heads}"
            )
        if sinks is not None and sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape [{heads}], got {list(sinks.shape)}")


def _refuse_under_gather(**given: Any) -> None:
    """These depend on a row's index, and "gather" renumbers the rows."""
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} needs the scheme 'all_to_all', got 'gather'")


def _own_heads(x: Any, name: str, axis: int, own: slice, heads: int) -> Any:
    if x is not None and not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(x).__name__}")
    if x is None or x.ndim < -axis or x.shape[axis] == 1:
        return x
    if x.shape[axis] != heads:
        raise ValueError(f"{name} must have all {heads} heads, got shape {list(x.shape)}")
    return x.narrow(axis, own.start, own.stop - own.start)


def _usual_device(group: Any) -> str:
    # `get_backend` says "undefined" after a plain `init_process_group()`.
    return "cuda" if "cuda:nccl" in dist.get_backend_config(group) else "cpu"


def _tokens_of(blocks: tuple[int, ...], length: int) -> Tensor:
    firsts = torch.tensor(blocks, dtype=torch.int64, device="cpu") * BLOCK
    tokens = (firsts[:, None] + torch.arange(BLOCK, device="cpu")).flatten()
    return tokens[tokens < length]


def _share_of_heads(mask: Mask, rank: int, ranks: int) -> Mask:
    """A rank's heads, once they are repeated to a multiple of the ranks as K's and V's are."""
    copies = ranks // math.gcd(mask.heads, ranks)
    count = mask.heads * copies // ranks
    return mask._take_heads([(rank * count + head) // copies for head in range(count)])


def _require_tokens(x: Any, name: str, dim: int, count: int, whose: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(x).__name__}")
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != count:
        raise ValueError(
            f"{name} must have {whose} {count} tokens along axis {dim}, got shape {list(x.shape)}"
        )


def _require_agreement(arguments: object, group: Any, device: torch.device) -> None:
    """Ranks that were given different batches would otherwise mix them without a word."""
    own = torch.tensor([zlib.crc32(repr(arguments).encode())], device=device)
    every = own.new_empty(dist.get_world_size(group))
    dist.all_gather_into_tensor(every, own, group=group)
    if (every != own).any():
        raise ValueError(
            "the ranks of group were given different masks, lengths or options; all must pass "
            "those of the same whole sequence"
        )
