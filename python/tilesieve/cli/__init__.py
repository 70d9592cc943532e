"""The `tilesieve` command.

The command NAME lives in `_NAME.py`, as `command`: a function, or a `typer.Typer` of subcommands.
Only the one that was asked for is imported, so that none pays for another's dependencies.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

import typer

from tilesieve.cli._output import BAD_INPUT, CHECK_FAILED, report_error

__all__ = ["main"]

_COMMANDS: dict[str, str] = {
    "run": "Run attention, check it against the reference, and time it.",
    "bench": "Time tilesieve beside its peers, and write CSV.",
    "tune": "Find the fastest kernel for each FP8 product, and cache it.",
    "plot": "Draw benchmark tables as radar charts.",
    "golden": "Record and check the bitwise ground truth of each back end.",
    "trace": "Record a kernel's timeline on the GPU, and name its limiting stage.",
    "schedule": "Predict the attention pipeline from the costs of its stages.",
    "check": "Find races and deadlocks in the kernels, on the simulator.",
    "banks": "Count shared-memory bank conflicts: simulated, measured, or from a log.",
    "info": "Show versions, devices, back ends and the tuning cache.",
}


def _root() -> None:
    """Masked attention and FP8 products for Hopper, and the tools to check and time them."""


def _not_imported() -> None:
    """Stands in the help text for a command that was not asked for."""


def _application(chosen: str | None) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, summary in _COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(_not_imported)
            continue
        command = importlib.import_module(f"{__name__}._{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name)(command)
    return app


def _describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"not enough memory. {error}".strip()
    return str(error)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0 fine, 1 a check failed, 2 bad input."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words == ["--version"]:
        words = ["info", "--version"]
    chosen = next((word for word in words if not word.startswith("-")), None)
    try:
        _application(chosen)(words, prog_name="tilesieve")
    except SystemExit as stop:
        return int(stop.code or 0)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        if os.environ.get("TILESIEVE_TRACEBACK"):
            raise
        report_error(_describe(error))
        return CHECK_FAILED if isinstance(error, RuntimeError) else BAD_INPUT
    return 0
