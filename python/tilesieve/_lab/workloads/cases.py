"""An attention call described without its data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.packings import (
    MAX_LENGTH,
    Packing,
    built_in_packing,
    short_document_lengths,
)

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
MAX_HEAD_DIM = 256
BACKWARD_COST = 2.5  # five matrix products, against the forward pass's two

_ONE_ROW_IN = 64
_DTYPE_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}


def require_dtype(spelling: str) -> str:
    name = _DTYPE_SPELLINGS.get(spelling.lower(), spelling.lower())
    if name not in DTYPE_BYTES:
        raise ValueError(f"dtype is {spelling!r}; expected one of {', '.join(DTYPE_BYTES)}")
    return name


def length_label(length: int) -> str:
    return str(length) if length % 1024 else f"{length // 1024}K"


def heads_label(of: Any) -> str:
    """Such as `32/8 x 192/128 bf16`, for anything with a case's attributes."""
    heads = "/".join(map(str, dict.fromkeys((of.heads, of.kv_heads))))
    dims = "/".join(map(str, dict.fromkeys((of.head_dim, of.value_dim))))
    return f"{heads} x {dims} {of.dtype}{' sinks' * of.sinks}"


@dataclass(frozen=True)
class Case:
    mask: str
    q_len: int
    kv_len: int
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    head_dim: int = 128
    value_dim: int = 128
    dtype: str = "bf16"
    sinks: bool = False
    packing: Packing | None = None  # the default built-in one, if the mask needs any
    window: int | None = None  # the keys that a row of `sliding_window` sees, if not the default

    def __post_init__(self) -> None:
        limits = dict.fromkeys(("q_len", "kv_len", "batch", "heads", "kv_heads"), MAX_LENGTH)
        for name, limit in (limits | {"head_dim": MAX_HEAD_DIM, "value_dim": MAX_HEAD_DIM}).items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"{name} is {getattr(self, name)}; expected 1 to {limit}")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads are no multiple of {self.kv_heads} KV heads")
        if self.q_len != self.kv_len and self.mask not in masks.DENSE:
            raise ValueError(
                f"the mask {self.mask} needs as many queries as keys; got {self.q_len} and "
                f"{self.kv_len}, which only full and causal take"
            )

    @property
    def documents(self) -> Packing:
        return self.packing or built_in_packing(self.q_len)

    @property
    def packing_name(self) -> str:
        return self.documents.name if self.mask in masks.USING_A_PACKING else ""

    @property
    def document_lengths(self) -> tuple[int, ...]:
        short = self.mask == "short_documents"
        return short_document_lengths(self.q_len) if short else self.documents.lengths

    @property
    def window_keys(self) -> int:
        return self.window or masks.window_of(self.q_len)

    @property
    def closed_form(self) -> masks.Rule | None:
        """The mask's rule, if it has one that reads no table."""
        form, length, window = masks.CLOSED_FORMS.get(self.mask), self.q_len, self.window_keys
        return (lambda row, key: form(row, key, length, window)) if form else None

    @cached_property
    def pattern(self) -> masks.Pattern:
        if self.q_len != self.kv_len:
            return masks.Pattern(self.q_len, self.kv_len, causal=self.mask == "causal")
        if self.mask in irregular.RULES:
            return irregular.RulePattern(self.q_len, self.kv_len, False, name=self.mask)
        if self.mask == "sliding_window":
            return masks.sliding_window(self.q_len, self.window_keys)
        return masks.pattern_of(self.mask, self.documents)

    @cached_property
    def forward_operations(self) -> int:
        """Multiplications and additions on visible pairs."""
        pairs = self.pattern.visible_pairs() * self.batch * self.heads
        return 2 * (self.head_dim + self.value_dim) * pairs

    @property
    def shapes(self) -> dict[str, tuple[int, int, int, int]]:
        return {
            "q": (self.batch, self.q_len, self.heads, self.head_dim),
            "k": (self.batch, self.kv_len, self.kv_heads, self.head_dim),
            "v": (self.batch, self.kv_len, self.kv_heads, self.value_dim),
            "d_out": (self.batch, self.q_len, self.heads, self.value_dim),
        }

    @property
    def tensor_bytes(self) -> int:
        """Of q, k, v and out."""
        elements = sum(b * s * h * d for b, s, h, d in self.shapes.values())
        return elements * DTYPE_BYTES[self.dtype]


def sampled_rows(length: int) -> masks.Integers:
    """The first row, the last, and one of every 64, so that each tile has some."""
    starts = np.arange(0, length, _ONE_ROW_IN)
    drawn = starts + np.random.default_rng(0).integers(_ONE_ROW_IN, size=len(starts))
    return np.unique([0, length - 1, *drawn.clip(max=length - 1)])
