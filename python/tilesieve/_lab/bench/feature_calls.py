"""A method's call for one of the feature suite's works, and its check against float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts
from tilesieve._lab.bench.features import OUR_METHODS, Work
from tilesieve._lab.torch_reference import relative_error
from tilesieve._lab.workloads.cases import sampled_rows

_PEERS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_BLOCK_DENSITY = 0.1
_FEW_ROWS = 512  # a sample of so few would not show the size of dropout's noise
_ERROR_LIMIT = 1.5e-2  # relative L2; about four roundings to bf16
_NOISE_LIMIT = 0.25  # of the noise that dropout should add


class Call:
    """The inputs lie in the layout that the method prefers."""

    def __init__(self, method: str, work: Work, backend: str, device: str) -> None:
        self._method, self._work, self._backend = method, work, backend
        self._is_ours = method in OUR_METHODS
        generator = torch.Generator(device).manual_seed(0)
        gaussian = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
        axes = (work.length, work.heads) if self._is_ours else (work.heads, work.length)
        *self._leaves, self._d_out = (gaussian(work.batch, *axes, work.head_dim) for _ in range(4))
        for leaf in self._leaves:
            leaf.requires_grad_()

        self._options: dict[str, Any] = {}
        if work.dropout:
            self._options["dropout"] = work.dropout
        if work.bias:
            self._options["bias"] = gaussian(1, work.heads, work.length, work.length)
        if work.alibi:
            exponents = torch.arange(1, work.heads + 1, device=device) * (-8 / work.heads)
            self._options["alibi_slopes"] = exponents.exp2()
        if work.max_logit:
            self._options["return_max_logit"] = True
        if work.block:
            side = work.length // work.block
            draws = torch.rand(1, work.heads, side, side, generator=generator, device=device)
            self._keep = draws < _BLOCK_DENSITY
        self._nodes = torch.tensor(work.nodes or [work.length], device=device)
        self._mask = self._build_mask()

    def _build_mask(self) -> ts.Mask | None:
        work = self._work
        if work.block:
            return ts.Mask.from_blocks(self._keep, work.length, work.length, work.block)
        if work.nodes:
            parents = self._nodes.new_tensor([-1] + [0] * (len(work.nodes) - 1))
            return ts.Mask.tree(parents, self._nodes, work.length)
        return None

    def _attend(self, mask: ts.Mask | None) -> Sequence[Tensor]:
        q, k, v = self._leaves
        work, options = self._work, self._options
        if self._is_ours:
            got = ts.attention(q, k, v, mask, causal=work.causal, backend=self._backend, **options)
            return got if isinstance(got, tuple) else [got]
        with sdpa_kernel(_PEERS[self._method]):
            bias = options.get("bias")
            return [scaled_dot_product_attention(q, k, v, bias, work.dropout, work.causal)]

    def forward(self) -> Tensor:
        return self._attend(self._mask)[0]

    def forward_with_new_mask(self) -> Tensor:
        return self._attend(self._build_mask())[0]

    def step(self) -> Sequence[Tensor]:
        return torch.autograd.grad(self.forward(), self._leaves, self._d_out)

    def forward_operations(self) -> int:
        """Of the visible pairs."""
        work = self._work
        if work.block:
            pairs = int(self._keep.sum()) * work.block**2
        elif work.causal:
            prompt, *answers = nodes = work.nodes or [work.length]
            pairs = work.heads * (sum(n * (n + 1) // 2 for n in nodes) + prompt * sum(answers))
        else:
            pairs = work.heads * work.length**2
        return 4 * work.head_dim * work.batch * pairs

    def _last_head(self, tensor: Tensor) -> Tensor:
        """[tokens, channels] of the last batch entry."""
        return tensor[-1, :, -1] if self._is_ours else tensor[-1, -1]

    def _scores(self, q: Tensor, k: Tensor, rows: Tensor) -> Tensor:
        """Of the last head."""
        work = self._work
        i, j = rows[:, None], torch.arange(work.length, device=rows.device)
        scores = q[rows] @ k.T / math.sqrt(work.head_dim)
        if work.bias:
            scores = scores + self._options["bias"][0, -1, rows]
        if work.alibi:
            scores = scores - self._options["alibi_slopes"][-1].double() * (i - j).abs()
        node = torch.repeat_interleave(self._nodes)
        visible = (node[j] == 0) | (node[j] == node[i])
        if work.causal:
            visible &= j <= i
        if work.block:
            visible &= self._keep[0, -1][i // work.block, j // work.block]
        return scores.masked_fill(~visible, -math.inf)

    def check(self, backward: bool) -> tuple[float, str]:
        """The largest relative error in sampled rows of one head, and what is wrong, if anything.

        `d_out` is zero in all other rows, so the gradients of all that head's keys are compared.
        """
        work = self._work
        rows = torch.arange(work.length, device=self._d_out.device)
        if work.length > _FEW_ROWS:
            rows = rows[torch.from_numpy(sampled_rows(work.length))]
        q, k, v = (self._last_head(x).detach().double().requires_grad_() for x in self._leaves)
        scores = self._scores(q, k, rows)
        blind = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1) * ~blind
        expected = {"out": weights @ v}

        out, *more = self._attend(self._mask)
        results = {"out": out.detach()}
        if backward:
            d_out = torch.zeros_like(out)
            source = results["out"] if work.dropout else self._d_out
            self._last_head(d_out)[rows] = self._last_head(source)[rows]
            names, sampled = ("dq", "dk", "dv"), self._last_head(d_out)[rows].double()
            results.update(zip(names, torch.autograd.grad(out, self._leaves, d_out), strict=True))
            gradients = torch.autograd.grad(expected["out"], (q, k, v), sampled)
            expected.update(zip(names, gradients, strict=True))
        for name, result in results.items():
            if not result.isfinite().all():
                return math.inf, f"{name} holds NaN or infinity"
        actual = {name: self._last_head(result).double() for name, result in results.items()}
        actual["out"] = actual["out"][rows]

        with torch.no_grad():
            if work.dropout:
                errors = _dropout_errors(actual, weights, v, work.dropout)
            else:
                errors = {name: relative_error(actual[name], expected[name]) for name in actual}
            if work.max_logit:
                errors["max_logit"] = relative_error(more[0][-1], self._max_logit())
        limits = {name: _NOISE_LIMIT if name == "noise" else _ERROR_LIMIT for name in errors}
        name = max(errors, key=lambda each: errors[each] / limits[each])
        fault = f"{name} is off by {errors[name]:.1e}; the limit is {limits[name]:.1e}"
        return errors[name], "" if errors[name] <= limits[name] else fault

    def _max_logit(self) -> Tensor:
        """Of the last head."""
        rows = torch.arange(self._work.length, device=self._d_out.device)
        q, k, _ = (leaf[:, :, -1].double() for leaf in self._leaves)
        return torch.stack(
            [self._scores(*entry, rows).max() for entry in zip(q, k, strict=True)]
        ).max()


def _dropout_errors(
    actual: dict[str, Tensor], weights: Tensor, v: Tensor, dropout: float
) -> dict[str, float]:
    """Each method drops other pairs, so this tests what holds for any choice of them."""
    out = actual["out"]
    variance = dropout / (1 - dropout) * (weights.square() @ v.square()).sum()
    errors = {"noise": relative_error((out - weights @ v).norm(), variance.sqrt())}
    if "dv" in actual:  # out is linear in v, if both passes drop the same pairs; and d_out was out
        errors["dv"] = relative_error((actual["dv"] * v).sum(), out.square().sum())
    return errors
