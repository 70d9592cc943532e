"""The cases whose bits are recorded."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilesieve._lab import machine, reference, trial
from tilesieve._lab.reference import Verdict
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case, heads_label

# Each mask meets each of these: every tuned head dim and one between, whole and ragged tiles.
_SHAPES = (
    Case("full", 384, 384, batch=2, head_dim=64, value_dim=64),
    Case("full", 515, 515),
    Case("full", 257, 257, heads=2, dtype="fp16", sinks=True),
    Case("full", 200, 200, heads=2, kv_heads=2, head_dim=80, value_dim=80, dtype="fp16"),
    Case("full", 300, 300, head_dim=192, sinks=True),
    Case("full", 270, 270, head_dim=256, value_dim=256),
)
_UNEQUAL_LENGTHS = ((1, 700), (130, 389), (389, 130))
_CPU_SHAPE = Case("full", 333, 333, head_dim=48, value_dim=48, dtype="fp32", sinks=True)
# More work items than a card has SMs, so that the order of the sums could depend on timing.
_GPU_SHAPE = Case("full", 2500, 2500, batch=2, heads=8, kv_heads=4)


@dataclass(frozen=True)
class Run:
    hashes: dict[str, str]  # of `inputs`, and of each result
    check: Callable[[], list[Verdict]]  # against the float64 reference, which takes longer


def digest(*arrays: reference.Array | None) -> str:
    hasher = hashlib.sha256()
    for array in arrays:
        if array is not None:
            hasher.update(np.ascontiguousarray(array).tobytes())
    return hasher.hexdigest()[:16]


def _run_attention(case: Case, backend: str) -> Run:
    call = trial.generate(case, backward=True)
    attempt = trial.Trial(call, backend)
    results = attempt.run()
    inputs = digest(call.q, call.k, call.v, call.d_out, call.sinks, call.indices)
    hashes = {"inputs": inputs} | {name: digest(result) for name, result in results.items()}
    return Run(hashes, partial(attempt.check, results))


def _attention_cases(backend: str) -> Iterator[Case]:
    shapes = [
        *_SHAPES,
        *[_CPU_SHAPE] * (backend == "cpu"),
        *[_GPU_SHAPE] * machine.is_on_gpu(backend),
    ]
    for mask in masks.NAMES:
        yield from (replace(shape, mask=mask) for shape in shapes)
        if mask in masks.DENSE:
            yield from (Case(mask, q_len, kv_len) for q_len, kv_len in _UNEQUAL_LENGTHS)


def cases_for(backend: str) -> dict[str, Callable[[], Run]]:
    return {
        f"{case.mask}, {case.batch} x {case.q_len}/{case.kv_len}, {heads_label(case)}": partial(
            _run_attention, case, backend
        )
        for case in _attention_cases(backend)
    }
