"""Attention as PyTorch operators, for the compiler and for whatever else watches the dispatcher.

Both take the fields of `Inputs` and `Options`, with the mask as its token. An operator cannot
return None, so an empty `out_residual` or `max_logit` stands for none.
"""

from __future__ import annotations

from typing import Any

import torch

from tilesieve import _ops
from tilesieve._mask_handle import referent_of
from tilesieve._options import FIRST_PLAIN, PLAIN, Inputs, Options, Results
from tilesieve.torch._eager import NO_SECOND_ORDER, require_unchanged, result_gradients

_FIELDS = (*Inputs._fields, *Options._fields)
_TENSORS = _FIELDS[: len(Inputs._fields) + FIRST_PLAIN]
_TYPES = {
    **dict.fromkeys(("q", "k", "v", "out", "lse", "out_residual", "d_out"), "Tensor"),
    **dict.fromkeys(("for_backward", "with_max_logit", "with_d_bias"), "bool"),
    **{name: kind.in_schema for name, kind in PLAIN.items()},
}
# Saved programs call the operators with these. So any other field comes last, with a default.
_INPUTS = ("q", "k", "v", "sinks")
_OPTIONS = (
    *("mask", "cu_seqlens_q", "cu_seqlens_k", "causal", "left", "right", "scale", "softcap"),
    *("deterministic", "backend", "precision"),
)
_OPTIONAL = {
    name: Options._field_defaults.get(name) for name in _FIELDS if name not in _INPUTS + _OPTIONS
}
# The compiler's CUDA graphs would replay the first mask for ever, since they cannot see a token.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class _Signature:
    def __init__(self, *required: str, **optional: Any) -> None:
        self.names, self._defaults = (*required, *optional), optional
        declared = (
            f"{_TYPES.get(name, 'Tensor?')} {name}"
            + (f"={optional[name]!r}" if name in optional else "")
            for name in self.names
        )
        self.schema = f"({', '.join(declared)})"

    def read(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """By name. The dispatcher leaves out the last ones if they are the defaults."""
        return self._defaults | dict(zip(self.names, arguments, strict=False))


_FORWARD = _Signature(*_INPUTS, *_OPTIONS, for_backward=False, **_OPTIONAL, with_max_logit=False)
_BACKWARD = _Signature(
    *_INPUTS, "out", "lse", "out_residual", "d_out", "d_lse", *_OPTIONS,
    **_OPTIONAL, with_d_bias=False,
)  # fmt: skip


def by_name(inputs: Inputs, options: Options) -> dict[str, Any]:
    return dict(zip(_FIELDS, (*inputs, *options), strict=True))


def _inputs(given: dict[str, Any]) -> Inputs:
    return Inputs(*(given[name] for name in Inputs._fields))


def _options(given: dict[str, Any]) -> Options:
    token, *rest = (given[name] for name in Options._fields)
    if token is None:
        return Options(None, *rest)
    referent = referent_of(token)
    require_unchanged(referent.handle, referent.version)
    return Options(referent.handle, *rest)


def _which_results(given: dict[str, Any]) -> dict[str, bool]:
    return {name: given[name] for name in ("for_backward", "with_max_logit")}


def _as_tensors(results: Results) -> tuple[Any, ...]:
    out, lse, residual, max_logit = results
    residual = out.new_empty(0, dtype=torch.int8) if residual is None else residual
    return out, lse, residual, lse.new_empty(0) if max_logit is None else max_logit


@torch.library.custom_op(
    "tilesieve::attention",
    mutates_args=(),
    schema=f"{_FORWARD.schema} -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def attention(*arguments: Any) -> tuple[Any, ...]:
    given = _FORWARD.read(arguments)
    return _as_tensors(_ops.forward(_inputs(given), _options(given), **_which_results(given)))


@attention.register_fake
def _(*arguments: Any) -> tuple[Any, ...]:
    given = _FORWARD.read(arguments)
    axes = 4 if given["cu_seqlens_q"] is None else 3
    for name in "qkv":
        if given[name].ndim != axes:
            raise ValueError(f"{name} must have {axes} axes, got shape {list(given[name].shape)}")
    return _as_tensors(_ops.allocate_results(given["q"], given["v"], **_which_results(given)))


@torch.library.custom_op(
    "tilesieve::attention_backward",
    mutates_args=(),
    schema=f"{_BACKWARD.schema} -> Tensor[]",
    tags=_TAGS,
)
def attention_backward(*arguments: Any) -> list[Any]:
    given = _BACKWARD.read(arguments)
    inputs, residual = _inputs(given), given["out_residual"]
    results = Results(
        given["out"], given["lse"], residual.contiguous() if residual.numel() else None
    )
    gradients = _ops.empty_gradients(inputs, given["with_d_bias"])
    _ops.backward_into(inputs, results, given["d_out"], given["d_lse"], gradients, _options(given))
    return [x for x in gradients if x is not None]


@attention_backward.register_fake
def _(*arguments: Any) -> list[Any]:
    given = _BACKWARD.read(arguments)
    return [x for x in _ops.empty_gradients(_inputs(given), given["with_d_bias"]) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    given = _FORWARD.read(inputs)
    *results, max_logit = output
    ctx.save_for_backward(*results, *(given[name] for name in _TENSORS))
    ctx.plain = {name: given[name] for name in PLAIN}
    ctx.with_d_bias = given["bias"] is not None and given["bias"].requires_grad
    ctx.mark_non_differentiable(max_logit)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Any, d_lse: Any, *_: Any) -> tuple[Any, ...]:
    out, lse, residual, *tensors = ctx.saved_tensors
    given = dict(zip(_TENSORS, tensors, strict=True)) | ctx.plain
    d_out, d_lse = result_gradients(out, d_out, d_lse)
    results = {"out": out, "lse": lse, "out_residual": residual, "d_out": d_out, "d_lse": d_lse}
    gradients = attention_backward(**given, **results, with_d_bias=ctx.with_d_bias)
    present = [name for name in Inputs._fields if given[name] is not None]
    of_input = dict(zip(present, gradients, strict=False))  # the bias is last, and may have none
    return tuple(map(of_input.get, _FORWARD.names[: len(ctx.needs_input_grad)]))


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError(NO_SECOND_ORDER)


attention.register_autograd(_differentiate, setup_context=_remember)
attention_backward.register_autograd(_refuse)
