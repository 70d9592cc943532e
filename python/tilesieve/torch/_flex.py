"""What FlexAttention means by a mask's function, and by a `BlockMask`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_mask


def evaluate(fn: Callable[..., Any], spans: Sequence[range], device: str) -> Any:
    """`create_mask`, for a piece whose indices need not start at 0."""
    b0, h0, i0, j0 = (span.start for span in spans)

    def shifted(b: Any, h: Any, i: Any, j: Any) -> Any:
        visible = fn(b + b0, h + h0, i + i0, j + j0)
        return torch.tensor(visible, device=device) if isinstance(visible, bool) else visible

    batch, heads, rows, keys = map(len, spans)
    return create_mask(shifted, batch, heads, rows, keys, device)


def as_function(block_mask: Any, batch: int, heads: int) -> tuple[Callable[..., Any], int, int]:
    """The pairs that FlexAttention's kernels would visit and keep, in a call of these sizes.

    Also returns the mask's batch and heads: 1 where neither blocks nor `mask_mod` depend on one.
    """
    block_rows, block_keys = block_mask.BLOCK_SIZE
    columns = -(-block_mask.seq_lengths[1] // block_keys)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        block = b % len(full), h % full.shape[1], i // block_rows, j // block_keys
        return full[block] | (partial[block] & block_mask.mask_mod(b, h, i, j))

    # vmap repeats a result with a stride of 0 along each index that it did not come from.
    sizes = max(batch, len(full)), max(heads, full.shape[1])
    probe = evaluate(block_mask.mask_mod, [range(n) for n in (*sizes, 1, 1)], str(full.device))
    batch, heads = (
        full.shape[axis] if full.shape[axis] > 1 or probe.stride(axis) == 0 else sizes[axis]
        for axis in (0, 1)
    )
    return visible, batch, heads


def _listed(counts: Any, indices: Any, columns: int) -> Any:
    """Booleans [batch, heads, block rows, columns] for the first `counts` of each row's indices."""
    indices = indices[(None,) * (4 - indices.ndim)]
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    targets = torch.where(used, indices.long(), columns).clamp(0, columns)
    return listed.scatter_(-1, targets, True)[..., :columns]
