"""What every command prints: results to standard output, all else to standard error.

Text goes to Rich as `Text`, never as markup, so brackets in a user's names stay as typed.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

CHECK_FAILED = 1
BAD_INPUT = 2

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for programs.")]


def _write(text: str, style: str, *, stderr: bool) -> None:
    Console(stderr=stderr, soft_wrap=True).print(Text(text, style=style))


def say(text: str = "", style: str = "") -> None:
    """Print a line of the result."""
    _write(text, style, stderr=False)


def note(text: str) -> None:
    """Print a line that is no part of the result."""
    _write(text, "dim", stderr=True)


def warn(text: str) -> None:
    _write(f"warning: {text}", "yellow", stderr=True)


def report_error(text: str) -> None:
    _write(f"error: {text}", "red", stderr=True)


def _without_non_finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    return value


def print_json(value: object) -> None:
    """Print strict JSON, in which NaN and the infinities are null."""
    sys.stdout.write(json.dumps(_without_non_finite(value), indent=2) + "\n")


def significant(value: float | None) -> str:
    """Three digits or the whole part, without an exponent."""
    if not value:
        return "" if value is None else "0"
    return f"{value:.{max(2 - math.floor(math.log10(abs(value))), 0)}f}"


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, left: Collection[int] = (0,)
) -> None:
    """Print columns aligned to the right, except those in `left`. No cell is cut or wrapped."""
    lines = [list(headings), *(["" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(cell: str, column: int) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column in left else padding + cell

    for number, line in enumerate(lines):
        text = "  ".join(aligned(cell, column) for column, cell in enumerate(line))
        say(text.rstrip(), "" if number else "bold")


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yield a function to call as each of `total` steps starts: a bar, or a line a step in logs."""
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total)
    started = 0

    def start(description: str) -> None:
        nonlocal started
        bar.update(task, description=description, completed=started)
        started += 1
        if bar.disable:
            note(f"[{started}/{total}] {description}")

    with bar:
        yield start
