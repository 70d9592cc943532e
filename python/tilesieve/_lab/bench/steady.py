"""Times a call under a steady load.

A card is held by its power limit, and its clock follows the last few tenths of a second. So a call
is repeated, with no other method in between, until the clock has settled to its own draw. The card
gets no pause between turns or cases, so that no turn starts on a rested one.
"""

from __future__ import annotations

import gc
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial

import torch

SETTLING_SECONDS = 0.3
TIMED_SECONDS = 0.2
# A model spends more time in its other layers than in so short an attention.
SHORT_MILLISECONDS = 2
_PRODUCT_SIDE = 8192
_CALLS_A_PRODUCT = 2
_SPANS_AHEAD = 2
_HEAD_START_CYCLES = 2_000_000
_PAIRS = 15

Call = Callable[[], object]


class Stamp:
    """A moment in the device's work. Taking one never waits."""

    def __init__(self, device: str) -> None:
        self._seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def milliseconds_since(self, earlier: Stamp) -> float:
        self.wait()
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event))
        return (self._seconds - earlier._seconds) * 1e3


def time_once(call: Call, device: str = "cuda") -> float:
    """The device's milliseconds for one call, which the host launches while a GPU sleeps."""
    if device == "cuda":
        torch.cuda._sleep(_HEAD_START_CYCLES)
    start = Stamp(device)
    call()
    return Stamp(device).milliseconds_since(start)


def time_added(call: Call, without: Call, device: str) -> float:
    """The milliseconds of a part of `call` that cannot be run alone."""
    return statistics.median(
        time_once(call, device) - time_once(without, device) for _ in range(_PAIRS)
    )


def is_short(call: Call, device: str) -> bool:
    return device == "cuda" and min(time_once(call) for _ in range(2)) < SHORT_MILLISECONDS


@cache
def matrix_product(device: str) -> Call:
    a, b, out = torch.randn(3, _PRODUCT_SIDE, _PRODUCT_SIDE, dtype=torch.bfloat16, device=device)
    return partial(torch.matmul, a, b.T, out=out)


class Ballast:
    """Matrix products in a thread of their own, for as long as nothing is timed."""

    def __init__(self, device: str) -> None:
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(device,), daemon=True)
        self._thread.start()

    def _run(self, device: str) -> None:
        product, previous = matrix_product(device), Stamp(device)
        while not self._ending.is_set():
            product()
            previous, awaited = Stamp(device), previous
            awaited.wait()
        previous.wait()

    def end(self) -> None:
        self._ending.set()
        self._thread.join()


def time_steadily(call: Call, device: str, between_products: bool) -> float:
    """The mean milliseconds of a call. The products' own time is left out."""
    product = matrix_product(device) if between_products else None
    calls_a_span = _CALLS_A_PRODUCT if product else 1
    running: deque[Stamp] = deque()

    def repeat_for(seconds: float) -> list[tuple[Stamp, Stamp]]:
        spans: list[tuple[Stamp, Stamp]] = []
        deadline = time.perf_counter() + seconds
        while not spans or time.perf_counter() < deadline:
            if product:
                product()
            start = Stamp(device)
            for _ in range(calls_a_span):
                call()
            spans.append((start, Stamp(device)))
            # The host keeps ahead, but only so far that its clock tells the device's time.
            running.append(spans[-1][1])
            if len(running) > _SPANS_AHEAD:
                running.popleft().wait()
        return spans

    repeat_for(0)  # loads kernels and allocates, which is no load
    gc.freeze()  # a collection of all that PyTorch holds would stall the host
    try:
        if device == "cuda":
            repeat_for(SETTLING_SECONDS)
        spans = repeat_for(TIMED_SECONDS)
    finally:
        gc.unfreeze()
    return sum(end.milliseconds_since(start) for start, end in spans) / len(spans) / calls_a_span
