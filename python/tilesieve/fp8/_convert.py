"""Swaps a model's linear layers for FP8 ones."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from tilesieve.fp8._linear import Linear

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, skip: str | Iterable[str] | None = None, **options: Any) -> Model:
    """Replace each `torch.nn.Linear` of `model` with a `Linear`, in place, and return `model`.

    Subclasses of `torch.nn.Linear` stay, since they or their owners may do more with the weight.
    If anything fails, the model is left as it was.

    Args:
        skip: Patterns such as "*.mlp.gate" for the names of layers to leave. By default, the
            output embedding of a Transformers model.
        options: For `Linear.from_float`, such as `scaling="block"`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: layer for name, layer in modules if name and type(layer) is nn.Linear}
    kept = _kept(model, layers, skip)
    chosen = {name: layer for name, layer in layers.items() if layer not in kept}
    if not chosen:
        raise ValueError(
            f"model, a {type(model).__name__}, holds no torch.nn.Linear to convert; for a single "
            "layer use Linear.from_float"
        )
    replacements: dict[nn.Module, Linear] = {}
    for name, layer in chosen.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise ValueError(f"{name} has hooks, which would be lost; convert first, or skip it")
        if layer not in replacements:
            replacements[layer] = Linear.from_float(layer, **options).train(layer.training)
    for name, layer in chosen.items():
        model.set_submodule(name, replacements[layer])
    return model


def _kept(model: Any, layers: dict[str, nn.Linear], skip: Any) -> set[nn.Module]:
    if skip is None:
        return {model.get_output_embeddings()} if hasattr(model, "get_output_embeddings") else set()
    kept: set[nn.Module] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {layer for name, layer in layers.items() if fnmatchcase(name, pattern)}
        if not matches:
            examples = ", ".join(list(layers)[:3])
            raise ValueError(f"skip's {pattern!r} matches no linear layer, such as {examples}")
        kept |= matches
    return kept
