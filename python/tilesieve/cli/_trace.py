"""`tilesieve trace`"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab.files import require_writable
from tilesieve._lab.gemm.shapes import parse_sizes
from tilesieve._lab.traces import analysis, recording, saved, subjects
from tilesieve._lab.traces.trace import PRODUCT, WAIT, WORK, Trace
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case
from tilesieve.cli import _options as options
from tilesieve.cli._output import JsonFlag, note, print_json, print_table, say, significant, warn

_DEFAULT_WIDTH = 2048  # heads times head dim
_FAIR_COST = 0.05
_NEAR_THE_FLOOR = 0.8  # of a step, in the tensor cores' time
_SPENT_ON = {PRODUCT: "issuing and awaiting products", WORK: "their own work", WAIT: "other roles"}


def command(
    kernel: Annotated[
        str | None,
        typer.Argument(help=f"One of {', '.join(subjects.KERNELS)}.", show_default="forward"),
    ] = None,
    *,
    mask: Annotated[str | None, typer.Option(help="As for `run`.", show_default="causal")] = None,
    length: Annotated[str | None, typer.Option(help="Tokens.", show_default="8K")] = None,
    batch: options.Batch = None,
    heads: options.Heads = None,
    kv_heads: options.KvHeads = None,
    head_dim: Annotated[
        int | None, typer.Option(min=1, help="Channels of q and k.", show_default="128")
    ] = None,
    dv: options.ValueDim = None,
    shape: Annotated[
        str | None, typer.Option(help="M,N,K of fp8.", show_default="4096,4096,4096")
    ] = None,
    scaling: Annotated[
        str | None, typer.Option(help="tensor, row or block, for fp8.", show_default="row")
    ] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Fast accumulation, for fp8.")] = False,
    block: Annotated[
        int | None, typer.Option(min=0, max=2**31, help="The block to trace.", show_default="0")
    ] = None,
    load: Annotated[Path | None, typer.Option(help="Analyse a saved trace; needs no GPU.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the trace, for `--load`.")
    ] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a .json file for Perfetto.")] = None,
    timeline: Annotated[Path | None, typer.Option(help="Draw it to a .svg or .png file.")] = None,
    first_step: Annotated[
        int | None, typer.Option(min=0, help="Where the picture starts.", show_default="midway")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps the picture shows.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Record one block's timeline from clock stamps inside a kernel, and name its limiting stage.

    Attention is traced in bf16. Recording needs a Hopper GPU.
    """
    of_attention = {"mask": mask, "length": length, "batch": batch, "heads": heads}
    of_attention |= {"kv-heads": kv_heads, "head-dim": head_dim, "dv": dv}
    of_fp8 = {"shape": shape, "scaling": scaling, "fast": fast or None}
    _require_outputs({"load": load, "output": output, "perfetto": perfetto, "timeline": timeline})
    if load:
        if kernel:
            raise ValueError(f"--load reads a trace, so it cannot go with the kernel {kernel!r}")
        _refuse("--load", {**of_attention, **of_fp8, "block": block})
        trace = saved.read(load)
    elif kernel == "fp8":
        _refuse("fp8", of_attention)
        sizes = parse_sizes(shape or "4096,4096,4096")
        scaling = _one_of(scaling or "row", "--scaling", tuple(subjects.SCALINGS))
        trace = _record(partial(subjects.product, sizes, scaling, fast), block)
    else:
        kernel = _one_of(kernel or "forward", "the kernel", subjects.KERNELS)
        _refuse(kernel, of_fp8)
        tokens, head_dim = options.length(length or "8K"), head_dim or 128
        heads = heads or max(_DEFAULT_WIDTH // head_dim, kv_heads or 1)
        sizes_of_heads = heads, kv_heads or heads, head_dim, dv or head_dim
        name = masks.require_name(mask or "causal")
        case = Case(name, tokens, tokens, batch or 1, *sizes_of_heads)
        trace = _record(partial(subjects.attention, kernel, case), block)

    for path, write in ((output, saved.write), (perfetto, saved.write_for_perfetto)):
        if path:
            write(path, trace)
            note(f"Wrote {path}")
    (_print_json if as_json else _print_tables)(trace)
    _warn_of_limits(trace)
    if timeline:
        from tilesieve._lab.traces import picture  # Matplotlib is slow to import

        picture.save(timeline, trace, first_step, steps)
        note(f"Wrote {timeline}")


def _one_of(name: str, what: str, names: tuple[str, ...]) -> str:
    if name not in names:
        raise ValueError(f"{what} is {name!r}; expected one of {', '.join(names)}")
    return name


def _refuse(subject: str, others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{subject} cannot go with --{name}")


def _require_outputs(paths: Mapping[str, Path | None]) -> None:
    named: dict[Path, str] = {}
    for option, path in paths.items():
        if path is None:
            continue
        if (other := named.setdefault(path.resolve(), option)) != option:
            raise ValueError(f"--{other} and --{option} both name {path}")
        if option == "timeline":
            from tilesieve._lab.plots.figures import require_picture_path

            require_picture_path(path)
        elif option != "load":
            require_writable(path)


def _record(make: Callable[[], recording.Subject], block: int | None) -> Trace:
    recording.require_gpu()
    return recording.record(make(), block or 0)


def _warn_of_limits(trace: Trace) -> None:
    if trace.cost_of_stamps >= _FAIR_COST:
        warn("the stamps slow this call by 5% or more, so the timeline is only a rough guide")
    if any(lane.truncated for lane in trace.lanes):
        warn(f"the stamps ran out of room: the trace holds the first {trace.steps} steps")


def _print_json(trace: Trace) -> None:
    times = analysis.stage_times(trace)
    about = ("kernel", "problem", "device", "block", "seconds", "traced_seconds", "cost_of_stamps")
    print_json(
        {key: getattr(trace, key) for key in (*about, "steps", "cycles_a_step")}
        | {"product_cycles": trace.product_cycles, "tensor_cores_busy": trace.tensor_cores_busy}
        | {"waiting": analysis.waiting_shares(times), "limit": analysis.limit(times)._asdict()}
        | {"stages": [time._asdict() for time in times]}
    )


def _print_tables(trace: Trace) -> None:
    times = analysis.stage_times(trace)
    say(trace.title, "bold")
    say(
        f"{trace.device}: {significant(trace.seconds * 1e3)} ms a call, "
        f"{trace.cost_of_stamps:+.1%} with stamps"
    )
    say(f"Block {trace.block} took {trace.steps} steps of {trace.cycles_a_step:.0f} cycles.\n")
    rows = []
    for role, waiting in analysis.waiting_shares(times).items():
        heading = [role, f"{abs(1 - waiting):.0%}", f"{waiting:.0%}"]
        for time in (time for time in times if time.role == role):
            cycles = f"{time.share * trace.cycles_a_step:.0f}", time.median_cycles
            rows.append([*heading, time.stage, f"{time.share:.1%}", *cycles, time.longest_cycles])
            heading = [""] * len(heading)
    headings = ["role", "busy", "waiting", "stage", "share", "cycles a step", "median", "longest"]
    print_table(headings, rows, left=(0, 3))
    limit = analysis.limit(times)
    spent = ", ".join(f"{limit.shares[kind]:.0%} to {what}" for kind, what in _SPENT_ON.items())
    say(f"\nThe math warps' time goes {spent}.")
    busy = trace.tensor_cores_busy or 0
    if busy:
        say(
            f"The tensor cores are {busy:.0%} busy: a step's products take them "
            f"{trace.tensor_core_cycles} cycles."
        )
    verdict = f"The limiting stage is {limit.stage}."
    if busy >= _NEAR_THE_FLOOR:
        verdict = f"The tensor cores are the limit. Work on {limit.stage} could save at most "
        verdict += f"{max(1 - busy, 0):.0%}."
    say(verdict, "bold")
