"""`quantize`."""

from __future__ import annotations

from typing import Any

from tilesieve._arrays import adopt, is_torch, restore
from tilesieve.fp8 import _options as options
from tilesieve.fp8._calls import run_quantizer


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
    if is_torch(values) and options.is_recorded((values, given)):
        from tilesieve.fp8._operators import quantize as operator

        results = operator(values, given, *settings)
    else:
        results = run_quantizer(values, given, *settings)
    return restore(results[0], x), restore(results[1], x) if scale is None else scale
