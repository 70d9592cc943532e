"""Attention behind the signature of Paddle's `flashmask_attention`."""

from __future__ import annotations

import re
from typing import Any

from tilesieve._arguments import Window, flag, optional_number, window_sides
from tilesieve._arrays import adopt
from tilesieve._attention import attention
from tilesieve._mask import Mask


def flashmask_attention(
    query: Any,
    key: Any,
    value: Any,
    startend_row_indices: Any = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | Window | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Any = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Any = None,
    group: Any = None,
    use_varlen: bool = False,
    learnable_sink: Any = None,
) -> Any:
    """`attention` under the argument names of Paddle's `flashmask_attention`.

    `startend_row_indices` is read as by `Mask.from_row_indices`. `window_size` is a pair, or `w`
    for `(w, w)`. `block_mask` is read as by `Mask.from_blocks`, with blocks of 128 by 128.
    `name`, `use_varlen`, which picks among Paddle's kernels, and the dropout's `fixed_seed_offset`
    and `rng_name` have no effect. Each call builds and plans a
    mask; to share that work between layers, pass one `Mask` to `attention`.
    """
    if optional_number(dropout, "dropout") and flag(training, "training"):
        raise ValueError(f"dropout must be 0 when training, got {dropout}: tilesieve has none")
    if flag(return_seed_offset, "return_seed_offset"):
        raise ValueError("return_seed_offset must be False: tilesieve has no dropout to seed")
    if group is not None:
        raise ValueError("group must be None; to span ranks, see tilesieve.distributed")
    mask = None
    if startend_row_indices is not None:
        mask = Mask.from_row_indices(startend_row_indices, causal)
    if block_mask is not None:
        blocks = _block_mask(block_mask, query, key)
        mask = blocks if mask is None else mask & blocks
    return attention(
        query,
        key,
        value,
        mask,
        causal=causal,
        window=window_sides(window_size, "window_size", one_for_both=True),
        scale=optional_number(softmax_scale, "softmax_scale"),
        sinks=learnable_sink,
        return_lse=flag(return_softmax_lse, "return_softmax_lse"),
    )


def _block_mask(keep: Any, query: Any, key: Any) -> Mask:
    lengths = []
    for name, array in (("query", query), ("key", key)):
        shape = list(adopt(array, name).shape)
        if len(shape) != 4:
            raise ValueError(f"{name} must have shape [batch, length, heads, dim], got {shape}")
        lengths.append(shape[1])
    try:
        return Mask.from_blocks(keep, lengths[0], lengths[1])
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\bkeep\b", "block_mask", str(error), count=1)) from None
