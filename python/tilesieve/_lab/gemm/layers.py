"""From a model's layers to the products that run them, on one of several tensor-parallel ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tilesieve._lab.gemm.shapes import Shape


@dataclass(frozen=True)
class Layer:
    """A weight `[n, k]`, or one for each expert. A gate and its up are one `gate_up_proj`."""

    name: str
    n: int
    k: int
    bias: bool = False
    activation: str | None = None  # if it can run as a gated product
    experts: int = 0
    top_k: int = 1
    in_halves: bool = False  # the model may also run the gate and the up on their own
    split: str | None = None  # "n", "k" or "" across ranks, where its name does not tell


@dataclass(frozen=True)
class Block:
    """Layers with one parent."""

    layers: tuple[Layer, ...]
    label: str = ""  # such as "expert "


@dataclass(frozen=True)
class Model:
    source: str  # names it in errors
    blocks: Sequence[Block]
    heads: int | None = None
    kv_heads: int | None = None
    left_out: Sequence[str] = field(default=())  # weights that are no product of tilesieve's


_SPLITS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj"), "n"),
    **dict.fromkeys(("gate_up_proj", "gate_proj", "up_proj"), "n"),
    **dict.fromkeys(("o_proj", "down_proj"), "k"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ""),
}
# Serving stacks join these into one product.
_JOINED = {"qkv": ("q_proj", "k_proj", "v_proj"), "qkv_a": ("q_a_proj", "kv_a_proj_with_mqa")}


def shapes_of(model: Model, tp: int) -> list[Shape]:
    """With no M: first as a serving stack runs them, then the parts of those that it joins."""
    if model.heads:
        _share(model, model.heads, "num_attention_heads", tp)
    whole: list[Shape] = []
    parts: list[Shape] = []
    for block in model.blocks:
        layers = {layer.name: _on_one_rank(model, layer, tp) for layer in block.layers}
        for name, members in _JOINED.items():
            if layers.keys() >= set(members) and len({layers[m].k for m in members}) == 1:
                group = [layers.pop(member) for member in members]
                parts += [_shape(block, layer) for layer in group]
                n, bias = sum(layer.n for layer in group), any(layer.bias for layer in group)
                whole.append(_shape(block, Layer(name, n, group[0].k, bias)))
        for layer in layers.values():
            whole += _plain_and_gated(block, layer)
            if layer.in_halves:
                parts.append(_shape(block, replace(layer, name="gate", n=layer.n // 2)))
    return list(dict.fromkeys(whole + parts))


def _shape(block: Block, layer: Layer) -> Shape:
    name = block.label + layer.name.removesuffix("_with_mqa").removesuffix("_proj")
    return Shape(name, None, layer.n, layer.k, None, layer.bias, layer.experts, layer.top_k)


def _plain_and_gated(block: Block, layer: Layer) -> Iterator[Shape]:
    yield _shape(block, layer)
    if layer.activation:
        yield replace(_shape(block, layer), n=layer.n // 2, gate=layer.activation)


def _share(model: Model, total: int, what: str, tp: int) -> int:
    if total % tp:
        raise ValueError(f"--tp {tp} does not divide {what} of {model.source}, {total}")
    return total // tp


def _on_one_rank(model: Model, layer: Layer, tp: int) -> Layer:
    split = _SPLITS.get(layer.name, layer.split)
    if tp == 1 or split == "":
        return layer
    if split is None:
        raise ValueError(
            f"{model.source} does not say how --tp splits {layer.name}; list one rank's layers "
            "with --shapes"
        )
    if split == "k":
        return replace(layer, k=_share(model, layer.k, f"K of {layer.name}", tp))
    if layer.name in ("k_proj", "v_proj") and model.kv_heads:
        # With more ranks than KV heads, each rank keeps a copy of one.
        if tp % model.kv_heads == 0:
            return replace(layer, n=layer.n // model.kv_heads)
        _share(model, model.kv_heads, "num_key_value_heads", tp)
    halves = 2 if layer.name == "gate_up_proj" else 1
    return replace(layer, n=halves * _share(model, layer.n // halves, f"N of {layer.name}", tp))
