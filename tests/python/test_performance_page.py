"""The docs' attention tables are those of the raw table that they keep."""

from pathlib import Path

import pytest

import performance_page as page
from tilesieve._lab.bench.listed import LISTED
from tilesieve._lab.bench.results import Measurement, Result, Setting, write_results


def results_of(name, times):
    setting = Setting.of(LISTED["models"][name])
    return [
        Result(method, setting, 1e12, Measurement("ok", *ms), "a card", "", "models", name)
        for method, ms in times.items()
    ]


def test_the_pages_match_the_raw_table():
    results = page.read([page.RAW_TABLE])
    assert "<!-- table: models -->" in page.PAGES[0].read_text()
    for path in page.PAGES:
        text = path.read_text()
        assert text == page.filled(text, results), "run tools/performance_page.py"


def test_a_row_names_the_best_peer_of_each_pass():
    times = {"tilesieve": (2, 7), "baseline": (3, 14), "fa4": (2.5, 10), "cuflex": (4, 5)}
    results = results_of("gpt-oss window", times)
    assert page.table("models", results).splitlines()[2] == (
        "| gpt-oss window | `sliding_window` of 128 | 2 x 8K | 64/8 x 64 | 500 / 400 `fa4` "
        "| 500 / 700 `cuflex` | 1.25 / 0.71 | 1.50 / 2.00 |"
    )
    assert page.table("summary", results).splitlines()[2:] == [
        "| Real models' heads | 1 | The best peer | 1.25x, worst 1.25x | 0.71x, worst 0.71x |",
        "| Real models' heads | 1 | The baseline | 1.50x, worst 1.50x | 2.00x, worst 2.00x |",
    ]


def test_a_case_comes_whole_from_one_steady_run(tmp_path):
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    write_results(first, results_of("vit", {"tilesieve": (1, 3)}))
    both = {"tilesieve": (2, 7), "fa4": (2, 7)}
    write_results(second, results_of("vit", both) + results_of("gpt2", both))
    merged = [(result.case, result.method) for result in page.read([first, second])]
    assert merged == [("vit", "tilesieve"), ("gpt2", "tilesieve"), ("gpt2", "fa4")]
    with pytest.raises(ValueError, match="not timed under steady load"):
        page.read([Path(__file__).parent / "data" / "bench_attention_v1.csv"])
