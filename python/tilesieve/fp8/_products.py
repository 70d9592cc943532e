"""`matmul` and `gated_matmul`."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilesieve._arguments import flag
from tilesieve._arrays import adopt, empty_like, is_torch, restore
from tilesieve._native import library
from tilesieve._tracing import is_compiling
from tilesieve.fp8 import _options as options
from tilesieve.fp8._tuning import is_tuning

_RUN, _TUNE_AND_RUN, _EXPLAIN = range(3)
_SOURCES = ("cost model", "nearest entry", "entry")


class Explanation(NamedTuple):
    variant: str
    source: str
    candidates: list[str]  # all that can run the call, the likeliest first
    workspace_bytes: int


class Call(NamedTuple):
    """A product's adopted arguments, in the library's order. It is gated if it has an `up`."""

    a: Any
    b: Any
    up: Any
    scale_a: Any
    scale_b: Any
    scale_up: Any = None
    bias: Any = None
    bias_up: Any = None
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


def _multiply(call: Call, out_dtype: Any) -> Any:
    dtype = options.dtype_name(out_dtype, "out_dtype", options.OUT_DTYPES)
    if is_torch(call.a) and is_compiling():
        from tilesieve.fp8._compiled import multiply

        return multiply(call, dtype)
    return call.run_into(call.empty_output(dtype))


def _optional(value: Any, name: str) -> Any:
    return None if value is None else adopt(value, name)


def _settings(
    out_scale: Any, activation: Any, accumulate: Any, batch_invariant: Any, backend: Any
) -> tuple[Any, str, bool, bool, str]:
    return (
        None if out_scale is None else options.adopt_scale(out_scale, "out_scale"),
        options.one_of(activation, "activation", options.ACTIVATIONS),
        options.is_fast(accumulate),
        flag(batch_invariant, "batch_invariant"),
        options.backend_name(backend),
    )


def matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: Any = "bf16",
    out_scale: Any = None,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """`activation((a * scale_a) @ (b * scale_b).T + bias)`, forward only.

    Args:
        a: `[..., M, K]`, e4m3 or e5m2.
        b: `[N, K]`, as a linear layer's weight is; or batched like `a`.
        scale_a: One value, `[M, 1]`, or `[M, ceil(K/128)]` beside block scales of `b`.
        scale_b: One value, `[N, 1]`, or `[ceil(N/128), ceil(K/128)]`.
        bias: `[N]`, in fp32, bf16 or fp16.
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        out_dtype: "bf16", "fp16", "fp32", "e4m3" or "e5m2", or the framework's dtype.
        out_scale: For FP8 output, which stores `y / out_scale`, saturating.
        accumulate: "precise" adds into fp32 after every 128 of K; "fast" leaves the sum in the
            tensor cores.
        batch_invariant: A row's bits depend neither on M nor on the tuning cache.
        backend: "sm90", "sm80", "cpu" or "sim"; "auto" is the fastest for the arrays' device.
    """
    call = Call(
        adopt(a, "a"),
        adopt(b, "b"),
        None,
        options.adopt_scale(scale_a, "scale_a"),
        options.adopt_scale(scale_b, "scale_b"),
        None,
        _optional(bias, "bias"),
        None,
        *_settings(out_scale, activation, accumulate, batch_invariant, backend),
    )
    return restore(_multiply(call, out_dtype), a)


def gated_matmul(
    a: Any,
    gate: Any,
    up: Any,
    scale_a: Any,
    scale_gate: Any,
    scale_up: Any,
    *,
    bias_gate: Any = None,
    bias_up: Any = None,
    activation: str | None = "silu",
    out_dtype: Any = "bf16",
    out_scale: Any = None,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """`activation(a @ gate.T + bias_gate) * (a @ up.T + bias_up)` in one kernel.

    That is SwiGLU with "silu", and GeGLU with "gelu" or "gelu_tanh". `gate` and `up` have one shape
    and dtype; each is like `matmul`'s `b`, and all other arguments are as they are there.
    """
    call = Call(
        adopt(a, "a"),
        adopt(gate, "gate"),
        adopt(up, "up"),
        options.adopt_scale(scale_a, "scale_a"),
        options.adopt_scale(scale_gate, "scale_gate"),
        options.adopt_scale(scale_up, "scale_up"),
        _optional(bias_gate, "bias_gate"),
        _optional(bias_up, "bias_up"),
        *_settings(out_scale, activation, accumulate, batch_invariant, backend),
    )
    return restore(_multiply(call, out_dtype), a)
