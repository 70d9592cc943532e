"""The models that `tune` takes: built in, or a Hugging Face `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from tilesieve._lab.gemm import known_models
from tilesieve._lab.gemm.layers import Model
from tilesieve._lab.tables import simplified
from tilesieve.fp8._schemes import weight_scalings

Config = Mapping[str, Any]


def _dense(hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


MODELS: dict[str, Config] = {
    "llama3-8b": _dense(4096, 14336, 32, 8),
    "llama3-70b": _dense(8192, 28672, 64, 8),
    "qwen2.5-7b": {**_dense(3584, 18944, 28, 4), "model_type": "qwen2"},
    "deepseek-v3": {
        **_dense(7168, 18432, 128, 128),
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
}


def built_in(name: str) -> tuple[Model, Config]:
    for known, config in MODELS.items():
        if simplified(known) == simplified(name):
            return known_models.read_model(config, name), config
    raise ValueError(
        f"--model is {name!r}; expected one of {', '.join(MODELS)}, or use --config FILE"
    )


def from_config(config: object, source: str) -> tuple[Model, Config]:
    if not isinstance(config, Mapping):
        raise ValueError(f"{source}: expected a JSON object, as in a model's config.json")
    # A multimodal model with code of its own may still nest a language model that is known.
    parts = [config, *filter(None, map(_mapping, map(config.get, ("text_config", "llm_config"))))]
    typed = [part for part in parts if isinstance(part.get("model_type"), str)]
    if not typed:
        raise ValueError(f"{source}: has no model_type; list its layers with --shapes")
    merged = {name: value for part in reversed(parts) for name, value in part.items()}
    if find_spec("transformers") and find_spec("torch"):
        from tilesieve._lab.gemm import meta_models

        for part in typed:
            if meta_models.knows(part["model_type"]):
                return meta_models.read_model(part, source), merged
        remedy = "the installed Transformers does not know it. Upgrade that"
    else:
        for part in typed:
            if part["model_type"] in known_models.MODEL_TYPES:
                return known_models.read_model(part, source), merged
        known = ", ".join(known_models.MODEL_TYPES)
        remedy = f"without Transformers only {known} are known. Install tilesieve[transformers]"
    raise ValueError(
        f"{source}: model_type is {typed[0]['model_type']!r}, and {remedy}, or list the layers "
        "with --shapes"
    )


def _mapping(value: object) -> Config | None:
    return value if isinstance(value, Mapping) else None


def scaling_of(config: Config, source: str) -> str | None:
    """The weights' scaling, if the checkpoint says."""
    if config.get("quantization_config") is None:
        return None
    try:
        scalings = weight_scalings(config["quantization_config"])
    except ValueError as error:
        raise ValueError(f"{source}: {error}. To tune it anyway, give --scaling") from None
    if len(scalings) > 1:
        kinds = " and ".join(sorted(scalings))
        raise ValueError(f"{source}: its layers have {kinds} scales; tune each with --scaling")
    return next(iter(scalings), None)
