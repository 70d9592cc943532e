"""Runs a call with and without stamps, and turns the stamps into a trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from tilesieve import _devices, _native
from tilesieve._lab import machine
from tilesieve._lab.traces import tensor_cores
from tilesieve._lab.traces.trace import Lane, Span, Trace

BACKEND = "sm90"

_CLOCK_PERIOD = 1 << 24
_WARPS_IN_GROUP = 4
_ROUNDS = 9
_SECONDS_A_ROUND = 0.005
_MOST_CALLS_A_ROUND = 200


class Subject(NamedTuple):
    kernel: str
    problem: str
    call: Callable[[], object]


class WarpStamps(NamedTuple):
    role: str
    words: bytes  # each the clock's low 24 bits, above the number of the stage that starts
    truncated: bool


def _speaks_for_itself(warps: Sequence[WarpStamps], index: int) -> bool:
    """The warps of a warpgroup with one role move together, so the first stands for all."""
    first = index - index % _WARPS_IN_GROUP
    group = warps[first : first + _WARPS_IN_GROUP]
    return index == first or any(warp.role != warps[index].role for warp in group)


def lanes_of(warps: Sequence[WarpStamps], stage_names: Sequence[str]) -> list[Lane]:
    stamps = {
        index: np.frombuffer(warp.words, np.uint32).astype(np.int64)
        for index, warp in enumerate(warps)
        if len(warp.words) > 4 and _speaks_for_itself(warps, index)
    }
    if not stamps:
        return []
    # The clock wraps, but every warp starts within half a period of any other.
    origin = (next(iter(stamps.values()))[0] >> 8) - _CLOCK_PERIOD // 2
    times = {
        index: np.cumsum(np.diff(words >> 8, prepend=origin) % _CLOCK_PERIOD)
        for index, words in stamps.items()
    }
    first = min(each[0] for each in times.values())
    lanes = []
    for index, words in stamps.items():
        ends = pairwise((times[index] - first).tolist())
        spans = [Span(stage_names[s], *end) for s, end in zip(words % 256, ends, strict=False)]
        lanes.append(Lane(warps[index].role, index, spans, warps[index].truncated))
    return lanes


def require_gpu() -> None:
    if BACKEND not in _native.backends():
        raise ValueError(
            "recording a trace needs a Hopper GPU, and this machine runs only "
            f"{', '.join(_native.backends())}. `--load FILE` analyses a saved trace."
        )
    _native.library_path("tilesieve_trace")


def _with_stamps(work: Callable[[], object], block: int, calls: int = 1) -> list[WarpStamps]:
    def without_result() -> None:
        work()

    device = _devices.parse_device(machine.device_of(BACKEND)).native()
    rows = _native.library().trace_record(device, block, calls, without_result)
    return [WarpStamps(str(role), bytes(words), bool(full)) for role, words, full in rows]


def _time_both_ways(call: Callable[[], object]) -> tuple[float, float, int]:
    """Seconds without and with stamps, and the calls in a round. The two take turns."""
    device = machine.device_of(BACKEND)

    def seconds(calls: int) -> float:
        call()  # so that the GPU is busy when the timer starts
        return _devices.gpu_seconds(device, lambda: [call() for _ in range(calls)]) / calls

    calls = min(math.ceil(_SECONDS_A_ROUND / seconds(1)), _MOST_CALLS_A_ROUND)
    plain: list[float] = []
    traced: list[float] = []
    for _ in range(_ROUNDS):
        _with_stamps(lambda: traced.append(seconds(calls)), 0)
        plain.append(seconds(calls))
    # The GPU's clock drifts as it warms, so each round is compared with its neighbour.
    ratio = median(a / b for a, b in zip(traced, plain, strict=True))
    return median(plain), median(plain) * ratio, calls


def record(subject: Subject, block: int) -> Trace:
    seconds, traced_seconds, calls = _time_both_ways(subject.call)
    kinds = {str(name): str(kind) for name, kind in _native.library().trace_stages()}
    lanes = lanes_of(_with_stamps(subject.call, block, calls), list(kinds))
    if not lanes:
        raise ValueError(f"--block is {block}, but this call has no such block, or it has no work")
    seen = {span.stage for lane in lanes for span in lane.spans}
    kinds = {stage: kind for stage, kind in kinds.items() if stage in seen}
    device = machine.device_name(BACKEND)
    about = subject.kernel, subject.problem, device, block, seconds, traced_seconds
    return tensor_cores.counted(Trace(*about, kinds, lanes))
