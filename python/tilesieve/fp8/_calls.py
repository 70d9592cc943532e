"""The library's product and quantizer, on adopted arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilesieve._arrays import empty_like
from tilesieve._native import library
from tilesieve.fp8 import _options as options
from tilesieve.fp8._tuning import is_tuning

BLOCK = 128

_RUN, _TUNE_AND_RUN, _EXPLAIN = range(3)
_SOURCES = ("cost model", "nearest entry", "entry")


class Explanation(NamedTuple):
    variant: str
    source: str
    candidates: list[str]  # all that can run the call, the likeliest first
    workspace_bytes: int


class Call(NamedTuple):
    """A product, in the library's order. It is gated if it has `up`, and grouped if `offsets`."""

    a: Any
    b: Any
    up: Any
    scale_a: Any
    scale_b: Any
    scale_up: Any = None
    bias: Any = None
    bias_up: Any = None
    offsets: Any = None
    out_scale: Any = None
    activation: str = "none"
    fast: bool = False
    batch_invariant: bool = False
    backend: str = "auto"

    def empty_output(self, dtype: str) -> Any:
        options.require_matrices(self.a, "a")
        options.require_matrices(self.b, "b" if self.up is None else "gate")
        return empty_like(self.a, (*self.a.shape[:-1], self.b.shape[-2]), dtype)

    def run_into(self, out: Any, variant: str | None = None) -> Any:
        """`variant` overrules the cache and the cost model."""
        if library().fp8_multiply(*self, out, _TUNE_AND_RUN if is_tuning() else _RUN, variant):
            options.raise_warnings(stacklevel=4)
        return out

    def explain(self, out: Any) -> Explanation:
        """What `run_into` would choose, and why."""
        variant, source, candidates, workspace = library().fp8_multiply(*self, out, _EXPLAIN, None)
        options.raise_warnings(stacklevel=2)
        return Explanation(
            str(variant), _SOURCES[source], [str(name) for name in candidates], workspace
        )


CALL_ARRAYS = Call._fields.index("activation")


def scale_shape(shape: Sequence[int], scaling: str) -> tuple[int, ...]:
    *batch, rows, columns = shape
    if scaling == "tensor":
        return ()
    if scaling == "row":
        return (*batch, rows, 1)
    across = (columns + BLOCK - 1) // BLOCK
    return (*batch, rows if scaling == "group" else (rows + BLOCK - 1) // BLOCK, across)


def empty_quantized(x: Any, scale: Any, scaling: str, dtype: str) -> list[Any]:
    """The FP8 values, then the scales unless they are given."""
    results = [empty_like(x, x.shape, dtype)]
    if scale is None:
        results.append(empty_like(x, scale_shape(x.shape, scaling), "float32"))
    return results


def run_quantizer(x: Any, scale: Any, scaling: str, dtype: str, backend: str) -> list[Any]:
    results = empty_quantized(x, scale, scaling, dtype)
    given = scale is not None
    library().fp8_quantize(x, results[0], scale if given else results[1], scaling, given, backend)
    return results
