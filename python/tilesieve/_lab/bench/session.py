"""A benchmark run: the peers compile in parallel, then the methods are timed one at a time.

A method that compiles stays in the worker that compiled it. So does another build of tilesieve,
which cannot share a process with this one.
"""

from __future__ import annotations

import os
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilesieve._lab.bench.entry import Entry, Platform
from tilesieve._lab.bench.methods import BASELINE, OURS, compiled_kernels
from tilesieve._lab.bench.results import FAILED, OK, SKIPPED, Measurement
from tilesieve._lab.bench.worker import Worker, WorkerFailed
from tilesieve._lab.machine import free_host_bytes, is_on_gpu, shortage
from tilesieve._lab.workloads.cases import Case

_MEASURE = "tilesieve._lab.bench.measure"
_CUDA_CONTEXT_BYTES = 1 << 30
_COMPILER_HOST_BYTES = 2 << 30
_TENSORS_IN_A_STEP = 3  # times a case's own: its inputs, their gradients and a workspace
_FAILURES_TO_GIVE_UP = 2


@dataclass(frozen=True)
class Options:
    backward: bool
    rounds: int
    timeout: float  # seconds for any one call of a worker
    baseline: Path | None = None


class Session(ExitStack):
    platform: Platform

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._main = self._new_worker()
        self._baseline = self._new_worker(options.baseline) if options.baseline else self._main
        self._ballast: Worker | None = None
        self._homes: dict[Entry, Worker] = {}
        self._checked: dict[Entry, Measurement] = {}
        self._first_turn = 0

    def _new_worker(self, build: Path | None = None) -> Worker:
        return self.enter_context(Worker(_MEASURE, self._options.timeout, build))

    def open(self, backend: str) -> None:
        if is_on_gpu(backend):
            self._ballast = self._new_worker()
        self.platform = self._main.call("find_platform", backend)
        try:
            its_backends = self._baseline.call("list_backends")
        except WorkerFailed as failure:
            raise ValueError(f"--baseline {self._options.baseline} fails: {failure}") from None
        if backend not in its_backends:
            raise ValueError(f"--baseline runs {', '.join(its_backends)}, and not {backend}")

    def _keep_card_busy(self, busy: bool) -> None:
        if self._ballast:
            with suppress(WorkerFailed):  # a worker that failed is stopped, and so is its load
                self._ballast.call("keep_card_busy", busy)

    def _entry(self, method: str, case: Case) -> Entry:
        return Entry(method, case, self.platform, self._options.backward)

    def _worker(self, entry: Entry) -> Worker:
        return self._baseline if entry.method == BASELINE else self._homes.get(entry, self._main)

    def _too_large(self, case: Case, methods: int) -> str | None:
        # Each method may have the inputs, and a copy in its own layout.
        copies = 2 * methods + (_TENSORS_IN_A_STEP if self._options.backward else 1)
        return shortage(case.tensor_bytes * copies, self.platform.free_bytes)

    def compile(self, jobs: Mapping[Case, Sequence[str]], report: Callable[[str], None]) -> None:
        """Compile and check every peer that compiles, in as many workers as the machine holds."""
        sharing: dict[Hashable, list[Entry]] = defaultdict(list)
        for case, methods in jobs.items():
            for method in () if self._too_large(case, len(methods)) else methods:
                if kernels := compiled_kernels(method, case):
                    sharing[kernels].append(self._entry(method, case))
        if not sharing:
            return
        largest = max(entry.case.tensor_bytes for group in sharing.values() for entry in group)
        count = min(
            len(sharing),
            len(os.sched_getaffinity(0)),
            self.platform.free_bytes // (_CUDA_CONTEXT_BYTES + _TENSORS_IN_A_STEP * largest),
            free_host_bytes() // _COMPILER_HOST_BYTES,
        )
        report(f"Compiling {len(sharing)} sets of the peers' kernels, {max(count, 1)} at a time")
        waiting = deque(sorted(sharing.values(), key=len, reverse=True))

        def work(worker: Worker) -> None:
            with suppress(IndexError):
                while True:
                    self._compile_group(worker, waiting.popleft())

        workers = [self._main, *(self._new_worker() for _ in range(count - 1))]
        with ThreadPoolExecutor(len(workers)) as threads:
            try:
                list(threads.map(work, workers))
            finally:
                waiting.clear()

    def _compile_group(self, worker: Worker, entries: Sequence[Entry]) -> None:
        """Each try at kernels that fail may take a whole compilation, so they get few."""
        failures: list[Measurement] = []
        for entry in entries:
            if len(failures) == _FAILURES_TO_GIVE_UP:
                note = f"not tried, after its kernels failed on other cases: {failures[-1].note}"
                self._checked[entry] = Measurement(FAILED, note=note)
                continue
            self._homes[entry] = worker
            checked = self._check(entry)
            _release(worker, after_compiling=True)
            if checked.status != SKIPPED:  # it may fit once the other workers are done
                self._checked[entry] = checked
            if checked.status == FAILED:
                failures.append(checked)

    def _check(self, entry: Entry) -> Measurement:
        try:
            checked: Measurement = self._worker(entry).call("check", entry)
        except WorkerFailed as failure:
            return Measurement(FAILED, note=str(failure))
        return checked

    def _check_all(self, entries: Mapping[str, Entry]) -> dict[str, Measurement]:
        """The baseline meanwhile, since a process's first calls take seconds."""

        def check(method: str) -> Measurement:
            return self._checked.get(entries[method]) or self._check(entries[method])

        with ThreadPoolExecutor(1) as thread:
            apart = {method: thread.submit(check, method) for method in entries.keys() & {BASELINE}}
            here = {method: check(method) for method in entries if method not in apart}
        return {method: here.get(method) or apart[method].result() for method in entries}

    def measure(self, case: Case, methods: Sequence[str]) -> dict[str, Measurement]:
        if reason := self._too_large(case, len(methods)):
            return dict.fromkeys(methods, Measurement(SKIPPED, note=reason))
        entries = {method: self._entry(method, case) for method in methods}
        self._keep_card_busy(True)
        measured = self._check_all(entries)

        def ask(method: str, function: str, *arguments: object) -> Any:
            """None from a method that has failed, now or before."""
            if measured[method].status != OK:
                return None
            try:
                return self._worker(entries[method]).call(function, entries[method], *arguments)
            except WorkerFailed as failure:
                measured[method] = Measurement(FAILED, note=str(failure))
                return None

        for method in methods:
            ask(method, "get_ready")
        self._keep_card_busy(False)
        passes = ("forward", "step") if self._options.backward else ("forward",)
        # One method decides for all, so that all carry the same load.
        short = {which: bool(ask(methods[0], "is_short", which)) for which in passes}
        times: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in methods}
        for _ in range(self._options.rounds):
            first = self._first_turn % len(methods)
            self._first_turn += 1
            for which in passes:
                for method in (*methods[first:], *methods[:first]):
                    times[method][which].append(ask(method, "take_turn", which, short[which]))
        if OURS in methods and measured[OURS].status == OK:
            measured[OURS] = self._with_planning(entries[OURS], measured[OURS])
        self._keep_card_busy(True)
        for worker in {self._worker(entry) for entry in entries.values()}:
            _release(worker)
        return {
            method: _with_times(checked, times[method]) if checked.status == OK else checked
            for method, checked in measured.items()
        }

    def _with_planning(self, entry: Entry, checked: Measurement) -> Measurement:
        if self.platform.device != "cuda" or entry.case.pattern.indices is None:
            return checked
        try:
            return replace(checked, plan_us=self._main.call("planning_microseconds", entry))
        except WorkerFailed as failure:
            return replace(checked, note=f"planning was not timed: {failure}")


def _release(worker: Worker, after_compiling: bool = False) -> None:
    if worker.is_running:
        with suppress(WorkerFailed):  # its end frees the memory too
            worker.call("release", after_compiling)


def _with_times(checked: Measurement, times: Mapping[str, list[float]]) -> Measurement:
    medians = {which: float(f"{statistics.median(own):.5g}") for which, own in times.items()}
    spreads = [(max(own) - min(own)) / medians[which] for which, own in times.items() if own[1:]]
    return replace(
        checked,
        forward_ms=medians["forward"],
        step_ms=medians.get("step"),
        spread=max(spreads, default=None),
    )
