"""Dropout's seed, as the library takes it: 64 bits, in an int or an array of one int64."""

from __future__ import annotations

import numbers
import random
import sys
from typing import Any

from tilesieve._arrays import adopt, is_torch

# As in src/attention/score/dropout.hpp.
_PER_BATCH = 0x9E3779B97F4A7C15
_PER_HEAD = 0xD1B54A32D192ED03
_DRAWN_BITS = 62


def _as_int64(bits: int) -> int:
    return bits if -(2**63) <= bits < 2**63 else (bits + 2**63) % 2**64 - 2**63


def _checked(seed: Any) -> Any:
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"seed must be from -2**63 to 2**64 - 1, got {seed}")
        return _as_int64(int(seed))
    if not hasattr(seed, "__dlpack__"):
        raise TypeError(f"seed must be an integer, an array of one int64 or None, got {seed!r}")
    return adopt(seed, "seed")


def _drawn(device: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.randint(2**_DRAWN_BITS, (), dtype=torch.int64, device=device)


def for_arrays(seed: Any, dropout: float) -> Any:
    """The seed of a call without autograd, or None if it needs none."""
    if seed is not None:
        return _checked(seed)
    if dropout == 0:
        return None
    return int(_drawn("cpu")) if "torch" in sys.modules else random.getrandbits(_DRAWN_BITS)


def for_tensors(seed: Any, dropout: float, device: Any) -> Any:
    """As a tensor, which autograd can save. One that is drawn never visits the host."""
    if seed is None:
        return None if dropout == 0 else _drawn(device)
    if is_torch(seed):
        return seed
    torch, seed = sys.modules["torch"], _checked(seed)
    if isinstance(seed, int):
        return torch.full((), seed, dtype=torch.int64, device=device)
    # A copy, since autograd cannot watch another framework's memory.
    return torch.utils.dlpack.from_dlpack(seed).clone()


def of_shard(seed: Any, first_entry: int, first_head: int) -> Any:
    """Has a call on some batch entries and heads drop the pairs that the whole call would."""
    if seed is None:
        return None
    return seed + _as_int64(first_entry * _PER_BATCH + first_head * _PER_HEAD)
