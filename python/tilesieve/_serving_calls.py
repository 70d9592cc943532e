"""The library's serving calls, on adopted arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilesieve._arrays import dtype_of, empty_like
from tilesieve._native import library

_MOST_PARTS = 16  # that the library merges at once


class Paged(NamedTuple):
    """The arguments of paged attention, in the library's order."""

    q: Any
    k_cache: Any
    v_cache: Any
    page_table: Any
    kv_lens: Any
    cu_seqlens_q: Any
    sinks: Any
    parents: Any
    k_scale: Any
    v_scale: Any
    causal: bool
    left: int | None
    right: int | None
    scale: float | None
    softcap: float | None
    batch_invariant: bool
    backend: str

    def empty_out(self) -> Any:
        return empty_like(self.q, (*self.q.shape[:2], self.v_cache.shape[3]))

    def empty_lse(self) -> Any:
        return empty_like(self.q, (self.q.shape[1], self.q.shape[0]), "float32")

    def run_into(self, out: Any, lse: Any) -> None:
        library().paged_attention(*self, out, lse)


PAGED_ARRAYS = Paged._fields.index("causal")


def empty_merged(like: Any, dtype: str | None = None) -> tuple[Any, Any]:
    *batch, rows, heads, _ = like.shape
    return empty_like(like, like.shape, dtype), empty_like(like, (*batch, heads, rows), "float32")


@functools.cache
def _merge_function() -> Any:
    return library().merge_function()


def merge(outs: Sequence[Any], lses: Sequence[Any], backend: str) -> tuple[Any, Any]:
    def once(parts: Sequence[tuple[Any, Any]], dtype: str) -> tuple[Any, Any]:
        merged = empty_merged(outs[0], dtype)
        _merge_function()(backend, *merged, *(x for part in parts for x in part))
        return merged

    parts = list(zip(outs, lses, strict=True))
    while len(parts) > _MOST_PARTS:
        parts = [once(parts[:_MOST_PARTS], "float32"), *parts[_MOST_PARTS:]]
    return once(parts, dtype_of(outs[0]))
