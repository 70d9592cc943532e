"""The linear layers of a language model, from the fields of its Hugging Face `config.json`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tilesieve._lab.gemm.shapes import MAX_LENGTH, Shape
from tilesieve._lab.tables import simplified

Config = Mapping[str, Any]


def _dense(hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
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
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "quantization_config": {"weight_block_size": [128, 128]},
    },
}

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def built_in(name: str) -> Config:
    for known, config in MODELS.items():
        if simplified(known) == simplified(name):
            return config
    raise ValueError(
        f"--model is {name!r}; expected one of {', '.join(MODELS)}, or use --config FILE"
    )


class Model:
    """What one of `tp` tensor-parallel ranks holds. `source` names the model in errors."""

    def __init__(self, config: object, source: str, tp: int) -> None:
        if not isinstance(config, Mapping):
            raise ValueError(f"{source}: expected a JSON object, as in a model's config.json")
        # Multimodal models nest their language model.
        nested = config.get("text_config") or config.get("llm_config")
        self._config: Config = {**config, **nested} if isinstance(nested, Mapping) else config
        self._source = source
        self._tp = tp
        self._hidden = self._size("hidden_size")

    def layers(self) -> list[Shape]:
        """Each with no M. The first product of a gated MLP comes both plain and gated."""
        attention = self._latent_attention if self._has("kv_lora_rank") else self._attention
        return [*attention(), *self._mlps()]

    def scaling(self) -> str | None:
        """The weights' scaling, if the checkpoint says."""
        quantization = self._config.get("quantization_config")
        block = quantization.get("weight_block_size") if isinstance(quantization, Mapping) else None
        if block and block != [128, 128]:
            raise ValueError(
                f"{self._source}: weight_block_size is {block}; only [128, 128] is supported"
            )
        return "block" if block else None

    def _has(self, field: str) -> bool:
        return self._config.get(field) not in (None, 0)

    def _size(self, field: str, default: int | None = None) -> int:
        value = self._config.get(field)
        if value is None and default is not None:
            return default
        if value is None:
            raise ValueError(f"{self._source}: has no {field}; list its layers with --shapes")
        if type(value) not in (int, float) or not 1 <= value <= MAX_LENGTH or value % 1:
            raise ValueError(
                f"{self._source}: {field} is {value!r}; expected a whole number from 1 to "
                f"{MAX_LENGTH}"
            )
        return int(value)

    def _share(self, field: str, total: int) -> int:
        if total % self._tp:
            raise ValueError(f"--tp {self._tp} does not divide {field} of {self._source}, {total}")
        return total // self._tp

    def _attention(self) -> Iterator[Shape]:
        all_heads = self._size("num_attention_heads")
        head_dim = self._size("head_dim", max(self._hidden // all_heads, 1))
        heads = self._share("num_attention_heads", all_heads)
        kv_heads = self._size("num_key_value_heads", all_heads)
        # With more ranks than KV heads, each rank keeps a copy of one.
        kv_heads = 1 if self._tp % kv_heads == 0 else self._share("num_key_value_heads", kv_heads)
        bias = bool(self._config.get("attention_bias"))
        qkv_bias = bias or str(self._config.get("model_type")).startswith("qwen2")
        yield Shape("qkv", None, (heads + 2 * kv_heads) * head_dim, self._hidden, bias=qkv_bias)
        yield Shape("o", None, self._hidden, heads * head_dim, bias=bias)

    def _latent_attention(self) -> Iterator[Shape]:
        heads = self._share("num_attention_heads", self._size("num_attention_heads"))
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        value, kv_rank = self._size("v_head_dim"), self._size("kv_lora_rank")
        q_rank = self._size("q_lora_rank") if self._has("q_lora_rank") else 0
        yield Shape("qkv_a" if q_rank else "kv_a", None, q_rank + kv_rank + rotary, self._hidden)
        yield Shape(
            "q_b" if q_rank else "q", None, heads * (plain + rotary), q_rank or self._hidden
        )
        yield Shape("kv_b", None, heads * (plain + value), kv_rank)
        yield Shape("o", None, self._hidden, heads * value)

    def _mlps(self) -> Iterator[Shape]:
        yield from self._mlp("", "intermediate_size")
        if self._has("moe_intermediate_size"):
            yield from self._mlp("expert ", "moe_intermediate_size")
            if self._has("n_shared_experts"):
                count = self._size("n_shared_experts")
                yield from self._mlp("shared ", "moe_intermediate_size", count)
        if self._has("shared_expert_intermediate_size"):
            yield from self._mlp("shared ", "shared_expert_intermediate_size")

    def _mlp(self, prefix: str, field: str, count: int = 1) -> Iterator[Shape]:
        width = self._share(field, self._size(field) * count)
        bias = bool(self._config.get("mlp_bias"))
        name = self._config.get("hidden_activation") or self._config.get("hidden_act") or "silu"
        yield Shape(f"{prefix}gate_up", None, 2 * width, self._hidden, bias=bias)
        if activation := _ACTIVATIONS.get(str(name)):
            yield Shape(f"{prefix}gate_up", None, width, self._hidden, activation, bias)
        yield Shape(f"{prefix}down", None, self._hidden, width, bias=bias)
