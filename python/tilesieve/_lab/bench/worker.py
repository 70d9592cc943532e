"""A process that runs functions for us, and whose crash we outlive."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class WorkerFailed(RuntimeError):
    """The process died, or a function raised. Either way the next call gets a fresh process."""


def describe_error(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"[:300]


def _serve(connection: Connection, module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    os.dup2(sys.stderr.fileno(), 1)  # what libraries print is no part of the result
    # Compilation is already spread over workers; each would start a pool of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with suppress(Exception):  # the first call reports it
        importlib.import_module(module)
    try:
        while True:
            function, arguments = connection.recv()
            try:
                reply = True, getattr(importlib.import_module(module), function)(*arguments)
            except Exception as error:
                if os.environ.get("TILESIEVE_TRACEBACK"):
                    sys.excepthook(type(error), error, error.__traceback__)
                reply = False, describe_error(error)
            connection.send(reply)
    except (EOFError, ConnectionError):
        return


class Worker:
    """Calls the functions of `module`, which it starts to import on entry."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Worker:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: str, *arguments: object) -> Any:
        process, connection = self._running or self._start()
        try:
            connection.send((function, arguments))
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
        process = context.Process(target=_serve, args=(theirs, self._module))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running
