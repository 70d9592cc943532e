"""A process that runs functions for us, and whose crash we outlive."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import sys
from importlib.machinery import PathFinder
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any


class WorkerFailed(RuntimeError):
    """The process died or hung, or a function raised. The next call gets a fresh process."""


def describe_error(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"[:300]


def _switch_to(build: Path) -> None:
    """Make `tilesieve` the package in that folder, but for its lab, which stays ours."""
    for name in list(sys.modules):
        if name.split(".")[0] == "tilesieve" and not name.startswith("tilesieve._lab"):
            del sys.modules[name]
    os.environ.pop("TILESIEVE_LIBRARY_DIR", None)
    sys.path.insert(0, str(build))
    sys.meta_path.insert(0, PathFinder)  # ahead of an editable install's own finder
    vars(importlib.import_module("tilesieve"))["_lab"] = sys.modules["tilesieve._lab"]


def _serve(connection: Connection, module: str, build: Path | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    os.dup2(sys.stderr.fileno(), 1)  # what libraries print is no part of the result
    # Compilation is already spread over workers; each would start a pool of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        if build:
            _switch_to(build)
        functions = vars(importlib.import_module(module))
    except Exception as error:
        connection.recv()
        connection.send((False, describe_error(error)))
        return
    try:
        while True:
            function, arguments = connection.recv()
            try:
                reply = True, functions[function](*arguments)
            except Exception as error:
                if os.environ.get("TILESIEVE_TRACEBACK"):
                    sys.excepthook(type(error), error, error.__traceback__)
                reply = False, describe_error(error)
            connection.send(reply)
    except (EOFError, ConnectionError):
        return


class Worker:
    """Calls the functions of `module`, for which `tilesieve` is the one in `build`, if given."""

    def __init__(self, module: str, timeout: float, build: Path | None = None) -> None:
        self._module, self._timeout, self._build = module, timeout, build
        self._running: tuple[BaseProcess, Connection] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def __enter__(self) -> Worker:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: str, *arguments: object) -> Any:
        process, connection = self._running or self._start()
        try:
            connection.send((function, arguments))
            succeeded, value = False, f"no answer in {self._timeout:g} seconds"
            if connection.poll(self._timeout):
                succeeded, value = connection.recv()
        except (EOFError, OSError):
            process.join()
            status = process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            succeeded, value = False, f"the process died ({cause})"
        if not succeeded:
            self.stop()
            raise WorkerFailed(value)
        return value

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._module, self._build))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running
