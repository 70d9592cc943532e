"""Each method as a function of q, k and v, with its mask prepared outside the timing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tilesieve as ts
from tilesieve._lab.bench.methods import OURS_INVARIANT, OURS_VARLEN, PRECISION_METHODS, is_peer
from tilesieve._lab.bench.peers import cudnn_flex, flash_attention, pytorch
from tilesieve._lab.bench.peers.common import Attend, offsets_of, on_tokens, rule_on
from tilesieve._lab.workloads import irregular
from tilesieve._lab.workloads.cases import Case

_PRECISIONS = {method: precision for precision, method in PRECISION_METHODS.items()}
_SDPA = ("cudnn", "fa2", "sdpa")


def indices_of(case: Case, device: str) -> Tensor:
    return torch.from_numpy(case.pattern.indices).to(device)[None, None]


def _tilesieve(case: Case, device: str, **options: Any) -> Attend:
    causal, mask = case.pattern.causal, None
    if case.mask in irregular.RULES:
        rule, shape = rule_on(case, device), (1, 1, case.q_len, case.kv_len)
        mask = ts.Mask.from_function(lambda b, h, i, j: rule(i, j), *shape, device)
    elif case.pattern.indices is not None:
        causal, mask = False, ts.Mask.from_row_indices(indices_of(case, device), causal)
    return lambda q, k, v, sinks=None: ts.attention(
        q, k, v, mask, causal=causal, sinks=sinks, **options
    )


def _tilesieve_varlen(case: Case, device: str, backend: str) -> Attend:
    offsets, causal = offsets_of(case, device), case.pattern.causal
    return on_tokens(
        case,
        lambda q, k, v, sinks=None: ts.attention_varlen(
            q, k, v, offsets, causal=causal, sinks=sinks, backend=backend
        ),
    )


def _peer(name: str, case: Case, qkv: Sequence[Tensor]) -> Attend:
    device = qkv[0].device.type
    if name == "flex":
        from tilesieve._lab.bench.peers import flex  # takes seconds

        return flex.prepare(case, device)
    if name in _SDPA:
        return pytorch.sdpa(name, case, device)
    if name == "varlen":
        return pytorch.varlen(case, device)
    if name.startswith("cuflex"):
        return cudnn_flex.prepare(name, case, qkv)
    return flash_attention.prepare(name, case, device)


class Contender:
    """A method with the inputs in the layout that it prefers."""

    def __init__(
        self, name: str, case: Case, inputs: dict[str, Tensor], backend: str, backward: bool
    ) -> None:
        self.precision = _PRECISIONS.get(name, "native")
        self._heads_first = name in ("flex", *_SDPA)
        self._leaves = [
            self.own_layout(tensor).detach().requires_grad_(backward)
            for tensor_name, tensor in inputs.items()
            if tensor_name != "d_out"
        ]
        self._d_out = self.own_layout(inputs["d_out"])
        device = inputs["q"].device.type
        if is_peer(name):
            self._attend = _peer(name, case, self._leaves)
        elif name == OURS_VARLEN:
            self._attend = _tilesieve_varlen(case, device, backend)
        elif name == OURS_INVARIANT:
            self._attend = _tilesieve(case, device, backend=backend, batch_invariant=True)
        else:
            self._attend = _tilesieve(case, device, backend=backend, precision=self.precision)

    def own_layout(self, tensor: Tensor) -> Tensor:
        return self.common_layout(tensor).contiguous()

    def common_layout(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if self._heads_first and tensor.dim() == 4 else tensor

    def forward(self) -> Tensor:
        return self._attend(*self._leaves)

    def backward(self, out: Tensor, d_out: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(out, self._leaves, d_out)

    def step(self) -> Sequence[Tensor]:
        return self.backward(self.forward(), self._d_out)
