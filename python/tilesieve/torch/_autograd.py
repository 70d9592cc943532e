"""Attention's gradients for PyTorch. This is the short way, past the dispatcher."""

from __future__ import annotations

from typing import Any

import torch

from tilesieve import _ops
from tilesieve._native import library
from tilesieve._ops import Inputs, Options

NO_SECOND_ORDER = (
    "tilesieve's attention has no second-order gradient: its backward pass cannot be differentiated"
)


def require_unchanged(mask: Any, version: int) -> None:
    if library().mask_version(mask) != version:
        raise RuntimeError(
            "the mask was overwritten by copy_ after the forward pass, so its gradients can no "
            "longer be computed; call backward first, or build a new mask"
        )


def result_gradients(out: Any, d_out: Any, d_lse: Any) -> tuple[Any, Any]:
    """What autograd hands over, as the library takes it."""
    d_out = torch.zeros_like(out) if d_out is None else d_out.resolve_neg()
    return d_out, None if d_lse is None else d_lse.resolve_neg()


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> tuple[Any, Any]:
        out, lse = _ops.forward(Inputs(*inputs), options)
        # Saved with the tensors, so that autograd notices if offsets change in place.
        rows, keys = _as_tensor(options.cu_seqlens_q), _as_tensor(options.cu_seqlens_k)
        ctx.save_for_backward(*inputs, out, lse, rows, keys)
        ctx.options = options
        ctx.mask_version = None if options.mask is None else options.mask._version()
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
        *inputs, out, lse, cu_seqlens_q, cu_seqlens_k = ctx.saved_tensors
        options = ctx.options._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        if options.mask is not None:
            require_unchanged(options.mask, ctx.mask_version)
        d_out, d_lse = result_gradients(out, d_out, d_lse)
        if torch.is_grad_enabled():
            arguments = (options, out, lse, d_out, d_lse, *inputs)
            return None, *_Gradients.apply(*arguments)  # type: ignore[no-untyped-call]
        return None, *_ops.backward(Inputs(*inputs), out, lse, d_out, d_lse, options)


class _Gradients(torch.autograd.Function):
    """The backward pass under `create_graph=True`, which fails only if it is differentiated."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, out: Any, lse: Any, d_out: Any, d_lse: Any, *inputs: Any
    ) -> tuple[Any, ...]:
        return tuple(_ops.backward(Inputs(*inputs), out, lse, d_out, d_lse, options))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(NO_SECOND_ORDER)


def _as_tensor(array: Any) -> Any:
    if array is None or isinstance(array, torch.Tensor):
        return array
    # A copy, since autograd cannot watch another framework's memory.
    return torch.utils.dlpack.from_dlpack(array).clone()
