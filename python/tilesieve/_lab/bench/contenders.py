"""Each method as a function of q, k and v, with its mask prepared outside the timing."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts
from tilesieve._lab.bench.suites import OPTIONAL_PEERS, OUR_METHODS
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case
from tilesieve._lab.workloads.packings import short_document_lengths

Attend = Callable[..., Tensor]


def indices_of(case: Case, device: str) -> Tensor:
    return torch.from_numpy(case.pattern.indices).to(device)[None, None]


def _tilesieve(case: Case, device: str, backend: str, precision: str) -> Attend:
    causal, mask = case.pattern.causal, None
    if case.mask in irregular.RULES:
        rule = case.pattern.rule(lambda table: torch.from_numpy(table).to(device))
        shape = (1, 1, case.q_len, case.kv_len)
        mask = ts.Mask.from_function(lambda b, h, i, j: rule(i, j), *shape, device)
    elif case.pattern.indices is not None:
        causal, mask = False, ts.Mask.from_row_indices(indices_of(case, device), causal)
    return lambda q, k, v, sinks=None: ts.attention(
        q, k, v, mask, causal=causal, sinks=sinks, backend=backend, precision=precision
    )


def _pytorch(case: Case, device: str) -> Attend:
    """PyTorch's own choice of kernel; any mask but `causal` is a dense matrix to it."""
    dense = None
    if case.mask not in masks.DENSE:
        dense = torch.from_numpy(case.pattern.visible(np.arange(case.q_len))).to(device)
    causal, grouped = case.mask == "causal", case.heads != case.kv_heads
    return lambda q, k, v: scaled_dot_product_attention(
        q, k, v, dense, is_causal=causal, enable_gqa=grouped
    )


def _cudnn(case: Case, device: str) -> Attend:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(_pytorch(case, device))


def _flash_attention_2(case: Case, device: str) -> Attend:
    """The copy that PyTorch ships as its flash back end."""
    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(_pytorch(case, device))


def _flash_attention(case: Case, device: str, module_name: str) -> Attend:
    module = importlib.import_module(module_name)
    options: dict[str, object] = {"causal": case.pattern.causal}
    if case.mask == "sliding_window":
        options["window_size"] = (masks.window_of(case.q_len) - 1, 0)

    def out_of(result: Tensor | tuple[Tensor, ...]) -> Tensor:
        return result[0] if isinstance(result, tuple) else result  # some versions add the lse

    if "document" not in case.mask:
        return lambda q, k, v: out_of(module.flash_attn_func(q, k, v, **options))

    short = case.mask == "short_documents"
    lengths = short_document_lengths(case.q_len) if short else case.documents.lengths
    offsets = torch.tensor(list(accumulate(lengths * case.batch, initial=0))).to(device).int()
    for side in "qk":
        options |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": max(lengths)}

    def attend(*qkv: Tensor) -> Tensor:
        out = module.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), **options)
        return out_of(out).view(case.shapes["d_out"])

    return attend


def _prepare(name: str, case: Case, device: str, backend: str) -> Attend:
    if name in OUR_METHODS:
        return _tilesieve(case, device, backend, OUR_METHODS[name])
    if name == "flex":
        from tilesieve._lab.bench import flex  # takes seconds

        return flex.prepare(case, device)
    if name in OPTIONAL_PEERS:
        return _flash_attention(case, device, OPTIONAL_PEERS[name])
    return {"cudnn": _cudnn, "fa2": _flash_attention_2, "sdpa": _pytorch}[name](case, device)


class Contender:
    """A method with the inputs in the layout that it prefers."""

    def __init__(
        self, name: str, case: Case, inputs: dict[str, Tensor], backend: str, backward: bool
    ) -> None:
        self.precision = OUR_METHODS.get(name, "native")
        self._heads_first = name in ("flex", "cudnn", "fa2", "sdpa")
        self._attend = _prepare(name, case, inputs["q"].device.type, backend)
        self._leaves = [
            self.own_layout(tensor).detach().requires_grad_(backward)
            for tensor_name, tensor in inputs.items()
            if tensor_name != "d_out"
        ]
        self.d_out = self.own_layout(inputs["d_out"]) if backward else None

    def own_layout(self, tensor: Tensor) -> Tensor:
        return self.common_layout(tensor).contiguous()

    def common_layout(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if self._heads_first and tensor.dim() == 4 else tensor

    def forward(self) -> Tensor:
        return self._attend(*self._leaves)

    def backward(self, out: Tensor, d_out: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(out, self._leaves, d_out)
