"""The attention functions."""

from __future__ import annotations

import functools
import sys
from typing import Any

from tilesieve import _ops, _seeds
from tilesieve._arguments import Window, flag, window_sides
from tilesieve._arrays import is_torch, restore
from tilesieve._mask import Mask, is_block_mask
from tilesieve._options import Inputs, Options, Wanted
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
    bias: Any = None,
    alibi_slopes: Any = None,
    dropout: float = 0,  # a float would have torch.compile(dynamic=True) trace each graph twice
    seed: Any = None,
    return_max_logit: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Attention over the pairs that `mask`, `causal` and `window` all allow.

    Args:
        q, k, v: [batch, q_len, heads, head_dim], [batch, kv_len, kv_heads, head_dim] and
            [batch, kv_len, kv_heads, value_dim], with any strides and head dims up to 512, or 576
            for q and k without gradients. bf16 or fp16; fp32 too on the CPU. PyTorch tensors, or
            other DLPack arrays without gradients.
        mask: A `Mask` on the same device, or a FlexAttention `BlockMask`, which each call converts.
        causal: Row i, at position `p = i + kv_len - q_len`, sees key j if `j <= p`.
        window: `(left, right)` for `p - left <= j <= p + right`. None on a side is unbounded.
        scale: `head_dim ** -0.5` by default.
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`.
        sinks: [heads], fp32 or q's dtype: one more logit for each head, with no value.
        return_lse: Also return each row's log-sum-exp, fp32 [batch, heads, q_len].
        deterministic: False permits results that vary from run to run. Today none does.
        precision: "native"; "int8" for QK in INT8; "int8_fp8" for PV in FP8 as well. The 8-bit
            modes quantize inside the call. They are forward only, at head dims up to 256.
        backend: "auto", "sm90", "sm80", "cpu" or "sim".
        bias: Broadcasts to [batch, heads, q_len, kv_len]; fp32 or q's dtype. It is added after
            `scale` and `softcap`, and -inf hides a pair.
        alibi_slopes: [heads] or [batch, heads]; adds `-slope * abs(p - j)`. It has no gradient.
        dropout: The share of weights to drop after the softmax. `lse` ignores it.
        seed: An integer, or one int64 on q's device. It and the pair alone decide whether a pair
            drops. By default PyTorch's generator supplies one.
        return_max_logit: Also return each head's largest visible score, fp32 [heads].
        batch_invariant: A row's `out` and `lse` then depend only on its query, and the keys and
            values that it sees.

    Returns:
        A contiguous `out` [batch, q_len, heads, value_dim], or a tuple of it and those of `lse` and
        `max_logit` that were asked for. A row that sees nothing has an `out` of 0 and an `lse` of
        -inf, or its sink.
    """
    if mask is not None and not isinstance(mask, Mask):
        mask = _converted(mask, q)
    left, right = (None, None) if window is None else window_sides(window, "window")
    plain = (
        causal, left, right, scale, softcap, deterministic, backend, precision, dropout,
        batch_invariant,
    )  # fmt: skip
    arrays = q, k, v, sinks, bias, mask, None, None, alibi_slopes, seed
    return _run(arrays, plain, return_lse, return_max_logit)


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
    alibi_slopes: Any = None,
    dropout: float = 0,
    seed: Any = None,
    return_max_logit: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`attention` within packed sequences: arrays are [tokens, heads, dim], `lse` [heads, tokens].

    Sequence s holds rows `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, and keys likewise by
    `cu_seqlens_k`, which defaults to `cu_seqlens_q`. The offsets are on q's device. `causal` and
    `window` align bottom-right within each sequence. Tokens past the last offset see nothing and
    are seen by none. `alibi_slopes` is [heads] or [sequences, heads].
    """
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be a PyTorch tensor or a DLPack array, got NoneType")
    left, right = (None, None) if window is None else window_sides(window, "window")
    plain = (
        causal, left, right, scale, softcap, deterministic, backend, precision, dropout,
        batch_invariant,
    )  # fmt: skip
    arrays = q, k, v, sinks, None, None, cu_seqlens_q, cu_seqlens_k, alibi_slopes, seed
    return _run(arrays, plain, return_lse, return_max_logit)


def _converted(mask: Any, q: Any) -> Mask:
    if not is_block_mask(mask):
        raise TypeError(
            f"mask must be a tilesieve.Mask, a BlockMask or None, got {type(mask).__name__}; "
            "see Mask.documents, Mask.padding and the other constructors"
        )
    shape = getattr(q, "shape", ())
    return Mask.from_block_mask(mask, *(shape[::2] if len(shape) == 4 else ()))


def _run(
    arrays: tuple[Any, ...], plain: tuple[Any, ...], return_lse: Any, return_max_logit: Any
) -> Any:
    """Takes the fields of `Inputs` and `Options` loose, since the usual call builds neither."""
    q, k, v, sinks, bias, mask, rows, keys, slopes, seed = arrays
    with_lse = return_lse is not False and flag(return_lse, "return_lse")
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if type(q) is type(k) is type(v) is tensor and return_max_logit is False and not is_compiling():
        result = _eager().attend_if_usual(arrays, plain, with_lse)
        if result is not None:
            return result
    inputs, options = Inputs(q, k, v, sinks, bias), Options(mask, rows, keys, slopes, seed, *plain)
    wanted = Wanted(with_lse, flag(return_max_logit, "return_max_logit"))
    optional = all(x is None or is_torch(x) for x in (sinks, bias, slopes))
    if is_torch(q) and is_torch(k) and is_torch(v) and optional:
        from tilesieve.torch import _dispatch

        return _dispatch.attend(inputs, options, wanted)
    return _attend_arrays(inputs, options, wanted)


@functools.cache
def _eager() -> Any:
    from tilesieve.torch import _eager

    return _eager


@untraced
def _attend_arrays(given: Inputs, options: Options, wanted: Wanted) -> Any:
    inputs, options = _ops.adopt_all(given, options)
    learnt = any(is_torch(x) and x.requires_grad for x in (*inputs, options.alibi_slopes))
    if learnt and sys.modules["torch"].is_grad_enabled():
        raise TypeError(
            "for gradients, q, k, v, sinks, bias and alibi_slopes must all be PyTorch tensors"
        )
    options = options._replace(seed=_seeds.for_arrays(options.seed, options.dropout))
    results = _ops.forward(inputs, options, with_lse=wanted.lse, with_max_logit=wanted.max_logit)
    out, lse, _, max_logit = (restore(x, given.q) for x in results)
    return wanted.of(out, lse, max_logit)
