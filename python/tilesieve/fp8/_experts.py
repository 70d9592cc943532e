"""The experts of a Transformers mixture, with FP8 weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilesieve.fp8 import _options as options
from tilesieve.fp8._gating import activation_name
from tilesieve.fp8._projection import Projection
from tilesieve.fp8._quantize import quantize

_LAYOUT = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_fused_experts(module: Any) -> bool:
    """Whether it keeps to Transformers' common form of experts, and holds nothing more."""
    if not all(hasattr(module, name) for name in _LAYOUT):
        return False
    suffixes = ("", "_bias") if module.has_bias else ("",)
    expected = {name + suffix for name in weight_names(module) for suffix in suffixes}
    return bool(module.state_dict().keys() == expected)


def has_fp8_form(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_fused_experts(module)


def weight_of(experts: Any, name: str) -> Tensor:
    """As `[E, N, K]`."""
    weight: Tensor = getattr(experts, name).detach()
    return weight.mT if experts.is_transposed else weight


def fused_activation(experts: Any) -> str | None:
    """The activation, if the experts are gated in the way that `grouped_gated_matmul` is."""
    is_usual = getattr(experts._apply_gate, "__name__", None) == "_default_apply_gate"
    return activation_name(experts.act_fn) if experts.has_gate and is_usual else None


class Experts(nn.Module):
    """Takes the place of a Transformers model's fused experts.

    It has the projection `down`, and `gate` and `up`, or `gate_up`, or `up` alone. It waits for
    nothing, and passes gradients to the tokens and their routing weights.
    """

    down: Projection
    up: Projection
    gate: Projection
    gate_up: Projection

    def __init__(self, original: Any, projections: Mapping[str, Projection]) -> None:
        super().__init__()
        for name, projection in projections.items():
            self.add_module(name, projection)
        self.num_experts = len(self.down.weight)
        self.activation = fused_activation(original) if "gate" in projections else None
        # The model's own code, without its weights, serves any other activation.
        self.gating = copy.copy(original)
        self.gating._parameters = {}
        self.gating._is_hf_initialized = True

    @classmethod
    def from_float(
        cls, experts: Any, *, scaling: str = "row", dtype: Any = "e4m3", **more: Any
    ) -> Experts:
        """Quantize each expert's weights as `Linear.from_float` would."""
        if not is_fused_experts(experts):
            raise TypeError(
                f"experts must be Transformers' fused experts, got {type(experts).__name__}"
            )
        options.one_of(scaling, "scaling", options.OF_WEIGHTS)
        parts: dict[str, tuple[Tensor, Any]] = {}
        for name in weight_names(experts):
            bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
            parts[name.removesuffix("_proj")] = weight_of(experts, name), bias
        if fused_activation(experts):
            weight, bias = parts.pop("gate_up")
            biases = (None, None) if bias is None else bias.chunk(2, 1)
            parts["gate"], parts["up"] = zip(weight.chunk(2, 1), biases, strict=True)
        projections = {
            name: Projection(
                *_quantize_each(weight, scaling, dtype),
                bias=None if bias is None else bias.clone(),
                **more,
            )
            for name, (weight, bias) in parts.items()
        }
        return cls(experts, projections)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[T, H]` from `[T, H]` and `[T, k]`. An index past the last expert adds nothing."""
        tokens, top_k = top_k_index.shape
        chosen, order = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=chosen.device, dtype=chosen.dtype)
        offsets = torch.searchsorted(chosen, experts, right=True, out_int32=True)
        x = hidden_states[order // top_k]
        y = self.down.project(self._hidden(x, offsets), offsets)
        y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, top_k, y.shape[-1])
        return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _hidden(self, x: Tensor, offsets: Tensor) -> Any:
        if not self.gating.has_gate:
            return self.gating.act_fn(self.up.project(x, offsets))
        if "gate_up" in self._modules:
            return self.gating._apply_gate(self.gate_up.project(x, offsets))
        if self.activation is not None and self.gate.can_gate(self.up, x):
            return self.gate.project_gated(self.up, self.activation, x, offsets)
        halves = [self.gate.project(x, offsets), self.up.project(x, offsets)]
        joined = torch.stack(halves, 1 if self.gating.is_concatenated else 2).flatten(1)
        return self.gating._apply_gate(joined)


def _quantize_each(weights: Tensor, scaling: str, dtype: Any) -> tuple[Tensor, Tensor]:
    if scaling != "tensor":
        return quantize(weights, scaling, dtype)
    scale = torch.stack([quantize(weight, scaling, dtype)[1] for weight in weights])[:, None, None]
    return quantize(weights, "row", dtype, scale.expand(*weights.shape[:2], 1))[0], scale
