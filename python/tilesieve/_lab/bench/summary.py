"""Our speed against each peer's, over a suite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tilesieve._lab.bench.results import PASSES, Result
from tilesieve._lab.bench.suites import OUR_METHODS, OURS
from tilesieve._lab.workloads import irregular, masks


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


def compare(results: Sequence[Result]) -> list[Comparison]:
    """Speed-ups over the rows that both methods finished, the masked apart from the dense."""
    return [comparison for method in OUR_METHODS for comparison in _compare(results, method)]


def _compare(results: Sequence[Result], method: str) -> list[Comparison]:
    """An 8-bit mode has our native precision among its peers."""
    left_out = OUR_METHODS.keys() - {OURS} | {method}
    ours = {result.setting: result for result in results if result.method == method}
    ratios = defaultdict(list)
    for theirs in results:
        setting = theirs.setting
        if theirs.method in left_out or setting not in ours:
            continue
        suite = "dense" if setting.mask in masks.DENSE else "masked"
        if setting.mask in irregular.RULES:
            suite = "irregular"
        for which in PASSES:
            their_time, our_time = theirs.milliseconds(which), ours[setting].milliseconds(which)
            if their_time and our_time:
                key = suite, setting.heads_label, theirs.method, which
                ratios[key].append((their_time / our_time, str(setting)))
    return [
        Comparison(*key, len(rows), geometric_mean(ratio for ratio, _ in rows), *min(rows), method)
        for key, rows in ratios.items()
    ]
