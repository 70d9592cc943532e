"""The cases whose bits are recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tilesieve._lab import machine, precisions, trial
from tilesieve._lab.golden import products
from tilesieve._lab.golden.runs import Run, digest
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
_EIGHT_BIT_SHAPE = Case("full", 515, 515, heads=2, sinks=True)
_UNEQUAL_LENGTHS = ((1, 700), (130, 389), (389, 130))
_CPU_SHAPE = Case("full", 333, 333, head_dim=48, value_dim=48, dtype="fp32", sinks=True)
# More work items than a card has SMs, so that the order of the sums could depend on timing.
_GPU_SHAPE = Case("full", 2500, 2500, batch=2, heads=8, kv_heads=4)


def _run_attention(case: Case, precision: str, backend: str) -> Run:
    call = trial.generate(case, backward=precision == "native")
    attempt = trial.Trial(call, backend, precision)
    results = attempt.run()
    inputs = digest(call.q, call.k, call.v, call.d_out, call.sinks, call.indices)
    hashes = {"inputs": inputs} | {name: digest(result) for name, result in results.items()}
    return Run(hashes, partial(attempt.check, results))


def _attention_cases(backend: str) -> Iterator[tuple[Case, str]]:
    shapes = list(_SHAPES)
    shapes += [_CPU_SHAPE] * (backend == "cpu") + [_GPU_SHAPE] * machine.is_on_gpu(backend)
    eight_bit = [] if machine.kernels_of(backend) == "sm80" else precisions.RELATIVE_L2_LIMITS
    for mask in masks.NAMES:
        yield from ((replace(shape, mask=mask), "native") for shape in shapes)
        yield from ((replace(_EIGHT_BIT_SHAPE, mask=mask), precision) for precision in eight_bit)
        if mask in masks.DENSE:
            yield from ((Case(mask, *lengths), "native") for lengths in _UNEQUAL_LENGTHS)


def cases_for(backend: str) -> dict[str, Callable[[], Run]]:
    cases: dict[str, Callable[[], Run]] = {}
    for case, precision in _attention_cases(backend):
        name = f"{case.mask}, {case.batch} x {case.q_len}/{case.kv_len}, {heads_label(case)}"
        name += "" if precision == "native" else f", {precision}"
        cases[name] = partial(_run_attention, case, precision, backend)
    return cases | products.cases_for(backend)
