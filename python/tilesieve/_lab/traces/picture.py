"""A few steps of a trace, drawn."""

from __future__ import annotations

from pathlib import Path

from tilesieve._lab.plots import figures, timeline
from tilesieve._lab.traces.trace import MATH, WAIT, Trace

_WAITING = "waiting for what is named"


def _window(trace: Trace, first_step: int | None, steps: int) -> tuple[int, int, int]:
    """The first step shown, and the cycles between which the picture lies."""
    if first_step is None:
        first_step = max(trace.steps - steps, 0) // 2
    if first_step >= trace.steps:
        raise ValueError(f"--first-step is {first_step}; the trace has 0 to {trace.steps - 1}")
    starts = trace.math_lanes[0].step_starts()
    bounds = [0, *starts[1:], max(lane.spans[-1].end for lane in trace.lanes)]
    return first_step, bounds[first_step], bounds[min(first_step + steps, len(starts))]


def save(path: Path, trace: Trace, first_step: int | None, steps: int) -> None:
    first_step, start, end = _window(trace, first_step, steps)
    kinds = {
        stage: _WAITING if kind == WAIT else figures.drawable(stage)
        for stage, kind in trace.kinds.items()
    }
    lanes = {
        figures.drawable(trace.name_of(lane)): [
            timeline.Span(
                kinds[span.stage],
                figures.drawable(span.stage.removeprefix("wait for ")),
                max(span.start, start) - start,
                min(span.end, end) - start,
            )
            for span in lane.spans
            if span.end >= start and span.start <= end
        ]
        for lane in sorted(trace.lanes, key=lambda lane: lane.role != MATH)
    }
    shown = {span.kind for spans in lanes.values() for span in spans} - {_WAITING}
    busy = [kind for kind in kinds.values() if kind in shown]
    title = figures.drawable(trace.title)
    unit = f"cycles from step {first_step} of block {trace.block}, {figures.drawable(trace.device)}"
    figures.save(lambda: timeline.draw(lanes, busy, title, unit, idle=_WAITING), [path])
