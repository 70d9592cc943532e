"""`tilesieve bench --suite features` on the CPU."""

import csv
import json
from dataclasses import replace

import pytest

import tilesieve as ts
from tilesieve._lab.bench import steady
from tilesieve._lab.bench.feature_calls import Call
from tilesieve._lab.bench.features import features
from tilesieve.cli import main

SMALL = ["bench", "--suite=features", "--backend=cpu", "--rounds=1"]
WORKS = {feature.name: feature.methods["tilesieve"] for feature in features("cpu")}


@pytest.fixture(autouse=True)
def _one_call_a_turn(monkeypatch):
    monkeypatch.setattr(steady, "TIMED_SECONDS", 0)
    monkeypatch.setattr(steady, "_PAIRS", 1)


def test_every_case_is_checked_and_timed(tmp_path, capsys):
    status = main([*SMALL, "--json", "-o", str(tmp_path / "rows.csv")])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert ([row for row in rows if row["status"] != "ok"], status) == ([], 0)
    assert {row["case"] for row in rows} == {feature.name for feature in features("cuda")}
    assert [row["case"] for row in rows if row["plan_us"]] == ["blocks-128", "blocks-64"]
    ours, separate = (row for row in rows if (row["case"], row["timed"]) == ("tree", "step"))
    assert ours["speed"] == pytest.approx(separate["milliseconds"] / ours["milliseconds"])
    assert len(list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))) == len(rows)


@pytest.mark.parametrize("name", ["blocks-64", "tree"])
def test_operations_count_visible_pairs(name):
    work = WORKS[name]
    call = Call("tilesieve", work, "cpu", "cpu")
    visible = call._mask.to_dense(work.length).expand(work.batch, work.heads, -1, -1)
    assert call.forward_operations() == 4 * work.head_dim * visible.sum()


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("blocks-64", {"mask": None}),
        ("tree", {"mask": None}),
        ("alibi", {"alibi_slopes": None}),
        ("bias-short", {"bias": None}),
        ("dropout-short", {"dropout": 0.0}),
        ("dropout-short", {"dropout": 0.2}),
        ("head-512", {"causal": False}),
    ],
    ids=str,
)
def test_a_wrong_result_is_not_timed(tmp_path, capsys, monkeypatch, name, instead):
    attention = ts.attention

    def wrong(q, k, v, mask, **options):
        return attention(q, k, v, **{"mask": mask, **options, **instead})

    monkeypatch.setattr(ts, "attention", wrong)
    assert main([*SMALL, "--case", name, "-o", str(tmp_path / "rows.csv")]) == 1
    assert "wrong" in capsys.readouterr().out


def test_both_passes_must_drop_the_same_pairs(monkeypatch):
    attention = ts.attention

    def two_seeds(*inputs, **options):
        shown, differentiated = (attention(*inputs, **options, seed=seed) for seed in (1, 2))
        return differentiated + (shown - differentiated).detach()

    monkeypatch.setattr(ts, "attention", two_seeds)
    _, fault = Call("tilesieve", WORKS["dropout-short"], "cpu", "cpu").check(backward=True)
    assert fault.startswith("dv is off")


def test_the_largest_logit_is_checked(monkeypatch):
    attention = ts.attention

    def doubled(*inputs, **options):
        out, max_logit = attention(*inputs, **options)
        return out, 2 * max_logit

    monkeypatch.setattr(ts, "attention", doubled)
    work = replace(WORKS["max-logit"], length=64)
    _, fault = Call("tilesieve", work, "cpu", "cpu").check(backward=False)
    assert fault.startswith("max_logit is off")


@pytest.mark.parametrize(
    ("extra", "message"), [("--mask=causal", "runs apart"), ("--case=sinks", "none of blocks-128")]
)
def test_bad_options(tmp_path, capsys, extra, message):
    assert main([*SMALL, extra, "-o", str(tmp_path / "rows.csv")]) == 2
    assert message in capsys.readouterr().err
