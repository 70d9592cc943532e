"""Paged attention on a server's batches, against the card's own bandwidth."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import resources
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import tilesieve as ts
from tilesieve._lab.bench.results import OK, WRONG
from tilesieve._lab.bench.steady import time_steadily
from tilesieve._lab.bench.stopwatch import ROTATED_BYTES, medians_in_turns, stopwatch

PAGED, UNPAGED, SINGLES, FP8, INVARIANT = "pages-16", "unpaged", "pages-1", "fp8", "invariant"
VARLEN, BAND, DENSE = "varlen", "band", "attention"
BYTES_NEEDED = {"cuda": 16 * 2**30, "cpu": 2**30}
_DECODING = (PAGED, UNPAGED, SINGLES, FP8, INVARIANT, VARLEN, BAND)
_TOLERANCE = 0.01  # relative L2; rounding the weights and the result to bf16 costs 0.003
_CHECKED_TOKENS = 4
_CPU_DIVISOR = 64  # of all lengths


class Case(NamedTuple):
    name: str
    lengths: list[int]  # of each request's keys
    new_tokens: list[int]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    methods: tuple[str, ...] = _DECODING  # the first is the default, and the others' yardstick
    latent_dim: int | None = None  # the values are this many of the keys' channels

    @property
    def is_decoding(self) -> bool:
        return VARLEN in self.methods

    def live_bytes(self, method: str) -> int:
        channels = self.head_dim * (1 if self.latent_dim else 2)
        return sum(self.lengths) * self.kv_heads * channels * (1 if method == FP8 else 2)

    def flops(self) -> int:
        """Of a forward pass over the visible pairs."""
        requests = zip(self.lengths, self.new_tokens, strict=True)
        pairs = sum(new * keys - new * (new - 1) // 2 for keys, new in requests)
        return 2 * pairs * self.heads * (self.head_dim + (self.latent_dim or self.head_dim))


@dataclass
class Row:
    case: str
    method: str
    status: str = OK
    microseconds: float | None = None
    speed: float | None = None  # the time of the case's first method over this one's
    terabytes_per_second: float | None = None
    share_of_copy: float | None = None
    tflops: float | None = None
    error: float | None = None


def cases_of(device: str, backend: str) -> list[Case]:
    divisor = 1 if device == "cuda" else _CPU_DIVISOR
    listed = resources.files("tilesieve._lab.workloads").joinpath("requests.json").read_text()
    lengths = [max(length // divisor, 4) for length in json.loads(listed)]
    ones, prompt = [1] * len(lengths), [8192 // divisor]
    cases = [
        Case("chat16", lengths[-16:], ones[-16:]),
        Case("chat64", lengths, ones),
        Case("chat64-tp8", lengths, ones, 8, 1),
        Case("chat64-oss", lengths, ones, 64, 8, 64),
        Case("draft64", lengths, [4] * len(lengths)),
        Case("mixed64", lengths, [*ones[1:], 512 // divisor], methods=_DECODING[:-1]),
        Case("prefill8k", prompt, prompt, methods=(PAGED, DENSE, SINGLES, FP8)),
        Case("latent-16", prompt * 64, ones, 16, 1, 576, (PAGED, FP8), 512),
        Case("latent-128", prompt * 64, [2] * 64, 128, 1, 576, (PAGED, FP8), 512),
    ]
    return [case for case in cases if backend != "sm80" or not case.latent_dim]


def copy_bandwidth(device: str) -> float:
    """The bytes that a copy reads and writes in a microsecond."""
    size = 2**30 if device == "cuda" else 2**24
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    # Not in a graph, where a copy may go to a slower engine.
    milliseconds = time_steadily(partial(target.copy_, source), device, between_products=False)
    return 2 * size / (1e3 * milliseconds)


class _Batch:
    """A case's tokens, packed. Their values are e4m3's, so that all methods have one answer."""

    def __init__(self, case: Case, backend: str, device: str) -> None:
        self.case, self.backend = case, backend
        self._integers = partial(torch.tensor, dtype=torch.int32, device=device)
        gaussian = partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.q = gaussian(sum(case.new_tokens), case.heads, case.head_dim)
        self.k, self.v = (
            gaussian(sum(case.lengths), case.kv_heads, case.head_dim)
            .to(torch.float8_e4m3fn)
            .to(torch.bfloat16)
            for _ in range(2)
        )
        if case.latent_dim:
            self.v = self.k[..., : case.latent_dim]
        self.rows, self.keys = (
            self._integers([0, *accumulate(counts)]) for counts in (case.new_tokens, case.lengths)
        )

    def error_of(self, out: Tensor) -> float:
        """The worst of the first, the longest and the last request, on their last tokens."""
        case, errors = self.case, []
        for request in {0, case.lengths.index(max(case.lengths)), len(case.lengths) - 1}:
            count = min(case.new_tokens[request], _CHECKED_TOKENS)
            end = int(self.rows[request + 1])
            keys = slice(*self.keys[request : request + 2].tolist())
            q = self.q[end - count : end].double().unflatten(1, (case.kv_heads, -1))
            scores = torch.einsum("ihgd,jhd->hgij", q, self.k[keys].double())
            future = torch.ones_like(scores, dtype=torch.bool).triu(scores.shape[-1] - count + 1)
            weights = (scores * case.head_dim**-0.5).masked_fill(future, -math.inf).softmax(-1)
            exact = torch.einsum("hgij,jhd->ihgd", weights, self.v[keys].double()).flatten(1, 2)
            errors.append((out[end - count : end] - exact).norm() / exact.norm())
        return float(torch.stack(errors).max())

    def prepare(self, method: str) -> Callable[[], Tensor]:
        """A call on keys and values of its own."""
        if method == BAND:
            return self._band()
        if method not in (VARLEN, DENSE):
            return self._paged(method)
        q, k, v = self.q, self.k.clone(), self.v.clone()
        options: dict[str, Any] = {"causal": True, "backend": self.backend}
        if method == VARLEN:
            return partial(ts.attention_varlen, q, k, v, self.rows, self.keys, **options)
        return lambda: ts.attention(q[None], k[None], v[None], **options)[0]

    def _band(self) -> Callable[[], Tensor]:
        """On a preallocated cache. A graph plans the mask once, as for a model's layers."""
        case = self.case
        q = self.q.unflatten(0, (len(case.lengths), -1))
        k, v = (pad_sequence(x.split(case.lengths), batch_first=True) for x in (self.k, self.v))
        return lambda: ts.attention(q, k, v, self._mask, backend=self.backend).flatten(0, 1)

    @cached_property
    def _mask(self) -> ts.Mask:
        new = self.case.new_tokens[0]
        return ts.Mask.band(new, max(self.case.lengths), self.keys.diff() - new)

    def _paged(self, method: str) -> Callable[[], Tensor]:
        case, device = self.case, self.q.device
        size = {UNPAGED: -(-max(case.lengths) // 128) * 128, SINGLES: 1}.get(method, 16)
        lengths = self._integers(case.lengths)
        positions = torch.arange(max(case.lengths), device=device)
        used = positions[::size] < lengths[:, None]
        pages = int(used.sum())
        table = torch.full_like(used, -1, dtype=torch.int32)
        table[used] = torch.randperm(pages, dtype=torch.int32, device=device)
        slots = (table[:, positions // size] * size + positions % size)[
            positions < lengths[:, None]
        ]

        dtype = torch.float8_e4m3fn if method == FP8 else torch.bfloat16
        scale = 1.0 if method == FP8 else None
        empty = partial(self.k.new_empty, (pages, size, *self.k.shape[1:]), dtype=dtype)
        k_cache = empty()
        v_cache = k_cache[..., : case.latent_dim] if case.latent_dim else empty()
        ts.append_kv(self.k, self.v, k_cache, v_cache, slots, k_scale=scale, v_scale=scale)
        return partial(
            ts.paged_attention,
            *(self.q, k_cache, v_cache, table, lengths),
            None if max(case.new_tokens) == 1 else self.rows,
            k_scale=scale,
            v_scale=scale,
            batch_invariant=method == INVARIANT,
            backend=self.backend,
        )


def _watch(batch: _Batch, row: Row, device: str) -> Callable[[], float] | None:
    """Checks a method. Unless it is wrong, returns what times it."""
    calls = [batch.prepare(row.method)]
    row.error = batch.error_of(calls[0]())
    if not row.error <= _TOLERANCE:
        row.status = WRONG
        return None
    copies = math.ceil(ROTATED_BYTES / batch.case.live_bytes(row.method)) if device == "cuda" else 1
    calls += [batch.prepare(row.method) for _ in range(copies - 1)]
    watch = stopwatch(lambda copy: calls[copy](), copies, device)
    return partial(lambda _held: watch(), calls)  # a graph does not keep its tensors alive


def measure(case: Case, backend: str, device: str, rounds: int, bandwidth: float) -> list[Row]:
    """Checks each method, then times them in turns."""
    torch.manual_seed(0)
    batch = _Batch(case, backend, device)
    rows = [Row(case.name, method) for method in case.methods]
    watches = {row.method: watch for row in rows if (watch := _watch(batch, row, device))}
    medians = medians_in_turns(watches, rounds)
    for row in (row for row in rows if row.method in medians):
        row.microseconds = medians[row.method]
        row.speed = rows[0].microseconds and rows[0].microseconds / row.microseconds
        row.tflops = case.flops() / row.microseconds / 1e6
        if max(case.new_tokens) < max(case.lengths):  # else the tensor cores set the pace
            rate = case.live_bytes(row.method) / row.microseconds
            row.terabytes_per_second, row.share_of_copy = rate / 1e6, rate / bandwidth
    return rows
