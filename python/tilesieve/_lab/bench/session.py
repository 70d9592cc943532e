"""A benchmark run: compiles the peers in parallel, then measures case after case in a worker."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from tilesieve._lab.bench.results import FAILED, SKIPPED, Measurement, Result, Setting
from tilesieve._lab.bench.worker import Worker, WorkerFailed
from tilesieve._lab.machine import free_host_bytes, shortage
from tilesieve._lab.workloads import irregular
from tilesieve._lab.workloads.cases import Case

MEASURE = "tilesieve._lab.bench.measure"
_CUDA_CONTEXT_BYTES = 1 << 30
_COMPILER_HOST_BYTES = 2 << 30
_RULED_MASKS = ("full", "causal", "sliding_window", "global_sliding_window", "prefix_lm_causal")


@dataclass(frozen=True)
class Platform:
    backend: str
    device: str  # as PyTorch spells it
    name: str
    free_bytes: int
    software: str
    optional_peers: tuple[str, ...]  # those that are installed


@dataclass(frozen=True)
class Method:
    """How every case of a run is measured."""

    platform: Platform
    backward: bool
    rounds: int | None


def _flex_graph(case: Case) -> object:
    """Cases for which this is equal share one compiled FlexAttention graph."""
    pattern = case.pattern
    ruled = case.mask in _RULED_MASKS or case.mask in irregular.RULES
    form = case.mask if ruled else (pattern.causal, len(pattern.columns))
    return form, tuple(case.shapes.values()), case.dtype, case.sinks


def _bytes_needed(case: Case, contenders: int, backward: bool) -> int:
    # The inputs, each contender's copy in its own layout, and the results and workspace of one.
    return case.tensor_bytes * (contenders + (4 if backward else 2))


class Session:
    def __init__(self, worker: Worker, backend: str, backward: bool, rounds: int | None) -> None:
        self._worker = worker
        self.platform: Platform = worker.call("find_platform", backend)
        self._method = Method(self.platform, backward, rounds)

    def compile_flex(self, cases: Sequence[Case]) -> None:
        """Fill PyTorch's cache on disk, from which the measuring worker then loads each graph."""
        fitting = [case for case in cases if not self._too_large(case, 1)]
        graphs = list({_flex_graph(case): case for case in fitting}.values())
        if not graphs:
            return
        device_bytes = _CUDA_CONTEXT_BYTES + 3 * max(case.tensor_bytes for case in graphs)
        count = min(
            len(graphs),
            len(os.sched_getaffinity(0)),
            self.platform.free_bytes // device_bytes,
            free_host_bytes() // _COMPILER_HOST_BYTES,
        )

        def compile_some(worker: Worker) -> None:
            with suppress(IndexError):
                while case := graphs.pop():
                    with suppress(WorkerFailed):  # it fails again, and is reported, when measured
                        worker.call("run_once", case, "flex", self._method)

        with ThreadPoolExecutor(max(count, 1)) as threads, ExitStack() as cleanup:
            helpers = [cleanup.enter_context(Worker(MEASURE)) for _ in range(count - 1)]
            cleanup.callback(graphs.clear)
            list(threads.map(compile_some, [self._worker, *helpers]))

    def measure(self, case: Case, methods: Sequence[str]) -> list[Result]:
        if reason := self._too_large(case, len(methods)):
            measured = dict.fromkeys(methods, Measurement(SKIPPED, note=reason))
        else:
            measured = self._outliving_crashes(case, methods)
        where = self.platform.name, self.platform.software
        return [
            Result(name, Setting.of(case), case.forward_operations, measured[name], *where)
            for name in methods
        ]

    def _too_large(self, case: Case, contenders: int) -> str | None:
        needed = _bytes_needed(case, contenders, self._method.backward)
        return shortage(needed, self.platform.free_bytes)

    def _outliving_crashes(self, case: Case, methods: Sequence[str]) -> dict[str, Measurement]:
        def call(function: str, which: object) -> Any:
            return self._worker.call(function, case, which, self._method)

        with suppress(WorkerFailed):
            return dict(call("measure_case", methods))
        # A fault on the GPU spoils the whole process. Find whose it was, and go on without them.
        measured = {}
        for name in methods:
            try:
                call("run_once", name)
            except WorkerFailed as failure:
                measured[name] = Measurement(FAILED, note=str(failure))
        survivors = [name for name in methods if name not in measured]
        try:
            return measured | (call("measure_case", survivors) if survivors else {})
        except WorkerFailed as failure:
            return measured | dict.fromkeys(survivors, Measurement(FAILED, note=str(failure)))
