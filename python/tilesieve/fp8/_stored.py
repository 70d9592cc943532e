"""Turns a checkpoint's FP8 tensors into layers, with their values as they are stored.

The files' headers say which layers are FP8. Each gives way to a `StoredLayer`, into which
Transformers loads that layer's tensors untouched, and which then builds the real layer.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilesieve.fp8._experts import Experts, weight_names, weight_of
from tilesieve.fp8._linear import Linear
from tilesieve.fp8._projection import Projection

_FIELDS = {
    "weight": "weight",
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",  # despite its name, it multiplies
    "scale": "weight_scale",
    "scale_inv": "weight_scale",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "bias": "bias",
}
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}
# "7.up_proj.weight_scale", "7.w3.weight", "gate_up_proj_scale_inv" or "down.weight".
_EXPERT_KEY = re.compile(r"(?:(\d+)\.)?(w[123]|gate_up|gate|up|down)(?:_proj)?(?:[._](\w+))?")


class StoredLayer(nn.Module):
    """Has a buffer for each of `tensors`, whose names are relative to the layer's."""

    def __init__(self, original: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.original = (original,)  # not as a child, whose weights would count as missing
        self.buffer_names = {name: f"stored{index}" for index, name in enumerate(tensors)}
        for name, tensor in tensors.items():
            self.register_buffer(self.buffer_names[name], tensor)

    def build(self, dtype: torch.dtype, settings: Mapping[str, Any]) -> nn.Module:
        (original,) = self.original
        tensors = {name: getattr(self, buffer) for name, buffer in self.buffer_names.items()}
        self._buffers.clear()  # so that one layer at a time is held twice
        if isinstance(original, nn.Linear):
            fields = _fields(tensors, original.weight.shape, original.bias is not None, dtype)
            return Linear(**fields, **settings)
        parts = _stack_experts(tensors, len(weight_of(original, "down_proj")))
        shapes = _expert_shapes(original, is_split="gate" in parts)
        if parts.keys() != shapes.keys():
            raise ValueError(f"it has the weights {sorted(parts)}; expected {sorted(shapes)}")
        projections = {}
        for name, part in parts.items():
            fields = _fields(part, shapes[name], bool(original.has_bias), dtype)
            # One call serves all experts, so their own input scales give way to one for each row.
            if "input_scale" in fields and fields["input_scale"].numel() > 1:
                del fields["input_scale"]
            projections[name] = Projection(**fields, **settings)
        return Experts(original, projections)


def _fields(
    tensors: Mapping[str, Tensor], shape: torch.Size, has_bias: bool, dtype: torch.dtype
) -> dict[str, Any]:
    """A `Projection`'s arguments."""
    fields = {}
    for name, tensor in tensors.items():
        if name in _FIELDS:
            fields[_FIELDS[name]] = tensor
        elif not name.endswith("zero_point") or tensor.float().any():
            raise ValueError(f"it has a {name}, which tilesieve's layers cannot apply")
    for field in ("weight", "weight_scale", *(["bias"] if has_bias else [])):
        if field not in fields:
            raise ValueError(f"it has no {field}")
    weight = fields["weight"]
    if weight.shape not in (shape, (1, *shape)):
        raise ValueError(f"a weight has shape {list(weight.shape)}; expected {list(shape)}")
    fields["weight"] = weight.reshape(shape)
    if "bias" in fields:
        fields["bias"] = fields["bias"].to(dtype)
    return fields


def _expert_shapes(experts: nn.Module, is_split: bool) -> dict[str, torch.Size]:
    shapes = {n.removesuffix("_proj"): weight_of(experts, n).shape for n in weight_names(experts)}
    if is_split and "gate_up" in shapes:
        count, both, columns = shapes.pop("gate_up")
        shapes["gate"] = shapes["up"] = torch.Size((count, both // 2, columns))
    return shapes


def _stack_experts(tensors: Mapping[str, Tensor], count: int) -> dict[str, dict[str, Tensor]]:
    """By projection and field, with the experts as the first axis."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    single: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _EXPERT_KEY.fullmatch(key)
        if match is None:
            raise ValueError(f"{key} is not known as part of an expert")
        name, field = _PROJECTIONS.get(match[2], match[2]), match[3] or "weight"
        if match[1] is None:
            parts[name][field] = tensor
        else:
            single[name, field][int(match[1])] = tensor
    for (name, field), each in single.items():
        if (
            sorted(each) != list(range(count))
            or len({(t.shape, t.dtype) for t in each.values()}) > 1
        ):
            raise ValueError(f"not all {count} experts have a like {field} of {name}")
        parts[name][field] = torch.stack([each[expert] for expert in range(count)])
    return parts
