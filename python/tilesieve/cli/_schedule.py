"""`tilesieve schedule`"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab import schedule as model
from tilesieve._lab.plots import timeline
from tilesieve._lab.traces import costs, saved
from tilesieve._lab.traces.trace import Trace
from tilesieve.cli._output import JsonFlag, note, print_json, print_table, say, significant, warn

_STAGE_NAMES = {"qk": "QK", "softmax": "softmax", "pv": "PV", "rescale": "rescale"}
_TEXT_WIDTH = 80
_MOST_TILES_SHOWN = 12
_WINDOW_TILES = 8  # over all warpgroups
_LARGEST_COST = 1e12


def command(
    qk: Annotated[
        float | None, typer.Option(help="The cost of a tile's QK product, in any unit.")
    ] = None,
    softmax: Annotated[float | None, typer.Option(help="The cost of its softmax.")] = None,
    pv: Annotated[float | None, typer.Option(help="The cost of its PV product.")] = None,
    rescale: Annotated[
        float | None, typer.Option(help="The cost of rescaling the running sum.")
    ] = None,
    tiles: Annotated[
        int | None,
        typer.Option(
            min=1, max=model.MAX_TILES, help="Key tiles of a warpgroup.", show_default="8"
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(
            min=0, max=model.MAX_DEPTH, help="How far QK runs ahead of PV; by default the best."
        ),
    ] = None,
    warpgroups: Annotated[
        int | None, typer.Option(min=1, max=4, help="How many share the units.", show_default="1")
    ] = None,
    latency: Annotated[
        float | None,
        typer.Option(help="The delay of a result between the units.", show_default="0"),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(help="Take all of the above from a file of `trace -o`; options override it."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Draw it to a .svg or .png file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict how QK, softmax, PV and rescale overlap on the matrix and vector units."""
    measured = saved.read(trace) if trace else None
    basis = costs.pipeline_of(measured) if measured else model.Pipeline({}, tiles=8, depth=0)
    typed = {"qk": qk, "softmax": softmax, "pv": pv, "rescale": rescale}
    pipeline = replace(
        basis,
        costs={**basis.costs, **{name: cost for name, cost in typed.items() if cost is not None}},
        tiles=tiles or basis.tiles,
        depth=basis.depth if depth is None else depth,
        warpgroups=warpgroups or basis.warpgroups,
        latency=basis.latency if latency is None else latency,
    )
    _require_costs(pipeline)
    if measured:
        _warn_below_the_floor(pipeline, basis, measured)

    schedules = model.by_depth(pipeline)
    best = model.best_depth(schedules)
    chosen = schedules[best if depth is None and not measured else pipeline.depth]
    if output:
        _draw(chosen, output)
    if as_json:
        print_json(
            {
                **_figures(chosen),
                **(_measured_figures(measured) if measured else {}),
                "best_depth": best,
                "depths": [_figures(schedule) for schedule in schedules],
                "slots": [asdict(slot) for slot in chosen.slots],
            }
        )
        return
    say(_title(chosen), "bold")
    for line in timeline.as_text(_lanes(chosen), _TEXT_WIDTH):
        say(line)
    say()
    _print_depths(schedules[: max(best, chosen.pipeline.depth) + 2])
    say(f"The best depth is {best}.")
    if measured:
        _print_comparison(chosen, measured)


def _require_costs(pipeline: model.Pipeline) -> None:
    if missing := [f"--{name}" for name in _STAGE_NAMES if name not in pipeline.costs]:
        raise ValueError(f"missing {', '.join(missing)}: give all four costs, or --trace")
    for name, cost in {**pipeline.costs, "latency": pipeline.latency}.items():
        if not 0 <= cost <= _LARGEST_COST:
            raise ValueError(f"--{name} is {cost}; expected a number from 0 to {_LARGEST_COST:g}")
    if not any(pipeline.costs[name] for name in ("qk", "softmax", "pv")):
        raise ValueError("--qk, --softmax and --pv are all 0; at least one must take time")


def _warn_below_the_floor(pipeline: model.Pipeline, basis: model.Pipeline, measured: Trace) -> None:
    if not measured.product_cycles:
        warn(
            "the trace does not tell its tile, so the products' costs are too low: give --qk, --pv"
        )
        return
    for name in ("qk", "pv"):
        if pipeline.costs[name] < basis.costs[name]:
            warn(f"--{name} is under the {basis.costs[name]} cycles that the tensor cores need")


def _measured_figures(measured: Trace) -> dict[str, float | None]:
    floor = measured.tensor_core_cycles or None
    return {"measured_per_tile": measured.cycles_a_step, "tensor_core_cycles": floor}


def _print_comparison(schedule: model.Schedule, measured: Trace) -> None:
    pipeline = schedule.pipeline
    named = {**pipeline.costs, "latency": pipeline.latency}
    say("\nCosts in cycles: " + ", ".join(f"{name} {cost:g}" for name, cost in named.items()))
    predicted = schedule.total / pipeline.tiles
    say(
        f"Predicted {predicted:.0f} cycles a tile; the trace took {measured.cycles_a_step:.0f} "
        f"({predicted / measured.cycles_a_step - 1:+.1%})."
    )
    if measured.product_cycles:
        say(f"Its products alone take the tensor cores {measured.tensor_core_cycles}.")


def _figures(schedule: model.Schedule) -> dict[str, float]:
    return {
        "depth": schedule.pipeline.depth,
        "total": schedule.total,
        "per_tile": schedule.total / schedule.pipeline.tiles,
        **{f"{unit}_busy": schedule.utilisation(unit) for unit in model.UNITS},
        "score_buffers": schedule.buffers("qk", "softmax"),
        "probability_buffers": schedule.buffers("softmax", "pv"),
    }


def _print_depths(schedules: list[model.Schedule]) -> None:
    def cell(name: str, value: float) -> str:
        if name.endswith("busy"):
            return f"{value:.0%}"
        return str(value) if isinstance(value, int) else significant(value)

    rows = [_figures(schedule) for schedule in schedules]
    headings = [name.replace("_", " ") for name in rows[0]]
    print_table(headings, ([cell(*item) for item in row.items()] for row in rows), left=())


def _title(schedule: model.Schedule) -> str:
    pipeline = schedule.pipeline
    title = f"{pipeline.tiles} tiles at depth {pipeline.depth} take {significant(schedule.total)}"
    start, end = _window(schedule)
    return f"{title}; shown from {significant(start)} to {significant(end)}" if start else title


def _window(schedule: model.Schedule) -> tuple[float, float]:
    """All of a short schedule, and a few tiles from the middle of a long one."""
    pipeline = schedule.pipeline
    if pipeline.tiles <= _MOST_TILES_SHOWN:
        return 0, schedule.total
    length = schedule.total / pipeline.tiles * _WINDOW_TILES / pipeline.warpgroups
    middle = (schedule.total - length) / 2
    start = max(slot.start for slot in schedule.slots if slot.start <= middle)
    return start, start + length


def _lanes(schedule: model.Schedule) -> timeline.Lanes:
    def lane(unit: str, warpgroup: int) -> str:
        return f"{unit}, group {warpgroup}" if schedule.pipeline.warpgroups > 1 else unit

    warpgroups = range(schedule.pipeline.warpgroups)
    lanes: dict[str, list[timeline.Span]] = {
        lane(unit, warpgroup): [] for unit in model.UNITS for warpgroup in warpgroups
    }
    start, end = _window(schedule)
    for slot in schedule.slots:
        if slot.end < start or slot.start > end:
            continue
        label = f"{slot.stage[0].upper()}{slot.tile}"
        times = max(slot.start, start) - start, min(slot.end, end) - start
        span = timeline.Span(_STAGE_NAMES[slot.stage], label, *times)
        lanes[lane(model.UNIT_OF[slot.stage], slot.warpgroup)].append(span)
    return lanes


def _draw(schedule: model.Schedule, path: Path) -> None:
    from tilesieve._lab.plots import figures  # Matplotlib is slow to import

    figures.require_picture_path(path)
    kinds, unit = list(_STAGE_NAMES.values()), "time, in the unit of the costs"
    figures.save(lambda: timeline.draw(_lanes(schedule), kinds, _title(schedule), unit), [path])
    note(f"Wrote {path}")
