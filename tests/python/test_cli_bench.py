"""`tilesieve bench` on the CPU, with a stand-in where FlashAttention-3 would be."""

import json
from dataclasses import replace

import pytest

from tilesieve._lab.bench.results import Measurement, Result, Setting
from tilesieve._lab.bench.session import Method, Platform
from tilesieve._lab.bench.suites import SUITES, Choices, cases_of
from tilesieve._lab.bench.summary import compare
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case
from tilesieve.cli import main

torch = pytest.importorskip("torch")

from torch.nn.attention.flex_attention import create_block_mask  # noqa: E402

from tilesieve._lab.bench import contenders, flex, measure  # noqa: E402

ON_THE_CPU = Method(Platform("cpu", "cpu", "", 1 << 40, "", ()), backward=True, rounds=2)
SMALL = ["--backend", "cpu", "--length", "256", "--batch", "2", "--head-dim", "16", "--heads", "2"]

# It crashes on `full`, and ignores a window.
STAND_IN = """
import os
from torch import cat
from torch.nn.functional import scaled_dot_product_attention

def attend(*qkv, causal):
    qkv = (x.transpose(-2, -3) for x in qkv)
    return scaled_dot_product_attention(*qkv, is_causal=causal).transpose(-2, -3)

def flash_attn_func(q, k, v, causal, window_size=None):
    return (attend(q, k, v, causal=True), None) if causal else os._exit(9)

def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
    pieces = (x.split(cu_seqlens_q.diff().tolist()) for x in (q, k, v))
    return cat([attend(*qkv, causal=causal) for qkv in zip(*pieces)])
"""


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["bench", *SMALL, "--rounds", "1", "-o", "b.csv", *arguments]) == status
        return capsys.readouterr()

    return run


def test_the_suites():
    assert len(cases_of(SUITES["attention"], Choices())) == 26
    grid = cases_of(SUITES["flashmask"], Choices(head_dims=[64]))
    assert {(case.batch, case.q_len, case.heads) for case in grid} == {
        (16, 8192, 64),
        (4, 32768, 64),
        (1, 131072, 64),
    }
    assert len({Setting.of(case) for case in grid}) == len(grid) == 3 * (7 + 6 * 5)


@pytest.mark.parametrize("name", [*masks.NAMES, *irregular.RULES])
def test_flexattention_gets_the_block_mask_that_pytorch_would_make(name):
    case = Case(name, 1500, 1500)
    ours = flex.block_mask(case, "cpu")
    theirs = create_block_mask(ours.mask_mod, None, None, 1500, 1500, "cpu")
    for mine, expected in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        if isinstance(mine, torch.Tensor):
            torch.testing.assert_close(mine, expected, check_stride=True)
        else:
            assert mine == expected


@pytest.mark.parametrize(("dtype", "sinks"), [("bf16", False), ("fp16", True), ("fp32", False)])
def test_right_results_pass_the_check(dtype, sinks):
    for name in [*masks.NAMES, *irregular.RULES]:
        case = Case(name, 300, 300, 2, 4, 2, 24, 16, dtype, sinks)
        measured = measure.measure_case(case, ["tilesieve"], ON_THE_CPU)["tilesieve"]
        assert measured.status == "ok", (name, measured.note)


def test_a_wrong_gradient_is_not_timed(monkeypatch):
    def spoilt(self, out, d_out):
        d_q, d_k, d_v = backward(self, out, d_out)
        return d_q, d_k, d_v * 1.05

    backward = contenders.Contender.backward
    monkeypatch.setattr(contenders.Contender, "backward", spoilt)
    measured = measure.measure_case(Case("causal", 300, 300), ["tilesieve"], ON_THE_CPU)
    assert measured["tilesieve"].status == "wrong"
    assert measured["tilesieve"].forward_ms is None
    assert measured["tilesieve"].note.startswith("dv is off by 5")


def test_the_order_of_the_turns_rotates(monkeypatch):
    order = []
    monkeypatch.setattr(measure, "_take_turn", lambda who, _: order.append(who) or (lambda: (1, 1)))
    measure._time_in_turns({name: name for name in "abc"}, replace(ON_THE_CPU, rounds=3))
    assert "".join(order) == "abc" + "abc" + "bca" + "cab"


def test_the_summary_keeps_masked_and_dense_apart():
    times = {"full": 1.0, "document": 2.0, "qk_sparse": 8.0}
    results = [
        Result(method, Setting.of(Case(name, 8192, 8192)), 1, Measurement("ok", time), "", "")
        for name in times
        for method, time in (("tilesieve", 1.0), ("flex", times[name]))
    ]
    dense, masked = compare(results)
    assert (dense.suite, dense.rows, masked.rows) == ("dense", 1, 2)
    assert masked.geometric_mean == pytest.approx(4)
    assert (masked.worst, masked.worst_row) == (2, "document 1 x 8K")


def test_a_failing_peer_costs_only_its_own_row(tmp_path, bench, monkeypatch):
    (tmp_path / "flash_attn_interface.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    names = "causal,full,sliding_window,document,qk_sparse"
    rows = json.loads(bench("--mask", names, "--peers", "fa3", "--json").out)["rows"]
    assert [row["status"] for row in rows if row["method"] == "tilesieve"] == ["ok"] * 5
    theirs = [row for row in rows if row["method"] == "fa3"]
    assert [row["status"] for row in theirs] == ["ok", "failed", "wrong", "ok"]
    assert "exit status 9" in theirs[1]["note"]


def test_a_run_resumes_and_never_replaces_rows_unasked(tmp_path, bench):
    assert "geometric mean" in bench("--mask", "causal").out
    first = (tmp_path / "b.csv").read_text()
    assert "--resume" in bench("--mask", "causal", status=2).err
    progress = bench("--mask", "causal,document", "--resume").err
    assert "[1/1] document" in progress
    both = (tmp_path / "b.csv").read_text()
    assert both.startswith(first)
    assert len(both.splitlines()) == 5

    (tmp_path / "b.csv").write_text(both.replace("PyTorch", "another PyTorch"))
    assert "name another --output" in bench("--resume", status=2).err


def test_a_run_resumes_from_a_table_that_spells_its_packing_as_a_float(tmp_path, bench):
    bench("--mask", "document")
    table = (tmp_path / "b.csv").read_text()
    assert table.count(",2,ok,") == 2
    (tmp_path / "b.csv").write_text(table.replace(",2,ok,", ",2.0,ok,"))
    assert "[1/1] causal" in bench("--mask", "document,causal", "--resume").err
    assert len((tmp_path / "b.csv").read_text().splitlines()) == 5


def test_a_case_too_large_for_memory_is_skipped(bench):
    rows = json.loads(bench("--mask", "full", "--batch", "16000000", "--json").out)["rows"]
    assert {row["status"] for row in rows} == {"skipped"}
    assert "GiB of memory" in rows[0]["note"]


def test_eight_bit_precisions_run_beside_native(bench):
    both = "--precision", "int8,int8_fp8"
    report = json.loads(bench(*both, "--mask", "causal", "--json").out)
    rows = {row["method"]: row for row in report["rows"]}
    errors = [rows[f"tilesieve{mode}"]["error"] for mode in ("", "-int8", "-int8_fp8")]
    assert errors == sorted(set(errors))
    assert all(row["status"] == "ok" and not row["backward_ms"] for row in rows.values())
    pairs = {(each["method"], each["peer"]) for each in report["summary"]}
    assert {("tilesieve-int8", "tilesieve"), ("tilesieve-int8_fp8", "sdpa")} <= pairs
    assert "forward only" in bench(*both, "--backward", "--overwrite", status=2).err
