"""Our speed against each other method's, and against the best peer's in each row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from tilesieve._lab.bench.methods import BASELINE, OUR_METHODS, OURS, is_peer
from tilesieve._lab.bench.results import OK, PASSES, Measurement, Result, Setting
from tilesieve._lab.workloads import irregular, masks

BEST_PEER = "best peer"


@dataclass(frozen=True)
class Comparison:
    suite: str
    heads: str
    peer: str
    which: str
    rows: int
    geometric_mean: float
    worst: float
    worst_row: str
    method: str = OURS


def by_setting(results: Iterable[Result]) -> dict[Setting, dict[str, Result]]:
    grouped: dict[Setting, dict[str, Result]] = defaultdict(dict)
    for result in results:
        grouped[result.setting][result.method] = result
    return grouped


def fastest_peer(row: Iterable[Result], which: str) -> Result | None:
    timed = [result for result in row if is_peer(result.method) and result.milliseconds(which)]
    return max(timed, key=lambda result: result.tflops(which) or 0, default=None)


def best_peers(results: Iterable[Result]) -> list[Result]:
    """For each case, a row that has the fastest peer's speed in each pass."""
    best = []
    for row in by_setting(results).values():
        if forward := fastest_peer(row.values(), "forward"):
            step, step_ms = fastest_peer(row.values(), "step"), None
            if step and (speed := step.tflops("step")):
                # Not its own time: another benchmark's table may count the work in another way.
                step_ms = forward.flop("step") / speed / 1e9
            times = Measurement(OK, forward.measured.forward_ms, step_ms=step_ms)
            best.append(replace(forward, method=BEST_PEER, measured=times))
    return best


def group_of(result: Result) -> tuple[str, str]:
    """The suite and the heads under which a row is summed up."""
    if result.suite:
        return result.suite, ""
    mask = result.setting.mask
    kind = "dense" if mask in masks.DENSE else "irregular" if mask in irregular.RULES else "masked"
    return kind, result.setting.heads_label


def compare(results: Sequence[Result]) -> list[Comparison]:
    """Speed-ups over the rows that both methods finished."""
    if len({result.method for result in results if is_peer(result.method)}) > 1:
        results = [*results, *best_peers(results)]
    return [comparison for method in OUR_METHODS for comparison in _compare(results, method)]


def _compare(results: Sequence[Result], method: str) -> list[Comparison]:
    """Our plain call is compared with the baseline, and our other calls with it."""
    ours = {result.setting: result for result in results if result.method == method}
    relative = BASELINE if method == OURS else OURS
    ratios = defaultdict(list)
    for theirs in results:
        own = ours.get(theirs.setting)
        if own is None or not (is_peer(theirs.method) or theirs.method == relative):
            continue
        for which in PASSES:
            their_time, our_time = theirs.milliseconds(which), own.milliseconds(which)
            if their_time and our_time:
                key = *group_of(own), theirs.method, which
                ratios[key].append((their_time / our_time, own.label))
    groups = list(dict.fromkeys(key[:2] for key in ratios))
    return [
        Comparison(*key, len(rows), geometric_mean(ratio for ratio, _ in rows), *min(rows), method)
        for key, rows in sorted(ratios.items(), key=lambda item: groups.index(item[0][:2]))
    ]
