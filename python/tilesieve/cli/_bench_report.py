"""The tables that `tilesieve bench` prints."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilesieve._lab.bench.methods import BASELINE, OUR_METHODS, OURS, is_peer
from tilesieve._lab.bench.results import OK, PASSES, Result
from tilesieve._lab.bench.summary import Comparison, by_setting, compare
from tilesieve.cli._output import print_table, say, significant


def _speeds(result: Result | None, passes: Sequence[str]) -> str:
    if result is None or result.measured.status != OK:
        return result.measured.status if result else ""
    return " / ".join(significant(result.tflops(which)) for which in passes)


def _speed_ups(methods: dict[str, Result], others: Collection[str], passes: Sequence[str]) -> str:
    """Our fastest call against the fastest of `others`, in each pass."""
    ratios = []
    for which in passes:
        times = {name: result.milliseconds(which) for name, result in methods.items()}
        ours = [time for name, time in times.items() if time and name in OUR_METHODS]
        theirs = [time for name, time in times.items() if time and name in others]
        if ours and theirs:
            ratios.append(f"{min(theirs) / min(ours):.2f}")
    return " / ".join(ratios)


def _against(comparison: Comparison) -> str:
    if comparison.method == OURS:
        return comparison.peer
    return f"{comparison.peer} (ours: {comparison.method.removeprefix(OURS + '-')})"


def print_report(results: Sequence[Result]) -> None:
    rows = by_setting(results)
    names = list(dict.fromkeys(result.method for result in results))
    passes = PASSES if any(result.measured.step_ms for result in results) else PASSES[:1]

    headings = ["case", "mask", "sequences", "heads", "packing", *names]
    headings += ["x baseline", "x best peer", "plan us"]
    table = [
        [
            next(iter(methods.values())).case,
            setting.mask_label,
            setting.sequences_label,
            setting.heads_label,
            setting.packing,
            *(_speeds(methods.get(name), passes) for name in names),
            _speed_ups(methods, [BASELINE], passes),
            _speed_ups(methods, list(filter(is_peer, names)), passes),
            significant(methods[OURS].measured.plan_us) if OURS in methods else "",
        ]
        for setting, methods in rows.items()
    ]
    # Columns that say nothing are left out, and a single shape of the heads moves to the title.
    shown = [column for column in range(len(headings)) if any(row[column] for row in table)]
    title = f"TFLOP/s on visible pairs, {' / '.join(passes)}"
    if len({setting.heads_label for setting in rows}) == 1:
        shown.remove(headings.index("heads"))
        title += f"; heads: {results[0].setting.heads_label}"
    if len({setting.packing for setting in rows} - {""}) == 1:
        shown.remove(headings.index("packing"))
    say(f"{results[0].device}; {results[0].software}")
    say(title)
    cells = ([row[i] for i in shown] for row in table)
    print_table([headings[i] for i in shown], cells, left=range(shown.index(1) + 1))

    if comparisons := compare(results):
        say()
        print_table(
            ["suite", "heads", "against", "pass", "rows", "geometric mean", "worst", "worst row"],
            (
                [
                    *(each.suite, each.heads, _against(each), each.which, each.rows),
                    *(f"{each.geometric_mean:.3f}x", f"{each.worst:.3f}x", each.worst_row),
                ]
                for each in comparisons
            ),
            left=(0, 1, 2, 3, 7),
        )
