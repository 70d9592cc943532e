"""Times calls too short to launch one by one: a CUDA graph of them, on copies of their data."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import cycle, product
from typing import Any

import torch

from tilesieve._lab.bench.steady import SETTLING_SECONDS

ROTATED_BYTES = 350_000_000  # several times L2, so that each call reads from memory
_TURN_MICROSECONDS = 1000


def stopwatch(run: Callable[[int], Any], copies: int, device: str) -> Callable[[], float]:
    """Each call of the result takes a turn, and returns the microseconds of one call."""
    if device == "cpu":

        def on_cpu() -> float:
            started = time.perf_counter()
            run(0)
            return (time.perf_counter() - started) * 1e6

        return on_cpu

    calls = copies * math.ceil(6 / copies)
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which would collect garbage and empty the cache each time.
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            for call in range(calls):
                run(call % copies)
        finally:
            graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay(times: int) -> float:
        graph.replay()  # keeps the GPU busy while the rest is enqueued
        start.record()
        for _ in range(times):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (times * calls)

    return partial(replay, math.ceil(_TURN_MICROSECONDS / (replay(1) * calls)))


def settle(watches: Iterable[Callable[[], float]]) -> None:
    """Takes turns until the clock has followed their load: it must not change among the times."""
    turns = cycle(watches)
    started = time.perf_counter()
    while time.perf_counter() - started < SETTLING_SECONDS:
        next(turns)()


def medians_in_turns(watches: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each round starts one method further on, so that none is always the first."""
    names = list(watches)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number, turn in product(range(rounds), range(len(names))):
        name = names[(number + turn) % len(names)]
        times[name].append(watches[name]())
    return {name: statistics.median(own) for name, own in times.items()}


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
