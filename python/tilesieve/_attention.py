"""The attention functions."""

from __future__ import annotations

import functools
import sys
from typing import Any

from tilesieve import _ops
from tilesieve._arguments import Window, flag, window_sides
from tilesieve._arrays import is_torch, restore
from tilesieve._mask import Mask, is_block_mask
from tilesieve._options import Inputs, Options
from tilesieve._tracing import is_compiling, untraced


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    deterministic: bool = True,
    precision: str = "native",
    backend: str = "auto",
) -> Any:
    """Attention over the pairs that `mask`, `causal` and `window` all allow.

    Args:
        q, k, v: [batch, q_len, heads, head_dim], [batch, kv_len, kv_heads, head_dim] and
            [batch, kv_len, kv_heads, value_dim], with any strides and head dims up to 256. bf16 or
            fp16; fp32 too on the CPU. PyTorch tensors, or other DLPack arrays without gradients.
        mask: A `Mask` on the same device, or a FlexAttention `BlockMask`, which each call converts.
        causal: Row i, at position `p = i + kv_len - q_len`, sees key j if `j <= p`.
        window: `(left, right)` for `p - left <= j <= p + right`. None on a side is unbounded.
        scale: `head_dim ** -0.5` by default.
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`.
        sinks: [heads], fp32 or q's dtype: one more logit for each head, with no value.
        return_lse: Also return each row's log-sum-exp, fp32 [batch, heads, q_len].
        deterministic: False permits results that vary from run to run. Today none does.
        precision: "native"; "int8" for QK in INT8; "int8_fp8" for PV in FP8 as well. The 8-bit
            modes quantize inside the call. They are forward only, at head dims up to 128.
        backend: "auto", "sm90", "sm80", "cpu" or "sim".

    Returns:
        A contiguous `out` [batch, q_len, heads, value_dim], or `(out, lse)`. A row that sees
        nothing has an `out` of 0 and an `lse` of -inf, or its sink.
    """
    if mask is not None and not isinstance(mask, Mask):
        mask = _converted(mask, q)
    left, right = window_sides(window, "window")
    plain = causal, left, right, scale, softcap, deterministic, backend, precision
    return _run(q, k, v, sinks, mask, None, None, plain, return_lse)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    deterministic: bool = True,
    precision: str = "native",
    backend: str = "auto",
) -> Any:
    """`attention` within packed sequences: arrays are [tokens, heads, dim], `lse` [heads, tokens].

    Sequence s holds rows `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, and keys likewise by
    `cu_seqlens_k`, which defaults to `cu_seqlens_q`. The offsets are on q's device. `causal` and
    `window` align bottom-right within each sequence. Tokens past the last offset see nothing and
    are seen by none.
    """
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be a PyTorch tensor or a DLPack array, got NoneType")
    left, right = window_sides(window, "window")
    plain = causal, left, right, scale, softcap, deterministic, backend, precision
    return _run(q, k, v, sinks, None, cu_seqlens_q, cu_seqlens_k, plain, return_lse)


def _converted(mask: Any, q: Any) -> Mask:
    if not is_block_mask(mask):
        raise TypeError(
            f"mask must be a tilesieve.Mask, a BlockMask or None, got {type(mask).__name__}; "
            "see Mask.documents, Mask.padding and the other constructors"
        )
    shape = getattr(q, "shape", ())
    return Mask.from_block_mask(mask, *(shape[::2] if len(shape) == 4 else ()))


def _run(
    q: Any,
    k: Any,
    v: Any,
    sinks: Any,
    mask: Any,
    rows: Any,
    keys: Any,
    plain: tuple[Any, ...],
    return_lse: Any,
) -> Any:
    """Takes the fields of `Inputs` and `Options` loose, since the usual call builds neither."""
    with_lse = return_lse is not False and flag(return_lse, "return_lse")
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if type(q) is type(k) is type(v) is tensor and not is_compiling():
        result = _eager().attend_if_usual(q, k, v, sinks, mask, rows, keys, plain, with_lse)
        if result is not None:
            return result
    inputs, options = Inputs(q, k, v, sinks), Options(mask, rows, keys, *plain)
    if is_torch(q) and is_torch(k) and is_torch(v) and (sinks is None or is_torch(sinks)):
        from tilesieve.torch import _dispatch

        return _dispatch.attend(inputs, options, with_lse)
    return _attend_arrays(inputs, options, with_lse)


@functools.cache
def _eager() -> Any:
    from tilesieve.torch import _eager

    return _eager


@untraced
def _attend_arrays(given: Inputs, options: Options, with_lse: bool) -> Any:
    inputs, options = _ops.adopt_all(given, options)
    wanted = any(is_torch(x) and x.requires_grad for x in inputs)
    if wanted and sys.modules["torch"].is_grad_enabled():
        raise TypeError("for gradients, q, k, v and sinks must all be PyTorch tensors")
    out, lse, _ = (restore(x, given.q) for x in _ops.forward(inputs, options, with_lse=with_lse))
    return (out, lse) if with_lse else out
