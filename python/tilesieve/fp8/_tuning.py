"""Asks for tuning: of the shapes that calls meet, or of one named shape."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilesieve._arguments import flag, integer
from tilesieve._devices import parse_device
from tilesieve._native import backends, library
from tilesieve.fp8 import _options as options

_tuning = ContextVar("tilesieve.fp8.tuning", default=False)
is_tuning = _tuning.get


@contextmanager
def tuning(enabled: bool = True) -> Iterator[None]:
    """Inside, this thread's products first tune any shape that the cache lacks.

    Nothing is tuned during a graph capture, or on the simulator.
    """
    token = _tuning.set(flag(enabled, "enabled"))
    try:
        yield
    finally:
        _tuning.reset(token)


@dataclass(frozen=True)
class TuningResult:
    m: int  # the bucket, which is what was measured
    variant: str
    microseconds: float
    default_variant: str
    default_microseconds: float
    candidates: int  # how many were timed
    was_cached: bool


def tune(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    experts: int = 0,
    scaling: str = "row",
    a_dtype: Any = "e4m3",
    b_dtype: Any = "e4m3",
    out_dtype: Any = "bf16",
    bias: bool = False,
    activation: str | None = None,
    gated: bool = False,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    device: object = None,
    again: bool = False,
    backend: str = "auto",
) -> TuningResult:
    """Tune one product on operands of the tuner's own, and save the result in the cache.

    `scaling` is the weights': "tensor", "row" or "block". `device` is by default the current GPU,
    or else the CPU. An entry that the cache already has is returned as it is, unless `again`.
    Each back end has entries of its own. With `experts` the product is grouped, and `m` counts the
    rows of them all.
    """
    import tvm_ffi

    if device is None:
        device = "cuda" if "sm80" in backends() and backend not in ("cpu", "sim") else "cpu"
    dtypes = (
        options.dtype_name(a_dtype, "a_dtype", options.FP8_DTYPES),
        options.dtype_name(b_dtype, "b_dtype", options.FP8_DTYPES),
        options.dtype_name(out_dtype, "out_dtype", options.OUT_DTYPES),
    )
    try:
        bucket, variant, time, default, default_time, candidates, cached = library().fp8_tune(
            integer(m, "m"),
            integer(n, "n"),
            integer(k, "k"),
            integer(batch, "batch"),
            parse_device(device).native(),
            *map(tvm_ffi.dtype, dtypes),
            options.one_of(scaling, "scaling", options.OF_WEIGHTS),
            flag(bias, "bias"),
            flag(gated, "gated"),
            options.one_of(activation, "activation", options.ACTIVATIONS),
            options.is_fast(accumulate),
            flag(batch_invariant, "batch_invariant"),
            options.backend_name(backend),
            integer(experts, "experts"),
            flag(again, "again"),
        )
    finally:
        options.raise_warnings(stacklevel=2)
    return TuningResult(bucket, str(variant), time, str(default), default_time, candidates, cached)


def bucket(m: int, grouped: bool = False) -> int:
    """The M whose entry serves `m` rows."""
    return int(library().fp8_bucket(m, grouped))


def buckets_up_to(m: int, grouped: bool = False) -> list[int]:
    """Those whose entries serve 1 to `m` rows."""
    buckets = [bucket(1)]
    while buckets[-1] < bucket(m, grouped):
        buckets.append(bucket(buckets[-1] + 1, grouped))
    return buckets


def cache_path() -> Path:
    """`$TILESIEVE_CACHE`, else `tilesieve/gemm.json` under the XDG cache folder."""
    return Path(os.fsdecode(bytes(library().fp8_cache_path())))
