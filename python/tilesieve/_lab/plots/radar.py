"""A grid of radar charts: a row for each pass and a column for each suite or length."""

from __future__ import annotations

import textwrap
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from tilesieve._lab.plots.figures import COLOURS, GREY, Figure, drawable
from tilesieve._lab.plots.speeds import Chart, Column
from tilesieve._lab.workloads.cases import length_label

# Inches.
_CELL_WIDTH, _CELL_HEIGHT, _DIAMETER, _HEADER, _NARROWEST = 5.2, 4.7, 3.0, 0.95, 8.0
_LABEL_GAP_POINTS = 6


def title_of(chart: Chart) -> str:
    which = chart.passes[-1]
    gains = [gain for column in chart.columns for gain in chart.gains(column, which)]
    if not gains:
        return chart.methods[0]
    span = f"{min(gains):+.1%} to {max(gains):+.1%}"
    return f"{chart.methods[0]} over {chart.methods[-1]}: {which} gain {span}"


def _label_spoke(axes: Any, angle: float, mask: str, gain: float | None) -> None:
    """Outside the rim, and aligned so that the text grows away from it."""
    right, up = np.sin(angle), np.cos(angle)
    letters = 14 if abs(up) > 0.8 else 17  # neighbours lie beside it at the poles, else above
    lines = textwrap.wrap(drawable(mask).replace("_", " "), letters, max_lines=3, placeholder="...")
    line_height = 10.5
    height = line_height * (len(lines) + (gain is not None))
    top = up * (_LABEL_GAP_POINTS + height / 2) + height / 2
    side = "center" if abs(right) < 0.1 else "left" if right > 0 else "right"
    styled: list[tuple[str, dict[str, str]]] = [(line, {}) for line in lines]
    if gain is not None:
        colour = COLOURS[0] if gain >= 0 else COLOURS[4]
        styled.append((f"{gain:+.0%}", {"color": colour, "weight": "bold"}))
    for number, (line, style) in enumerate(styled):
        axes.annotate(
            line,
            (angle, axes.get_rmax()),
            xytext=(right * _LABEL_GAP_POINTS, top - (number + 0.5) * line_height),
            textcoords="offset points",
            ha=side,
            va="center",
            fontsize=8.5,
            annotation_clip=False,
            **style,
        )


def _draw_radar(axes: Any, chart: Chart, column: Column, which: str, rings: list[float]) -> None:
    angles = np.linspace(0, 2 * np.pi, len(column.spokes), endpoint=False)
    axes.set_theta_zero_location("N")
    axes.set_theta_direction(-1)
    for number, (method, colour) in enumerate(zip(chart.methods, cycle(COLOURS), strict=False)):
        is_baseline = number > 0 and method == chart.methods[-1]
        speeds = column.tflops[which][method]
        outline = [*angles, 2 * np.pi], [*speeds, speeds[0]]
        style = {"color": GREY if is_baseline else colour, "zorder": 3 + (number == 0)}
        axes.plot(*outline, "--" if is_baseline else "-", marker="o", ms=3, lw=1.5, **style)
        axes.fill(*outline, alpha=0.1, lw=0, **style)
    axes.set_xticks(angles, [])
    axes.set_ylim(0, rings[-1])
    axes.set_yticks(rings[:-1], [f"{ring:g}" for ring in rings[:-1]], fontsize=7, color=GREY)
    axes.set_rlabel_position(180 / len(angles))
    axes.grid(color="#dddddd")
    axes.spines["polar"].set_color("#bbbbbb")
    gains = chart.gains(column, which)
    for spoke, mask in enumerate(column.spokes):
        _label_spoke(axes, angles[spoke], mask, gains[spoke] if gains else None)


def draw(chart: Chart) -> Figure:
    width = max(_CELL_WIDTH * len(chart.columns), _NARROWEST)
    height = _HEADER + _CELL_HEIGHT * len(chart.passes)
    figure = Figure(figsize=(width, height))

    def write(x: float, from_top: float, text: str, **style: Any) -> None:
        figure.text(x, 1 - from_top / height, drawable(text), ha="center", va="center", **style)

    # One scale for all charts, so that their sizes can be compared.
    fastest = max(
        max(speeds)
        for column in chart.columns
        for which in chart.passes
        for speeds in column.tflops[which].values()
    )
    rings = [float(ring) for ring in MaxNLocator(5).tick_values(0, fastest * 1.02)[1:]]
    shapes = list(dict.fromkeys(column.heads for column in chart.columns if not column.suite))
    has_suites = any(column.suite for column in chart.columns)
    for row, which in enumerate(chart.passes):
        for place, column in enumerate(chart.columns):
            centre, top = (place + 0.5) / len(chart.columns), _HEADER + row * _CELL_HEIGHT
            left, bottom = centre - _DIAMETER / 2 / width, 1 - (top + 1 + _DIAMETER) / height
            box = (left, bottom, _DIAMETER / width, _DIAMETER / height)
            _draw_radar(figure.add_axes(box, projection="polar"), chart, column, which, rings)
            heading = f"{which.capitalize()}, {length_label(column.length)} tokens"
            heading += f", {column.heads}" * (len(shapes) > 1 or has_suites)
            if column.suite:
                heading = f"{which.capitalize()}, {column.suite}, {column.heads}"
            write(centre, top + 0.25, heading, size=11, weight="bold")

    title = title_of(chart)
    write(0.5, 0.25, title, size=min(14, 105 * width / len(drawable(title))), weight="bold")
    facts = [
        "TFLOP/s",
        *(f"heads {shape}" for shape in shapes if len(shapes) == 1 and not has_suites),
    ]
    facts += [*chart.devices, f"timed {' or '.join(chart.timings)}"]
    write(0.5, 0.52, "; ".join(facts), color=GREY)
    figure.legend(
        figure.axes[0].lines,
        [drawable(method) for method in chart.methods],
        loc="center",
        bbox_to_anchor=(0.5, 1 - 0.8 / height),
        ncols=min(len(chart.methods), 4),
        frameon=False,
    )
    return figure
