"""`tilesieve plot`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab.plots import figures, radar, speeds
from tilesieve.cli import _options as options
from tilesieve.cli._output import JsonFlag, note, print_json, say, warn


def command(
    files: Annotated[
        list[Path], typer.Argument(help="Tables of `tilesieve bench` or of FlashMask's benchmark.")
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", help="A .png or .svg file; by default radar.png."),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="Draw only these. Gains are those of the first.")
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            help="What gains are over: by default FlexAttention; best is each row's best peer."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw benchmark tables as radar charts: a row for each pass, a column for each length."""
    pictures = output or [Path("radar.png")]
    for picture in pictures:
        figures.require_picture_path(picture)
    chart = speeds.match_up(speeds.read_all(files), options.words(method), baseline)
    for reason in chart.dropped:
        warn(f"dropped {reason}")
    if len(chart.devices) > 1:
        warn(f"the rows come from different devices: {', '.join(chart.devices)}")
    if len(chart.timings) > 1:
        ways = (f"{', '.join(methods)} {way}" for way, methods in chart.timings.items())
        warn(f"the gains are not like for like, since the timing differs: {'; '.join(ways)}")
    figures.save(lambda: radar.draw(chart), pictures)
    if as_json:
        print_json({"title": radar.title_of(chart), **asdict(chart)})
    else:
        say(radar.title_of(chart))
    note(f"Wrote {', '.join(map(str, pictures))}")
