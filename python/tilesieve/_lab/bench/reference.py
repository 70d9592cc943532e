"""The check that every contender passes before it is timed: float64, on sampled rows.

The checked backward pass gets a `d_out` that is zero outside those rows. The gradients of all keys
then follow from the sampled rows alone, and every tile of rows still takes part.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tilesieve._lab import precisions
from tilesieve._lab.bench.contenders import Contender
from tilesieve._lab.bench.peers.common import rule_on
from tilesieve._lab.torch_reference import weights_and_lse
from tilesieve._lab.workloads.cases import Case, sampled_rows

_SCORES_AT_ONCE = 1 << 25
# About four times what one rounding may do in 16 bits: 2^-8 in bf16, 2^-11 in fp16.
_RELATIVE_ERROR_LIMITS = {"bf16": 1.5e-2, "fp16": 2e-3, "fp32": 2e-5}
# In the 8-bit modes, a row that one key dominates errs more than the mean of all rows.
_WORST_ROW_FACTOR = 4


class Reference:
    """Results for the first KV head of the first batch entry, and the last of the last."""

    def __init__(self, case: Case, inputs: dict[str, Tensor], backward: bool) -> None:
        self._case = case
        device = inputs["q"].device
        self._rows = torch.from_numpy(sampled_rows(case.q_len)).to(device)
        self._rule = rule_on(case, device.type)
        self._places = sorted({(0, 0), (case.batch - 1, case.kv_heads - 1)})
        self._d_out = None
        if backward:
            self._d_out = torch.zeros_like(inputs["d_out"])
            self._d_out[:, self._rows] = inputs["d_out"][:, self._rows]
        parts = [self._expect(inputs, *place) for place in self._places]
        self._expected = {name: torch.stack([part[name] for part in parts]) for name in parts[0]}
        self._row_sizes = self._expected.pop("row_sizes")

    def _query_heads(self, kv_head: int) -> slice:
        group = self._case.heads // self._case.kv_heads
        return slice(kv_head * group, (kv_head + 1) * group)

    def _sample(self, name: str, tensor: Tensor, batch: int, kv_head: int) -> Tensor:
        if name in ("k", "v", "dk", "dv"):
            return tensor[batch, :, kv_head].double()
        return tensor[batch, self._rows, self._query_heads(kv_head)].double()

    def _expect(self, inputs: dict[str, Tensor], batch: int, kv_head: int) -> dict[str, Tensor]:
        backward = self._d_out is not None
        q, k, v, d_out = (
            self._sample(name, inputs[name], batch, kv_head) for name in ("q", "k", "v", "d_out")
        )
        for leaf in (q, k, v):
            leaf.requires_grad_(backward)
        sinks = None
        if self._case.sinks:
            sinks = inputs["sinks"][self._query_heads(kv_head)].double()
        keys = torch.arange(len(k), device=k.device)
        step = max(_SCORES_AT_ONCE // (len(k) * q.shape[1]), 1)
        outs, row_sizes = [], []
        for first in range(0, len(q), step):
            some = slice(first, first + step)
            rows = self._rows[some, None]
            visible = self._rule(rows, keys)
            weights, _ = weights_and_lse(q[None, some], k[None, :, None], visible, sinks=sinks)
            probabilities = weights[0].transpose(0, 1)  # [rows, heads, keys]
            out = probabilities @ v
            # How large a row is when its terms neither cancel nor agree.
            row_sizes.append((probabilities.square() @ v.square().sum(-1)).sqrt().detach())
            if backward:
                out.backward(d_out[some])
            outs.append(out.detach())
        gradients = {"dq": q.grad, "dk": k.grad, "dv": v.grad}
        expected = {"out": torch.cat(outs), "row_sizes": torch.cat(row_sizes)} | gradients
        return {name: tensor for name, tensor in expected.items() if tensor is not None}

    def check(self, contender: Contender) -> tuple[float, str]:
        """The contender's largest relative error, and what is wrong with it, if anything."""
        results = [contender.forward()]
        if self._d_out is not None:
            results += contender.backward(results[0], contender.own_layout(self._d_out))
        errors = {}
        for (name, expected), result in zip(self._expected.items(), results, strict=False):
            if not result.isfinite().all():
                return math.inf, f"{name} holds NaN or infinity"
            whole = contender.common_layout(result.detach())
            actual = torch.stack([self._sample(name, whole, *place) for place in self._places])
            # Where every row sees one key, dq and dk are zero but for the rounding of their terms.
            errors[name] = float((actual - expected).norm() / expected.norm().clamp(min=1))
            if name == "out":  # rows that see many keys are small, and would vanish in the norm
                by_row = (actual - expected).norm(dim=-1) / self._row_sizes.clamp(min=1e-4)
                errors["a row of out"] = float(by_row.max())
        limits = dict.fromkeys(errors, _RELATIVE_ERROR_LIMITS[self._case.dtype])
        if contender.precision != "native":
            limit = precisions.relative_l2_limit(contender.precision, self._row_sizes.numel())
            limits = {"out": limit, "a row of out": _WORST_ROW_FACTOR * limit}
        name = max(errors, key=lambda each: errors[each] / limits[each])
        limit = limits[name]
        fault = f"{name} is off by {errors[name]:.1e}; the limit is {limit:.1e}"
        return errors[name], fault if errors[name] > limit else ""
