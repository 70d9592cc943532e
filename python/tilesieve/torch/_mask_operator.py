"""One PyTorch operator for every way to build a mask, so that graphs can build their own."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import torch

from tilesieve._mask_handle import MaskHandle, mask_of_token


# A replayed CUDA graph would skip the host's part, which is to issue the token.
@torch.library.custom_op(
    "tilesieve::build_mask",
    mutates_args=(),
    schema="(str method, str arguments, Tensor[] tensors, SymInt[] integers) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def build_mask(method: str, arguments: str, tensors: list[Any], integers: list[int]) -> Any:
    """The token of `Mask.method(...)`. `arguments` is JSON, as `_describe` writes it."""
    sources = iter(tensors), iter(integers)
    positional, named = json.loads(arguments)
    positional = _rebuild(positional, *sources)
    named = {name: _rebuild(value, *sources) for name, value in named.items()}
    return getattr(MaskHandle._public, method)(*positional, **named)._fresh_token()


@build_mask.register_fake
def _(method: str, arguments: str, tensors: list[Any], integers: list[int]) -> Any:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def record(method: str, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The call as an operator, or None if it has an argument that no operator can take."""
    tensors: list[Any] = []
    integers: list[int] = []
    if isinstance(positional[0], type):
        positional = positional[1:]
    first = _describe(positional, tensors, integers)
    rest = [f'"{name}":{_describe(value, tensors, integers)}' for name, value in named.items()]
    arguments = "[" + first + ",{" + ",".join(rest) + "}]"
    if '"unknown"' in arguments:
        return None
    return mask_of_token(build_mask(method, arguments, tensors, integers))


def _describe(value: Any, tensors: list[Any], integers: list[int]) -> str:
    """`value` as JSON. What may differ from call to call goes to the lists instead."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, torch.SymInt)):
        integers.append(value)  # type: ignore[arg-type]
        return '"integer"'
    if isinstance(value, MaskHandle):
        tensors.append(value._token)
        return '"mask"'
    if isinstance(value, torch.Tensor):
        tensors.append(value.detach())
        return '"tensor"'
    if isinstance(value, (tuple, list)):
        return "[" + ",".join([_describe(item, tensors, integers) for item in value]) + "]"
    if isinstance(value, (str, torch.device)):
        return f'"{torch.device(value)}"'
    return '"unknown"'


def _rebuild(value: Any, tensors: Iterator[Any], integers: Iterator[int]) -> Any:
    if isinstance(value, list):
        return [_rebuild(item, tensors, integers) for item in value]
    if value == "mask":
        return mask_of_token(next(tensors))
    if value == "tensor":
        return next(tensors)
    return next(integers) if value == "integer" else value
