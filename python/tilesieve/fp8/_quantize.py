"""`quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilesieve._arrays import adopt, empty_like, is_torch, restore
from tilesieve._native import library
from tilesieve._tracing import is_compiling
from tilesieve.fp8 import _options as options

BLOCK = 128


def scale_shape(shape: Sequence[int], scaling: str) -> tuple[int, ...]:
    *batch, rows, columns = shape
    if scaling == "tensor":
        return ()
    if scaling == "row":
        return (*batch, rows, 1)
    across = (columns + BLOCK - 1) // BLOCK
    return (*batch, rows if scaling == "group" else (rows + BLOCK - 1) // BLOCK, across)


def empty_results(x: Any, scale: Any, scaling: str, dtype: str) -> list[Any]:
    """The FP8 values, then the scales unless they are given."""
    results = [empty_like(x, x.shape, dtype)]
    if scale is None:
        results.append(empty_like(x, scale_shape(x.shape, scaling), "float32"))
    return results


def run(x: Any, scale: Any, scaling: str, dtype: str, backend: str) -> list[Any]:
    results = empty_results(x, scale, scaling, dtype)
    given = scale is not None
    library().fp8_quantize(x, results[0], scale if given else results[1], scaling, given, backend)
    return results


def quantize(
    x: Any, scaling: str = "row", dtype: Any = "e4m3", scale: Any = None, *, backend: str = "auto"
) -> tuple[Any, Any]:
    """`(xq, scale)` such that `x` is about `xq * scale`. It rounds to nearest even, and saturates.

    Args:
        x: `[..., rows, K]`, in bf16, fp16 or fp32.
        scaling: What a scale covers, and so the shape of the fp32 scales: "tensor" `[]`, "row"
            `[..., rows, 1]`, "group" `[..., rows, ceil(K/128)]`, or "block"
            `[..., ceil(rows/128), ceil(K/128)]`.
        dtype: "e4m3" or "e5m2", or the framework's dtype.
        scale: Scales to use, of that shape or one value. Otherwise each is the largest finite
            magnitude that it covers over the format's largest value, or 1 for zeros.
        backend: "sm90", "sm80", "cpu" or "sim"; "auto" is the fastest for the array's device.
    """
    values = adopt(x, "x")
    options.require_matrices(values, "x")
    settings = (
        options.one_of(scaling, "scaling", options.SCALINGS),
        options.dtype_name(dtype, "dtype", options.FP8_DTYPES),
        options.backend_name(backend),
    )
    given = None if scale is None else options.adopt_scale(scale, "scale")
    if isinstance(given, float):
        given = options.scalar_like(values, given)
        scale = restore(given, x)
    if is_torch(values) and is_compiling():
        from tilesieve.fp8._compiled import quantize as operator

        results = operator(values.detach(), given, *settings)
    else:
        results = run(values, given, *settings)
    return restore(results[0], x), restore(results[1], x) if scale is None else scale
