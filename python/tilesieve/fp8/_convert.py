"""Swaps a model's linear layers and experts for FP8 ones."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from tilesieve.fp8._experts import Experts, has_fp8_form
from tilesieve.fp8._gating import fuse_mlps
from tilesieve.fp8._linear import Linear
from tilesieve.fp8._report import UNKNOWN, output_embedding, report, routers
from tilesieve.fp8._schemes import METHOD

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, skip: str | Iterable[str] | None = None, **options: Any) -> Model:
    """Give `model` FP8 layers in place of its `torch.nn.Linear`s and fused experts, and return it.

    Subclasses of `torch.nn.Linear` stay, since they or their owners may do more with the weight.
    Weights that it does not know how to convert get a warning; `report` lists all that stayed.
    If anything fails, the model is left as it was.

    Args:
        skip: Patterns such as "*.mlp.gate" for the names of layers to leave. By default, the
            output embedding and the routers of a Transformers model.
        options: For `Linear.from_float`, such as `scaling="block"`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    _refuse_other_quantizers(model)
    replacements = _replacements(_chosen(model, skip), options)
    if not replacements and not any(isinstance(part, Linear | Experts) for part in model.modules()):
        raise ValueError(
            f"model, a {type(model).__name__}, holds no torch.nn.Linear to convert; for a single "
            "layer use Linear.from_float"
        )
    for name, (layer, device) in replacements.items():
        model.set_submodule(name, layer)
        layer.to(device)
    fuse_mlps(model)
    if "transformers.modeling_utils" in sys.modules:
        from tilesieve.fp8._checkpoints import mark_converted

        mark_converted(model)
    _tell(model)
    return model


def _refuse_other_quantizers(model: nn.Module) -> None:
    method = getattr(model, "quantization_method", METHOD)
    if method != METHOD:
        raise ValueError(
            f"model is already quantized by {getattr(method, 'value', method)!r}. To run an FP8 "
            "checkpoint's stored values, load it with tilesieve.fp8.from_pretrained"
        )


def _chosen(model: nn.Module, skip: Any) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: layer for name, layer in modules if name and has_fp8_form(layer)}
    kept = _kept(model, layers, skip)
    return {name: layer for name, layer in layers.items() if layer not in kept}


def _replacements(
    layers: dict[str, nn.Module], options: dict[str, Any]
) -> dict[str, tuple[nn.Module, torch.device]]:
    """All are made before any is used. Those that a GPU has no room for yet wait on the host."""
    made: dict[nn.Module, tuple[nn.Module, torch.device]] = {}
    for name, layer in layers.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise ValueError(f"{name} has hooks, which would be lost; convert first, or skip it")
        if layer in made:
            continue
        kind: Any = Linear if isinstance(layer, nn.Linear) else Experts
        replacement = kind.from_float(layer, **options).train(layer.training)
        device = next(replacement.buffers()).device
        made[layer] = replacement.cpu() if _is_nearly_full(device) else replacement, device
    return {name: made[layer] for name, layer in layers.items()}


def _is_nearly_full(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached < total / 10


def _kept(model: nn.Module, layers: dict[str, nn.Module], skip: Any) -> set[Any]:
    if skip is None:
        return {output_embedding(model), *routers(model)}
    kept: set[nn.Module] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {
            layer
            for name, layer in model.named_modules(remove_duplicate=False)
            if fnmatchcase(name, pattern)
        }
        if not matches & {*layers.values(), *routers(model)}:
            examples = ", ".join(list(layers)[:3])
            raise ValueError(f"skip's {pattern!r} matches no linear layer, such as {examples}")
        kept |= matches
    return kept


def _tell(model: nn.Module) -> None:
    found = report(model)
    logging.getLogger("tilesieve.fp8").info("%s", found)
    if any(left.reason == UNKNOWN for left in found.left):
        warnings.warn(f"tilesieve.fp8.convert could not convert all layers. {found}", stacklevel=3)
