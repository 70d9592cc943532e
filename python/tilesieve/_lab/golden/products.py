"""The FP8 cases of the ground truth: operands are quantized, then multiplied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tilesieve import fp8
from tilesieve._lab import machine, reference
from tilesieve._lab.golden.runs import Run, digest
from tilesieve._lab.reference import Verdict
from tilesieve._lab.trial import from_device, to_device

_SIZES = ((1, 256, 512), (37, 130, 200), (260, 384, 640))
_SCALINGS = (("tensor", "tensor"), ("row", "row"), ("group", "block"))
_BLOCK = 128
_MANTISSA_BITS = {"e4m3": 3, "e5m2": 2, "bf16": 7, "fp16": 10, "fp32": 23}
_SUM_ERROR = 2e-3  # of the largest result: tensor cores keep about 13 bits of an FP8 sum


@dataclass(frozen=True)
class _Product:
    sizes: tuple[int, int, int]
    scalings: tuple[str, str]
    a_dtype: str = "e4m3"
    out_dtype: str = "bf16"
    accumulate: str = "precise"
    epilogue: str = "plain"  # or "bias", with ReLU; or "gated", by ReLU


def _decoded(bits: reference.Array, dtype: str) -> reference.Array:
    mantissa_bits = _MANTISSA_BITS[dtype]
    exponent, mantissa = np.divmod(bits.astype(np.int64) & 0x7F, 1 << mantissa_bits)
    bias = (1 << (6 - mantissa_bits)) - 1
    magnitude = (mantissa / (1 << mantissa_bits) + (exponent > 0)) * 2.0 ** (
        exponent.clip(1) - bias
    )
    return np.asarray(np.where(bits & 0x80, -magnitude, magnitude))


def _dequantized(bits: reference.Array, scale: reference.Array, dtype: str) -> reference.Array:
    scale = np.atleast_2d(scale)
    for axis, size in enumerate(bits.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat(_BLOCK, axis).take(range(size), axis)
    return np.asarray(_decoded(bits, dtype) * scale)


def _verdict(name: str, actual: reference.Array, exact: reference.Array, limit: float) -> Verdict:
    error, tolerance = float(np.abs(actual - exact).max()), limit * float(np.abs(exact).max())
    return Verdict(name, error, tolerance, error <= tolerance)


def _run(case: _Product, backend: str) -> Run:
    (m, n, k), device = case.sizes, machine.device_of(backend)
    forms = {"a": (m, case.scalings[0], case.a_dtype), "b": (n, case.scalings[1], "e4m3")}
    if case.epilogue == "gated":
        forms["up"] = forms["b"]
    bias = reference.gaussian([n], "fp32", 0)
    inputs, values, scales = {}, {}, {}
    for seed, (name, (rows, scaling, dtype)) in enumerate(forms.items(), 1):
        inputs[name] = reference.gaussian([rows, k], "bf16", seed)
        on_device = to_device(inputs[name], device)
        values[name], scales[name] = fp8.quantize(on_device, scaling, dtype, backend=backend)

    multiply: Callable[..., Any] = fp8.matmul
    if case.epilogue == "bias":
        multiply = partial(fp8.matmul, bias=to_device(bias, device), activation="relu")
    elif case.epilogue == "gated":
        multiply = partial(fp8.gated_matmul, activation="relu")
    # Only batch-invariant results are the same whatever the tuning cache holds.
    options = {"out_dtype": case.out_dtype, "accumulate": case.accumulate, "batch_invariant": True}
    out = multiply(*values.values(), *scales.values(), backend=backend, **options)
    quantized = {name: (from_device(values[name]), from_device(scales[name])) for name in forms}
    y = from_device(out)

    def rounding(dtype: str) -> float:
        return 2.0 ** -(_MANTISSA_BITS[dtype] + 1)

    def check() -> list[Verdict]:
        verdicts, operands = [], {}
        for name, (_, _, dtype) in forms.items():
            operands[name] = _dequantized(*quantized[name], dtype)
            original = reference.to_float(inputs[name])
            verdicts.append(_verdict(name, operands[name], original, rounding(dtype)))
        exact = operands["a"] @ operands["b"].T
        if case.epilogue == "bias":
            exact = (exact + bias).clip(0)
        elif case.epilogue == "gated":
            exact = exact.clip(0) * (operands["a"] @ operands["up"].T)
        limit = _SUM_ERROR + rounding(case.out_dtype)
        return [*verdicts, _verdict("y", reference.to_float(y), exact, limit)]

    hashes = {name: digest(*pair) for name, pair in quantized.items()}
    return Run({"inputs": digest(*inputs.values(), bias), **hashes, "y": digest(y)}, check)


def cases_for(backend: str) -> dict[str, Callable[[], Run]]:
    cases = [
        variant
        for sizes, scalings in product(_SIZES, _SCALINGS)
        for variant in (
            _Product(sizes, scalings),
            _Product(sizes, scalings, out_dtype="fp16", accumulate="fast", epilogue="bias"),
            _Product(sizes, scalings, out_dtype="fp32", epilogue="gated"),
            _Product(sizes, scalings, a_dtype="e5m2", out_dtype="fp32"),
        )
    ]
    return {
        f"fp8 {case.epilogue}, {' x '.join(map(str, case.sizes))}, {'/'.join(case.scalings)}, "
        f"{case.a_dtype} to {case.out_dtype}, {case.accumulate}": partial(_run, case, backend)
        for case in cases
    }
