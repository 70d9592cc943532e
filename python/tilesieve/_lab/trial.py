"""One attention call on one back end, without a framework: run, checked and timed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

import tilesieve as ts
from tilesieve import _devices, _ops
from tilesieve._arrays import Array
from tilesieve._lab import machine, reference
from tilesieve._lab.reference import Sample, Verdict
from tilesieve._lab.workloads.cases import Case, sampled_rows
from tilesieve._lab.workloads.masks import Pattern

Arrays = dict[str, reference.Array]

_LONGEST_TILE_SIDE = 1 << 24
_MOST_PAIRS_CHECKED_WHOLE = 1 << 21
_SECONDS_OF_TIMING = 0.2


def generate(case: Case, backward: bool, seed: int = 0) -> reference.Case:
    """Gaussian inputs that are the same bits on every machine."""
    shapes = {name: shape for name, shape in case.shapes.items() if backward or name != "d_out"}
    tensors = {
        name: reference.gaussian(shape, case.dtype, seed * 8 + number)
        for number, (name, shape) in enumerate(shapes.items())
    }
    indices = case.pattern.indices
    return reference.Case(
        tensors["q"],
        tensors["k"],
        tensors["v"],
        indices=None if indices is None else indices[None, None],
        causal=case.pattern.causal,
        sinks=reference.gaussian([case.heads], "fp32", seed * 8 + 4) + 2 if case.sinks else None,
        d_out=tensors.get("d_out"),
    )


def visible_pairs(call: reference.Case) -> int:
    """Over all batch entries and heads."""
    batch, q_len, heads, _ = call.q.shape
    slices = [None] if call.indices is None else [each for row in call.indices for each in row]
    patterns = (Pattern(q_len, call.k.shape[1], call.causal, indices) for indices in slices)
    return sum(pattern.visible_pairs() for pattern in patterns) * int(batch * heads) // len(slices)


def describe(verdict: Verdict) -> str:
    return f"{verdict.name} is off by {verdict.error:.3g} where {verdict.tolerance:.3g} is allowed"


def to_device(values: reference.Array, device: str) -> Array:
    return Array.from_numpy(values, "bfloat16" if values.dtype == np.uint16 else None, device)


def from_device(array: Array) -> reference.Array:
    stored = array.to("cpu").stored().copy()
    return stored.view(np.uint16) if array.dtype == "bfloat16" else stored


def _nans(shape: tuple[int, ...], dtype: np.dtype[Any], device: str) -> Array:
    return to_device(np.full(shape, 0x7FFF if dtype == np.uint16 else math.nan, dtype), device)


class Trial:
    def __init__(
        self,
        call: reference.Case,
        backend: str,
        precision: str = "native",
        wanted_tile: tuple[int, ...] = (),
    ) -> None:
        self._call, self._backend = call, backend
        rows, keys, *_ = (min(side, _LONGEST_TILE_SIDE) for side in (*wanted_tile, 0, 0))
        self._wanted_tile = rows, keys
        self._device = device = machine.device_of(backend)
        q, k, v, sinks, self._d_out, indices = (
            None if tensor is None else to_device(tensor, device)
            for tensor in (call.q, call.k, call.v, call.sinks, call.d_out, call.indices)
        )
        self._inputs = _ops.Inputs(q, k, v, sinks)
        causal, mask = call.causal, None
        if indices is not None:
            causal, mask = False, ts.Mask.from_row_indices(indices, causal)
        self._options = _ops.Options(mask=mask, causal=causal, backend=backend, precision=precision)
        self._results: dict[str, Array] = {}
        self._out_residual = None
        if self._d_out is not None and self._d_out.dtype != "float32":
            self._out_residual = Array.empty(self._d_out.shape, "int8", device)
        self._last_seconds = (math.inf, math.inf)

    def tile(self) -> tuple[int, int]:
        """The rows and keys of the forward kernel that serves this call."""
        results = _ops.empty_results(self._inputs, self._options, with_lse=False)
        return _ops.forward_tile(self._wanted_tile, self._inputs, results, self._options)

    def _forward_results(self) -> _ops.Results:
        return _ops.Results(self._results["out"], self._results["lse"], self._out_residual)

    def _forward(self) -> None:
        _ops.forward_near(self._wanted_tile, self._inputs, self._forward_results(), self._options)

    def _backward(self, d_out: Array | None) -> None:
        results = self._forward_results()
        gradients = _ops.Inputs(*(self._results.get(f"d_{name}") for name in _ops.Inputs._fields))
        _ops.backward_into(self._inputs, results, d_out, None, gradients, self._options)

    def repeatable_pass(self) -> Callable[[], object]:
        """The backward pass if the call has a `d_out`, and otherwise the forward pass."""
        results = _ops.forward(self._inputs, self._options, for_backward=self._d_out is not None)
        if self._d_out is None:
            return lambda: _ops.forward_into(self._inputs, results, self._options)
        gradients = _ops.empty_gradients(self._inputs)
        return lambda: _ops.backward_into(
            self._inputs, results, self._d_out, None, gradients, self._options
        )

    def run(self, d_out: Array | None = None) -> Arrays:
        """Every result, written over NaNs so that an element left out shows."""
        names = ["out", "lse"]
        if self._d_out is not None:
            names += [f"d_{name}" for name, x in self._inputs._asdict().items() if x is not None]
        for name in names:
            dtype = np.dtype(np.float32) if name in ("lse", "d_sinks") else self._call.q.dtype
            shape = self._call.shapes()[name.removeprefix("d_")]
            self._results[name] = _nans(shape, dtype, self._device)
        forward = self._seconds(self._forward, 1)
        backward = math.nan
        if self._d_out is not None:
            backward = self._seconds(lambda: self._backward(d_out or self._d_out), 1)
        self._last_seconds = forward, backward
        return {name: from_device(array) for name, array in self._results.items()}

    def is_checked_whole(self) -> bool:
        return visible_pairs(self._call) <= _MOST_PAIRS_CHECKED_WHOLE

    def check(self, results: Arrays | None = None) -> list[Verdict]:
        """Judge by the accuracy rule; a large call on rows from every tile, and all their keys."""
        call, sample = self._call, Sample()
        if not self.is_checked_whole():
            rows = sampled_rows(call.q.shape[1])
            sample = replace(Sample.spread(call), rows=rows.tolist(), keys=None)
            if call.d_out is not None:  # so that the keys' gradients follow from those rows alone
                d_out = np.zeros_like(call.d_out)
                d_out[:, rows] = call.d_out[:, rows]
                call, results = replace(call, d_out=d_out), self.run(to_device(d_out, self._device))
        results = results or self.run()
        expectation = reference.expect(call, sample)
        if (precision := self._options.precision) == "native":
            verdicts = expectation.check(**{name: results[name] for name in expectation.values})
        else:
            verdicts = expectation.check_eight_bit(precision, results["out"], results["lse"])
        return [
            verdict._replace(error=math.inf, passed=False)
            if np.isnan(reference.to_float(results[verdict.name])).any()
            else verdict
            for verdict in verdicts
        ]

    def _seconds(self, work: Callable[[], None], calls: int) -> float:
        def repeat() -> None:
            for _ in range(calls):
                work()

        if machine.is_on_gpu(self._backend):
            return _devices.gpu_seconds(self._device, repeat) / calls
        start = time.perf_counter()
        repeat()
        return (time.perf_counter() - start) / calls

    def _median_seconds(self, work: Callable[[], None], first_time: float) -> float:
        if first_time > 5 * _SECONDS_OF_TIMING:  # too long for warming up to matter
            return first_time
        estimate = max(self._seconds(work, 1), 1e-7)
        calls = min(math.ceil(_SECONDS_OF_TIMING / 5 / estimate), 100)
        return median(self._seconds(work, calls) for _ in range(5))

    def time(self) -> tuple[float, float | None]:
        """Forward and backward seconds, launching included."""
        if not self._results:
            self.run()
        forward = self._median_seconds(self._forward, self._last_seconds[0])
        if self._d_out is None:
            return forward, None
        return forward, self._median_seconds(
            lambda: self._backward(self._d_out), self._last_seconds[1]
        )
