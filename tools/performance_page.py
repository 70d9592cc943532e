"""Makes the docs' attention tables and radar plot from the benchmark's raw table.

    python tools/performance_page.py [TABLE.csv ...]

Given tables of `tilesieve bench`, it first makes them the raw table that the docs keep. A case that
several hold is taken whole from the first. Between `<!-- table: NAME -->` and `<!-- end -->`, a
page's text is this script's.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilesieve._lab.bench.methods import BASELINE, OURS, OURS_VARLEN, is_peer
from tilesieve._lab.bench.results import PASSES, STEADY, Result, parse_results, write_results
from tilesieve._lab.bench.summary import (
    BEST_PEER,
    best_peers,
    by_setting,
    compare,
    fastest_peer,
    group_of,
)
from tilesieve._lab.files import read_text, write_atomically
from tilesieve._lab.plots import figures, radar, speeds
from tilesieve.cli._output import significant

ROOT = Path(__file__).parents[1]
RAW_TABLE = ROOT / "docs/using/performance.csv"
PAGES = (ROOT / "docs/using/performance.md", ROOT / "README.md")
RADAR = ROOT / "docs/images/radar.png"

_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_GROUPS = {
    "models": "Real models' heads",
    "masked": "Sparse masks",
    "dense": "`full` and `causal`",
    "held-out": "Shapes not tuned on",
    "short": "Sequences of 8 to 64 tokens",
    "irregular": "Masks with bitmaps",
}
_HEADLINE_GROUPS = ("models", "masked", "dense")
_AGAINST = {BEST_PEER: "The best peer", "flex": "FlexAttention", BASELINE: "The baseline"}


def read(paths: Iterable[Path]) -> list[Result]:
    kept: list[Result] = []
    for path in paths:
        results = parse_results(read_text(path), path)
        if any(result.timing != STEADY for result in results):
            raise ValueError(f"{path} was not timed {STEADY}")
        known = {result.setting for result in kept}
        kept += [result for result in results if result.setting not in known]
    return kept


def _markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    if not rows:
        return "The raw table has no such rows.\n"
    shown = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    lines = ["| " + " | ".join(row[column] for column in shown) + " |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(shown) + "|")
    return "\n".join(lines) + "\n"


def _summary(results: Sequence[Result], groups: Iterable[str], against: Iterable[str]) -> str:
    with_best = [*(r for r in results if r.method in (OURS, *against)), *best_peers(results)]
    found = {(each.suite, each.peer, each.which): each for each in compare(with_best)}
    rows = []
    for group in groups:
        for peer in against:
            if both := [found[key] for which in PASSES if (key := (group, peer, which)) in found]:
                means = [f"{each.geometric_mean:.2f}x, worst {each.worst:.2f}x" for each in both]
                rows.append([_GROUPS[group], str(both[0].rows), _AGAINST[peer], *means, ""])
    return _markdown(["Cases", "Rows", "Over", "Forward", "Step"], rows)


def _ratio(ours: Result | None, other: Result | None, which: str) -> str:
    speed, other_speed = (result and result.tflops(which) for result in (ours, other))
    return f"{speed / other_speed:.2f}" if speed and other_speed else ""


def _row(methods: dict[str, Result]) -> list[str]:
    ours, setting = methods[OURS], methods[OURS].setting
    cells = [ours.case, f"`{setting.mask}`" + f" of {setting.window}" * bool(setting.window)]
    cells += [setting.sequences_label, setting.heads_label.removesuffix(" bf16")]
    peers = {which: fastest_peer(methods.values(), which) for which in PASSES}
    for which, peer in peers.items():
        speed = significant(ours.tflops(which)) or ours.measured.status
        cells.append(
            f"{speed} / {significant(peer.tflops(which))} `{peer.method}`" if peer else speed
        )
    for method, others in (
        (OURS, peers),
        (OURS_VARLEN, peers),
        (OURS, dict.fromkeys(PASSES, methods.get(BASELINE))),
    ):
        ratios = (_ratio(methods.get(method), others[which], which) for which in PASSES)
        cells.append(" / ".join(filter(None, ratios)))
    return cells


def _cases(results: Sequence[Result], groups: Sequence[str]) -> str:
    headings = ["Case", "Mask", "Sequences", "Heads", "Forward", "Step", "Over the best peer"]
    headings += ["The same with `attention_varlen`", "Over the baseline"]
    chosen = by_setting(result for result in results if group_of(result)[0] in groups)
    return _markdown(headings, [_row(methods) for methods in chosen.values()])


def _machines(results: Sequence[Result]) -> str:
    runs: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for result in results:
        peers = runs[_GROUPS[group_of(result)[0]], result.device, result.software]
        if is_peer(result.method) and result.milliseconds("forward"):
            peers.add(f"`{result.method}`")
    cases = defaultdict(list)
    for (group, *machine), peers in runs.items():
        cases[(", ".join(sorted(peers)) or "None", *machine)].append(group)
    rows = [["; ".join(groups), *run] for run, groups in cases.items()]
    return _markdown(["Cases", "Peers", "Card", "Software"], rows)


def table(name: str, results: Sequence[Result]) -> str:
    """`name` is one of those below, or groups of cases with commas between them."""
    if name == "headline":
        return _summary(results, _HEADLINE_GROUPS, [BEST_PEER])
    if name == "summary":
        return _summary(results, _GROUPS, _AGAINST)
    return _machines(results) if name == "machines" else _cases(results, name.split(","))


def filled(page: str, results: Sequence[Result]) -> str:
    return _MARKED.sub(lambda marks: f"{marks[1]}\n{table(marks[2], results)}\n{marks[3]}", page)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*", default=[RAW_TABLE])
    try:
        results = read(parser.parse_args(arguments).tables)
        drawn = [result for result in results if group_of(result)[0] in _HEADLINE_GROUPS]
        chart = speeds.match_up(drawn, [OURS], "best")
        write_results(RAW_TABLE, results)
        for page in PAGES:
            write_atomically(page, filled(page.read_text(), read([RAW_TABLE])))
        figures.save(lambda: radar.draw(chart), [RADAR])
    except (OSError, ValueError) as error:
        print(f"performance_page: {error}", file=sys.stderr)
        return 2
    for reason in chart.dropped:
        print(f"The plot leaves out {reason}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
