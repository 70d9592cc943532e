"""`tilesieve plot`, on made-up figures."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tilesieve._lab.bench.results import Measurement, Result, Setting, write_results
from tilesieve._lab.plots import radar, speeds
from tilesieve.cli import main

MASKS = ("full", "causal", "document", "qk_sparse")


def rows(method, milliseconds, names=MASKS, length=8192, packing="", backward=True):
    return [
        Result(
            method,
            Setting(name, 4, length, 32, 32, 128, 128, "bf16", 0, packing),
            1e12,
            Measurement("ok", milliseconds, 3.5 * milliseconds if backward else None),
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
        return json.loads(out) | {"stderr": err} if status == 0 else err

    return run


def test_a_grid_with_gains_over_flexattention(tmp_path, plot):
    results = rows("flex", 3) + rows("tilesieve", 2) + rows("cudnn", 1, MASKS[:2])
    results += rows("flex", 4, length=32768) + rows("tilesieve", 2, MASKS[:0:-1], length=32768)
    write_results(tmp_path / "b.csv", results)
    chart = plot("b.csv", "-o", "r.png", "-o", "r.svg")
    assert chart["title"] == "tilesieve over flex: step gain +50.0% to +100.0%"
    assert [column["spokes"] for column in chart["columns"]] == [list(MASKS), list(MASKS[1:])]
    assert chart["columns"][0]["tflops"]["step"]["tilesieve"] == pytest.approx([500] * 4)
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
    assert title.startswith("tilesieve (sm90) over tilesieve (sm80): step gain +50.0%")


def test_flashmasks_table_beside_ours_after_a_spreadsheet(tmp_path, plot):
    write_results(tmp_path / "b.csv", rows("tilesieve", 2.5))
    european = (tmp_path / "b.csv").read_text().replace(",", ";").replace(".", ",")
    (tmp_path / "b.csv").write_text(european.replace("1000000000000", "1E+12"), "utf-16")
    (tmp_path / "theirs_4_8192_32_128_0.csv").write_text(
        "Operation      \t FW Time (ms)\t FW TFLOPs/s\t BW TFLOPs/s\n"
        "QK-sparse Mask \t 10.5\t 100\t 100\nDocument Mask\t 5.5\t 200\t 200\nFull\t2.5\t400\t400"
    )
    chart = plot("b.csv", "theirs_4_8192_32_128_0.csv")
    assert chart["title"] == "tilesieve over theirs: step gain +0.0% to +300.0%"
    assert chart["columns"][0]["tflops"]["forward"]["theirs"] == pytest.approx([400, 200, 100])


def flashmask_table(path, tflops):
    path.parent.mkdir(exist_ok=True)
    lines = (f"{name}\t1\t{tflops}\t{tflops}\n" for name in ("Full", "Causal", "Document Mask"))
    path.write_text("Operation\tFW Time (ms)\tFW TFLOPs/s\tBW TFLOPs/s\n" + "".join(lines))
    return path


@pytest.mark.parametrize(
    ("naming", "heads"),
    [
        ("{method}_{size}_32_128_{packing}.csv", "32 x 128"),
        ("{method}_{size}_32_128_{packing} (1).csv", "32 x 128"),
        ("{method}_{size}_32_128_128_{packing}.csv", "32 x 128"),
        ("{method}_{size}_16_192_128_{packing}.csv", "16 x 192/128"),
        ("{method}_{size}_64_1_576_512_{packing}.csv", "64/1 x 576/512"),
        ("{method}_20260812_093000_{size}_32_8_128_128_{packing}.csv", "32/8 x 128"),
        ("{method}_2026-08-12-09-30_{size}_64_64_64_64_{packing}.csv", "64 x 64"),
        ("{method}_None_{size}_32_32_128_128_{packing}.csv", "32 x 128"),
        ("{method}/{size}_32_8_128_128_{packing}.csv", "32/8 x 128"),
    ],
)
def test_every_naming_of_flashmasks_benchmark(tmp_path, naming, heads):
    paths = [
        flashmask_table(tmp_path / naming.format(method=method, size=size, packing=packing), tflops)
        for method, tflops in (("fm_v3", 600), ("flex_2", 400))
        for size, packing in (("4_8192", 0), ("1_32768", 7))
    ]
    chart = speeds.match_up(speeds.read_all(paths), [], None)
    assert radar.title_of(chart) == "fm_v3 over flex_2: total gain +50.0% to +50.0%"
    assert [(column.length, column.heads) for column in chart.columns] == [
        (8192, f"{heads} bf16"),
        (32768, f"{heads} bf16"),
    ]


def test_two_runs_of_flashmasks_benchmark_are_named_after_their_times(tmp_path):
    paths = [
        flashmask_table(tmp_path / f"fm_{time}_{size}_32_32_128_128_0.csv", tflops)
        for time, tflops in (("20260801_120000", 400), ("20260802_120000", 500))
        for size in ("4_8192", "1_32768")
    ]
    chart = speeds.match_up(speeds.read_all(paths), [], None)
    assert chart.methods == ["fm (20260802_120000)", "fm (20260801_120000)"]
    assert len(chart.columns) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "fm_4_256_128_64_64_0.csv",
            "is this fm_4 with B 256, S 128, H 64, D 64, packing 0, or fm",
        ),
        ("fm_4_8192_32_8_128_0.csv", "no likely shape"),
        ("results.csv", "rename it METHOD_B_S_H_HKV_D_DV_packing.csv"),
    ],
)
def test_a_name_that_does_not_tell_its_shape_is_asked_about(tmp_path, plot, name, message):
    assert message in plot(flashmask_table(tmp_path / name, 400), status=2)


def test_a_table_of_format_1_is_drawn_and_never_silently_beside_a_steady_one(tmp_path, plot):
    old = Path(__file__).parent / "data" / "bench_attention_v1.csv"
    alone = speeds.match_up(speeds.read_all([old]), [], None)
    assert alone.passes == ["forward", "backward", "total"]
    steady = [
        replace(row, measured=Measurement("ok", 1, 3))
        for row in speeds.read_all([old])
        if row.method == "tilesieve"
    ]
    write_results(tmp_path / "new.csv", steady)
    warning = plot(old, "new.csv")["stderr"]
    assert "not like for like" in warning
    assert "tilesieve (new) under steady load" in warning


def test_gains_over_the_best_peer_with_the_named_cases_first(tmp_path):
    results = rows("tilesieve", 2) + rows("baseline", 1) + rows("flex", 6) + rows("fa4", 3)
    results += rows("cudnn", 1, MASKS[:1])
    results += [
        replace(row, setting=replace(row.setting, kv_heads=8), suite="models", case=name)
        for method, milliseconds in (("tilesieve", 2), ("fa4", 4))
        for row, name in zip(rows(method, milliseconds), ("gpt2", "vit", "own"), strict=False)
    ]
    chart = speeds.match_up(results, [], "best")
    assert chart.methods == ["tilesieve", "best peer"]
    assert [column.spokes for column in chart.columns] == [["vit", "gpt2", "own"], list(MASKS)]
    assert chart.gains(chart.columns[0], "step") == pytest.approx([1, 1, 1])
    assert chart.gains(chart.columns[1], "forward") == pytest.approx([-0.5, 0.5, 0.5, 0.5])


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
    (tmp_path / "newer.csv").write_text((tmp_path / "b.csv").read_text().replace(",2\n", ",3\n"))
    assert "needs 3 masks" in plot("b.csv", "--baseline", "cudnn", status=2)
    assert "the files hold tilesieve, cudnn" in plot("b.csv", "--method", "fa3", status=2)
    assert "found no header line" in plot("other.csv", status=2)
    assert "line 2: format is 3" in plot("newer.csv", status=2)
    assert "absent.csv: No such file" in plot("absent.csv", status=2)
    assert ".png or .svg" in plot("b.csv", "-o", "b.csv", status=2)
    assert (tmp_path / "radar.png").read_text() == "old"
