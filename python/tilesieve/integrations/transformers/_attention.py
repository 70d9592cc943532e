"""The attention function, which Transformers calls in every layer."""

from __future__ import annotations

from typing import Any

import torch

from tilesieve._attention import attention
from tilesieve._mask import Mask, is_block_mask
from tilesieve._sdpa import as_bias, mask_and_bias
from tilesieve._tracing import is_compiling
from tilesieve.integrations.transformers._batching import attend_paged
from tilesieve.integrations.transformers._calls import (
    INSTEAD,
    current_call,
    note_served,
    once_a_call,
)
from tilesieve.integrations.transformers._packing import (
    Layout,
    Packing,
    packing_of,
    positions_of_rows,
    starts_of_positions,
)
from tilesieve.integrations.transformers._rules import Rule
from tilesieve.integrations.transformers._step_mask import Contents, StepMask, values_of
from tilesieve.integrations.transformers._steps import OPEN, Step, Visibility, visibility

# Arguments that some models pass, and that would change the result.
_UNSUPPORTED = {
    "alibi": "that form of ALiBi, whose scale each model chooses",
    "head_mask": "scaling the weights of single heads",
    "indices": "keys chosen by an indexer",
    "block_indices": "keys chosen by an indexer",
}
_UNSUPPORTED_PAGED = ("position_bias", "sinks")
_LOST = (
    "{} hands it neither {} nor the mask that was built from them, so packed sequences would see "
    "each other; pad the batch instead"
)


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
    note_served(type(module))
    _refuse_unsupported(module, extras)
    options = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": None if s_aux is None else as_bias(s_aux, query),
        "batch_invariant": getattr(getattr(module, "config", None), "batch_invariant", False),
    }
    call = current_call()
    try:
        if call is None or not call.is_paged:
            out = _attend(
                module, query, key, value, attention_mask, extras, dropout=dropout, **options
            )
        else:
            _refuse_in_pages(attention_mask, extras)
            out = attend_paged(call, module, query, key, value, extras, **options)
    except ValueError as error:
        raise ValueError(f"tilesieve cannot run {type(module).__name__}: {error}") from None
    return out, None


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    given: Any,
    extras: dict[str, Any],
    **options: Any,
) -> Any:
    batch = max(query.shape[0], key.shape[0])  # learned queries come once for the whole batch
    q, k, v = (x.expand(batch, -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    q_len, kv_len, heads = q.shape[1], k.shape[1], q.shape[2]
    layout = Layout(batch, q_len, kv_len, kv_len - q_len, query.device)
    position_bias, row_sinks = extras.get("position_bias"), extras.get("sinks")
    may_flatten = batch == 1 or (position_bias is None and row_sinks is None)
    mask, window, flat, bias = _visibility(module, given, layout, heads, extras, may_flatten)
    if mask is not None and not is_compiling() and mask.device != query.device:
        mask = once_a_call(lambda: mask.to(query.device), mask, str(query.device))  # type: ignore[union-attr]
    if flat:
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    options |= {"window": window, "bias": None if bias is None else as_bias(bias, q)}
    if row_sinks is None:
        out = attention(q, k, v, mask, **options)
    else:
        out, lse = attention(q, k, v, mask, return_lse=True, **options)
        out = _with_row_sinks(out, lse, row_sinks)
    return out.view(batch, q_len, *out.shape[2:])


def _with_row_sinks(out: Any, lse: Any, sinks: Any) -> Any:
    """Each row has a logit of its own without a value, which takes its share of the weight."""
    if sinks.shape != (*lse.shape, 1):
        raise ValueError(f"its sinks have shape {list(sinks.shape)}, not {[*lse.shape, 1]}")
    return (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)


def _refuse_in_pages(mask: Any, extras: dict[str, Any]) -> None:
    for name, x in {
        "attention_mask": mask,
        **{x: extras.get(x) for x in _UNSUPPORTED_PAGED},
    }.items():
        if x is not None:
            raise ValueError(f"it passes {name}, which a paged cache does not take; use generate")


def _refuse_unsupported(module: Any, extras: dict[str, Any]) -> None:
    for name, feature in _UNSUPPORTED.items():
        if extras.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} passes {name}, but tilesieve does not support {feature}; "
                + INSTEAD
            )
    if extras.get("output_attentions"):
        raise ValueError(
            "output_attentions is set, but tilesieve never forms the attention weights; load the "
            "model with attn_implementation='eager'"
        )


def _visibility(
    module: Any, mask: Any, layout: Layout, heads: int, extras: dict[str, Any], may_flatten: bool
) -> Visibility:
    packing = packing_of(extras)
    _require_offsets(packing, mask.contents.packing if isinstance(mask, StepMask) else None, layout)
    if isinstance(mask, StepMask):
        broadcasts = mask.contents.step.layout.q_len == 1 and layout.q_len > 1
        if mask.contents.dense is None and not broadcasts:
            return _as_built(mask.contents, layout, packing, may_flatten)
        mask = values_of(mask)
    if isinstance(mask, torch.Tensor) or is_block_mask(mask):
        offsets = Packing(None, packing.cu_q, packing.cu_k)
        inputs = (mask, heads, *offsets, *layout[:3])
        return once_a_call(lambda: _of_matrix(mask, layout, heads, offsets), *inputs)
    if not (mask is None or isinstance(mask, Mask)):
        raise ValueError(f"its mask is a {type(mask).__name__}, not a tensor or a tilesieve.Mask")

    # The model has no mask builder, or it is given its masks ready made.
    causal = extras.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    size = extras.get("sliding_window")
    reach = None if size is None else size - 1
    if not causal and reach is None:
        layout = Layout(*layout[:3], 0, layout.device)
    if causal and mask is None and packing.positions is None and packing.cu_q is None:
        _require_one_document(layout)
    if causal and mask is None and extras.get("is_causal") is None and layout.q_len > 1:
        _refuse_skipped_mask()
    step = Step(layout, Rule(reach, 0 if causal else reach), causal, given=mask)
    given = (mask, causal, size, may_flatten, *packing, *layout[:3])
    return once_a_call(lambda: visibility(step, packing, may_flatten), *given)


# A checkpointed layer runs again outside the model's call. So only what a layer is handed may
# shape its result, and what else the call knows can only refuse it.
def _require_offsets(handed: Packing, built_with: Packing | None, layout: Layout) -> None:
    call = current_call()
    if call is None or call.packing.cu_q is None:
        return
    if handed.cu_q is None or handed.cu_q is call.packing.cu_q:
        call.packing_for(layout.batch, layout.q_len)
    if handed.cu_q is None and (built_with is None or built_with.cu_q is None):
        raise ValueError(_LOST.format(call.model, "cu_seq_lens_q"))


def _require_one_document(layout: Layout) -> None:
    call = current_call()
    if call is None or layout.q_len == 1 or is_compiling():
        return
    given = call.packing_for(layout.batch, layout.q_len).positions
    positions = positions_of_rows(given, layout)
    if positions is None:
        return
    if once_a_call(lambda: bool(starts_of_positions(positions, None, layout).any()), given):
        raise ValueError(_LOST.format(call.model, "position_ids"))


def _refuse_skipped_mask() -> None:
    call = current_call()
    if call is not None and call.builds_masks:
        raise ValueError(
            f"{call.model} skips the mask of this layer, which calls itself causal. Eager "
            f"attention then hides nothing and SDPA the future; pass attention_mask, or {INSTEAD}"
        )


def _as_built(built: Contents, layout: Layout, packing: Packing, may_flatten: bool) -> Visibility:
    known, result = built.packing, built.visibility
    untold = packing.cu_q is not None and (known is None or known.cu_q is not packing.cu_q)
    if not untold and result.mask is None and result.window == OPEN:
        return result  # eager attention has no mask here, so any shape fits
    sizes = built.step.layout
    if (sizes.q_len, sizes.kv_len) != (layout.q_len, layout.kv_len):
        if packing.cu_q is None and once_a_call(lambda: _fits_any_shape(built), built, "fits"):
            return Visibility(None, OPEN)
        raise ValueError(
            f"it has {layout.q_len} queries and {layout.kv_len} keys, but a mask for {sizes.q_len} "
            f"and {sizes.kv_len}, which says nothing of the others; {INSTEAD}"
        )
    if not (untold or (known is None and packing.positions is not None and layout.q_len > 1)):
        if may_flatten or not result.flat:
            return result
        packing = known or packing
    inputs = (built, may_flatten, *packing)
    return once_a_call(lambda: visibility(built.step, packing, may_flatten), *inputs)


def _fits_any_shape(built: Contents) -> bool:
    """Of a mask that hides nothing, eager attention omits an encoder's and broadcasts one key's."""
    step = built.step
    if is_compiling() or (step.causal and step.layout.kv_len > 1):
        return False
    return not Contents(step, built.packing).materialize(torch.half, step.layout.device).any()


def _of_matrix(matrix: Any, layout: Layout, heads: int, offsets: Packing) -> Visibility:
    """A tensor or a `BlockMask` says all there is to say, but for offsets."""
    if offsets.cu_q is not None and layout.q_len != layout.kv_len:
        raise ValueError(
            f"its mask is a matrix for {layout.q_len} queries and {layout.kv_len} keys, which does "
            "not say where the sequences of cu_seq_lens_q lie among those keys; pad the batch"
        )
    pattern: Mask | None
    bias = None
    if is_block_mask(matrix):
        pattern = Mask.from_block_mask(matrix, layout.batch, heads).to(layout.device)
    else:
        if matrix.ndim < 4:
            matrix = matrix[(None,) * (4 - matrix.ndim)]  # as eager attention's sum broadcasts it
        pattern, bias = mask_and_bias(matrix.to(layout.device), "attention_mask", layout.kv_len)
    step = Step(layout, Rule(), False, pattern=pattern)
    return visibility(step, offsets, may_flatten=False)._replace(bias=bias)
