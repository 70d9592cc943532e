"""The methods that a benchmark can time, and the cases that each can express."""

from __future__ import annotations

from collections.abc import Hashable

from tilesieve._lab import precisions
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case

OURS = "tilesieve"
OURS_VARLEN = f"{OURS}-varlen"
OURS_INVARIANT = f"{OURS}-invariant"
BASELINE = "baseline"  # another build of tilesieve
# Each precision's method, which takes its mask ready-made.
PRECISION_METHODS = {
    name: OURS if name == "native" else f"{OURS}-{name}" for name in precisions.NAMES
}
OUR_METHODS = (*PRECISION_METHODS.values(), OURS_VARLEN, OURS_INVARIANT)
PEERS = ("flex", "cudnn", "cuflex", "cuflex-varlen", "fa2", "fa3", "fa4", "sdpa", "varlen")
OPTIONAL_PEERS = {
    "cuflex": "cudnn.flex_attention",
    "cuflex-varlen": "cudnn.flex_attention",
    "fa3": "flash_attn_interface",
    "fa4": "flash_attn.cute",
}

# Masks that are nothing but offsets and `causal`, and those that FlashAttention's options hold.
VARLEN_MASKS = ("causal_document", "document", "short_documents")
FLASH_ATTENTION_MASKS = (*masks.DENSE, "sliding_window", *VARLEN_MASKS)
_SEPARATE_DOCUMENTS = (*VARLEN_MASKS, "share_question", "prefix_lm_document")
_EXPRESSIBLE = {
    OURS_VARLEN: VARLEN_MASKS,
    "cudnn": masks.DENSE,
    # It takes each row's intervals of keys, of which evictions leave thousands.
    "cuflex": tuple(name for name in masks.NAMES if name != "random_eviction"),
    "cuflex-varlen": _SEPARATE_DOCUMENTS,
    "fa2": masks.DENSE,
    "fa3": FLASH_ATTENTION_MASKS,
    "fa4": masks.NAMES,
    "varlen": VARLEN_MASKS,
}


def is_peer(method: str) -> bool:
    return not method.startswith((OURS, BASELINE))


def can_express(method: str, case: Case) -> bool:
    if case.sinks and is_peer(method) and method != "flex":
        return False
    return method not in _EXPRESSIBLE or case.mask in _EXPRESSIBLE[method]


def rule_form(case: Case) -> Hashable:
    """Cases for which this is equal have rules of the same code, with other tables."""
    if case.mask in masks.CLOSED_FORMS or case.mask in irregular.RULES:
        return case.mask, case.q_len, case.window
    return case.pattern.causal, len(case.pattern.columns)


def compiled_kernels(method: str, case: Case) -> Hashable | None:
    """Cases for which this is equal share a peer's kernels. None if it compiles nothing."""
    heads = method, case.heads // case.kv_heads, case.head_dim, case.value_dim, case.dtype
    if method == "flex":
        return heads, rule_form(case), tuple(case.shapes.values()), case.sinks
    if method != "fa4":
        return heads if method.startswith("cuflex") else None
    if case.mask in VARLEN_MASKS:
        return heads, case.pattern.causal
    return heads, case.mask if case.mask in FLASH_ATTENTION_MASKS else rule_form(case)
