"""PyTorch's own attention calls."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilesieve._lab.bench.peers.common import Attend, offsets_of, on_tokens
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}


def sdpa(name: str, case: Case, device: str) -> Attend:
    """Held to the back end that `name` stands for, if any. Any mask but `causal` is a matrix."""
    dense = None
    if case.mask not in masks.DENSE:
        dense = torch.from_numpy(case.pattern.visible(np.arange(case.q_len))).to(device)
    causal, grouped = case.mask == "causal", case.heads != case.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, dense, is_causal=causal, enable_gqa=grouped)

    return sdpa_kernel(_BACKENDS[name])(attend) if name in _BACKENDS else attend


def varlen(case: Case, device: str) -> Attend:
    from torch.nn.attention.varlen import varlen_attn  # new in PyTorch 2.10

    offsets, longest = offsets_of(case, device), max(case.document_lengths)
    window = (-1, 0 if case.pattern.causal else -1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=window)

    return on_tokens(case, attend)
