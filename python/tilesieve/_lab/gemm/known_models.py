"""The layers of a few model types, from the fields of a `config.json`. It needs no Transformers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tilesieve._lab.gemm.layers import Block, Layer, Model
from tilesieve._lab.gemm.shapes import MAX_LENGTH

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "deepseek_v3")

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}


def read_model(config: Mapping[str, Any], source: str) -> Model:
    """A field whose default differs between the types must be there."""
    return _Fields(config, source).model()


class _Fields:
    def __init__(self, config: Mapping[str, Any], source: str) -> None:
        self._config = config
        self._source = source
        self._type = config["model_type"]
        self._hidden = self._size("hidden_size")
        self._heads = self._size("num_attention_heads")

    def model(self) -> Model:
        if self._type == "deepseek_v3":
            blocks = [Block(tuple(self._latent_attention())), *self._mixture()]
            return Model(self._source, blocks, self._heads)
        kv_heads = self._size("num_key_value_heads", self._heads if self._type == "llama" else None)
        blocks = [self._attention(kv_heads), self._mlp(self._size("intermediate_size"))]
        return Model(self._source, blocks, self._heads, kv_heads)

    def _size(self, field: str, default: int | None = None, least: int = 1) -> int:
        value = self._config.get(field)
        if value is None and default is not None:
            return default
        if value is None:
            raise ValueError(f"{self._source}: has no {field}; list its layers with --shapes")
        if type(value) not in (int, float) or not least <= value <= MAX_LENGTH or value % 1:
            raise ValueError(
                f"{self._source}: {field} is {value!r}; expected a whole number from {least} to "
                f"{MAX_LENGTH}"
            )
        return int(value)

    def _attention(self, kv_heads: int) -> Block:
        usual = 128 if self._type == "qwen3" else max(self._hidden // self._heads, 1)
        head_dim, hidden = self._size("head_dim", usual), self._hidden
        bias = self._type in ("llama", "qwen3") and bool(self._config.get("attention_bias"))
        counts = {"q_proj": self._heads, "k_proj": kv_heads, "v_proj": kv_heads}
        qkv_bias = bias or self._type == "qwen2"
        qkv = (Layer(name, count * head_dim, hidden, qkv_bias) for name, count in counts.items())
        return Block((*qkv, Layer("o_proj", hidden, self._heads * head_dim, bias)))

    def _latent_attention(self) -> Iterator[Layer]:
        heads, hidden, bias = self._heads, self._hidden, bool(self._config.get("attention_bias"))
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        value, kv_rank = self._size("v_head_dim"), self._size("kv_lora_rank")
        if self._config.get("q_lora_rank", 0) is None:
            yield Layer("q_proj", heads * (plain + rotary), hidden)
        else:
            yield Layer("q_a_proj", self._size("q_lora_rank"), hidden, bias)
            yield Layer("q_b_proj", heads * (plain + rotary), self._size("q_lora_rank"))
        yield Layer("kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias)
        yield Layer("kv_b_proj", heads * (plain + value), kv_rank)
        yield Layer("o_proj", hidden, heads * value, bias)

    def _mixture(self) -> Iterator[Block]:
        if self._size("first_k_dense_replace", least=0):
            yield self._mlp(self._size("intermediate_size"))
        width = self._size("moe_intermediate_size")
        routing = self._size("n_routed_experts"), self._size("num_experts_per_tok")
        yield self._mlp(width, "expert ", *routing)
        if shared := self._size("n_shared_experts", least=0):
            yield self._mlp(width * shared, "shared ")

    def _mlp(self, width: int, label: str = "", experts: int = 0, top_k: int = 1) -> Block:
        bias = self._type == "llama" and bool(self._config.get("mlp_bias"))
        activation = _ACTIVATIONS.get(str(self._config.get("hidden_act", "silu")))
        hidden = self._hidden
        first = Layer(
            "gate_up_proj", 2 * width, hidden, bias, activation, experts, top_k, not experts
        )
        return Block((first, Layer("down_proj", hidden, width, bias, None, experts, top_k)), label)
