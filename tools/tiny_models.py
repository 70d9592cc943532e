"""A tiny model with random weights, and inputs for it, for any architecture of Transformers."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

BATCH, LENGTH = 2, 20
_MOST_PARAMETERS = 20e6
# By the name of a config's field. Windows and chunks are shorter than the inputs.
_SIZES = {
    r"(hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|embedding_(size|dim))": 64,
    r"(word_embed_proj_dim|cross_attention_hidden_size|encoder_hidden_size|out_hidden_size)": 64,
    r"(\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|d_ff|n_inner|dff|d_inner|mlp_dim)": 32,
    r"(\w*attention_heads|n_heads?|num_heads|\w*key_value_heads)": 4,
    r"(num_kv_heads|index_n_heads|linear_num_\w+_heads)": 4,
    r"((global_|swa_|v_|swa_v_|linear_key_|linear_value_|linear_)?head_dim|d_kv|kv_channels)": 16,
    r"(\w+_lora_rank|mamba_d_state|ssm_state_size|state_size|mamba_chunk_size|chunk_size)": 16,
    r"(hidden_size_per_layer_input|index_head_dim|qk_head_dim)": 16,
    r"(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)": 8,
    r"(num_local_experts|num_experts|n_routed_experts|moe_num_experts|zero_expert_num)": 4,
    r"(num_frames|num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts)": 2,
    r"(o_groups|attn_layer_period)": 2,
    r"(n_group|topk_group|n_shared_experts|first_k_dense_replace)": 1,
    r"(attn_layer_offset|n_groups|mamba_n_groups)": 1,
    r"(\w*sliding_window(_size)?|attention_chunk_size|local_attention)": 6,
    r"(\w*vocab_size\w*)": 320,
    r"max_source_positions": 32,
    r"num_kv_shared_layers": 0,
}
_DEPTH = r"(num_hidden_layers|n_layers?|num_layers|depth|(num_)?(en|de)coder_(num_\w*)?layers)"
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


def architectures() -> list[str]:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS]
    return sorted(
        {name for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) for name in table}
    )


def candidates(name: str) -> Iterator[tuple[Any, Any]]:
    """Classes and configs to try, the most telling first. No rule of thumb fits every config."""
    default = transformers.CONFIG_MAPPING[name]()
    tables = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    tables.append(transformers.MODEL_MAPPING)
    kinds = [table[type(default)] for table in tables if type(default) in table]
    kinds = [kind[0] if isinstance(kind, tuple) else kind for kind in kinds]
    kinds = [kind for kind in kinds if kind.config_class is type(default)] or kinds
    if not kinds:
        raise LookupError("no Auto class builds it")
    kind = kinds[0]
    if getattr(default, "is_encoder_decoder", False) and len(kinds) > 2:
        kind = kinds[1]  # the whole model, not its decoder
    for narrow_heads in (True, False):
        fields = _shrink(default, narrow_heads)
        if kind.__name__.endswith(("ForCausalLM", "LMHeadModel", "LMHead")):
            fields |= {"is_decoder": True} if hasattr(default, "is_decoder") else {}
        yield kind, (type(default), fields)


def _shrink(config: Any, narrow_heads: bool) -> dict[str, Any]:
    fields, changes = config.to_dict(), dict[str, Any]()
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in fields.items():
        part = vars(config).get(key)
        if isinstance(part, transformers.PreTrainedConfig):
            changes[key] = _shrink(part, narrow_heads) | {"model_type": part.model_type}
        elif isinstance(value, list) and len(value) == depth and len(value) > 2:
            other = next((x for x in value if x != value[0]), value[0])
            changes[key] = [value[0], other]  # a layer of each of two kinds
            if key.endswith(("layer_types", "block_type")) and "linear_attention" in value:
                changes[key] = ["linear_attention", "full_attention"]
        elif key == "attn_layer_indices":
            changes[key] = [1]
        elif key == "depths" and isinstance(value, list):
            changes[key] = [min(x, 2) for x in value]
        elif key == "initializer_range":
            changes[key] = 0.15  # so that attention is far from uniform
        elif (
            key == "image_size" and type(fields.get("patch_size")) is int and "depths" not in fields
        ):
            changes[key] = 4 * fields["patch_size"]
        elif type(value) is int or (
            value is None and re.search("experts|key_value_heads|^head_dim", key)
        ):
            size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, key)), None)
            if re.fullmatch(_DEPTH, key):
                changes[key] = min(value or 2, 2)
            elif size is not None:
                changes[key] = size
            elif re.search(r"token_(id|index)$", key) and value is not None and value >= 320:
                changes[key] = 300 + value % 20
    if not narrow_heads:  # Rotary sections and state space layers often hold the head's width.
        width = getattr(config, "head_dim", None) or 128
        changes = {key: x for key, x in changes.items() if not re.search("head_dim|rotary", key)}
        changes |= {key: width * 4 for key, x in changes.items() if x == 64}
    rotary = fields.get("rope_parameters") or {}
    if (
        narrow_heads
        and "rope_theta" in rotary
        and re.search("vl|omni|4v|ocr|3_5", config.model_type)
    ):
        pairs = int(8 * rotary.get("partial_rotary_factor", 1))
        sections = [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]
        changes["rope_parameters"] = rotary | {"mrope_section": sections}
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes


def build(kind: Any, recipe: Any, implementation: str) -> Any:
    config_class, fields = recipe
    with torch.device("meta"):
        outline = kind._from_config(
            config_class(**copy.deepcopy(fields)), attn_implementation="eager"
        )
    if outline.num_parameters() > _MOST_PARAMETERS:
        raise MemoryError(f"{outline.num_parameters()} parameters")
    torch.manual_seed(0)
    config = config_class(**copy.deepcopy(fields))
    model = kind._from_config(config, attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # A gate that starts at 0 would hide the attention.
            if weight.is_floating_point() and not weight.any():
                weight.normal_(0, 0.05)
    return model.eval()


def inputs(model: Any) -> dict[str, Any]:
    torch.manual_seed(1)
    takes, config = inspect.signature(model.forward).parameters, model.config
    given: dict[str, Any] = {}
    if "input_features" in takes and "input_ids" not in takes:
        bins = getattr(config, "num_mel_bins", 80)
        frames = 2 * getattr(config, "max_source_positions", 0)
        shape = (bins, frames) if frames else (64, bins)
        given["input_features"] = torch.randn(BATCH, *shape)
    elif "input_values" in takes and "input_ids" not in takes:
        given["input_values"] = torch.randn(BATCH, 4000)
    if "input_ids" in takes:
        given["input_ids"] = torch.randint(5, 250, (BATCH, LENGTH))
    if "pixel_values" in takes and not (given and model.can_generate()):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 64)
        sides = (side, side) if isinstance(side, int) else side
        time = [2] if hasattr(vision, "num_frames") else []
        channels = getattr(vision, "num_channels", 3)
        given["pixel_values"] = torch.randn(BATCH, *time, channels, *sides)
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = torch.randint(5, 250, (BATCH, LENGTH))
    return given
