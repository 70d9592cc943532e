"""The tables that `tilesieve bench` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilesieve._lab.bench.results import OK, PASSES, Result, Setting
from tilesieve._lab.bench.suites import OUR_METHODS, OURS
from tilesieve._lab.bench.summary import Comparison, compare
from tilesieve.cli._output import print_table, say, significant


def _speeds(result: Result | None, passes: Sequence[str]) -> str:
    if result is None or result.measured.status != OK:
        return result.measured.status if result else ""
    return " / ".join(significant(result.tflops(which)) for which in passes)


def _speed_ups(methods: dict[str, Result], passes: Sequence[str]) -> str:
    """Our fastest precision against the fastest peer, in each pass."""
    ratios = []
    for which in passes:
        times = {name: result.milliseconds(which) for name, result in methods.items()}
        ours = [time for name, time in times.items() if time and name in OUR_METHODS]
        theirs = [time for name, time in times.items() if time and name not in OUR_METHODS]
        if ours and theirs:
            ratios.append(f"{min(theirs) / min(ours):.2f}")
    return " / ".join(ratios)


def _against(comparison: Comparison) -> str:
    if comparison.method == OURS:
        return comparison.peer
    return f"{comparison.peer} (ours in {OUR_METHODS[comparison.method]})"


def print_report(results: Sequence[Result]) -> None:
    by_setting: dict[Setting, dict[str, Result]] = defaultdict(dict)
    for result in results:
        by_setting[result.setting][result.method] = result
    names = list(dict.fromkeys(result.method for result in results))
    passes = PASSES if any(result.measured.backward_ms for result in results) else PASSES[:1]

    headings = ["mask", "sequences", "heads", "packing", *names, "x best peer", "plan us"]
    table = [
        [
            setting.mask,
            setting.sequences_label,
            setting.heads_label,
            setting.packing,
            *(_speeds(methods.get(name), passes) for name in names),
            _speed_ups(methods, passes[:2]),
            significant(methods[OURS].measured.plan_us) if OURS in methods else "",
        ]
        for setting, methods in by_setting.items()
    ]
    # Columns that say nothing are left out, and a single shape of the heads moves to the title.
    shown = [column for column in range(len(headings)) if any(row[column] for row in table)]
    title = f"TFLOP/s on visible pairs, {' / '.join(passes)}"
    if len({setting.heads_label for setting in by_setting}) == 1:
        shown.remove(headings.index("heads"))
        title += f"; heads: {results[0].setting.heads_label}"
    if len({setting.packing for setting in by_setting} - {""}) == 1:
        shown.remove(headings.index("packing"))
    say(f"{results[0].device}; {results[0].software}")
    say(title)
    print_table([headings[i] for i in shown], ([row[i] for i in shown] for row in table))

    if comparisons := compare(results):
        say()
        print_table(
            ["suite", "heads", "against", "pass", "rows", "geometric mean", "worst", "worst row"],
            (
                [
                    *(each.suite, each.heads, _against(each), each.which, each.rows),
                    *(f"{each.geometric_mean:.2f}x", f"{each.worst:.2f}x", each.worst_row),
                ]
                for each in comparisons
            ),
            left=(0, 1, 2, 3, 7),
        )
