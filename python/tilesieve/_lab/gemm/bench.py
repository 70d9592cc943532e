"""Times FP8 products and the quantizer beside what PyTorch ships.

On a GPU each contender is a CUDA graph whose calls take turns with 350 MB of weights or inputs, so
that those come from memory. Contenders are checked first, and then timed in turns.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilesieve import fp8
from tilesieve._lab.bench.stopwatch import ROTATED_BYTES, settle, stopwatch
from tilesieve._lab.gemm import experts
from tilesieve._lab.gemm.contenders import CHECKED_ROWS, Contender, Row, Sizes, ours
from tilesieve._lab.gemm.layers import shapes_of
from tilesieve._lab.gemm.models import built_in
from tilesieve._lab.torch_reference import relative_error
from tilesieve.fp8._calls import BLOCK, Call, scale_shape
from tilesieve.fp8._tuning import buckets_up_to

_TOKENS = (1, 16, 64, 256, 1024, 4096)
_WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (2112, 7168), (7168, 16384))
_GPU_SIZES = {
    "gemm": [(m, n, k) for n, k in _WEIGHTS for m in _TOKENS],
    "gated": [(m, 14336, 4096) for m in _TOKENS],
    "layer": [(m, n, k) for n, k in _WEIGHTS[:4] for m in (1, 4, 16, 64)],
    "quantize": [(16384, 0, 4096), (16384, 0, 7168), (8192, 0, 14336)],
}
_CPU_SIZES = {
    "gemm": [(16, 256, 256), (128, 256, 256)],
    "gated": [(16, 256, 256)],
    "layer": [(4, 256, 256)],
    "quantize": [(256, 0, 1024)],
}
# Relative L2 errors. FP8 itself costs 0.027.
_TOLERANCE = {"gemm": 0.02, "gated": 0.02, "experts": 0.02, "layer": 0.02, "quantize": 0.04}


def sizes_of(suite: str, device: str) -> list[Sizes]:
    if suite == "experts":
        return experts.GPU_SIZES if device == "cuda" else experts.CPU_SIZES
    return [Sizes(*sizes) for sizes in (_GPU_SIZES if device == "cuda" else _CPU_SIZES)[suite]]


def _spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """A scale for each element of a matrix."""
    if scale.dim() == 0:
        return scale
    for axis, length in enumerate(shape):
        if scale.shape[axis] not in (1, length):
            scale = scale.repeat_interleave(BLOCK, axis).narrow(axis, 0, length)
    return scale


class _Operands:
    """Gaussian `a [m, k]`, copies of `b [n, k]`, and scales of each kind."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        m, n, k, _ = sizes
        self.copies = math.ceil(ROTATED_BYTES / (n * k)) if device == "cuda" else 1
        self.a, *self.b = (
            torch.randn(rows, k, device=device, dtype=torch.bfloat16)
            .mul_(64)
            .to(torch.float8_e4m3fn)
            for rows in (m, *[n] * self.copies)
        )
        self._scales = {
            scaling: [
                (torch.rand(scale_shape((rows, k), kind), device=device) + 0.5) / (64 * k**0.25)
                for rows, kind in ((m, "group" if scaling == "block" else scaling), (n, scaling))
            ]
            for scaling in ("tensor", "row", "block")
        }
        self.rows = torch.linspace(0, m - 1, min(m, CHECKED_ROWS), device=device).long()
        self._products: dict[str, Tensor] = {}

    def scales(self, scaling: str) -> list[Tensor]:
        return self._scales[scaling]

    def product(self, scaling: str) -> Tensor:
        """The checked rows, in float64."""
        if scaling not in self._products:
            a, b = (
                values.double() * _spread(scale, values.shape)
                for values, scale in zip((self.a, self.b[0]), self.scales(scaling), strict=True)
            )
            self._products[scaling] = a[self.rows] @ b.T
        return self._products[scaling]

    def torch_product(self, scaling: str, fast: bool) -> Callable[[int], Tensor]:
        scale_a, scale_b = self.scales(scaling)
        if scaling != "tensor":
            scale_b = scale_b.T
        if scaling == "block":
            scale_a = scale_a.T.contiguous().T
        return lambda copy: torch._scaled_mm(
            self.a, self.b[copy].T, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=fast
        )


def _gemm(
    sizes: Sizes, data: _Operands, scaling: str, accumulate: str, backend: str
) -> Iterator[Contender]:
    def row(method: str) -> Row:
        return Row.of("gemm", sizes, method, scaling, accumulate)

    def error_of(y: Tensor) -> float:
        return relative_error(y[data.rows], data.product(scaling))

    fast = accumulate == "fast"
    scale_a, scale_b = data.scales(scaling)
    yield Contender(row("torch"), data.torch_product(scaling, fast), error_of, scaling == "tensor")
    yield from ours(
        row,
        lambda i: Call(data.a, data.b[i], None, scale_a, scale_b, fast=fast, backend=backend),
        error_of,
    )


def _swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


@cache
def _compiled_swiglu() -> Callable[[Tensor], Tensor]:
    return torch.compile(_swiglu, dynamic=False)


def _gated(sizes: Sizes, data: _Operands, accumulate: str, backend: str) -> Iterator[Contender]:
    def row(method: str) -> Row:
        return Row.of("gated", sizes, method, "tensor", accumulate)

    def error_of(y: Tensor) -> float:
        return relative_error(y[data.rows], _swiglu(data.product("tensor")))

    def call(copy: int) -> Call:
        gate, up = data.b[copy].chunk(2)
        return Call(
            data.a,
            gate,
            up,
            scale_a,
            scale_b,
            scale_b,
            activation="silu",
            fast=fast,
            backend=backend,
        )

    fast = accumulate == "fast"
    scale_a, scale_b = data.scales("tensor")
    product = data.torch_product("tensor", fast)
    swiglu = _compiled_swiglu() if data.a.is_cuda else _swiglu
    yield Contender(row("torch"), lambda copy: swiglu(product(copy)), error_of, True)
    yield from ours(row, call, error_of)


def _layer(sizes: Sizes, data: _Operands) -> Iterator[Contender]:
    """The baseline is the layer's product alone, on tokens that are quantized already."""

    def product(copy: int) -> Any:
        return fp8.matmul(a, data.b[copy], scale_a, scale_b)

    def error_of(y: Tensor) -> float:
        return relative_error(y, expected)

    x = torch.randn(sizes.m, sizes.k, device=data.a.device, dtype=torch.bfloat16)
    a, scale_a = fp8.quantize(x)
    scale_b = data.scales("row")[1]
    expected = (a.double() * scale_a) @ (data.b[0].double() * scale_b).T
    layers = [fp8.Linear(weight, scale_b) for weight in data.b]
    with fp8.tuning():
        product(0)
    row = partial(Row.of, "layer", sizes, scaling="row", accumulate="precise")
    yield Contender(row("product"), product, error_of, is_baseline=True)
    yield Contender(row("tilesieve"), lambda copy: layers[copy](x), error_of)


def _quantize(sizes: Sizes, inputs: Sequence[Tensor], backend: str) -> Iterator[Contender]:
    """The baseline is a copy that moves as many bytes: two read and one written an element."""

    def error_of(result: tuple[Tensor, Tensor]) -> float:
        values, scale = result
        return relative_error(values.float() * _spread(scale, values.shape), inputs[0].double())

    def quantize(scaling: str, scale: Tensor | None, copy: int) -> tuple[Any, Any]:
        return fp8.quantize(inputs[copy], scaling, scale=scale, backend=backend)

    rows = sizes[0] * 3 // 4
    target = torch.empty_like(inputs[0][:rows])
    yield Contender(
        Row.of("quantize", sizes, "torch", "tensor", ""),
        lambda copy: target.copy_(inputs[copy][:rows]),
        lambda copied: relative_error(copied, inputs[0][:rows].double()),
        is_baseline=True,
    )
    given = fp8.quantize(inputs[0], "tensor")[1]
    for label in ("row", "group", "block", "tensor", "tensor, given"):
        run = partial(quantize, label.partition(",")[0], given if "," in label else None)
        yield Contender(Row.of("quantize", sizes, "tilesieve", label, ""), run, error_of)


def _contenders(suite: str, sizes: Sizes, device: str, backend: str) -> tuple[list[Contender], int]:
    if suite == "experts":
        return experts.contenders(sizes, device, backend)
    m, n, k, _ = sizes
    if suite == "quantize":
        copies = math.ceil(ROTATED_BYTES / (2 * m * k)) if device == "cuda" else 1
        inputs = [torch.randn(m, k, device=device, dtype=torch.bfloat16) for _ in range(copies)]
        return list(_quantize(sizes, inputs, backend)), copies
    if suite == "gated":
        data = _Operands(Sizes(m, 2 * n, k), device)
        return [
            c for mode in ("precise", "fast") for c in _gated(sizes, data, mode, backend)
        ], data.copies
    data = _Operands(sizes, device)
    if suite == "layer":
        return list(_layer(sizes, data)), data.copies
    modes = [(s, a) for a in ("precise", "fast") for s in ("tensor", "row")] + [
        ("block", "precise")
    ]
    return [c for mode in modes for c in _gemm(sizes, data, *mode, backend)], data.copies


def measure(suite: str, sizes: Sizes, device: str, backend: str, rounds: int) -> list[Row]:
    """One cell. Speeds are against the suite's baseline in the same accumulation mode."""
    torch.manual_seed(0)
    contenders, copies = _contenders(suite, sizes, device, backend)
    timed: dict[tuple[str, ...], list[Row]] = {}
    turns = []
    for contender in contenders:
        row = contender.row
        try:
            row.error = contender.error_of(contender.run(0))
        except (RuntimeError, ValueError):
            if row.method != "torch":
                raise
            row.status = "refused"
            continue
        if not row.error <= _TOLERANCE[suite]:
            row.status = "wrong"
            continue
        # Where tuning kept the default, both rows are one kernel, and it is timed once.
        kernel = (row.variant or row.method, row.scaling, row.accumulate)
        if kernel not in timed:
            turns.append((timed.setdefault(kernel, []), stopwatch(contender.run, copies, device)))
        timed[kernel].append(row)

    if device == "cuda" and turns:
        settle(watch for _, watch in turns)
    times: list[list[float]] = [[] for _ in turns]
    for number in range(rounds):
        # Each round starts elsewhere, so that none always follows the same neighbour.
        for index in range(number * 3, number * 3 + len(turns)):
            times[index % len(turns)].append(turns[index % len(turns)][1]())
    for (rows, _), its_times in zip(turns, times, strict=True):
        for row in rows:
            row.microseconds = statistics.median(its_times)
    for row in (contender.row for contender in contenders):
        rivals = [c.row for c in contenders if c.is_baseline and c.row.accumulate == row.accumulate]
        baselines = [rival.microseconds for rival in rivals if rival.microseconds]
        if baselines and row.microseconds:
            row.speed = min(baselines) / row.microseconds
    return [contender.row for contender in contenders]


def seconds_to_tune(model: str, max_m: int, device: str, backend: str) -> float:
    """All its layers at every M, whatever the cache holds."""
    layers = shapes_of(built_in(model)[0], 1)
    started = time.perf_counter()
    for n, k, gate, bias in dict.fromkeys((s.n, s.k, s.gate, s.bias) for s in layers):
        settings: dict[str, Any] = {"gated": gate is not None, "activation": gate, "bias": bias}
        for m in buckets_up_to(max_m):
            fp8.tune(m, n, k, **settings, device=device, backend=backend, again=True)
    return time.perf_counter() - started
