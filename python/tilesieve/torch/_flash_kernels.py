"""tilesieve behind PyTorch's flash attention operators, which SDPA and `varlen_attn` call.

These run below autograd, which keeps only `out`, `lse` and two words of seed for the backward pass.
Results have the strides that the compiler expects of PyTorch's own kernels.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilesieve import _ops, _seeds
from tilesieve._mask import Mask
from tilesieve._options import Inputs, Options, Results

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_CHANNELS = 512


class FlashKernels:
    """Replaces PyTorch's kernels until `remove` is called."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in _KERNELS.items():
                for device in ("CUDA", "CPU"):
                    self._library.impl(name, kernel, device)
            for name, (kernel, query_at) in _CPU_KERNELS.items():
                either = _where_it_fits(
                    kernel, query_at, torch.library.get_kernel(f"aten::{name}", "CPU")
                )
                self._library.impl(name, either, "CPU", with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()


def _where_it_fits(kernel: Callable[..., Any], query_at: int, pytorchs: Any) -> Callable[..., Any]:
    """On the CPU, SDPA sends its flash path float64 too, and heads of any width."""

    @functools.wraps(kernel)
    def either(keys: Any, *args: Any, **kwargs: Any) -> Any:
        query = args[query_at]
        if query.dtype in _DTYPES and query.shape[-1] <= _MOST_CHANNELS:
            return kernel(*args, **kwargs)
        return pytorchs.call_boxed(keys, *args, **kwargs)

    return either


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _options(
    offsets: tuple[Any, Any], sides: tuple[Any, Any], rng_state: Tensor, **plain: Any
) -> Options:
    left, right = (None if side is None or side < 0 else side for side in sides)
    seed = rng_state.view(torch.int64)[0] if plain["dropout"] else None
    rows, keys = offsets
    return Options(cu_seqlens_q=rows, cu_seqlens_k=keys, left=left, right=right, seed=seed, **plain)


def _refuse_unknown(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(
                f"tilesieve's flash attention operator takes no {name}; see "
                "tilesieve.integrations.flash_attn, or call restore_flash_attention_impl()"
            )


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: Any,
) -> tuple[Tensor, ...]:
    _refuse_unknown({"return_debug_mask": return_debug_mask, **others})
    seed = _seeds.for_tensors(None, dropout_p, query.device)
    words = query.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    rng_state = words.view(torch.uint64)
    given = (cum_seq_q, cum_seq_k), (window_size_left, window_size_right), rng_state
    options = _options(*given, causal=is_causal, scale=scale, dropout=dropout_p)
    out, lse = _attend(Inputs(query, key, value), options)
    return out, lse, rng_state, rng_state.new_empty(()), query.new_empty(0)


def _attend(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    q, v = inputs.q, inputs.v
    _ops.check_inputs(inputs, options)
    out = (
        torch.empty_like(q)
        if q.shape[-1] == v.shape[-1]
        else q.new_empty(*q.shape[:-1], v.shape[-1])
    )
    lse = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
    _ops.forward_into(inputs, Results(out, lse), options)
    return out, lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    given = (cum_seq_q, cum_seq_k), (window_size_left, window_size_right), rng_state
    options = _options(*given, causal=is_causal, scale=scale, dropout=dropout_p)
    gradients = Inputs(*(torch.empty_like(x) for x in (query, key, value)))
    inputs, results = Inputs(query, key, value), Results(out, logsumexp)
    _ops.backward_into(inputs, results, grad_out, None, gradients, options)
    return gradients[:3]


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Its `is_causal` is bottom-right, which `causal_lower_right` relies on."""
    q, k, v = _tokens_first(query, key, value)
    sizes = q.shape[1], k.shape[1]
    out, lse, *rest = _forward(
        q, k, v, None, None, *sizes, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *sizes, *rest


def _sdpa_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """Takes `_backward`'s arguments, with heads before tokens. The offsets mean nothing."""
    arguments: list[Any] = [*_tokens_first(*args[:5]), args[5], None, None, *args[8:]]
    return tuple(_tokens_first(*_backward(*arguments, scale=scale)))


def _cpu_call(
    tensors: tuple[Tensor, ...], dropout_p: float, is_causal: bool, attn_mask: Any, scale: Any
) -> tuple[Inputs, Options]:
    """Its `is_causal` is top-left, and its mask additive."""
    _refuse_unknown({"dropout_p on the CPU": dropout_p or None})
    q, k, v = _tokens_first(*tensors)
    mask = Mask.band(q.shape[1], k.shape[1], 0) if is_causal else None
    return Inputs(q, k, v, bias=attn_mask), Options(mask, scale=scale)


def _cpu_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    out, lse = _attend(*_cpu_call((query, key, value), dropout_p, is_causal, attn_mask, scale))
    return out.transpose(1, 2), lse.new_empty(lse.mT.shape).mT.copy_(lse)


def _cpu_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    inputs, options = _cpu_call((query, key, value), dropout_p, is_causal, attn_mask, scale)
    d_out, out = _tokens_first(grad_out, out)
    gradients = _ops.empty_gradients(inputs, with_d_bias=False)
    _ops.backward_into(inputs, Results(out, logsumexp), d_out, None, gradients, options)
    return tuple(_tokens_first(*gradients[:3]))


_KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}
# Each with the place of the query among its arguments.
_CPU_KERNELS: dict[str, tuple[Callable[..., Any], int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": (_cpu_forward, 0),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (_cpu_backward, 1),
}
