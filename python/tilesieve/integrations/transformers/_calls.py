"""Follows the calls of models that name tilesieve.

Transformers shows an attention function only what each model cares to pass down, and never asks
whether a model can use it. So `PreTrainedModel` is wrapped here, with no effect on other models.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import PagedAttentionCache

from tilesieve._mask import Mask
from tilesieve._tracing import is_compiling
from tilesieve.integrations.transformers._packing import Packing, packing_of

NAMES = ("tilesieve", "paged|tilesieve")  # Transformers 5.17 marks continuous batching so
INSTEAD = "load the model with attn_implementation='sdpa' or 'eager'"

_Result = TypeVar("_Result")
# The compiler runs such a function as it traces, and leaves it out of the graph.
_at_trace_time: Callable[[_Result], _Result] = torch.compiler.assume_constant_result


class Call:
    """A model's forward pass: the packing that it was given for its `tokens` (batch, length)."""

    def __init__(self, model: type, packing: Packing, tokens: tuple[int, ...] | None) -> None:
        self.model, self.packing, self.tokens = model.__name__, packing, tokens
        self.builds_masks = _builds_masks(model)
        self.is_paged = False  # a step of continuous batching
        self.cached: list[int] = []  # the layers that have written to its cache
        self.results: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def packing_for(self, *tokens: int) -> Packing:
        if self.tokens is None or tokens == self.tokens:
            return self.packing
        if self.packing.cu_q is not None:
            raise ValueError(
                f"cu_seq_lens_q describes {list(self.tokens)} tokens, but {self.model} attends "
                f"over {list(tokens)}, where tilesieve cannot find the sequences; pad the batch"
            )
        return Packing()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


class _ShapedMask(Mask):
    """Transformers asks a mask for its shape, which a compiled graph cannot look up."""

    shape = (0, 0, 0, 0)


_thread = _Thread()
_served: set[type] = set()  # the kinds of layer that have called tilesieve


def names_tilesieve(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in NAMES


def current_call() -> Call | None:
    """None outside a model's call, as when a checkpointed layer runs again."""
    return _thread.call


def once_a_call(function: Callable[[], _Result], *inputs: Any) -> _Result:
    """Shares a result between a call's layers, for the very same inputs with the same values."""
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    call = None if is_compiling() else _thread.call
    if call is None or any(x.is_inference() for x in tensors):  # whose edits nothing counts
        return function()
    key = (
        *(x if isinstance(x, int | str) else id(x) for x in inputs),
        *(x._version for x in tensors),
    )
    if key not in call.results:
        call.results[key] = function(), inputs  # which keeps their ids theirs
    return call.results[key][0]  # type: ignore[no-any-return]


@_at_trace_time
def note_served(layer: type) -> None:
    _served.add(layer)


@_at_trace_time
def _is_served(layer: type) -> bool:
    return layer in _served


@_at_trace_time
def _parameters(model: type[torch.nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(model.forward).parameters)[1:]


@_at_trace_time
def _builds_masks(model: type) -> bool:
    source = sys.modules.get(model.__module__)
    return any(hasattr(source, f"create_{kind}_mask") for kind in ("causal", "bidirectional"))


def watch_models() -> None:
    base: Any = PreTrainedModel
    choose, finish = base.get_correct_attn_implementation, base.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = choose(model, *args, **kwargs)
        if name in NAMES:
            _refuse_in_class_tables(type(model))
        return name

    @functools.wraps(finish)
    def post_init(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        for part in model.modules():
            if isinstance(part, base) and type(part.config) is not type(model.config):
                part._is_tower = True  # which may do without tilesieve, if the whole does not

    base.get_correct_attn_implementation = get_correct_attn_implementation
    base.post_init = post_init
    base.__call__ = _call


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not names_tilesieve(model.config):
        return super(PreTrainedModel, model).__call__(*args, **kwargs)
    outer = _thread.call
    call, kwargs = _begin(model, outer, args, kwargs)
    if is_compiling() and call.tokens is not None:
        args = tuple(_shaped(x, *call.tokens) for x in args)
        kwargs = {name: _shaped(x, *call.tokens) for name, x in kwargs.items()}
    _thread.call = call
    try:
        result = super(PreTrainedModel, model).__call__(*args, **kwargs)
    finally:
        _thread.call = outer
    whole = outer is None and not getattr(model, "_is_tower", False)
    if whole and not any(_is_served(type(layer)) for layer in model.modules()):
        raise ValueError(
            f"{type(model).__name__} never calls tilesieve: it computes attention itself, or has "
            f"none; {INSTEAD}"
        )
    return result


def _begin(
    model: Any, outer: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Call, dict[str, Any]]:
    """The call, and the keywords to make it with."""
    name, parameters = type(model).__name__, _parameters(type(model))
    arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
    if any(isinstance(x, PagedAttentionCache) for x in arguments.values()):
        call = Call(type(model), Packing(), None)
        call.is_paged = True
        return call, kwargs
    packing, tokens = packing_of(arguments), _tokens(arguments)

    if outer is not None and outer.tokens is not None:
        if tokens is not None:  # The outer model may have kept its packing to itself.
            known = outer.packing_for(*tokens) if _inherits(packing, outer) else packing
            positions = known.positions if packing.positions is None else packing.positions
            packing = Packing(positions, known.cu_q, known.cu_k)
        elif _inherits(packing, outer):  # an image tower, handed the text's keywords
            kwargs = {key: x for key, x in kwargs.items() if not key.startswith("cu_seq_lens_")}
            packing = Packing(packing.positions)

    if "decoder_input_ids" in parameters or arguments.get("encoder_hidden_states") is not None:
        if packing.cu_q is not None:
            raise ValueError(
                f"{name} attends from one sequence to another, and tilesieve cannot tell which of "
                "them cu_seq_lens_q and cu_seq_lens_k describe; pad the batch"
            )
        if "decoder_input_ids" in parameters:
            packing, tokens = Packing(), None
    return Call(type(model), packing, tokens), kwargs


def _shaped(argument: Any, batch: int, length: int) -> Any:
    if not isinstance(argument, Mask):
        return argument
    mask = _ShapedMask.__new__(_ShapedMask)
    mask._token, mask.shape = argument._token, (batch, 1, length, length)
    return mask


def _inherits(packing: Packing, outer: Call) -> bool:
    return packing.cu_q is None or packing.cu_q is outer.packing.cu_q


def _tokens(arguments: dict[str, Any]) -> tuple[int, ...] | None:
    ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if isinstance(embeddings, torch.Tensor) and embeddings.ndim == 3:
        return tuple(embeddings.shape[:2])
    return tuple(ids.shape) if isinstance(ids, torch.Tensor) and ids.ndim == 2 else None


def _refuse_in_class_tables(model: type) -> None:
    """Older models look their attention layer up by name, in a table that would raise KeyError."""
    for source in {sys.modules.get(base.__module__) for base in model.__mro__} - {None}:
        for table in vars(source).values():
            if isinstance(table, dict) and isinstance(table.get("eager"), type):
                for name in NAMES:
                    table.setdefault(name, functools.partial(_refuse_layer, table["eager"]))


def _refuse_layer(layer: type, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"{layer.__name__} computes attention itself, and never calls tilesieve; {INSTEAD}"
    )
