"""Prints where the Hopper attention kernels' time goes on each mask. It needs no GPU.

    tilesieve bench --peers none -o times.csv
    python tools/time_breakdown.py times.csv

It fits three costs to the table's times: of a live tile, of masking one, and of a work item.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilesieve._lab.bench.results import Result, Setting, parse_results
from tilesieve._lab.bench.suites import OURS, SUITES, Choices, cases_of
from tilesieve._lab.files import read_text
from tilesieve._lab.tables import simplified
from tilesieve._lab.workloads.cases import Case

# At head dim 128, as in src/attention/sm90/variants.cuh.
TILE_ROWS = {"forward": 128, "backward": 64}
TILE_KEYS = 128
# Three costs would fit any three rows.
FEWEST_ROWS = 8
SHARES = ("visible", "hidden", "masking", "edges", "rest")


@dataclass(frozen=True)
class Work:
    """What one pass does for a whole call."""

    live_tiles: int
    partial_tiles: int
    items: int
    fill: float  # the visible share of the live tiles' pairs

    @classmethod
    def of(cls, case: Case, which: str) -> Work:
        rows, side = TILE_ROWS[which], min(TILE_ROWS.values())
        squares = case.pattern.pairs_by_tile(side)
        pairs = squares.reshape(case.q_len // rows, rows // side, -1, TILE_KEYS // side).sum((1, 3))
        live, whole = int((pairs > 0).sum()), int((pairs == rows * TILE_KEYS).sum())
        row_blocks, key_tiles = pairs.shape
        heads = case.batch * case.heads
        return cls(
            live_tiles=live * heads,
            partial_tiles=(live - whole) * heads,
            items=(row_blocks if which == "forward" else key_tiles) * heads,
            fill=float(pairs.sum() / (live * rows * TILE_KEYS)),
        )


def shares_of_time(works: Sequence[Work], times: Sequence[float]) -> list[tuple[float, ...]]:
    """Each call's `SHARES`, by the costs with the least squared relative error."""
    counts = np.array([(work.live_tiles, work.partial_tiles, work.items) for work in works])
    rates = counts / np.array(times)[:, None]
    costs = np.linalg.lstsq(rates, np.ones(len(works)), rcond=None)[0]
    return [
        (tiles * work.fill, tiles * (1 - work.fill), masking, edges, 1 - tiles - masking - edges)
        for work, (tiles, masking, edges) in zip(works, rates * costs, strict=True)
    ]


def report(results: Sequence[Result], which: str) -> list[str]:
    """The table of one pass; nothing if too few rows time it."""
    suite = {Setting.of(case): case for case in cases_of(SUITES["attention"], Choices())}
    times = {
        result.setting: time
        for result in results
        if simplified(result.method) == OURS and result.backend == "sm90"
        if result.setting in suite and (time := result.milliseconds(which))
    }
    if len(times) < FEWEST_ROWS:
        return []
    works = [Work.of(suite[setting], which) for setting in times]
    rows = zip(times, shares_of_time(works, list(times.values())), strict=True)
    return [
        f"{which + ', % of the time':30}" + "".join(f"{name:>9}" for name in SHARES),
        *(
            f"{setting!s:30}" + "".join(f"{round(100 * share):9}" for share in shares)
            for setting, shares in rows
        ),
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    path = parser.parse_args(arguments).table
    try:
        results = parse_results(read_text(path), path)
        reports = [lines for which in TILE_ROWS if (lines := report(results, which))]
        if not reports:
            raise ValueError(
                f"{path} times sm90 on fewer than {FEWEST_ROWS} rows of the attention suite"
            )
    except (OSError, ValueError) as error:
        print(f"time_breakdown: {error}", file=sys.stderr)
        return 2
    print(*("\n".join(lines) for lines in reports), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
