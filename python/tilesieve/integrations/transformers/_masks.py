"""The mask builder, which Transformers calls once a step for each kind of layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from tilesieve._mask import Mask
from tilesieve.integrations.transformers._calls import current_call
from tilesieve.integrations.transformers._packing import Layout
from tilesieve.integrations.transformers._rules import Rule, read_rule
from tilesieve.integrations.transformers._step_mask import Contents, step_mask
from tilesieve.integrations.transformers._steps import Step


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    *,
    allow_is_bidirectional_skip: bool | None = None,  # which only bidirectional masks pass
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> torch.Tensor | None:
    """The entry of `AttentionMaskInterface`.

    Row i is token `q_offset + i`, and key j is token `kv_offset + j`. `attention_mask` is the
    caller's: padding [batch, tokens], or a `Mask`.
    """
    call = current_call()
    if call is not None and call.is_paged:
        return None  # Its offsets say all.
    if isinstance(attention_mask, torch.Tensor) and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask must have 2 or 4 axes, got shape {list(attention_mask.shape)}"
        )
    rule = None if use_vmap else read_rule(mask_function)
    given = keep = pattern = None
    if isinstance(attention_mask, Mask):
        if rule is None or rule.chunks is not None:
            raise ValueError(
                "attention_mask is a tilesieve.Mask, but this model has a mask pattern of its own "
                "(chunks or image blocks, say), which that would drop; pass a padding mask"
            )
        given = attention_mask
    elif attention_mask is not None:
        padding: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        keep = padding[:, kv_offset : kv_offset + kv_length] != 0

    if rule is None:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        visible = masking_utils.sdpa_mask(
            *sizes, mask_function, None, None, False, use_vmap=use_vmap, device=device
        )
        rule, pattern = Rule(), Mask.from_dense(visible)
        causal = allow_is_bidirectional_skip is None
    else:
        causal = rule.right == 0

    # A new tensor, where it is one: a static cache advances its own in place.
    first_row = q_offset - kv_offset
    layout = Layout(batch_size, q_length, kv_length, first_row, torch.device(device))
    packing = None if call is None else call.packing_for(batch_size, q_length)
    step = Step(layout, rule, causal, keep, pattern, given, kv_offset)
    dtype = dtype if dtype.is_floating_point else torch.float32
    return step_mask(Contents(step, packing), dtype, layout.device)
