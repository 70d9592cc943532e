"""The mask builder, which Transformers calls once a step for each kind of layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import masking_utils

from tilesieve._mask import Mask
from tilesieve._tracing import is_compiling
from tilesieve.integrations.transformers._rules import Rule, read_rule

Sides = tuple[int | None, int | None]
_OPEN: Sides = (None, None)
_NOT_A_TENSOR = (
    "this model works on its attention mask as a tensor ({}), which attn_implementation="
    "'tilesieve' does not support; load it with 'sdpa' or 'eager'"
)


class Packable(NamedTuple):
    """Where a step's rows lie among its keys, for a step whose tokens may be packed."""

    q_len: int
    kv_len: int
    first_row: Any  # as a key's index: an int, or a tensor


class StepMask:
    """What the layers of one step share: a `Mask` or none, and the window to call it with.

    The builder is never shown `position_ids` while a cache is in use, so the first layer that
    sees them completes the mask.
    """

    ndim = 4  # which tells Transformers that this is no padding mask

    def __init__(
        self, mask: Mask | None, window: Sides = _OPEN, packable: Packable | None = None
    ) -> None:
        self.mask, self.window, self.packable = mask, window, packable
        self.copies: dict[torch.device, Mask] = {}

    def for_layer(self, device: torch.device, positions: Any, cu_seqlens: Any) -> Mask | None:
        mask = self.mask
        if self.packable is not None:
            documents = _packed_documents(self.packable, positions, cu_seqlens)
            if documents is not None:
                mask = _intersection([mask, documents])
                # A checkpointed region may change nothing; the compiler merges repeats instead.
                if not (is_compiling() and torch.is_grad_enabled()):
                    self.mask, self.packable = mask, None
        if mask is None or is_compiling() or mask.device == device:
            return mask
        if device not in self.copies:
            self.copies[device] = mask.to(device)
        return self.copies[device]

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR.format("it slices it"))

    def __radd__(self, scores: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR.format("it adds it to scores of its own"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR.format(f"it asks for .{name}"))


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    *,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> StepMask | None:
    """The entry of `AttentionMaskInterface`.

    Row i is token `q_offset + i`, and key j is token `kv_offset + j`. `attention_mask` is the
    caller's: padding [batch, tokens], or a `Mask`.
    """
    if isinstance(attention_mask, StepMask):  # `generate` builds ahead for a static cache
        return attention_mask
    if isinstance(attention_mask, torch.Tensor) and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask must have 2 or 4 axes, got shape {list(attention_mask.shape)}"
        )
    given = attention_mask if isinstance(attention_mask, Mask) else None
    padding = attention_mask if given is None else None

    rule = None if use_vmap else read_rule(mask_function)
    if rule is None:
        if given is not None:
            raise ValueError(
                "attention_mask is a tilesieve.Mask, but this model has a mask pattern of its own "
                "(chunks or image blocks, say), which that would drop; pass a padding mask"
            )
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        visible = masking_utils.sdpa_mask(
            *sizes, mask_function, padding, None, False, use_vmap=use_vmap, device=device
        )
        return StepMask(Mask.from_dense(visible))

    causal = rule.right == 0
    if given is not None:
        parts, window = [given], (rule.left, None if causal else rule.right)
    else:
        parts, window = _detected(rule, padding, kv_offset, kv_length), (rule.left, rule.right)
    if allow_is_bidirectional_skip and not parts and window == _OPEN:
        return None

    # A new tensor, where it is one: a static cache advances its own in place.
    first_row = q_offset - kv_offset
    at_the_end = not isinstance(first_row, torch.Tensor) and first_row == kv_length - q_length
    if window != _OPEN and not at_the_end:
        parts.append(Mask.band(q_length, kv_length, first_row, window, device))
        window = _OPEN
    may_pack = causal and attention_mask is None and len(rule.documents) == 0 and q_length > 1
    packable = Packable(q_length, kv_length, first_row) if may_pack else None
    return StepMask(_intersection(parts), window, packable)


def _detected(rule: Rule, padding: Any, kv_offset: int, kv_length: int) -> list[Mask]:
    parts = [Mask.documents(ids, causal=False) for ids in rule.documents]
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
        parts.append(Mask.padding(padding[:, kv_offset : kv_offset + kv_length]))
    return parts


def _intersection(parts: Any) -> Mask | None:
    mask = None
    for part in parts:
        if part is not None:
            mask = part if mask is None else mask & part
    return mask


def _packed_documents(step: Packable, positions: Any, cu_seqlens: Any) -> Mask | None:
    if cu_seqlens is not None and step.kv_len == step.q_len:
        return Mask.from_cu_seqlens(cu_seqlens, step.q_len, causal=False)
    if positions is None or positions.ndim != 2 or positions.shape[1] != step.q_len:
        return None
    if step.kv_len == step.q_len:
        return Mask.from_position_ids(positions, causal=False)

    # Each key is hidden from the end of its document on. Cached keys are in the first document.
    starts = torch.diff(positions, prepend=positions[:, :1] - 1) != 1
    documents = starts.cumsum(1)
    rows = torch.arange(step.kv_len, device=positions.device) - step.first_row
    ends = torch.searchsorted(documents, documents[:, rows.clamp(0, step.q_len - 1)], right=True)
    return Mask.from_row_indices(torch.stack([ends, torch.zeros_like(ends)], -1)[:, None], False)
