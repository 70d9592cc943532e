"""Few queries on many keys, beside each back end of PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts
from tilesieve._lab.bench.methods import OURS
from tilesieve._lab.bench.results import OK, REFUSED, WRONG
from tilesieve._lab.bench.stopwatch import ROTATED_BYTES, medians_in_turns, stopwatch
from tilesieve._lab.torch_reference import relative_error

_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128  # Llama 3 8B's
_QUERIES = (1, 128)
_LENGTHS = {"cuda": (1024, 4096, 16384, 32768), "cpu": (1024,)}
_BATCHES = {"cuda": (1, 32), "cpu": (1,)}
_PEERS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
METHODS = (OURS, *_PEERS)
_TOLERANCE = 0.01  # relative L2; rounding the weights and the result to bf16 costs 0.003


class Shape(NamedTuple):
    batch: int
    keys: int
    queries: int


@dataclass
class Row:
    batch: int
    keys: int
    queries: int
    method: str
    status: str = OK
    microseconds: float | None = None
    speed: float | None = None  # the fastest peer's time over this one
    error: float | None = None


def shapes_of(device: str, lengths: Sequence[int], batch: int | None) -> list[Shape]:
    batches = [batch] if batch else _BATCHES[device]
    return [Shape(*sizes) for sizes in product(batches, lengths or _LENGTHS[device], _QUERIES)]


def bytes_needed(shape: Shape) -> int:
    return 2 * _cache_bytes(shape) + ROTATED_BYTES + 16 * _HEADS * shape.queries * shape.keys


def _cache_bytes(shape: Shape) -> int:
    return 2 * shape.batch * _KV_HEADS * shape.keys * _HEAD_DIM * torch.bfloat16.itemsize


def _by_definition(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One batch entry, [heads, tokens, dim]."""
    scores = q.double().reshape(_KV_HEADS, -1, _HEAD_DIM) @ k.double().mT * _HEAD_DIM**-0.5
    return torch.matmul(scores.softmax(-1), v.double()).view(q.shape)


def _attend(method: str, backend: str, q: Tensor, caches: Tensor, copy: int) -> Tensor:
    k, v = caches[copy]
    if method == OURS:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out: Tensor = ts.attention(q, k, v, backend=backend)
        return out.transpose(1, 2)
    with sdpa_kernel(_PEERS[method]):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)


def measure(shape: Shape, backend: str, device: str, rounds: int) -> list[Row]:
    """Checks each method, then times them in turns."""
    torch.manual_seed(0)
    copies = math.ceil(ROTATED_BYTES / _cache_bytes(shape)) if device == "cuda" else 1
    gaussian = partial(torch.randn, device=device, dtype=torch.bfloat16)
    q = gaussian(shape.batch, _HEADS, shape.queries, _HEAD_DIM)
    caches = gaussian(copies, 2, shape.batch, _KV_HEADS, shape.keys, _HEAD_DIM)
    expected = _by_definition(q[-1], *caches[0, :, -1])

    rows = {method: Row(*shape, method) for method in METHODS}
    watches: dict[str, Callable[[], float]] = {}
    for method, row in rows.items():
        run = partial(_attend, method, backend, q, caches)
        try:
            with warnings.catch_warnings():  # PyTorch explains each back end that it turns down
                warnings.simplefilter("ignore")
                row.error = relative_error(run(0)[-1], expected)
        except RuntimeError:
            if method == OURS:
                raise
            row.status = REFUSED
            continue
        if row.error <= _TOLERANCE:
            watches[method] = stopwatch(run, copies, device)
        else:
            row.status = WRONG

    medians = medians_in_turns(watches, rounds)
    fastest = min((time for name, time in medians.items() if name != OURS), default=None)
    for name, time in medians.items():
        rows[name].microseconds, rows[name].speed = time, fastest and fastest / time
    return list(rows.values())
