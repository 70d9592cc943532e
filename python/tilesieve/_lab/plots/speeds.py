"""Benchmark tables, ours and FlashMask's, matched up by mask and length."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tilesieve._lab.bench.results import (
    OK,
    PASSES,
    Measurement,
    Result,
    Setting,
    parse_results,
    positive,
)
from tilesieve._lab.bench.suites import OURS
from tilesieve._lab.files import read_text
from tilesieve._lab.tables import has_columns, parse_table
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import BACKWARD_COST, length_label

FEWEST_SPOKES = 3
_FLASHMASK_NAME = re.compile(r"(.+?)_(\d+)_(\d+)_(\d+)_(\d+)_(\d+)(?![\d_])")


def _flashmask_results(text: str, path: Path) -> list[Result]:
    named = _FLASHMASK_NAME.match(path.name)
    if not named:
        raise ValueError(
            f"{path}: a FlashMask table has its method and shape in its name, as in "
            "flashmaskv3_4_8192_32_128_0.csv (method_B_S_H_D_packing): rename it so"
        )
    batch, length, heads, head_dim = map(int, named.groups()[1:5])
    required, optional = ["Operation", "FW Time (ms)", "FW TFLOPs/s"], ["BW TFLOPs/s"]
    results = []
    for row in parse_table(text, path, required, optional):
        name = masks.known_name(row.text("Operation")) or row.text("Operation")
        forward_ms, forward, backward = (positive(row, c) for c in required[1:] + optional)
        if not (name and forward_ms and forward):
            continue
        flop = forward * forward_ms * 1e9
        backward_ms = BACKWARD_COST * flop / backward / 1e9 if backward else None
        shape = batch, length, heads, heads, head_dim, head_dim
        setting = Setting(name, *shape, dtype="bf16", sinks=0, packing=named[6])
        measured = Measurement(OK, forward_ms, backward_ms)
        results.append(Result(named[1], setting, flop, measured, device="", software=""))
    return results


def _read(path: Path) -> list[Result]:
    text = read_text(path)
    if has_columns(text, ["Operation"]):
        results = _flashmask_results(text, path)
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
    """What tells the files apart: their back ends, or else their names."""
    backends = {path: name for path, results in files.items() if (name := results[0].backend)}
    for labels in (backends, {path: path.stem for path in files}):
        if len(set(labels.values())) == len(files):
            return labels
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
    """The charts of one length."""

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
    columns: list[Column] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    @property
    def passes(self) -> list[str]:
        return [name for name in PASSES if all(name in column.tflops for column in self.columns)]

    def gains(self, column: Column, which: str) -> list[float]:
        """Of the subject over the baseline; none if there is only one method."""
        if len(self.methods) == 1:
            return []
        return column.gains(which, self.methods[0], self.methods[-1])


def _choose_methods(
    results: Sequence[Result], wanted: Sequence[str], baseline: str | None
) -> tuple[list[str], list[str]]:
    masks_of = defaultdict(set)
    for result in results:
        masks_of[result.method].add(result.setting.mask)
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


def _spoke_order(mask: str) -> tuple[int, str]:
    return (masks.NAMES.index(mask) if mask in masks.NAMES else len(masks.NAMES)), mask


def _add_column(chart: Chart, length: int, heads: str, results: Sequence[Result]) -> None:
    where = f"{length_label(length)} tokens, heads {heads}"
    spokes: dict[str, dict[str, list[Result]]] = {}
    lacking = defaultdict(list)
    for mask in sorted({result.setting.mask for result in results}, key=_spoke_order):
        of_mask = [result for result in results if result.setting.mask == mask]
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
    for which in PASSES:
        speeds = [found for spoke in spokes.values() if (found := _speeds(spoke, which))]
        if len(speeds) == len(spokes):
            tflops[which] = {name: [each[name] for each in speeds] for name in chart.methods}
    chart.columns.append(Column(length, heads, list(spokes), tflops))


def match_up(results: Sequence[Result], wanted: Sequence[str], baseline: str | None) -> Chart:
    methods, dropped = _choose_methods(results, wanted, baseline)
    chosen = [result for result in results if result.method in methods]
    devices = list(dict.fromkeys(result.device for result in chosen if result.device))
    chart = Chart(methods, devices, dropped=dropped)
    by_column = defaultdict(list)
    for result in chosen:
        by_column[result.setting.length, result.setting.heads_label].append(result)
    for (length, heads), its_results in sorted(by_column.items()):
        _add_column(chart, length, heads, its_results)
    if not chart.columns:
        raise ValueError(
            f"a radar chart needs {FEWEST_SPOKES} masks that all methods have at one length "
            f"(--method picks fewer methods). Dropped: {'; '.join(chart.dropped)}"
        )
    if len(chart.passes) < len(PASSES) and any(r.measured.backward_ms for r in chosen):
        chart.dropped.append("backward and total: some rows have no backward time")
    return chart
