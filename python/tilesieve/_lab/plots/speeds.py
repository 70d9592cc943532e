"""Benchmark tables, ours and FlashMask's, matched up by suite, length and mask."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilesieve._lab.bench.listed import LISTED
from tilesieve._lab.bench.methods import OURS, is_peer
from tilesieve._lab.bench.results import PASSES, Result, parse_results
from tilesieve._lab.bench.summary import BEST_PEER, best_peers
from tilesieve._lab.files import read_text
from tilesieve._lab.plots import flashmask
from tilesieve._lab.tables import has_columns
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import length_label

FEWEST_SPOKES = 3
_SEPARATE_PASSES = ("forward", "backward", "total")
_SPOKE_ORDER = (*masks.NAMES, *(name for cases in LISTED.values() for name in cases))


def _read(path: Path) -> list[Result]:
    text = read_text(path)
    if has_columns(text, ["Operation"]):
        results = flashmask.parse_results(text, path)
    elif has_columns(text, ["method"]):
        results = parse_results(text, path)
    else:
        raise ValueError(
            f"{path}: found no header line with the column `method` (a table of `tilesieve "
            "bench`) or `Operation` (one of FlashMask's benchmark)"
        )
    finished = list(dict.fromkeys(result for result in results if result.measured.forward_ms))
    if not finished:
        raise ValueError(f"{path} holds no timed rows")
    for (method, setting), count in Counter((r.method, r.setting) for r in finished).items():
        if count > 1:
            raise ValueError(f"{path} holds {count} different rows for {method} on {setting}")
    return finished


def _labels(files: dict[Path, list[Result]]) -> dict[Path, str]:
    """What tells the files' runs apart: their back ends or timestamps, or else their names."""
    for labels in (
        {path: results[0].backend or flashmask.run_of(path) for path, results in files.items()},
        {path: path.stem for path in files},
    ):
        rows = [(labels[path], r.method, r.setting) for path in files for r in files[path]]
        if len(set(rows)) == len(rows):
            return {path: label or path.stem for path, label in labels.items()}
    return {path: str(path) for path in files}


def read_all(paths: Sequence[Path]) -> list[Result]:
    """A method that two files time on one case is named after each: sm90 and sm80, old and new."""
    files = {path: _read(path) for path in dict.fromkeys(paths)}
    counts = Counter((r.method, r.setting) for results in files.values() for r in results)
    repeated = {method for (method, _), count in counts.items() if count > 1}
    labels = _labels(files)
    return [
        replace(result, method=f"{result.method} ({labels[path]})")
        if result.method in repeated
        else result
        for path, results in files.items()
        for result in results
    ]


@dataclass(frozen=True)
class Column:
    """The charts of one length and shape of the heads, or of a suite of named cases."""

    suite: str
    length: int
    heads: str
    spokes: list[str]
    tflops: dict[str, dict[str, list[float]]]  # by pass and method, one for each spoke

    def gains(self, which: str, method: str, baseline: str) -> list[float]:
        speeds = self.tflops[which]
        return [
            ours / base - 1 for ours, base in zip(speeds[method], speeds[baseline], strict=True)
        ]


@dataclass
class Chart:
    methods: list[str]  # the subject first and the baseline last
    devices: list[str]
    timings: dict[str, list[str]]  # the methods that were timed in each way
    columns: list[Column] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    @property
    def passes(self) -> list[str]:
        shared = set.intersection(*(set(column.tflops) for column in self.columns))
        passes = _SEPARATE_PASSES if "total" in shared else PASSES
        return [name for name in passes if name in shared]

    def gains(self, column: Column, which: str) -> list[float]:
        """Of the subject over the baseline; none if there is only one method."""
        if len(self.methods) == 1:
            return []
        return column.gains(which, self.methods[0], self.methods[-1])


def _spoke(result: Result) -> str:
    return result.case or result.setting.mask_label


def _choose_methods(
    results: Sequence[Result], wanted: Sequence[str], baseline: str | None
) -> tuple[list[str], list[str]]:
    masks_of = defaultdict(set)
    for result in results:
        masks_of[result.method].add(_spoke(result))
    for name in (*wanted, *([baseline] if baseline else [])):
        if name not in masks_of:
            raise ValueError(f"there is no method {name!r}; the files hold {', '.join(masks_of)}")
    methods, dropped = list(wanted), []
    if not wanted:
        methods = [name for name, its in masks_of.items() if len(its) >= FEWEST_SPOKES]
        dropped = [
            f"{name}, which has only {' and '.join(sorted(its))}"
            for name, its in masks_of.items()
            if name not in methods and name != baseline
        ]
        # Later files come first: of "before" and "after", the gain of "after" is wanted.
        methods = sorted(methods, key=lambda name: name.startswith(OURS))[::-1]
        baseline = baseline or next((name for name in methods if name.startswith("flex")), None)
    if baseline:
        methods = [*(name for name in methods if name != baseline), baseline]
    return methods, dropped


def _speeds(by_method: dict[str, list[Result]], which: str) -> dict[str, float] | None:
    """All work over all time, on the packings that the methods share if there are any."""
    timed = {
        method: {(r.setting.batch, r.setting.packing): r for r in results if r.milliseconds(which)}
        for method, results in by_method.items()
    }
    if not all(timed.values()):
        return None
    shared = set.intersection(*map(set, timed.values()))
    speeds = {}
    for method, runs in timed.items():
        used = [runs[key] for key in sorted(shared or runs)]
        milliseconds = sum(result.milliseconds(which) or 0 for result in used)
        speeds[method] = sum(result.flop(which) for result in used) / milliseconds / 1e9
    return speeds


def _spoke_order(spoke: str) -> tuple[int, str]:
    return (_SPOKE_ORDER.index(spoke) if spoke in _SPOKE_ORDER else len(_SPOKE_ORDER)), spoke


def _column_of(result: Result) -> tuple[str, int, str]:
    setting = result.setting
    if result.suite:
        return result.suite, 0, setting.dtype + " sinks" * setting.sinks
    return "", setting.length, setting.heads_label


def _add_column(
    chart: Chart, suite: str, length: int, heads: str, results: Sequence[Result]
) -> None:
    where = f"the suite {suite}" if suite else f"{length_label(length)} tokens, heads {heads}"
    spokes: dict[str, dict[str, list[Result]]] = {}
    lacking = defaultdict(list)
    for mask in sorted(set(map(_spoke, results)), key=_spoke_order):
        of_mask = [result for result in results if _spoke(result) == mask]
        by_method = {name: [r for r in of_mask if r.method == name] for name in chart.methods}
        if all(by_method.values()):
            spokes[mask] = by_method
        else:
            lacking[", ".join(name for name, its in by_method.items() if not its)].append(mask)
    for methods, names in lacking.items():
        chart.dropped.append(f"{', '.join(names)} at {where}: missing for {methods}")
    if len(spokes) < FEWEST_SPOKES:
        chart.dropped.append(f"{where}: the methods share {len(spokes)} masks there")
        return
    tflops = {}
    for which in dict.fromkeys((*_SEPARATE_PASSES, *PASSES)):
        speeds = [found for spoke in spokes.values() if (found := _speeds(spoke, which))]
        if len(speeds) == len(spokes):
            tflops[which] = {name: [each[name] for each in speeds] for name in chart.methods}
    chart.columns.append(Column(suite, length, heads, list(spokes), tflops))


def match_up(results: Sequence[Result], wanted: Sequence[str], baseline: str | None) -> Chart:
    peers: list[Result] = []
    if baseline == "best":
        if not (best := best_peers(results)):
            raise ValueError("--baseline is best, but the files hold no peer's times")
        peers = [result for result in results if is_peer(result.method)]
        ours = [result.method for result in results if result.method.startswith(OURS)]
        results, wanted, baseline = [*results, *best], wanted or ours[:1], BEST_PEER
    methods, dropped = _choose_methods(results, wanted, baseline)
    chosen = [result for result in results if result.method in methods]
    sources = [*(result for result in chosen if result.method != BEST_PEER), *peers]
    devices = list(dict.fromkeys(result.device for result in sources if result.device))
    timings = defaultdict(list)
    for timing, method in dict.fromkeys((result.timing, result.method) for result in sources):
        timings[timing].append(method)
    chart = Chart(methods, devices, dict(timings), dropped=dropped)
    by_column = defaultdict(list)
    for result in chosen:
        by_column[_column_of(result)].append(result)
    # The suites of named cases have no length, so they come first, in the files' order.
    for key in sorted(by_column, key=lambda key: key[1:]):
        _add_column(chart, *key, by_column[key])
    if not chart.columns:
        raise ValueError(
            f"a radar chart needs {FEWEST_SPOKES} masks that all methods have at one length "
            f"(--method picks fewer methods). Dropped: {'; '.join(chart.dropped)}"
        )
    if len(chart.passes) == 1 and any(result.milliseconds("step") for result in chosen):
        chart.dropped.append("all but forward: some rows have no backward time")
    return chart
