"""Stores token sequences with common prefixes once."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilesieve._arrays import Array, is_torch
from tilesieve._devices import CPU
from tilesieve._mask import Mask, _wrap
from tilesieve._native import library
from tilesieve._tracing import untraced


class PackedPrefixes(NamedTuple):
    """One row that holds each distinct prefix once. `tokens[0, indices[s]]` is sequence s."""

    tokens: Any  # [1, T]
    position_ids: Any  # [1, T]
    mask: Mask
    indices: list[Any]

    def to(self, device: Any, non_blocking: bool = False) -> PackedPrefixes:
        """All of it on `device`, as PyTorch tensors."""
        tokens, positions, *indices = (
            sys.modules["torch"].as_tensor(x).to(device, non_blocking=non_blocking)
            for x in (self.tokens, self.position_ids, *self.indices)
        )
        return PackedPrefixes(tokens, positions, self.mask.to(tokens.device), indices)


@untraced
def pack_prefixes(sequences: Iterable[Any]) -> PackedPrefixes:
    """Lays sequences out as a prefix tree, so that a model computes what they share once.

    Args:
        sequences: Lists or arrays of tokens. They may be empty, equal, or prefixes of each other.

    Returns:
        int64 tensors and a mask on the first sequence's device; NumPy arrays if that is one, or
        without PyTorch. The work is done on the host.
    """
    given = list(sequences)
    rows = [_tokens_of(sequence, number) for number, sequence in enumerate(given)]
    offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    joined = np.concatenate([np.empty(0, np.int64), *rows])
    tokens, positions, places = np.empty((3, len(joined)), np.int64)
    arrays = (Array.from_numpy(x) for x in (joined, offsets, tokens, positions, places))

    first = given[0] if given else None
    as_numpy = isinstance(first, np.ndarray) or "torch" not in sys.modules
    mask = _wrap(library().mask_pack_prefixes(*arrays), CPU, as_numpy)
    indices = [places[begin:end].copy() for begin, end in pairwise(offsets)]
    used = np.s_[None, : mask.kv_len]
    packed = PackedPrefixes(tokens[used].copy(), positions[used].copy(), mask, indices)
    return packed if as_numpy else packed.to(first.device if is_torch(first) else "cpu")  # type: ignore[union-attr]


def _tokens_of(sequence: Any, number: int) -> Any:
    tokens = np.asarray(sequence.tolist() if is_torch(sequence) else sequence)
    if tokens.ndim != 1:
        raise ValueError(f"sequences[{number}] must have one axis, got shape {list(tokens.shape)}")
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"sequences[{number}] must hold integers, got {tokens.dtype}")
    return tokens.astype(np.int64)
