"""Attention's gradients for PyTorch. This is the short way, past the dispatcher."""

from __future__ import annotations

from typing import Any

import torch

from tilesieve import _ops
from tilesieve._native import library
from tilesieve._options import Inputs, Options, Results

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


def empty_out(q: Any, v: Any) -> Any:
    """`_ops.allocate_results(q, v).out`, in less time."""
    shape = q.shape
    if shape[-1] == v.shape[-1]:
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    return q.new_empty((*shape[:-1], v.shape[-1]))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, with_lse: bool, *inputs: Any) -> Any:
        out = empty_out(inputs[0], inputs[2])
        *batch, rows, heads, _ = out.shape
        lse = out.new_empty((*batch, heads, rows), dtype=torch.float32)
        residual = None if out.itemsize > 2 else torch.empty_like(out, dtype=torch.int8)
        ctx.call = options, _ops.forward_into(inputs, (out, lse, residual), options)
        # Offsets are saved with the tensors, so that autograd notices if they change in place.
        ctx.save_for_backward(
            out, lse, residual, options.cu_seqlens_q, options.cu_seqlens_k, *inputs
        )
        ctx.set_materialize_grads(False)
        return (out, lse) if with_lse else out

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any = None) -> tuple[Any, ...]:
        out, lse, residual, rows, keys, *inputs = ctx.saved_tensors
        options, mask_version = ctx.call
        if rows is not None:
            options = options._replace(cu_seqlens_q=rows, cu_seqlens_k=keys)
        if options.mask is not None:
            require_unchanged(options.mask, mask_version)
        arguments = options, out, lse, residual, *result_gradients(out, d_out, d_lse), *inputs
        if torch.is_grad_enabled():
            return None, None, *_Gradients.apply(*arguments)  # type: ignore[no-untyped-call]
        return None, None, *_Gradients.forward(None, *arguments)


class _Gradients(torch.autograd.Function):
    """The backward pass under `create_graph=True`, which fails only if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Any, ...]:
        out, lse, residual, d_out, d_lse, *inputs = tensors
        results = Results(out, lse, residual)
        return tuple(_ops.backward(Inputs(*inputs), results, d_out, d_lse, options))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(NO_SECOND_ORDER)
