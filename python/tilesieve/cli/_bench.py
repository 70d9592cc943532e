"""`tilesieve bench`"""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tilesieve._lab import machine, precisions
from tilesieve._lab.bench import results as rows
from tilesieve._lab.bench import suites
from tilesieve._lab.bench.entry import Platform
from tilesieve._lab.bench.methods import (
    BASELINE,
    OPTIONAL_PEERS,
    OUR_METHODS,
    OURS_INVARIANT,
    PEERS,
    PRECISION_METHODS,
    can_express,
)
from tilesieve._lab.bench.results import Result, Setting
from tilesieve._lab.bench.session import Options, Session
from tilesieve._lab.bench.suites import SUITE_NAMES, Choices
from tilesieve._lab.bench.summary import compare
from tilesieve._lab.files import read_text, require_writable
from tilesieve._lab.workloads import irregular
from tilesieve._lab.workloads.cases import Case, require_dtype
from tilesieve._lab.workloads.own_packings import read_packings
from tilesieve.cli import _options as options
from tilesieve.cli._bench_cases import named_by
from tilesieve.cli._bench_report import print_report
from tilesieve.cli._output import CHECK_FAILED, JsonFlag, note, print_json, progress, warn

_FP8_SUITES = ("gemm", "gated", "experts", "layer", "quantize")
_FEATURES, _DECODE, _SERVING = "features", "decode", "serving"
_ALL_SUITES = (*SUITE_NAMES, _FEATURES, _DECODE, _SERVING, *_FP8_SUITES)
_ROUNDS = 2


class Job(NamedTuple):
    methods: list[str]
    suite: str  # these two for a case that has a name
    name: str


Jobs = dict[Case, Job]


def command(
    suite: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Some of {', '.join(_ALL_SUITES)}. By default models and attention, or cpu."
        ),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(help="Only the cases whose name or mask holds one of these words."),
    ] = None,
    peers: Annotated[
        list[str] | None, typer.Option(help=f"Some of {', '.join(PEERS)}; or none.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="A folder with another build of tilesieve, to time in the same run."),
    ] = None,
    backend: options.Backend = "auto",
    precision: Annotated[
        list[str] | None,
        typer.Option(help="int8, int8_fp8 or both, beside native. They are forward only."),
    ] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Time tilesieve with that option too.")
    ] = False,
    mask: options.Masks = None,
    length: options.Lengths = None,
    packing: options.Packings = None,
    documents: options.Documents = None,
    batch: options.Batch = None,
    heads: options.Heads = None,
    kv_heads: options.KvHeads = None,
    head_dim: options.HeadDims = None,
    dv: options.ValueDim = None,
    dtype: options.DType = None,
    sinks: options.Sinks = False,
    backward: Annotated[
        bool | None,
        typer.Option(
            "--backward/--forward-only",
            help="Time a step of both passes too; the default, unless in 8 bits.",
        ),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Timed turns of each method; 2 for attention.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds in which a method must compile, or end a turn.")
    ] = 900,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The CSV file; by default a new one here.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the output's rows and run what it lacks.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time tilesieve beside its peers, each checked first, and write the rows to CSV.

    Options replace a suite's own values. Most may be repeated or take a list with commas.
    """
    choices = Choices(
        masks=options.mask_names(mask, also=irregular.RULES),
        lengths=options.lengths(length),
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        head_dims=options.head_dims(head_dim),
        value_dim=dv,
        dtype=require_dtype(dtype) if dtype else None,
        sinks=sinks,
        packings=options.packing_numbers(packing),
        own_packings=read_packings(documents, warn) if documents else [],
    )
    names = _among("--suite", options.words(suite), _ALL_SUITES)
    named_peers = _among("--peers", options.words(peers), [*PEERS, "none"])
    modes = {"native", *_among("--precision", options.words(precision), precisions.NAMES)}
    ours = [method for mode, method in PRECISION_METHODS.items() if mode in modes]
    ours += [OURS_INVARIANT] * batch_invariant
    if backward and len(modes) > 1:
        raise ValueError("the 8-bit modes of --precision are forward only; leave out --backward")
    backward = len(modes) == 1 if backward is None else backward
    output, kept = _open_output(output, resume, overwrite)
    if importlib.util.find_spec("torch") is None:
        raise ImportError("bench needs PyTorch (pip install torch); `tilesieve run` does not")
    if apart := {_FEATURES, _SERVING}.intersection(names):
        unused = (*asdict(choices).values(), named_peers, baseline, resume, not backward)
        if len(set(names)) > 1 or len(ours) > 1 or any(unused):
            raise ValueError(
                f"the suite {min(apart)} runs apart from the others, and takes only --case, "
                "--backend, --rounds, --output, --overwrite and --json"
            )
        from tilesieve.cli import _bench_features, _bench_serving

        run = _bench_serving.run if _SERVING in apart else _bench_features.run
        run(options.words(case), machine.require_backend(backend), rounds, output, as_json)
        return
    if _DECODE in names:
        others = asdict(replace(choices, lengths=(), batch=None)).values()
        if len(set(names)) > 1 or any(
            (*others, named_peers, case, baseline, resume, len(ours) > 1)
        ):
            raise ValueError(
                "the suite decode runs apart from the others, and takes only --length, --batch, "
                "--backend, --rounds, --output, --overwrite and --json"
            )
        from tilesieve.cli import _bench_decode

        _bench_decode.run(choices, machine.require_backend(backend), rounds, output, as_json)
        return
    if set(names) & set(_FP8_SUITES):
        for_attention = (
            *asdict(choices).values(),
            named_peers,
            case,
            baseline,
            resume,
            not backward,
            len(ours) > 1,
        )
        if set(names) & set(SUITE_NAMES) or any(for_attention):
            raise ValueError(
                f"the suites {', '.join(_FP8_SUITES)} run apart from the others, and take only "
                "--backend, --rounds, --output, --overwrite and --json"
            )
        from tilesieve.cli import _bench_gemm

        _bench_gemm.run(names, machine.require_backend(backend), rounds, output, as_json)
        return

    if baseline and not (baseline / "tilesieve" / "__init__.py").is_file():
        raise ValueError(
            f"--baseline is {baseline}, which holds no package tilesieve; expected a folder that "
            "`pip install --no-deps --target FOLDER` has filled"
        )
    with Session(Options(backward, rounds or _ROUNDS, timeout, baseline)) as session:
        backend = machine.require_backend(backend)
        names = names or suites.default_suites(machine.is_on_gpu(backend), choices)
        cases = _chosen(names, choices, options.words(case))
        session.open(backend)
        jobs: Jobs = {}
        for each, (suite_name, name) in cases.items():
            methods = [*ours, *suites.our_other_calls(suite_name), *[BASELINE] * bool(baseline)]
            methods += _peers(named_peers, suite_name, session.platform)
            able = [method for method in methods if can_express(method, each)]
            jobs[each] = Job(able, suite_name if name else "", name)
        _require_same_platform(kept, session.platform, output)
        results = _run(session, _unfinished(jobs, kept, backward), kept, output)

    if as_json:
        summary = [asdict(comparison) for comparison in compare(results)]
        print_json({"rows": [result.cells() for result in results], "summary": summary})
    else:
        print_report(results)
    note(f"The rows are in {output}")
    statuses = {result.measured.status for result in results if result.method in OUR_METHODS}
    if statuses & {rows.WRONG, rows.FAILED}:
        raise typer.Exit(CHECK_FAILED)


def _among(option: str, values: list[str], accepted: Iterable[str]) -> list[str]:
    for value in values:
        if value not in accepted:
            raise ValueError(f"{option} is {value!r}; expected some of {', '.join(accepted)}")
    return values


def _chosen(
    names: Sequence[str], choices: Choices, words: Sequence[str]
) -> dict[Case, tuple[str, str]]:
    """Each case with its suite and its name."""
    cases: dict[Case, tuple[str, str]] = {}
    for suite in names:
        for case, name in suites.named_cases(suite, choices).items():
            cases.setdefault(case, (suite, name))
    kept = named_by(words, cases, lambda case: cases[case][1] or case.mask)
    return {case: cases[case] for case in kept}


def _peers(named: Sequence[str], suite: str, platform: Platform) -> list[str]:
    absent = OPTIONAL_PEERS.keys() - platform.optional_peers
    for name in absent.intersection(named):
        raise ValueError(f"--peers names {name}, but {OPTIONAL_PEERS[name]} is not installed")
    usual = suites.gpu_peers(suite) if platform.device == "cuda" else ["sdpa"]
    if platform.backend == "sm80":  # its peer on the same instructions
        usual = ["fa2", *usual]
    return [name for name in named or usual if name != "none" and name not in absent]


def _open_output(path: Path | None, resume: bool, overwrite: bool) -> tuple[Path, list[Result]]:
    if resume and (path is None or overwrite):
        raise ValueError("--resume needs the --output of the earlier run, and no --overwrite")
    path = path or Path(time.strftime("bench-%Y%m%d-%H%M%S.csv"))
    require_writable(path)
    if overwrite or not path.is_file() or path.stat().st_size == 0:
        return path, []
    if not resume:
        raise ValueError(f"{path} exists: add --resume to go on with it, or --overwrite")
    kept = rows.parse_results(read_text(path), path)
    if any(result.timing != rows.STEADY for result in kept):
        raise ValueError(
            f"{path} was timed {rows.IN_TURNS}, and new rows are timed {rows.STEADY}, which "
            "gives lower speeds: name another --output"
        )
    return path, kept


def _require_same_platform(kept: Sequence[Result], platform: Platform, path: Path) -> None:
    for result in kept:
        if (result.device, result.software) != (platform.name, platform.software):
            raise ValueError(
                f"{path} was measured on {result.device} ({result.software}), and this is "
                f"{platform.name} ({platform.software}): name another --output"
            )


def _unfinished(jobs: Jobs, kept: Sequence[Result], backward: bool) -> Jobs:
    """A case that lacks any method runs again whole, so that all meet the same card."""
    which = "step" if backward else "forward"
    done = {(result.setting, result.method) for result in kept if result.milliseconds(which)}
    return {
        case: job
        for case, job in jobs.items()
        if any((Setting.of(case), name) not in done for name in job.methods)
    }


def _run(session: Session, jobs: Jobs, kept: Sequence[Result], output: Path) -> list[Result]:
    results = {(result.setting, result.method): result for result in kept}
    where = session.platform.name, session.platform.software
    session.compile({case: job.methods for case, job in jobs.items()}, note)
    with progress(len(jobs)) as start:
        for case, job in jobs.items():
            setting = Setting.of(case)
            label = job.name or f"{setting}, {setting.heads_label}"
            start(label)
            for method, measured in session.measure(case, job.methods).items():
                results[setting, method] = Result(
                    method, setting, case.forward_operations, measured, *where, job.suite, job.name
                )
                if measured.status != rows.OK:
                    warn(f"{method} on {label}: {measured.status}: {measured.note}")
            rows.write_results(output, results.values())
    return list(results.values())
