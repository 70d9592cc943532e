"""`tilesieve bench --suite serving` on the CPU."""

import csv
import json

import pytest

import tilesieve as ts
from tilesieve._lab.bench import serving
from tilesieve.cli import main

SMALL = ["bench", "--suite=serving", "--backend=cpu", "--rounds=1"]


def test_the_suite_on_a_gpu():
    cases = {case.name: case for case in serving.cases_of("cuda", "sm90") if case.is_decoding}
    tokens = {name: sum(case.new_tokens) for name, case in cases.items()}
    assert list(tokens.values()) == [16, 64, 64, 64, 256, 63 + 512]
    assert cases["chat16"].live_bytes(serving.PAGED) == 63_244 * 2 * 8 * 128 * 2


def test_operations_count_visible_pairs():
    case = serving.Case("two", [5, 3], [2, 3], heads=4, head_dim=576, latent_dim=512)
    assert case.flops() == 2 * (4 + 5 + 1 + 2 + 3) * 4 * (576 + 512)


def test_every_method_is_checked_and_timed(tmp_path, capsys):
    path = tmp_path / "rows.csv"
    assert main([*SMALL, "--case=tp8,prefill,latent", "--json", "-o", str(path)]) == 0
    result = json.loads(capsys.readouterr().out)
    rows, summary = result["rows"], result["summary"]
    assert [row["status"] for row in rows] == ["ok"] * 15
    paged, unpaged = rows[:2]
    assert unpaged["speed"] == pytest.approx(paged["microseconds"] / unpaged["microseconds"])
    share = paged["terabytes_per_second"] / summary["copy_terabytes_per_second"]
    assert summary["share_of_copy"] == pytest.approx(share)
    assert len(list(csv.DictReader(path.read_text().splitlines()))) == len(rows)


def test_a_wrong_result_is_not_timed(tmp_path, capsys, monkeypatch):
    attend = ts.paged_attention
    monkeypatch.setattr(ts, "paged_attention", lambda *x, **y: attend(*x, window=(9, 0), **y))
    assert main([*SMALL, "--case=tp8", "-o", str(tmp_path / "rows.csv")]) == 1
    assert "wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "message"), [("--mask=causal", "runs apart"), ("--case=x9", "in none of chat16")]
)
def test_bad_options(tmp_path, capsys, extra, message):
    assert main([*SMALL, extra, "-o", str(tmp_path / "rows.csv")]) == 2
    assert message in capsys.readouterr().err
