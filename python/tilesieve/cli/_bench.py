"""`tilesieve bench`"""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab import machine, precisions
from tilesieve._lab.bench import results as rows
from tilesieve._lab.bench.results import Result, Setting
from tilesieve._lab.bench.session import MEASURE, Platform, Session
from tilesieve._lab.bench.suites import (
    OPTIONAL_PEERS,
    OUR_METHODS,
    PEERS,
    SUITES,
    Choices,
    Suite,
    can_express,
    cases_of,
)
from tilesieve._lab.bench.summary import compare
from tilesieve._lab.bench.worker import Worker
from tilesieve._lab.files import read_text, require_writable
from tilesieve._lab.workloads import irregular
from tilesieve._lab.workloads.cases import Case, require_dtype
from tilesieve._lab.workloads.own_packings import read_packings
from tilesieve.cli import _options as options
from tilesieve.cli._bench_report import print_report
from tilesieve.cli._output import CHECK_FAILED, JsonFlag, note, print_json, progress, warn

_FP8_SUITES = ("gemm", "gated", "quantize")
_DECODE = "decode"
_ALL_SUITES = (*SUITES, _DECODE, *_FP8_SUITES)

Jobs = dict[Case, list[str]]  # the methods that run each case


def command(
    suite: Annotated[
        list[str] | None,
        typer.Option(help=f"Some of {', '.join(_ALL_SUITES)}. By default attention, or cpu."),
    ] = None,
    peers: Annotated[
        list[str] | None, typer.Option(help=f"Some of {', '.join(PEERS)}; or none.")
    ] = None,
    backend: options.Backend = "auto",
    precision: Annotated[
        list[str] | None,
        typer.Option(help="int8, int8_fp8 or both, beside native. They are forward only."),
    ] = None,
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
            help="Time the backward pass too; the default, unless in 8 bits.",
        ),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Timed turns of each method; by default 5 to 60.")
    ] = None,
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
    ours = [method for method, mode in OUR_METHODS.items() if mode in modes]
    if backward and len(modes) > 1:
        raise ValueError("the 8-bit modes of --precision are forward only; leave out --backward")
    backward = len(modes) == 1 if backward is None else backward
    output, kept = _open_output(output, resume, overwrite)
    if importlib.util.find_spec("torch") is None:
        raise ImportError("bench needs PyTorch (pip install torch); `tilesieve run` does not")
    if _DECODE in names:
        others = asdict(replace(choices, lengths=(), batch=None)).values()
        if len(set(names)) > 1 or any((*others, named_peers, resume, len(modes) > 1)):
            raise ValueError(
                "the suite decode runs apart from the others, and takes only --length, --batch, "
                "--backend, --rounds, --output, --overwrite and --json"
            )
        from tilesieve.cli import _bench_decode

        _bench_decode.run(choices, machine.require_backend(backend), rounds, output, as_json)
        return
    if set(names) & set(_FP8_SUITES):
        for_attention = (*asdict(choices).values(), named_peers, resume, not backward)
        if set(names) & set(SUITES) or any(for_attention):
            raise ValueError(
                f"the suites {', '.join(_FP8_SUITES)} run apart from the others, and take only "
                "--backend, --rounds, --output, --overwrite and --json"
            )
        from tilesieve.cli import _bench_gemm

        _bench_gemm.run(names, machine.require_backend(backend), rounds, output, as_json)
        return

    with Worker(MEASURE) as worker:
        backend = machine.require_backend(backend)
        names = names or ["attention" if machine.is_on_gpu(backend) else "cpu"]
        cases = {name: cases_of(SUITES[name], choices) for name in names}
        session = Session(worker, backend, backward, rounds)
        jobs: Jobs = {}
        for name, its_cases in cases.items():
            methods = [*ours, *_peers(named_peers, SUITES[name], session.platform)]
            for case in its_cases:
                jobs.setdefault(case, [method for method in methods if can_express(method, case)])
        _require_same_platform(kept, session.platform, output)
        results = _run(session, _unfinished(jobs, kept, backward), kept, output)

    if as_json:
        summary = [asdict(comparison) for comparison in compare(results)]
        print_json({"rows": [result.cells() for result in results], "summary": summary})
    else:
        print_report(results)
    note(f"The rows are in {output}")
    if any(r.method in ours and r.measured.status in (rows.WRONG, rows.FAILED) for r in results):
        raise typer.Exit(CHECK_FAILED)


def _among(option: str, values: list[str], accepted: Iterable[str]) -> list[str]:
    for value in values:
        if value not in accepted:
            raise ValueError(f"{option} is {value!r}; expected some of {', '.join(accepted)}")
    return values


def _peers(named: Sequence[str], suite: Suite, platform: Platform) -> list[str]:
    absent = OPTIONAL_PEERS.keys() - platform.optional_peers
    for name in absent.intersection(named):
        raise ValueError(f"--peers names {name}, but {OPTIONAL_PEERS[name]} is not installed")
    usual = suite.gpu_peers if platform.device == "cuda" else ["sdpa"]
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
    return path, rows.parse_results(read_text(path), path)


def _require_same_platform(kept: Sequence[Result], platform: Platform, path: Path) -> None:
    for result in kept:
        if (result.device, result.software) != (platform.name, platform.software):
            raise ValueError(
                f"{path} was measured on {result.device} ({result.software}), and this is "
                f"{platform.name} ({platform.software}): name another --output"
            )


def _unfinished(jobs: Jobs, kept: Sequence[Result], backward: bool) -> Jobs:
    """A case that lacks any method runs again whole, since its methods must take turns."""
    which = "total" if backward else "forward"
    done = {(result.setting, result.method) for result in kept if result.milliseconds(which)}
    return {
        case: methods
        for case, methods in jobs.items()
        if any((Setting.of(case), name) not in done for name in methods)
    }


def _run(session: Session, jobs: Jobs, kept: Sequence[Result], output: Path) -> list[Result]:
    results = {(result.setting, result.method): result for result in kept}
    for_flex = [case for case, methods in jobs.items() if "flex" in methods]
    with progress(len(jobs) + bool(for_flex)) as start:
        if for_flex:
            start("compiling FlexAttention")
            session.compile_flex(for_flex)
        for case, methods in jobs.items():
            setting = Setting.of(case)
            start(f"{setting}, {setting.heads_label}")
            for result in session.measure(case, methods):
                results[setting, result.method] = result
                if result.measured.status != rows.OK:
                    status = result.measured.status
                    warn(f"{result.method} on {setting}: {status}: {result.measured.note}")
            rows.write_results(output, results.values())
    return list(results.values())
