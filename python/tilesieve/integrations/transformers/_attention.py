"""The attention function, which Transformers calls in every layer."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from tilesieve._attention import attention
from tilesieve._mask import Mask
from tilesieve._sdpa import mask_of_tensor
from tilesieve._tracing import is_compiling
from tilesieve.integrations.transformers._masks import Sides, StepMask

# Arguments that some models pass, and that would change the result.
_UNSUPPORTED = {
    "position_bias": "an additive position bias",
    "alibi": "an additive position bias",
    "head_mask": "scaling the weights of single heads",
    "indices": "keys chosen by an indexer",
    "block_indices": "keys chosen by an indexer",
    "cache": "a paged cache",
}

# For each tensor of four axes that served as a mask: its `Mask`, and the layers that used it.
_converted = WeakTensorKeyDictionary()


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """The entry of `AttentionInterface`: [batch, heads, tokens, dim] in, tokens first out."""
    _refuse_unsupported(module, dropout, extras)
    window: Sides | None = None
    if isinstance(attention_mask, StepMask):
        packing = extras.get("position_ids"), extras.get("cu_seq_lens_q")
        mask, window = attention_mask.for_layer(query.device, *packing), attention_mask.window
    elif isinstance(attention_mask, torch.Tensor):
        mask = _shared_conversion(attention_mask, module, key.shape[2])
    else:  # The model has no mask builder, or it is given its masks ready made.
        mask, window = attention_mask, _window_of_layer(module, attention_mask, extras)
        if mask is None and extras.get("cu_seq_lens_q") is not None:
            mask = _sequences(extras, query.shape[2], key.shape[2])
    if s_aux is not None and s_aux.dtype != query.dtype:
        s_aux = s_aux.float()
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attention(q, k, v, mask, window=window, scale=scaling, softcap=softcap, sinks=s_aux)
    return out, None


def _refuse_unsupported(module: Any, dropout: float, extras: dict[str, Any]) -> None:
    for name, feature in _UNSUPPORTED.items():
        if extras.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, but tilesieve does not support {feature}; "
                "load the model with attn_implementation='sdpa' or 'eager'"
            )
    if dropout:
        raise ValueError(
            f"{type(module).__name__} asks for an attention dropout of {dropout}, but tilesieve "
            "has none; set it to 0 in the model's config, or call model.eval()"
        )
    if extras.get("output_attentions"):
        raise ValueError(
            "output_attentions is set, but tilesieve never forms the attention weights; load the "
            "model with attn_implementation='eager'"
        )


def _window_of_layer(module: Any, mask: Mask | None, extras: dict[str, Any]) -> Sides:
    causal = extras.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    size = extras.get("sliding_window")
    reach = None if size is None else size - 1
    if not causal:
        return reach, reach
    return reach, 0 if mask is None else None


def _sequences(extras: dict[str, Any], q_len: int, kv_len: int) -> Mask:
    rows, keys = extras["cu_seq_lens_q"], extras.get("cu_seq_lens_k")
    return Mask.from_cu_seqlens(rows, q_len, False, cu_seqlens_k=keys, kv_length=kv_len)


def _shared_conversion(tensor: torch.Tensor, module: Any, kv_len: int) -> Mask:
    """Converts once a step. A layer that comes back starts a new step, perhaps with new values."""
    if is_compiling():
        return mask_of_tensor(tensor, "attention_mask", kv_len)
    mask, layers = _converted.get(tensor, (None, None))
    if mask is None or id(module) in layers:
        mask, layers = _converted[tensor] = mask_of_tensor(tensor, "attention_mask", kv_len), set()
    layers.add(id(module))
    return mask  # type: ignore[no-any-return]
