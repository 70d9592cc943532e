"""FlexAttention, compiled with default options and given its block mask ready-made."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tilesieve._lab.bench.peers.common import Attend, block_lists, rule_on
from tilesieve._lab.workloads.cases import Case

_BLOCK = 128
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def mask_mod(case: Case, device: str) -> MaskMod:
    """A rule where the mask has one; else a comparison of the row with the index columns."""
    rule = case.closed_form or rule_on(case, device)
    return lambda b, h, i, j: rule(i, j)


def block_mask(case: Case, device: str) -> BlockMask:
    """What `create_block_mask` returns, without the dense matrix that it goes through."""
    mask: BlockMask = BlockMask.from_kv_blocks(
        *block_lists(case, device, _BLOCK, _BLOCK),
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
def _compiled() -> Attend:
    # Each shape gets a static graph, as the first one would. With its default limit on their
    # number, PyTorch would run the ninth uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def prepare(case: Case, device: str) -> Attend:
    mask = None if case.mask == "full" else block_mask(case, device)
    return lambda q, k, v, sinks=None: _compiled()(q, k, v, sinks, mask)
