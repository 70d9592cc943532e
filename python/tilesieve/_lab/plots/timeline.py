"""Spans of time in lanes, as text or as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MORE_COLOURS = ("#332288", "#999933", "#882255", "#44aa99", "#333333", "#8c564b")
_PALE = "#e4e4e4"


@dataclass(frozen=True)
class Span:
    kind: str
    label: str
    start: float
    end: float


Lanes = Mapping[str, Sequence[Span]]


def _end_of(lanes: Lanes) -> float:
    return max(span.end for spans in lanes.values() for span in spans) or 1


def as_text(lanes: Lanes, width: int) -> list[str]:
    """A span is its label, then dashes; idle time is dots."""
    scale = width / _end_of(lanes)
    lines = []
    for name, spans in lanes.items():
        cells = ["."] * width
        for span in spans:
            first, last = round(span.start * scale), round(span.end * scale)
            label = span.label if len(span.label) <= last - first else span.label[0]
            cells[first:last] = label.ljust(last - first, "-")[: last - first]
        lines.append(f"{name.ljust(max(map(len, lanes)))}  {''.join(cells)}")
    return lines


def draw(
    lanes: Lanes, kinds: Sequence[str], title: str, time_unit: str, idle: str | None = None
) -> Figure:
    """Spans of the kind `idle` are pale."""
    from matplotlib.patches import Patch

    from tilesieve._lab.plots.figures import COLOURS, GREY, Figure

    width, end = 11, _end_of(lanes)
    figure = Figure(figsize=(width, 1.4 + 0.45 * len(lanes)), layout="constrained")
    axes = figure.add_subplot()
    colours = dict(zip(kinds, cycle(COLOURS + _MORE_COLOURS)))
    if idle:
        colours[idle] = _PALE
    for row, spans in enumerate(lanes.values()):
        axes.broken_barh(
            [(span.start, span.end - span.start) for span in spans],
            (row - 0.38, 0.76),
            facecolors=[colours[span.kind] for span in spans],
            edgecolor="white",
            linewidth=0.5,
        )
        for span in spans:
            if (span.end - span.start) / end * width > 0.085 * len(span.label):
                middle = (span.start + span.end) / 2
                ink = GREY if span.kind == idle else "white"
                axes.text(middle, row, span.label, ha="center", va="center", color=ink, size=8)
    axes.set(xlim=(0, end), ylim=(len(lanes) - 0.5, -0.5), xlabel=time_unit)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set_title(title, loc="left", weight="bold")
    axes.spines[["top", "right", "left"]].set_visible(False)
    legend = [Patch(color=colour, label=kind) for kind, colour in colours.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure
