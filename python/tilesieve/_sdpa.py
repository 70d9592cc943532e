"""Attention behind the signature of PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

import math
import sys
from typing import Any

from tilesieve._arguments import flag, share
from tilesieve._arrays import is_torch, unwrapped
from tilesieve._attention import attention
from tilesieve._mask import Mask, is_block_mask
from tilesieve._tracing import is_compiling

# Subclasses that hold a tensor's values and give them no other meaning, or stand in for them.
_UNDERSTOOD = (
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
    "torch.distributed.tensor.DTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query, key, value: PyTorch tensors [..., heads, length, dim], whose leading axes broadcast.
        attn_mask: Booleans, true for visible, or floats to add to the scores, which broadcast to
            [..., heads, q_len, kv_len]. Each call converts them; a `Mask` is taken as it is.
            Also `causal_lower_right`, `causal_upper_left` and a FlexAttention `BlockMask`.
        is_causal: Row i sees key j if `j <= i`: top-left aligned, unlike `attention`'s `causal`.

    Returns:
        [..., heads, q_len, value_dim]. A row that sees nothing is 0.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not is_torch(x):
            raise TypeError(f"{name} must be a PyTorch tensor, got {type(x).__name__}")
        _require_understood(x, name)
        if x.ndim < 2:
            raise ValueError(f"{name} must be [..., length, dim], got shape {list(x.shape)}")
    dropout = share(dropout_p, "dropout_p")
    axes = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (_with_axes(x, max(axes, 4)) for x in (query, key, value))
    *batch, heads, kv_heads = _leading_axes(query, key, value, flag(enable_gqa, "enable_gqa"))
    q_len, kv_len = query.shape[-2], key.shape[-2]

    mask, bias, causal = attn_mask, None, False
    top_left = flag(is_causal, "is_causal")
    if _is_causal_bias(attn_mask):
        if (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (q_len, kv_len):
            raise ValueError(
                f"attn_mask is a causal bias for {attn_mask.seq_len_q} rows and "
                f"{attn_mask.seq_len_kv} keys, but query and key have {q_len} and {kv_len}"
            )
        mask, causal = None, attn_mask.variant.name == "LOWER_RIGHT"
        top_left = top_left or not causal
    elif is_torch(attn_mask):
        _require_understood(attn_mask, "attn_mask")
        _require_broadcast(attn_mask, [*batch, heads, q_len, kv_len])
        values = _with_axes(unwrapped(attn_mask), query.ndim)
        if len(batch) > 1:
            values = _one_batch_axis(values, batch, values.shape[-3])
        mask, bias = mask_and_bias(values, "attn_mask", kv_len)
    elif is_block_mask(attn_mask):
        mask = Mask.from_block_mask(attn_mask, math.prod(batch), heads)
    elif not (mask is None or isinstance(mask, Mask)):
        raise TypeError(
            "attn_mask must be a tensor, a tilesieve.Mask, a BlockMask or None, got "
            f"{type(mask).__name__}"
        )
    if top_left and q_len == kv_len:
        causal = True
    elif top_left:
        band = Mask.band(q_len, kv_len, 0, device=query.device)
        mask = band if mask is None else mask & band

    q = _one_batch_axis(query, batch, heads).transpose(1, 2)
    k = _one_batch_axis(key, batch, kv_heads).transpose(1, 2)
    v = _one_batch_axis(value, batch, kv_heads).transpose(1, 2)
    bias = None if bias is None else as_bias(bias, q)
    out = attention(q, k, v, mask, causal=causal, scale=scale, bias=bias, dropout=dropout)
    out = out.transpose(1, 2)
    return out if axes == 4 else out.reshape([*batch, *out.shape[1:]][-axes:])


def mask_and_bias(values: Any, name: str, kv_len: int) -> tuple[Mask | None, Any]:
    """From PyTorch's boolean or additive form, with four axes, any of which may be 1.

    What an additive form hides becomes a mask, so that its tiles are skipped. Finding it takes a
    wait, which a learned bias is spared and a graph's capture forbids.
    """
    torch = sys.modules["torch"]
    if values.dtype == torch.bool:
        return _mask_of(values, kv_len), None
    if not values.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, got {values.dtype}")
    if values.requires_grad:
        return None, values
    hidden = values <= torch.finfo(values.dtype).min
    if is_compiling():
        return _mask_of(~hidden, kv_len), values
    if values.is_cuda and torch.cuda.is_current_stream_capturing():
        return None, values.masked_fill(hidden, -math.inf)
    hides, adds = torch.stack([hidden.any(), ((values != 0) & ~hidden).any()]).tolist()
    return _mask_of(~hidden, kv_len) if hides else None, values if adds else None


def as_bias(values: Any, q: Any) -> Any:
    """In a dtype that `attention` takes."""
    return values if values.dtype == q.dtype else values.float()


def _mask_of(visible: Any, kv_len: int) -> Mask:
    if visible.shape[-1] == 1:
        visible = visible.expand(-1, -1, -1, kv_len)
    if visible.shape[1] == visible.shape[2] == 1:  # no need to look for a pattern, or to wait
        return Mask.padding(visible[:, 0, 0])
    return Mask.from_dense(visible)


def _is_causal_bias(value: object) -> bool:
    bias = sys.modules.get("torch.nn.attention.bias")
    return bias is not None and type(value) is bias.CausalBias


def _require_understood(x: Any, name: str) -> None:
    """A subclass may give PyTorch's function a meaning of its own, and hold any values at all."""
    kind = f"{type(x).__module__}.{type(x).__name__}"
    if kind not in _UNDERSTOOD:
        raise TypeError(
            f"{name} is a {kind}, a tensor subclass whose meaning tilesieve does not know; pass a "
            "plain tensor"
        )


def _with_axes(x: Any, axes: int) -> Any:
    return x if x.ndim >= axes else x[(None,) * (axes - x.ndim)]


def _one_batch_axis(x: Any, batch: list[int], heads: int) -> Any:
    shape = (*batch, heads, *x.shape[-2:])
    return (x if x.shape == shape else x.expand(shape)).flatten(0, -4)


def _leading_axes(query: Any, key: Any, value: Any, grouped: bool) -> list[int]:
    """The batch axes after broadcasting, then the heads of the queries and of the keys."""
    shapes = [x.shape[:-2] for x in (query, key, value)]
    if grouped:
        shapes[0] = (*shapes[0][:-1], 1)
    sizes = []
    for of_query, of_key, of_value in zip(*shapes, strict=True):
        size = of_query if of_query != 1 else of_key if of_key != 1 else of_value
        if of_key not in (1, size) or of_value not in (1, size):
            raise ValueError(
                f"the leading axes of query {list(query.shape)}, key {list(key.shape)} and value "
                f"{list(value.shape)} must broadcast; for fewer KV heads, pass enable_gqa=True"
            )
        sizes.append(size)
    *batch, heads = sizes
    return [*batch, query.shape[-3] if grouped else heads, max(key.shape[-3], value.shape[-3])]


def _require_broadcast(mask: Any, scores: list[int]) -> None:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"attn_mask must broadcast to {scores}, got shape {list(mask.shape)}")
