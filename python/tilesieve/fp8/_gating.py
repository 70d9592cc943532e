"""Finds gated MLPs whose gate, up and activation can be one kernel, and has them use it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from tilesieve.fp8._linear import Linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def activation_name(function: Any) -> str | None:
    """Which of the kernels' activations `function` computes, whatever its class is called."""
    if not callable(function) or (isinstance(function, nn.Module) and function.state_dict()):
        return None
    magnitudes = torch.logspace(-2, 5, 64, dtype=torch.float64, device="cpu")
    x = torch.cat([magnitudes, -magnitudes])
    y = function(x.clone())
    known = _ACTIVATIONS.items()
    return next((name for name, f in known if torch.allclose(y, f(x), atol=1e-6)), None)


class _ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def gated_activation(mlp: nn.Module) -> tuple[str, str] | None:
    """The activation's attribute and name, if `mlp` is `down_proj(act(gate_proj(x)) * up_proj(x))`
    and nothing else. Many that have these layers also clamp, scale or normalise."""
    if not {"gate_proj", "up_proj", "down_proj"} <= mlp._modules.keys():
        return None
    try:
        nodes = _ChildrenAsLeaves().trace(mlp).nodes
    except Exception:  # whatever a forward that cannot be traced does with a proxy
        return None
    calls = {node.target: node for node in nodes}
    try:
        x, *_, result = nodes
        gate, up, down = (calls[name] for name in ("gate_proj", "up_proj", "down_proj"))
        (activated,) = gate.users
        product = calls[operator.mul]
    except (KeyError, ValueError):
        return None
    is_plain = (
        len(nodes) == 7
        and gate.args == up.args == (x,)
        and activated.op == "call_module"
        and set(product.args) == {activated, up}
        and (down.args, result.args) == ((product,), (down,))
    )
    name = activation_name(mlp.get_submodule(activated.target)) if is_plain else None
    return None if name is None else (activated.target, name)


def _is_unwatched(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks)


class FusedMlp(nn.Module):
    """Mixed into an MLP's own class, whose forward still serves gradients, adapters and hooks."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    fused_activation: tuple[str, str]

    def forward(self, x: Tensor) -> Any:
        gate, up = self.gate_proj, self.up_proj
        attribute, activation = self.fused_activation
        if (
            type(gate) is Linear
            and type(up) is Linear
            and gate.can_gate(up, x)
            and all(_is_unwatched(part) for part in (gate, up, getattr(self, attribute)))
        ):
            return self.down_proj(gate.project_gated(up, activation, x))
        return super().forward(x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_fused, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _fused_class(original: type) -> Any:
    return type(original.__name__, (FusedMlp, original), {})


def _new_fused(original: type) -> Any:
    return object.__new__(_fused_class(original))


def fuse_mlps(model: nn.Module) -> None:
    for module in model.modules():
        parts = [module._modules.get(name) for name in ("gate_proj", "up_proj")]
        if isinstance(module, FusedMlp) or not all(isinstance(part, Linear) for part in parts):
            continue
        if found := gated_activation(module):
            original: type = type(module)
            module.__class__ = _fused_class(original)
            vars(module)["fused_activation"] = found
