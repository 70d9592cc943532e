"""`tilesieve bench --suite decode` on the CPU."""

import csv
import json

import pytest

import tilesieve as ts
from tilesieve._lab.bench import decode
from tilesieve.cli import main

SMALL = ["bench", "--suite=decode", "--backend=cpu", "--length=64", "--batch=2", "--rounds=1"]


def test_the_suite_on_a_gpu():
    batches, keys, queries = map(set, zip(*decode.shapes_of("cuda", (), None), strict=True))
    assert (batches, min(keys), max(keys), queries) == ({1, 32}, 1024, 32768, {1, 128})


def test_speed_is_against_the_fastest_peer(tmp_path, capsys):
    assert main([*SMALL, "--json", "-o", str(tmp_path / "rows.csv")]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    ours, flash, cudnn, _ = rows[:4]
    assert [row["status"] for row in (ours, flash, cudnn)] == ["ok", "ok", "refused"]
    assert ours["speed"] == pytest.approx(flash["microseconds"] / ours["microseconds"])
    assert len(list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))) == len(rows)


def test_a_wrong_result_is_not_timed(tmp_path, capsys, monkeypatch):
    attention = ts.attention
    monkeypatch.setattr(ts, "attention", lambda q, k, v, **_: attention(q, k[:, 1:], v[:, 1:]))
    assert main([*SMALL, "-o", str(tmp_path / "rows.csv")]) == 1
    assert "wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "message"), [("--mask=causal", "runs apart"), ("--batch=60000", "GiB of memory")]
)
def test_bad_options(tmp_path, capsys, extra, message):
    assert main([*SMALL, "--length=32K", extra, "-o", str(tmp_path / "rows.csv")]) == 2
    assert message in capsys.readouterr().err
