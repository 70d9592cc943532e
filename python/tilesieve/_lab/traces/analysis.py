"""Where a trace's time goes."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from tilesieve._lab.traces.trace import KINDS, MATH, PRODUCT, WAIT, Trace

_TURN = "wait for turn"


class StageTime(NamedTuple):
    role: str
    stage: str
    kind: str
    share: float  # of the role's time
    median_cycles: int  # of one span
    longest_cycles: int


class Limit(NamedTuple):
    stage: str
    kind: str
    shares: dict[str, float]  # of the math warps' time, by kind


def stage_times(trace: Trace) -> list[StageTime]:
    """The math warps first, and each role's longest stage first."""
    times = []
    for role in dict.fromkeys([MATH, *(lane.role for lane in trace.lanes)]):
        lanes = [lane for lane in trace.lanes if lane.role == role]
        total = max(sum(lane.cycles for lane in lanes), 1)
        by_stage = defaultdict(list)
        for span in (span for lane in lanes for span in lane.spans):
            by_stage[span.stage].append(span.cycles)
        for stage, cycles in sorted(by_stage.items(), key=lambda item: -sum(item[1])):
            cycles.sort()
            share, middle = sum(cycles) / total, cycles[len(cycles) // 2]
            times.append(StageTime(role, stage, trace.kinds[stage], share, middle, cycles[-1]))
    return times


def waiting_shares(times: list[StageTime]) -> dict[str, float]:
    shares = dict.fromkeys((time.role for time in times), 0.0)
    for time in times:
        shares[time.role] += time.share * (time.kind == WAIT)
    return shares


def limit(times: list[StageTime]) -> Limit:
    """The math warps' longest stage, of the kind that takes most of their time.

    The other roles matter only where they make the math warps wait. A wait for a turn is a wait
    for the tensor cores, so it counts with the products.
    """
    math = [time for time in times if time.role == MATH]
    kinds = {time.stage: PRODUCT if time.stage == _TURN else time.kind for time in math}
    shares = {kind: sum(t.share for t in math if kinds[t.stage] == kind) for kind in KINDS}
    kind = max(shares, key=shares.__getitem__)
    return Limit(next(time.stage for time in math if kinds[time.stage] == kind), kind, shares)
