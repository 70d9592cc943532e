"""Continuous batching (`generate_batch`): attention over the library's paged cache.

Layers of full attention read the cache in place. A sliding layer's cache is a ring, whose new keys
may replace some that this step needs, and a latent layer's keys must be expanded. Of those the
library makes a packed copy.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
)

from tilesieve._attention import attention_varlen
from tilesieve._serving import append_kv, paged_attention
from tilesieve.integrations._slots import slots_of
from tilesieve.integrations.transformers._calls import (
    Call,
    current_call,
    names_tilesieve,
    once_a_call,
)

# After Transformers 5.17, a cache is updated with the layer's keywords, and may add to them.
_TAKES_KEYWORDS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters
_LAYER = "tilesieve_layer"


class _Layer(NamedTuple):
    """A layer's part of the cache."""

    kind: str
    group: int
    window: int | None
    pages: tuple[Tensor, Tensor] | None  # if they can be read in place
    states: tuple[Any, Any] = (None, None)  # the keys and values that the cache gave the model


class _Step(NamedTuple):
    table: Tensor
    lengths: Tensor
    slots: Tensor


def join_continuous_batching() -> None:
    """The library admits only the implementations that it lists, and would switch to one."""

    def skip_for_tilesieve(owner: Any, name: str, config_of: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def unless_ours(*args: Any, **kwargs: Any) -> None:
            if not names_tilesieve(config_of(*args, **kwargs)):
                original(*args, **kwargs)

        setattr(owner, name, unless_ours)

    manager = ContinuousBatchingManager
    skip_for_tilesieve(
        manager, "switch_to_cb_friendly_attn", lambda _, model, *a, **k: model.config
    )
    # Without page tables, each step of decoding would list every cached token on the host.
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        if hasattr(initialization, name):
            skip_for_tilesieve(initialization, name, lambda config, *a, **k: config)
    if _TAKES_KEYWORDS:
        _defer_updates(PagedAttentionCache)


def _defer_updates(cache_type: Any) -> None:
    """Newer models update the cache themselves, which would copy all its keys for attention."""
    original = cache_type.update

    @functools.wraps(original, updated=())  # without its mark, which keeps the compiler out
    def update(cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
        call, states = current_call(), (key_states, value_states)
        if call is None or not call.is_paged:
            return original(cache, *states, layer_idx, kwargs)
        layer = _layer_of(cache, layer_idx)
        if layer.pages is None:
            states = original(cache, *states, layer_idx, kwargs)
        kwargs[_LAYER] = layer._replace(states=states)
        return states

    cache_type.update = update


def attend_paged(
    call: Call,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: dict[str, Any],
    **options: Any,
) -> Tensor:
    """[1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    if isinstance(extras.get("cache"), PagedAttentionCache):
        layer, key, value = _update(call, module.layer_idx, key, value, extras)
    else:
        layer = _updated_by_the_model(key, value, extras)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    cu_q, cu_k = extras["cu_seq_lens_q"], _of_layer(extras["cu_seq_lens_k"], layer)
    if layer.pages is None:
        window = (None if layer.window is None else layer.window - 1, 0)
        return attention_varlen(q, k, v, cu_q, cu_k, window=window, **options)[None]  # type: ignore[no-any-return]

    k_cache, v_cache = layer.pages
    v_cache = v_cache[..., : v.shape[-1]]
    locate = functools.partial(_locate, layer, extras, len(q), cu_q, cu_k)
    step = once_a_call(locate, "pages", layer.group, cu_q)
    append_kv(k, v, k_cache, v_cache, step.slots)
    return paged_attention(q, k_cache, v_cache, step.table, step.lengths, cu_q, **options)[None]  # type: ignore[no-any-return]


def _layer_of(cache: Any, index: int) -> _Layer:
    if hasattr(cache, "layer_to_allocator"):
        owner = cache.layer_to_allocator[index]
        pages = owner.get_cache_for_block_table(index) if owner.supports_block_table else None
        return _Layer(owner.layer_type, owner.index, getattr(owner, "sliding_window", None), pages)
    group, place = cache.layer_index_to_group_indices[index]
    if cache.sliding_windows[index] != 1:  # which stands for none
        return _Layer("sliding_attention", group, cache.sliding_windows[index], None)
    k, v = (
        x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)
    )
    return _Layer("full_attention", group, None, (k, v))


def _update(
    call: Call, index: int, key: Tensor, value: Tensor, extras: dict[str, Any]
) -> tuple[_Layer, Tensor, Tensor]:
    """For the models that leave the cache to their attention function."""
    if index in call.cached:
        raise ValueError("it attends twice a step, but the cache has room for once; use generate")
    call.cached.append(index)
    cache = extras["cache"]
    layer = _layer_of(cache, index)
    if layer.pages is not None:
        return layer, key, value
    if _TAKES_KEYWORDS:
        k, v = cache.update(key, value, index, dict(extras))
        return layer, k, v
    k, v = cache.update(key, value, index, extras["read_index"], extras["write_index"])
    return layer, k.transpose(0, 1)[None], v.transpose(0, 1)[None]


def _updated_by_the_model(key: Tensor, value: Tensor, extras: dict[str, Any]) -> _Layer:
    layer: _Layer | None = extras.get(_LAYER)
    if layer is not None:
        cached_key, cached_value = layer.states
        if layer.pages is None or (key is cached_key and value is cached_value):
            return layer
    raise ValueError("its keys or values are not those that it has cached; use generate")


def _of_layer(value: Any, layer: _Layer) -> Any:
    return value[layer.kind] if isinstance(value, dict) else value


def _locate(
    layer: _Layer, extras: dict[str, Any], tokens: int, cu_q: Tensor, cu_k: Tensor
) -> _Step:
    """The library gives a step of decoding page tables, and any other step the slot of each key."""
    assert layer.pages is not None
    page_size, lengths = layer.pages[0].shape[1], cu_k.diff()
    if extras.get("block_table") is not None:
        table, rows = extras["block_table"][layer.group], torch.arange(tokens, device=cu_q.device)
        requests = torch.searchsorted(cu_q[1:-1], rows, right=True)
        # Rows of padding come out past their request's end.
        positions = (lengths - cu_q[1:])[requests] + rows
        slots = slots_of(table, page_size, requests, positions)
        return _Step(table, lengths, slots.masked_fill(rows >= cu_q[-1], -1))
    written, read = extras["write_index"][layer.group], extras["read_index"][layer.group]
    read = read if len(read) else written  # nothing is cached yet
    longest = _of_layer(extras.get("max_length_k", extras.get("max_seqlen_k")), layer)
    firsts = cu_k[:-1, None] + torch.arange(0, longest, page_size, device=cu_k.device)
    table = read[firsts.clamp(max=len(read) - 1)] // page_size
    return _Step(table.int(), lengths, written)
