"""Attention behind the signature of Paddle's `flashmask_attention`."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from tilesieve import _seeds
from tilesieve._arguments import Window, flag, integer, optional_number, share, window_sides
from tilesieve._arrays import adopt, is_torch
from tilesieve._attention import attention
from tilesieve._mask import Mask

_PER_OFFSET = 0x2545F4914F6CDD1D  # odd, so that each offset gives another seed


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
    `fixed_seed_offset` is two integers that decide which pairs drop, as `return_seed_offset`
    returns them. `name`, `rng_name` and `use_varlen` have no effect. Each call builds and plans a
    mask; to share that work between layers, pass one `Mask` to `attention`.
    """
    dropout = share(dropout, "dropout") * flag(training, "training")
    with_lse = flag(return_softmax_lse, "return_softmax_lse")
    with_seed = flag(return_seed_offset, "return_seed_offset")
    seed_offset = fixed_seed_offset
    if with_seed and seed_offset is None:
        seed_offset = _drawn(query, dropout)
    if group is not None:
        raise ValueError("group must be None; to span ranks, see tilesieve.distributed")
    mask = None
    if startend_row_indices is not None:
        mask = Mask.from_row_indices(startend_row_indices, causal)
    if block_mask is not None:
        blocks = _block_mask(block_mask, query, key)
        mask = blocks if mask is None else mask & blocks
    result = attention(
        query,
        key,
        value,
        mask,
        causal=causal,
        window=window_sides(window_size, "window_size", one_for_both=True),
        scale=optional_number(softmax_scale, "softmax_scale"),
        sinks=learnable_sink,
        return_lse=with_lse,
        dropout=dropout,
        seed=None if seed_offset is None else _seed(seed_offset, query),
    )
    if not with_seed:
        return result
    return (*result, seed_offset) if with_lse else (result, seed_offset)


def _drawn(query: Any, dropout: float) -> Any:
    if not is_torch(query):
        return np.array([_seeds.for_arrays(None, dropout) or 0, 0], dtype=np.int64)
    pair = query.new_zeros(2, dtype=sys.modules["torch"].int64)
    if dropout:
        pair[0] = _seeds.for_tensors(None, dropout, query.device)
    return pair


def _seed(pair: Any, query: Any) -> Any:
    """A tensor beside the queries is not read on the host."""
    beside = is_torch(pair) and is_torch(query) and pair.device == query.device
    if beside and pair.shape == (2,) and pair.dtype == sys.modules["torch"].int64:
        return pair[0] + pair[1] * _PER_OFFSET
    values = pair.tolist() if hasattr(pair, "tolist") else pair
    if not isinstance(values, list | tuple) or len(values) != 2:
        raise ValueError(f"fixed_seed_offset must hold a seed and an offset, got {values!r}")
    seed, offset = (integer(x, "each of fixed_seed_offset") for x in values)
    return (seed + offset * _PER_OFFSET) % 2**64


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
