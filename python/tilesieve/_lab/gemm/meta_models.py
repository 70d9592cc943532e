"""A model's layers as Transformers builds them, on the meta device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tilesieve._lab.gemm.layers import Block, Layer, Model
from tilesieve.fp8._experts import fused_activation, is_fused_experts
from tilesieve.fp8._gating import activation_name, gated_activation
from tilesieve.fp8._report import UNKNOWN, report, routers


def knows(model_type: str) -> bool:
    return model_type in transformers.CONFIG_MAPPING


def read_model(fields: Mapping[str, Any], source: str) -> Model:
    """Of a multimodal model, the language model."""
    try:
        model = _build(fields)
    except Exception as error:  # a model's own code may raise anything at a bad field
        cause = " ".join(str(error).split())
        raise ValueError(f"{source}: Transformers cannot build this model: {cause}") from None
    config, routing = model.config, routers(model)
    plan = getattr(config, "base_model_tp_plan", None) or {}
    blocks, covered = [], set()
    for path, module in model.named_modules():
        if module in routing:
            continue
        if _holds_experts(module):
            blocks.append(Block(tuple(_expert_layers(module, config, source)), "expert "))
            covered.add(path)
        elif layers := tuple(_linear_layers(module, path, plan, routing)):
            blocks.append(Block(layers, "shared " if "shared_expert" in path else ""))
            covered |= {
                f"{path}.{name}" for name, child in module.named_children() if _sides(child)
            }
    left = (w.name.rpartition(".") for w in report(model).left if w.reason == UNKNOWN)
    return Model(
        source,
        list(dict.fromkeys(blocks)),
        getattr(config, "num_attention_heads", None),
        getattr(config, "num_key_value_heads", None),
        sorted({f"{o.rpartition('.')[2]}.{name}" for o, _, name in left if o not in covered}),
    )


def _build(fields: Mapping[str, Any]) -> Any:
    plain = {name: value for name, value in fields.items() if name != "quantization_config"}
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(plain)
    text = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    with torch.device("meta"):
        if type(text) in transformers.MODEL_MAPPING:
            return transformers.AutoModel.from_config(text)
        return transformers.AutoModel.from_config(config).get_decoder()


def _sides(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if isinstance(module, Conv1D) else None


def _planned_split(plan: Mapping[str, str], path: str) -> str | None:
    style = next((style for pattern, style in plan.items() if fnmatchcase(path, pattern)), "")
    return "n" if "colwise" in style else "k" if "rowwise" in style else None


def _linear_layers(
    parent: Any, path: str, plan: Mapping[str, str], routing: set[nn.Module]
) -> Iterator[Layer]:
    children = {n: c for n, c in parent.named_children() if _sides(c) and c not in routing}
    halves = [_sides(children[name]) for name in ("gate_proj", "up_proj") if name in children]
    is_gated = len(halves) == 2 and halves[0] == halves[1]
    for name, child in children.items():
        n, k = _sides(child) or (0, 0)
        bias = child.bias is not None
        if is_gated and name == "gate_proj":
            found = gated_activation(parent)
            yield Layer("gate_up_proj", 2 * n, k, bias, found and found[1], in_halves=True)
        elif name == "gate_up_proj":
            yield Layer(name, n, k, bias, _own_activation(parent))
        elif not (is_gated and name == "up_proj"):
            yield Layer(name, n, k, bias, split=_planned_split(plan, f"{path}.{name}"))


def _own_activation(module: nn.Module) -> str | None:
    return activation_name(getattr(module, "act_fn", getattr(module, "activation_fn", None)))


def _holds_experts(module: nn.Module) -> bool:
    stacked = {name for name, w in module.named_parameters(recurse=False) if w.dim() == 3}
    return stacked in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def _expert_layers(experts: Any, config: Any, source: str) -> Iterator[Layer]:
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    top_k = next((k for name in names if isinstance(k := getattr(config, name, None), int)), None)
    if top_k is None:
        raise ValueError(f"{source}: has no num_experts_per_tok; list its layers with --shapes")
    first = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    if is_fused_experts(experts):
        is_transposed, activation = experts.is_transposed, fused_activation(experts)
    else:
        is_transposed = getattr(experts, first).shape[2] == 2 * experts.down_proj.shape[1]
        activation = _own_activation(experts) if first == "gate_up_proj" else None
    for name in (first, "down_proj"):
        weight = getattr(experts, name)
        count, n, k = (weight.mT if is_transposed else weight).shape
        bias = hasattr(experts, f"{name}_bias")
        yield Layer(name, n, k, bias, activation if name == first else None, count, top_k)
