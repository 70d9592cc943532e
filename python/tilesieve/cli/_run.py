"""`tilesieve run`"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tilesieve._lab import machine, precisions, reference, saved_cases, trial
from tilesieve._lab.bench.suites import Choices, Heads, Suite, cases_of
from tilesieve._lab.files import require_writable
from tilesieve._lab.reference import Verdict
from tilesieve._lab.workloads import named
from tilesieve._lab.workloads.cases import BACKWARD_COST, Case, length_label, require_dtype
from tilesieve._lab.workloads.own_packings import read_packings
from tilesieve.cli import _options as options
from tilesieve.cli._output import (
    CHECK_FAILED,
    JsonFlag,
    note,
    print_json,
    print_table,
    progress,
    say,
    significant,
    warn,
)

# The tokens and heads that a back end gets through in about a second.
_DEFAULT_SIZES = {"cpu": (8192, 4), "sim": (1024, 1)}
_DEFAULT_GPU_SIZE = (8192, 32)
_HOST_BYTES_A_TENSOR_BYTE = 6  # inputs, results, gradients and their copies for the check


@dataclass(frozen=True)
class Job:
    name: str
    make: Callable[[], reference.Case]  # inputs are large, so they exist one job at a time
    wanted_tile: tuple[int, ...] = ()
    expected: Mapping[str, reference.Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    name: str
    q_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    dtype: str
    tile: tuple[int, int]
    wanted_tile: tuple[int, ...]
    operations: int
    forward_seconds: float
    backward_seconds: float | None
    checked_whole: bool
    checks: list[Verdict]

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.checks)

    def tflops(self) -> tuple[float, float | None]:
        seconds = self.backward_seconds
        backward = BACKWARD_COST * self.operations / seconds / 1e12 if seconds else None
        return self.operations / self.forward_seconds / 1e12, backward


def command(
    mask: options.Masks = None,
    length: options.Lengths = None,
    documents: options.Documents = None,
    packing: options.Packings = None,
    batch: options.Batch = None,
    heads: options.Heads = None,
    kv_heads: options.KvHeads = None,
    head_dim: options.HeadDims = None,
    dv: options.ValueDim = None,
    dtype: options.DType = None,
    sinks: options.Sinks = False,
    backward: Annotated[bool, typer.Option("--backward", help="Gradients too.")] = False,
    backend: options.Backend = "auto",
    precision: Annotated[
        str, typer.Option(help="native, int8 or int8_fp8. The 8-bit modes are forward only.")
    ] = "native",
    cases: Annotated[
        str | None,
        typer.Option(help="One-head cases, `HEAD_SIZE,S0,S1[,TILE_Q[,TILE_KV]];...`; or built-in."),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option("--case", "-c", help="One of --cases or of the built-in set, by name."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Write inputs and reference results under this folder.")
    ] = None,
    load: Annotated[
        Path | None, typer.Option(help="Run the q.npy, k.npy and v.npy of this folder.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32, help="Of the inputs.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run attention, check it against the float64 reference, and time it.

    With no options: packed causal documents on the fastest back end. Needs no PyTorch.
    """
    backend = machine.require_backend(backend)
    dtype = require_dtype(dtype) if dtype else None
    if precisions.require_name(precision) != "native" and backward:
        raise ValueError(
            f"--precision {precision} is forward only, so it cannot go with --backward"
        )
    shaping = {"mask": mask, "length": length, "documents": documents, "packing": packing}
    shaping_too = {"batch": batch, "heads": heads, "kv-heads": kv_heads, "head-dim": head_dim}
    given = {**shaping, **shaping_too, "dv": dv, "sinks": sinks}
    if load:
        _refuse("--load", given | {"cases": cases, "case": case, "seed": seed is not None})
        jobs = [_loaded(folder, dtype, backend, backward) for folder in saved_cases.find(load)]
    elif cases is not None or case:
        _refuse("--cases or --case", given)
        listed = [] if cases is None else named.parse_cases(cases)
        jobs = [
            _generated(each, dtype, backward, seed)
            for each in (named.pick(options.words(case), listed) if case else listed)
        ]
    else:
        choices = Choices(
            masks=options.mask_names(mask),
            lengths=options.lengths(length),
            batch=batch or 1,
            heads=heads,
            kv_heads=kv_heads,
            head_dims=options.head_dims(head_dim),
            value_dim=dv,
            sinks=sinks,
            packings=options.packing_numbers(packing),
            own_packings=read_packings(documents, warn) if documents else [],
        )
        jobs = [_generated(each, dtype, backward, seed) for each in _masked(choices, backend)]
    if save:
        require_writable(save / jobs[0].name / "q.npy")

    outcomes = []
    with progress(len(jobs)) as start:
        for job in jobs:
            start(job.name)
            outcomes.append(_run(job, backend, precision, save))
    (_print_json if as_json else _print_table)(outcomes, backend, precision)
    if not all(outcome.passed for outcome in outcomes):
        raise typer.Exit(CHECK_FAILED)


def _refuse(option: str, others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if value:
            raise ValueError(f"{option} fixes the inputs, so it cannot go with --{name}")


def _masked(choices: Choices, backend: str) -> list[named.NamedCase]:
    tokens, heads = _DEFAULT_SIZES.get(backend, _DEFAULT_GPU_SIZE)
    heads = max(heads, choices.kv_heads or 1)
    suite = Suite(("causal_document",), (tokens,), heads=(Heads(heads, heads, 128, 128),))
    cases = cases_of(suite, replace(choices, heads=choices.heads or heads))

    def name(case: Case) -> str:
        """The mask, and whatever else tells the cases apart."""
        parts = [case.mask]
        if len({other.q_len for other in cases}) > 1:
            parts.append(length_label(case.q_len))
        if len({other.head_dim for other in cases}) > 1:
            parts.append(f"D{case.head_dim}")
        if len({other.packing_name for other in cases} - {""}) > 1 and case.packing_name:
            parts.append(case.packing_name)
        return "_".join(parts)

    return [named.NamedCase(name(case), case) for case in cases]


def _generated(each: named.NamedCase, dtype: str | None, backward: bool, seed: int | None) -> Job:
    case = replace(each.case, dtype=dtype or each.case.dtype)
    needed = _HOST_BYTES_A_TENSOR_BYTE * case.tensor_bytes
    if reason := machine.shortage(needed, machine.free_host_bytes()):
        raise ValueError(f"{each.name} {reason}")
    return Job(each.name, partial(trial.generate, case, backward, seed or 0), each.wanted_tile)


def _loaded(folder: Path, dtype: str | None, backend: str, backward: bool) -> Job:
    loaded = saved_cases.load(folder, dtype, "fp32" if backend == "cpu" else "bf16", backward)
    if loaded.rounded:
        note(f"The inputs of {folder} are rounded to {saved_cases.dtype_of(loaded.call)}")
    return Job(folder.resolve().name, lambda: loaded.call, expected=loaded.expected)


def _against_files(job: Job, results: trial.Arrays, call: reference.Case) -> list[Verdict]:
    """A user's results may be as far from the truth as ours, on the other side."""
    tolerances = reference.expect(call).tolerances
    verdicts = []
    for name in filter(results.__contains__, job.expected):
        ours, theirs = reference.to_float(results[name]), job.expected[name]
        differs = ours != theirs  # equal infinities are no error
        error = float(np.abs(ours[differs] - theirs[differs]).max(initial=0))
        tolerance = 2 * tolerances[name]
        verdicts.append(Verdict(f"{name}.npy", error, tolerance, error <= tolerance))
    return verdicts


def _run(job: Job, backend: str, precision: str, save: Path | None) -> Outcome:
    call = job.make()
    attempt = trial.Trial(call, backend, precision, job.wanted_tile)
    checks = attempt.check()
    if job.expected and precision != "native":
        note(f"{precision} is checked against float64, not against {job.name}'s saved results")
    elif job.expected:
        checks += _against_files(job, attempt.run(), call)
    seconds = attempt.time()
    if save:
        saved_cases.save(save / job.name, call)
        note(f"Wrote {save / job.name}")
    operations = 2 * (call.q.shape[3] + call.v.shape[3]) * trial.visible_pairs(call)
    shapes = call.q.shape, call.v.shape, saved_cases.dtype_of(call)
    tiles = attempt.tile(), job.wanted_tile
    return Outcome(
        job.name, *shapes, *tiles, operations, *seconds, attempt.is_checked_whole(), checks
    )


def _print_json(outcomes: Sequence[Outcome], backend: str, precision: str) -> None:
    cases = [
        asdict(outcome)
        | dict(zip(("forward_tflops", "backward_tflops"), outcome.tflops(), strict=True))
        | {"checks": [verdict._asdict() for verdict in outcome.checks], "passed": outcome.passed}
        for outcome in outcomes
    ]
    passed = all(outcome.passed for outcome in outcomes)
    device = machine.device_name(backend)
    print_json(
        {
            "backend": backend,
            "device": device,
            "precision": precision,
            "passed": passed,
            "cases": cases,
        }
    )


def _row(outcome: Outcome, precision: str) -> dict[str, str]:
    def pair(*sizes: object) -> str:
        return "/".join(map(str, dict.fromkeys(sizes)))

    batch, q_len, heads, head_dim = outcome.q_shape
    _, kv_len, kv_heads, value_dim = outcome.v_shape
    tile = "x".join(map(str, outcome.tile))
    if outcome.wanted_tile != outcome.tile[: len(outcome.wanted_tile)]:
        tile += f" (asked: {'x'.join(map(str, outcome.wanted_tile))})"
    forward, backward = outcome.tflops()
    row = {
        "case": outcome.name,
        "sequences": f"{batch} x {pair(length_label(q_len), length_label(kv_len))}",
        "heads": f"{pair(heads, kv_heads)} x {pair(head_dim, value_dim)} {outcome.dtype}",
        "tile": tile,
        "GFLOP": significant(outcome.operations / 1e9),
        "ms": significant(outcome.forward_seconds * 1e3),
        "TFLOP/s": significant(forward),
    }
    if outcome.backward_seconds:
        row["backward ms"] = significant(outcome.backward_seconds * 1e3)
        row["backward TFLOP/s"] = significant(backward)
    if precision != "native":
        row["L2 error"] = significant(outcome.checks[0].error)
    verdict = "ok" if outcome.checked_whole else "ok (sampled)"
    return row | {"check": verdict if outcome.passed else "WRONG"}


def _print_table(outcomes: Sequence[Outcome], backend: str, precision: str) -> None:
    mode = "" if precision == "native" else f", {precision}"
    say(f"{backend} on {machine.device_name(backend)}{mode}")
    rows = [_row(outcome, precision) for outcome in outcomes]
    print_table(list(rows[0]), (list(row.values()) for row in rows), left=(0, len(rows[0]) - 1))
    failures = [
        (each.name, check) for each in outcomes for check in each.checks if not check.passed
    ]
    for name, check in failures:
        say(f"{name}: {trial.describe(check)}")
    say(*(("test failed", "bold red") if failures else ("test success", "bold green")))
