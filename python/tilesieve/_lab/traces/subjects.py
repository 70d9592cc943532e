"""The calls that can be traced, on Gaussian inputs."""

from __future__ import annotations

from tilesieve import fp8
from tilesieve._lab import machine, precisions, reference, trial
from tilesieve._lab.traces.recording import BACKEND, Subject
from tilesieve._lab.workloads.cases import Case, heads_label, length_label
from tilesieve.fp8._calls import Call

KERNELS = ("forward", *precisions.NAMES[1:], "backward", "fp8")
SCALINGS = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ("group", "block")}


def _require_host_memory(needed_bytes: int) -> None:
    if reason := machine.shortage(needed_bytes, machine.free_host_bytes()):
        raise ValueError(f"this problem {reason}")


def attention(kernel: str, case: Case) -> Subject:
    _require_host_memory(2 * case.tensor_bytes)
    precision = kernel if kernel in precisions.NAMES else "native"
    attempt = trial.Trial(trial.generate(case, kernel == "backward"), BACKEND, precision)
    problem = f"{case.mask}, {case.batch} x {length_label(case.q_len)}, {heads_label(case)}"
    return Subject(kernel, problem, attempt.repeatable_pass())


def product(sizes: tuple[int, int, int], scaling: str, fast: bool) -> Subject:
    (m, n, k), device = sizes, machine.device_of(BACKEND)
    _require_host_memory(4 * (m + n) * k)
    (a, scale_a), (b, scale_b) = (
        fp8.quantize(
            trial.to_device(reference.gaussian([rows, k], "bf16", seed), device),
            SCALINGS[scaling][seed],
            backend=BACKEND,
        )
        for seed, rows in enumerate((m, n))
    )
    call = Call(a, b, None, scale_a, scale_b, fast=fast, backend=BACKEND)
    out = call.empty_output("bfloat16")
    problem = f"{m} x {n} x {k}, {scaling} scales, {call.explain(out).variant}"
    return Subject("fp8", problem, lambda: call.run_into(out))
