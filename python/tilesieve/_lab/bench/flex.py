"""FlexAttention, compiled with default options and given its block mask ready-made."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case

_BLOCK = 128
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def mask_mod(case: Case, device: str) -> MaskMod:
    """A rule where the mask has one; else a comparison of the row with the index columns."""
    window, half, leading = masks.window_of(case.q_len), case.q_len // 2, masks.GLOBAL_TOKENS
    rules: dict[str, MaskMod] = {
        "causal": lambda b, h, i, j: j <= i,
        "sliding_window": lambda b, h, i, j: (j <= i) & (i - j < window),
        "global_sliding_window": lambda b, h, i, j: (
            (i < leading) | (j < leading) | ((i - j).abs() <= window)
        ),
        "prefix_lm_causal": lambda b, h, i, j: (j <= i) | (j < half),
    }
    if case.mask in rules:
        return rules[case.mask]
    rule = case.pattern.rule(lambda table: torch.from_numpy(table).to(device))
    return lambda b, h, i, j: rule(i, j)


def block_mask(case: Case, device: str) -> BlockMask:
    """What `create_block_mask` returns, without the dense matrix that it goes through."""
    pairs = torch.from_numpy(case.pattern.pairs_by_tile(_BLOCK)).to(device)[None, None]
    whole = pairs == _BLOCK * _BLOCK

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen_first = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int(), chosen_first.int()

    mask: BlockMask = BlockMask.from_kv_blocks(
        *listed((pairs > 0) & ~whole),
        *listed(whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=mask_mod(case, device),
        seq_lengths=(case.q_len, case.kv_len),
    )
    return mask


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: BlockMask | None) -> Any:
    grouped = q.shape[1] != k.shape[1]
    if sinks is None:
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    both: Any = flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped, return_lse=True)
    out, lse = both
    return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(q.dtype)


@cache
def _compiled() -> Callable[..., Tensor]:
    # Each shape gets a static graph, as the first one would. With its default limit on their
    # number, PyTorch would run the ninth uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def prepare(case: Case, device: str) -> Callable[..., Tensor]:
    mask = None if case.mask == "full" else block_mask(case, device)
    return lambda q, k, v, sinks=None: _compiled()(q, k, v, sinks, mask)
