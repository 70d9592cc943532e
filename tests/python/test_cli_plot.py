"""`tilesieve plot`, on made-up figures."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tilesieve._lab.bench.results import Measurement, Result, Setting, write_results
from tilesieve.cli import main

MASKS = ("full", "causal", "document", "qk_sparse")


def rows(method, milliseconds, names=MASKS, length=8192, packing="", backward=True):
    return [
        Result(
            method,
            Setting(name, 4, length, 32, 32, 128, 128, "bf16", 0, packing),
            1e12,
            Measurement("ok", milliseconds, 2.5 * milliseconds if backward else None),
            "a card",
            "",
        )
        for name in names
    ]


@pytest.fixture
def plot(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["plot", *map(str, arguments), "--json"]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    return run


def test_a_grid_with_gains_over_flexattention(tmp_path, plot):
    results = rows("flex", 3) + rows("tilesieve", 2) + rows("cudnn", 1, MASKS[:2])
    results += rows("flex", 4, length=32768) + rows("tilesieve", 2, MASKS[:0:-1], length=32768)
    write_results(tmp_path / "b.csv", results)
    chart = plot("b.csv", "-o", "r.png", "-o", "r.svg")
    assert chart["title"] == "tilesieve over flex: total gain +50.0% to +100.0%"
    assert [column["spokes"] for column in chart["columns"]] == [list(MASKS), list(MASKS[1:])]
    assert chart["columns"][0]["tflops"]["backward"]["tilesieve"] == pytest.approx([500] * 4)
    assert "cudnn, which has only causal and full" in chart["dropped"]
    assert any(reason.startswith("full at 32K") for reason in chart["dropped"])
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(tmp_path / "r.svg").getroot().tag.endswith("svg")


def test_two_back_ends_are_named_after_themselves(tmp_path, plot):
    for name, backend, milliseconds in (("a", "sm80", 3), ("b", "sm90", 2)):
        software = f"tilesieve 0.1.0 {backend}; PyTorch 2.9"
        results = [replace(row, software=software) for row in rows("tilesieve", milliseconds)]
        write_results(tmp_path / f"{name}.csv", results)
    title = plot("a.csv", "b.csv")["title"]
    assert title.startswith("tilesieve (sm90) over tilesieve (sm80): total gain +50.0%")


def test_flashmasks_table_beside_ours_after_a_spreadsheet(tmp_path, plot):
    write_results(tmp_path / "b.csv", rows("tilesieve", 2.5))
    european = (tmp_path / "b.csv").read_text().replace(",", ";").replace(".", ",")
    (tmp_path / "b.csv").write_text(european.replace("1000000000000", "1E+12"), "utf-16")
    (tmp_path / "theirs_4_8192_32_128_0.csv").write_text(
        "Operation      \t FW Time (ms)\t FW TFLOPs/s\t BW TFLOPs/s\n"
        "QK-sparse Mask \t 10.5\t 100\t 100\nDocument Mask\t 5.5\t 200\t 200\nFull\t2.5\t400\t400"
    )
    chart = plot("b.csv", "theirs_4_8192_32_128_0.csv")
    assert chart["title"] == "tilesieve over theirs: total gain +0.0% to +300.0%"
    assert chart["columns"][0]["tflops"]["forward"]["theirs"] == pytest.approx([400, 200, 100])


def test_only_the_packings_that_all_methods_ran_count(tmp_path, plot):
    ours = rows("tilesieve", 1, packing="0") + rows("tilesieve", 3, packing="1")
    theirs = rows("flex", 4, packing="0") + rows("flex", 4, packing="1")
    write_results(tmp_path / "b.csv", ours + theirs + rows("flex", 99, packing="2"))
    assert plot("b.csv")["title"].endswith("+100.0% to +100.0%")


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_runs_of_one_method_under_any_names(tmp_path, plot):
    write_results(tmp_path / "$<前>$.csv", rows("tilesieve", 2, backward=False))
    write_results(tmp_path / "after--.csv", rows("tilesieve", 1.6, backward=False))
    chart = plot("$<前>$.csv", "after--.csv", "-o", "r.svg")
    assert chart["title"].startswith(
        "tilesieve (after--) over tilesieve ($<前>$): forward gain +25"
    )
    ElementTree.parse(tmp_path / "r.svg")


def test_bad_input_leaves_the_old_picture(tmp_path, plot):
    (tmp_path / "radar.png").write_text("old")
    write_results(tmp_path / "b.csv", rows("tilesieve", 2) + rows("cudnn", 2, MASKS[:2]))
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    (tmp_path / "newer.csv").write_text((tmp_path / "b.csv").read_text().replace(",1\n", ",2\n"))
    assert "needs 3 masks" in plot("b.csv", "--baseline", "cudnn", status=2)
    assert "the files hold tilesieve, cudnn" in plot("b.csv", "--method", "fa3", status=2)
    assert "found no header line" in plot("other.csv", status=2)
    assert "line 2: format is 2" in plot("newer.csv", status=2)
    assert "absent.csv: No such file" in plot("absent.csv", status=2)
    assert ".png or .svg" in plot("b.csv", "-o", "b.csv", status=2)
    assert (tmp_path / "radar.png").read_text() == "old"
