"""What `check` and `banks` share when they are given a CUDA file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tilesieve._lab.cuda.program import SUFFIXES, Run
from tilesieve.cli._output import note

_SHOWN_LINES = 20

IncludeOption = Annotated[
    list[Path] | None, typer.Option("-I", metavar="DIR", help="With a file: a folder of headers.")
]
DefineOption = Annotated[
    list[str] | None, typer.Option("-D", metavar="NAME[=VALUE]", help="With a file: a macro.")
]


class Request(NamedTuple):
    path: Path
    arguments: list[str]  # for its `main`
    options: list[str]  # for the preprocessor


def requested(
    words: Sequence[str], includes: Sequence[Path] | None, defines: Sequence[str] | None
) -> Request | None:
    """None if the words name the library's own kernels."""
    options = [f"-I{folder}" for folder in includes or []] + [f"-D{d}" for d in defines or []]
    files = [word for word in words if word.lower().endswith(SUFFIXES)]
    if not files:
        if options:
            raise ValueError("-I and -D go with a file, such as kernel.cu")
        return None
    if files != [words[0]]:
        raise ValueError(f"give one file, and then its arguments; got {', '.join(words)}")
    return Request(Path(words[0]), list(words[1:]), options)


def show_output(run: Run) -> None:
    """The end of what the program printed."""
    lines = run.output.splitlines()
    if len(lines) > _SHOWN_LINES:
        lines = [f"({len(lines) - _SHOWN_LINES} earlier lines)", *lines[-_SHOWN_LINES:]]
    for line in lines:
        note(f"| {line}")
