"""The breakdown counts tiles as a dense matrix does, and finds costs that were planted."""

from dataclasses import replace

import numpy as np
import pytest

import time_breakdown
from tilesieve._lab.bench.results import OK, Measurement, Result, Setting, write_results
from tilesieve._lab.bench.suites import SUITES, Choices, cases_of
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import Case
from time_breakdown import Work

CASES = cases_of(SUITES["attention"], Choices(lengths=(8192,)))


def planted_ms(case, which):
    work = Work.of(case, which)
    return 1e-5 * (work.live_tiles + work.partial_tiles / 2 + 2 * work.items)


def results(backend="sm90"):
    return [
        Result(
            "tilesieve",
            Setting.of(case),
            case.forward_operations,
            Measurement(OK, planted_ms(case, "forward"), planted_ms(case, "backward")),
            "a card",
            f"tilesieve 0.1.0 {backend}; PyTorch 2.11.0",
        )
        for case in CASES
    ]


def run(tmp_path, capsys, rows):
    write_results(tmp_path / "times.csv", rows)
    return time_breakdown.main([str(tmp_path / "times.csv")]), capsys.readouterr()


@pytest.mark.parametrize("name", masks.NAMES)
@pytest.mark.parametrize(("which", "rows"), [("forward", 128), ("backward", 64)])
def test_counts_are_those_of_the_dense_matrix(name, which, rows):
    case = Case(name, 1024, 1024, batch=2, heads=3, kv_heads=3)
    tiles = case.pattern.visible(np.arange(1024)).reshape(-1, rows, 8, 128).swapaxes(1, 2)
    live = tiles[tiles.any((2, 3))]
    partial = len(live) - live.all((1, 2)).sum()
    assert Work.of(case, which) == Work(6 * len(live), 6 * partial, 6 * 8, live.mean())


def test_planted_costs_are_found(tmp_path, capsys):
    status, printed = run(tmp_path, capsys, results())
    assert status == 0
    forward, backward = (
        {line.split()[0]: line.split()[-5:] for line in table.splitlines()[1:]}
        for table in printed.out.split("\n\n")
    )
    # A head has 310 live tiles, four fifths visible, 124 partial ones and 64 items: 500 units.
    assert forward["sliding_window"] == ["50", "12", "12", "26", "0"]
    assert [shares[-1] for shares in backward.values()] == ["0"] * len(CASES)


def test_a_slow_row_shows_as_the_rest():
    times = [planted_ms(case, "forward") for case in CASES]
    times[5] *= 1.3
    shares = time_breakdown.shares_of_time([Work.of(case, "forward") for case in CASES], times)
    assert np.argmax([row[-1] for row in shares]) == 5


def test_a_forward_only_table_gives_one_pass(tmp_path, capsys):
    rows = [replace(row, measured=replace(row.measured, backward_ms=None)) for row in results()]
    status, printed = run(tmp_path, capsys, rows)
    assert status == 0
    assert "forward" in printed.out
    assert "backward" not in printed.out


@pytest.mark.parametrize(
    "rows",
    [
        lambda: results()[:7],
        lambda: results("sm80"),
        lambda: [replace(row, method="flex") for row in results()],
        lambda: [replace(row, setting=replace(row.setting, head_dim=64)) for row in results()],
    ],
)
def test_other_rows_are_not_fitted(tmp_path, capsys, rows):
    status, printed = run(tmp_path, capsys, rows())
    assert status == 2
    assert "fewer than 8 rows" in printed.err
