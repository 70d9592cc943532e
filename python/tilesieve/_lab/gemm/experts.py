"""The expert suite: grouped products beside PyTorch's two."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilesieve._lab.bench.stopwatch import ROTATED_BYTES
from tilesieve._lab.gemm.contenders import CHECKED_ROWS, Contender, Row, Sizes, ours
from tilesieve._lab.torch_reference import relative_error
from tilesieve.fp8._calls import Call, scale_shape
from tilesieve.fp8._projection import dequantize

_WEIGHTS = (
    (128, 1536, 2048),
    (128, 2048, 768),
    (32, 4096, 7168),
    (32, 7168, 2048),
    (8, 28672, 4096),
)
GPU_SIZES = [Sizes(rows * e, n, k, e) for e, n, k in _WEIGHTS for rows in (4, 64, 1024)]
CPU_SIZES = [Sizes(32, 256, 256, 4)]


def _gaussian(shape: tuple[int, ...], device: str) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(64).to(torch.float8_e4m3fn)


class _Operands:
    """Rows go to the experts at random, with weights `exp(0.5 * normal)`."""

    def __init__(self, sizes: Sizes, device: str) -> None:
        m, n, k, experts = sizes
        self.copies = math.ceil(ROTATED_BYTES / (experts * n * k)) if device == "cuda" else 1
        self.a = _gaussian((m, k), device)
        self.b = [_gaussian((experts, n, k), device) for _ in range(self.copies)]
        self.chosen = torch.multinomial((0.5 * torch.randn(experts)).exp(), m, True).sort().values
        self.offsets = self.chosen.bincount(minlength=experts).cumsum(0).to(device, torch.int32)
        self.scales = {
            scaling: [
                (torch.rand(scale_shape(x.shape, kind), device=device) + 0.5) / (64 * k**0.25)
                for x, kind in ((self.a, of_a), (self.b[0], scaling))
            ]
            for scaling, of_a in (("row", "row"), ("block", "group"))
        }
        self.rows = torch.linspace(0, m - 1, min(m, CHECKED_ROWS)).long()
        self.products = {scaling: self._product(scaling) for scaling in self.scales}

    def _product(self, scaling: str) -> Tensor:
        scale_a, scale_b = self.scales[scaling]
        by_block, results = scaling == "block", []
        for row, expert in zip(self.rows.tolist(), self.chosen[self.rows].tolist(), strict=True):
            x = dequantize(self.a[row, None], scale_a[row, None], by_block, torch.float64)
            results.append(x @ dequantize(self.b[0][expert], scale_b[expert], by_block, x.dtype).T)
        return torch.cat(results)

    def error_of(self, scaling: str, y: Tensor) -> float:
        return relative_error(y[self.rows], self.products[scaling])

    def call(self, scaling: str, backend: str, copy: int) -> Call:
        scale_a, scale_b = self.scales[scaling]
        b = self.b[copy]
        return Call(self.a, b, None, scale_a, scale_b, offsets=self.offsets, backend=backend)


def _torch(sizes: Sizes, data: _Operands) -> Iterator[Contender]:
    scale_a, scale_b = data.scales["row"]
    a = dequantize(data.a, scale_a, False, torch.bfloat16)
    b = [dequantize(copy, scale_b, False, torch.bfloat16) for copy in data.b]

    def in_fp8(copy: int) -> Tensor:
        scales = scale_a[:, 0], scale_b[..., 0]
        weights = data.b[copy].mT
        return torch._scaled_grouped_mm(data.a, weights, *scales, data.offsets, out_dtype=a.dtype)

    def in_bf16(copy: int) -> Tensor:
        return torch._grouped_mm(a, b[copy].mT, data.offsets)

    for scaling, run in (("row", in_fp8), ("bf16", in_bf16)):
        row = Row.of("experts", sizes, "torch", scaling, "precise")
        yield Contender(row, run, partial(data.error_of, "row"), is_baseline=True)


def contenders(sizes: Sizes, device: str, backend: str) -> tuple[list[Contender], int]:
    data = _Operands(sizes, device)
    found = list(_torch(sizes, data))
    for scaling in data.scales:
        found += ours(
            partial(Row.of, "experts", sizes, scaling=scaling, accumulate="precise"),
            partial(data.call, scaling, backend),
            partial(data.error_of, scaling),
        )
    for contender in found:
        contender.row.weight_bytes = len(data.chosen.unique()) * sizes.n * sizes.k
    return found, data.copies
