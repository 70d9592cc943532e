"""Which of a model's weights are FP8, and why the others are not."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from tilesieve.fp8._experts import has_fp8_form
from tilesieve.fp8._projection import Projection

UNKNOWN = "not a kind of layer that has an FP8 form"
_NO_PRODUCT = (nn.Embedding, nn.modules.conv._ConvNd)


class Left(NamedTuple):
    name: str
    weights: int
    reason: str


@dataclass(frozen=True)
class Report:
    """Counts the elements of matrices; norms and biases are left out."""

    converted: int
    left: list[Left]

    @property
    def share(self) -> float:
        return self.converted / max(self.converted + sum(left.weights for left in self.left), 1)

    def __str__(self) -> str:
        alike: Counter[tuple[str, str]] = Counter()
        for name, weights, reason in self.left:
            alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), reason] += weights
        lines = [f"  {name}: {n:,} ({reason})" for (name, reason), n in alike.most_common()]
        head = f"{self.share:.1%} of the weights are FP8."
        return "\n".join([f"{head} Left alone:", *lines]) if lines else head


def output_embedding(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def routers(model: nn.Module) -> set[nn.Module]:
    """They are tiny, and rounding their scores would send tokens to other experts."""
    found: set[nn.Module] = set()
    for block in model.modules():
        if "experts" not in block._modules:
            continue
        for name, child in block.named_children():
            if name in ("gate", "router", "shared_expert_gate"):
                found.update(child.modules())
    return found


def report(model: nn.Module) -> Report:
    """How much of `model` is FP8, and each matrix that is not. It prints as a table."""
    head, routing = output_embedding(model), routers(model)
    converted = sum(m.weight.numel() for m in model.modules() if isinstance(m, Projection))

    def reason_for(module: nn.Module) -> str:
        if module is head:
            return "the output embedding"
        if module in routing:
            return "a router"
        if isinstance(module, _NO_PRODUCT):
            return "an embedding or a convolution"
        return "skipped" if has_fp8_form(module) else UNKNOWN

    left = [
        Left(name, weight.numel(), reason_for(model.get_submodule(name.rpartition(".")[0])))
        for name, weight in model.named_parameters()
        if sum(length > 1 for length in weight.shape) > 1 and not name.endswith("bias")
    ]
    return Report(converted, left)
