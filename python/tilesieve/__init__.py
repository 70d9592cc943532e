"""Masked flash attention and FP8 matrix products for NVIDIA GPUs."""

from tilesieve import fp8
from tilesieve._attention import attention, attention_varlen
from tilesieve._flashmask import flashmask_attention
from tilesieve._mask import Mask
from tilesieve._native import backends
from tilesieve._prefixes import PackedPrefixes, pack_prefixes
from tilesieve._sdpa import scaled_dot_product_attention
from tilesieve._serving import append_kv, merge, paged_attention

__version__ = "0.1.0"

__all__ = [
    "Mask",
    "PackedPrefixes",
    "append_kv",
    "attention",
    "attention_varlen",
    "backends",
    "flashmask_attention",
    "fp8",
    "merge",
    "pack_prefixes",
    "paged_attention",
    "scaled_dot_product_attention",
]
