"""What a checkpoint's `quantization_config` says about its FP8 weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

METHOD = "tilesieve"  # the `quant_method` of a converted model
FORMAT_VERSION = 1

_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}


def weight_scalings(config: Any) -> set[str]:
    """Those that its layers use. Raises for weights that the kernels cannot take as they are."""
    if not isinstance(config, Mapping):
        raise ValueError(f"quantization_config is {config!r}; expected a JSON object")
    method = config.get("quant_method")
    if method == METHOD:
        if config.get("version") != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {config.get('version')!r}, and this tilesieve "
                f"reads version {FORMAT_VERSION}"
            )
        return set(config.get("scalings", ()))
    if method == "fp8":
        block = config.get("weight_block_size")
        return {"tensor" if block is None else _block("weight_block_size", block)}
    if method == "fbgemm_fp8":
        return {"row"}
    if method != "compressed-tensors":
        raise ValueError(
            f"quant_method is {method!r}; the FP8 methods 'fp8', 'fbgemm_fp8' and "
            "'compressed-tensors' are accepted"
        )
    if config.get("transform_config"):
        raise ValueError("transform_config is set, and rotated weights are not supported")
    groups = config.get("config_groups")
    if not isinstance(groups, Mapping):
        raise ValueError(f"config_groups is {groups!r}; expected a JSON object")
    return {_scaling_of_group(name, group) for name, group in groups.items()}


def _scaling_of_group(name: str, group: Any) -> str:
    weights = group.get("weights") if isinstance(group, Mapping) else None
    if not isinstance(weights, Mapping):
        raise ValueError(f"{name} of config_groups does not describe its weights")
    kind, bits, strategy = (weights.get(field) for field in ("type", "num_bits", "strategy"))
    if (kind, bits) != ("float", 8):
        raise ValueError(f"{name} has {bits}-bit {kind} weights; only 8-bit floats are accepted")
    if not isinstance(strategy, str) or strategy not in _STRATEGIES:
        raise ValueError(
            f"{name} has the strategy {strategy!r}; accepted: {', '.join(_STRATEGIES)}"
        )
    if strategy == "block":
        _block("block_structure", weights.get("block_structure"))
    return _STRATEGIES[strategy]


def _block(field: str, sides: Any) -> str:
    if sides not in ([128, 128], (128, 128), "128x128"):
        raise ValueError(f"{field} is {sides}; only [128, 128] is supported")
    return "block"
