"""What the FP8 layers share: frozen weights with their scales, and a call that quantizes its input,
multiplies it, and passes a gradient back to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilesieve._arguments import flag
from tilesieve._arrays import dtype_of
from tilesieve._native import library
from tilesieve.fp8 import _options as options
from tilesieve.fp8._calls import BLOCK, Call, scale_shape
from tilesieve.fp8._operators import note_wanted_gradients, refused_gradients
from tilesieve.fp8._tuning import is_tuning
from tilesieve.torch._eager import is_watched

_Self = TypeVar("_Self", bound="Projection")

# Casts of a module pass over integers, so these buffers go through them as such.
_KEPT_AS = {"weight": torch.uint8, "weight_scale": torch.int32, "input_scale": torch.int32}
_INPUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _run(
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    input_scale: Tensor | None,
    scale: Tensor,
    scale_up: Tensor | None,
    bias: Tensor | None,
    bias_up: Tensor | None,
    offsets: Tensor | None,
    activation: str,
    fast: bool,
    batch_invariant: bool,
    by_block: bool,
) -> Tensor:
    if x.is_neg():
        x = x.resolve_neg()
    out = x.new_empty((*x.shape[:-1], weight.shape[-2]))
    if library().fp8_quantize_and_multiply(
        *(x, weight, up, input_scale, scale, scale_up, bias, bias_up, offsets),
        *(activation, fast, batch_invariant, by_block, out, is_tuning()),
    ):
        options.raise_warnings(stacklevel=3)
    return out


_operator = torch.library.custom_op("tilesieve::fp8_project", _run, mutates_args=())


@_operator.register_fake
def _(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2]))


def dequantize(weight: Tensor, scale: Tensor, by_block: bool, dtype: torch.dtype) -> Tensor:
    """`weight * scale`, rounded once."""
    values = weight.to(dtype)
    if not by_block:
        is_one = scale.numel() == 1
        leading = () if is_one else (*weight.shape[:-2], -1, 1)
        return values.mul_(scale.reshape(leading))
    rows, columns = weight.shape[-2:]
    whole = columns // BLOCK
    scale = scale.repeat_interleave(BLOCK, -2)[..., :rows, :]
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scale[..., :whole, None])
    values[..., whole * BLOCK :].mul_(scale[..., -1:])
    return values


# An operator, so that the compiler never keeps widened weights from the forward pass.
@torch.library.custom_op("tilesieve::fp8_input_gradient", mutates_args=())
def _input_gradient(
    gradient: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor | None, by_block: bool
) -> Tensor:
    widened = dequantize(weight, scale, by_block, gradient.dtype)
    with torch.autocast(gradient.device.type, enabled=False):
        if offsets is None:
            return gradient @ widened
        result = torch._grouped_mm(gradient.contiguous(), widened, offsets)
    unowned = torch.arange(len(result), device=result.device) >= offsets[-1]
    return result.masked_fill_(unowned[:, None], 0).contiguous()


@_input_gradient.register_fake
def _(gradient: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], weight.shape[-1]))


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    note_wanted_gradients(ctx, inputs, output)
    _, weight, _, _, scale, _, _, _, offsets, *_, ctx.by_block = inputs
    ctx.save_for_backward(weight, scale, offsets)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    message = "an FP8 layer's weight, scales and bias are frozen, but one requires a gradient"
    of_x = ctx.wanted[0] and _input_gradient(gradient, *ctx.saved_tensors, ctx.by_block)
    return of_x, *refused_gradients(ctx.wanted[1:], gradient, message)


_operator.register_autograd(_backward, setup_context=_keep_weights)


class _Recorded(torch.autograd.Function):
    """The operator, for calls that only autograd sees."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        out = _run(*inputs)
        _keep_weights(ctx, inputs, out)
        return out

    backward = staticmethod(_backward)


def _scale_tensor(scale: Any, name: str, weight: Tensor) -> Tensor:
    scale = options.adopt_scale(scale, name)
    if isinstance(scale, float):
        scale = options.scalar_like(weight, scale)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        raise TypeError(f"{name} must be a number or a floating-point tensor, got {scale!r}")
    return scale.detach().to(weight.device, torch.float32)


class Projection(torch.nn.Module):
    """An FP8 weight `[N, K]`, or `[E, N, K]` for experts. `.to(dtype)` changes only the bias."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor | float,
        *,
        input_scale: Tensor | float | None = None,
        bias: Tensor | None = None,
        accumulate: str = "precise",
        batch_invariant: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)  # not that of torch.nn.Linear, which would make parameters
        for name, value in (("weight", weight), ("bias", weight if bias is None else bias)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
        if dtype_of(weight) not in options.FP8_DTYPES.values():
            raise TypeError(
                f"weight must be float8_e4m3fn or float8_e5m2, got {weight.dtype}; "
                "Linear.from_float quantizes other weights"
            )
        options.require_matrices(weight, "weight")
        self.out_features, self.in_features = weight.shape[-2:]
        self.accumulate = options.one_of(accumulate, "accumulate", ("precise", "fast"))
        self.batch_invariant = flag(batch_invariant, "batch_invariant")
        if input_scale is not None:
            input_scale = _scale_tensor(input_scale, "input_scale", weight)
            if input_scale.numel() != 1:
                raise ValueError(f"input_scale must be one value, got {list(input_scale.shape)}")
        self.register_buffer("weight", weight.detach())
        self.register_buffer("weight_scale", _scale_tensor(weight_scale, "weight_scale", weight))
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.by_block = self.weight_scale.shape == scale_shape(weight.shape, "block")
        if not weight.is_meta:
            self._check_by_an_empty_product()

    def project(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        return self._call(x, None, None, None, offsets, "none")

    def project_gated(
        self, up: Projection, activation: str, x: Tensor, offsets: Tensor | None = None
    ) -> Tensor:
        """`activation(self.project(x)) * up.project(x)`, if `can_gate(up, x)`."""
        return self._call(x, up.weight, up.weight_scale, up.bias, offsets, activation)

    def can_gate(self, up: Projection, x: Tensor) -> bool:
        """The one kernel keeps nothing that a gradient would need."""
        return (
            not (x.requires_grad and torch.is_grad_enabled())
            and self.input_scale is None
            and up.input_scale is None
            and self.weight.dtype == up.weight.dtype
            and (self.by_block, self.accumulate, self.batch_invariant)
            == (up.by_block, up.accumulate, up.batch_invariant)
        )

    def _call(
        self, x: Tensor, up: Any, scale_up: Any, bias_up: Any, offsets: Any, activation: str
    ) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a PyTorch tensor, got {type(x).__name__}")
        shape = x.shape
        if not shape or shape[-1] != self.in_features:
            raise ValueError(f"x must have shape [..., {self.in_features}], got {list(shape)}")
        if x.dtype not in _INPUT_DTYPES:
            raise TypeError(f"x must be float32, bfloat16 or float16, got {x.dtype}")
        if len(shape) == 1:
            return self._call(x[None], up, scale_up, bias_up, offsets, activation)[0]
        own: Any = self._buffers  # as attributes, each would cost half a microsecond
        weight, scale, bias = own["weight"], own["weight_scale"], own["bias"]
        tensors = (x, weight, up, own["input_scale"], scale, scale_up, bias, bias_up, offsets)
        run: Callable[..., Tensor] = _run
        if options.is_recorded(tensors):
            is_seen = is_watched(x, weight) or torch._C._are_functorch_transforms_active()
            run = _operator if is_seen else _Recorded.apply
        fast = self.accumulate == "fast"
        return run(*tensors, activation, fast, self.batch_invariant, self.by_block)

    def _check_by_an_empty_product(self) -> None:
        weight = self.weight
        offsets = weight.new_zeros(len(weight), dtype=torch.int32) if weight.dim() > 2 else None
        nothing = weight.new_empty(0, self.in_features)
        call = Call(nothing, weight, None, 1.0, self.weight_scale, bias=self.bias, offsets=offsets)
        try:
            call.run_into(call.empty_output("float32"))
        except ValueError as error:
            message = str(error).replace("scale_b", "weight_scale").replace("for b ", "for weight ")
            raise ValueError(message) from None

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        kept = {name: x.dtype for name in _KEPT_AS if (x := getattr(self, name)) is not None}
        for name in kept:
            setattr(self, name, getattr(self, name).view(_KEPT_AS[name]))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, dtype in kept.items():
                setattr(self, name, getattr(self, name).view(dtype))
        return self

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight_scale={list(self.weight_scale.shape)}"
        )
