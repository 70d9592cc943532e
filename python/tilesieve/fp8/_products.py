"""The four products: plain or gated, dense or grouped."""

from __future__ import annotations

from typing import Any

from tilesieve._arguments import flag
from tilesieve._arrays import adopt, is_torch, restore
from tilesieve.fp8 import _options as options
from tilesieve.fp8._calls import CALL_ARRAYS, Call

_Weights = tuple[Any, Any, Any]  # the values, their scales and the bias


def _adopt_weights(weights: _Weights, name: str) -> _Weights:
    values, scale, bias = weights
    return (
        adopt(values, name),
        options.adopt_scale(scale, f"scale_{name}"),
        None if bias is None else adopt(bias, "bias" if name == "b" else f"bias_{name}"),
    )


def _multiply(
    a: Any,
    scale_a: Any,
    first: _Weights,
    second: _Weights | None,
    offsets: Any,
    settings: tuple[Any, str, bool, bool, str],
    out_dtype: Any,
) -> Any:
    tokens, scale_a = adopt(a, "a"), options.adopt_scale(scale_a, "scale_a")
    b, scale_b, bias = _adopt_weights(first, "b" if second is None else "gate")
    up, scale_up, bias_up = (None, None, None) if second is None else _adopt_weights(second, "up")
    call = Call(tokens, b, up, scale_a, scale_b, scale_up, bias, bias_up, offsets, *settings)
    dtype = options.dtype_name(out_dtype, "out_dtype", options.OUT_DTYPES)
    if is_torch(tokens) and options.is_recorded(call[:CALL_ARRAYS]):
        from tilesieve.fp8._operators import multiply

        return multiply(call, dtype)
    return restore(call.run_into(call.empty_output(dtype)), a)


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
    settings = _settings(out_scale, activation, accumulate, batch_invariant, backend)
    return _multiply(a, scale_a, (b, scale_b, bias), None, None, settings, out_dtype)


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
    settings = _settings(out_scale, activation, accumulate, batch_invariant, backend)
    weights = (gate, scale_gate, bias_gate), (up, scale_up, bias_up)
    return _multiply(a, scale_a, *weights, None, settings, out_dtype)


def grouped_matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: Any = "bf16",
    out_scale: Any = None,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Any:
    """`matmul` of each row of `a` with its own expert's weights. It never waits for the GPU.

    Args:
        a: `[M, K]`, sorted by expert.
        b: `[E, N, K]`.
        scale_b: One value, `[E]`, `[E, N, 1]`, or `[E, ceil(N/128), ceil(K/128)]`.
        offsets: int32 `[E]`, on the device of `a`: where each expert's rows end. An expert may have
            any number of rows, or none. Rows past the last offset come out as 0.
        bias: `[E, N]`.

    All other arguments are as in `matmul`.
    """
    settings = _settings(out_scale, activation, accumulate, batch_invariant, backend)
    ends = adopt(offsets, "offsets")
    return _multiply(a, scale_a, (b, scale_b, bias), None, ends, settings, out_dtype)


def grouped_gated_matmul(
    a: Any,
    gate: Any,
    up: Any,
    scale_a: Any,
    scale_gate: Any,
    scale_up: Any,
    offsets: Any,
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
    """`gated_matmul` with each row's own expert. `gate` and `up` are `[E, N, K]`."""
    settings = _settings(out_scale, activation, accumulate, batch_invariant, backend)
    weights = (gate, scale_gate, bias_gate), (up, scale_up, bias_up)
    return _multiply(a, scale_a, *weights, adopt(offsets, "offsets"), settings, out_dtype)
