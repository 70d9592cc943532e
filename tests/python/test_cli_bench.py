"""`tilesieve bench` on the CPU, with stand-ins where the peers that need a GPU would be."""

import json
import threading
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilesieve as ts
from tilesieve._lab.bench import contenders, measure, session, steady
from tilesieve._lab.bench.entry import Entry, Platform
from tilesieve._lab.bench.methods import compiled_kernels
from tilesieve._lab.bench.results import Measurement, Result, Setting, parse_results
from tilesieve._lab.bench.suites import SUITES, Choices, cases_of, default_suites, named_cases
from tilesieve._lab.bench.summary import compare
from tilesieve._lab.bench.worker import Worker, WorkerFailed
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case
from tilesieve.cli import main

CPU = Platform("cpu", "cpu", "", 1 << 40, "", ())
FORMAT_1 = Path(__file__).parent / "data" / "bench_attention_v1.csv"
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

# Another build, with nothing but public names. It takes at least 20 ms, and knows no mask.
OTHER_BUILD = """
import time
from torch.nn.functional import scaled_dot_product_attention

__version__ = "0.0.7"

def backends():
    return ["cpu"]

def attention(q, k, v, mask, causal, **_):
    time.sleep(0.02)
    qkv = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*qkv, is_causal=causal).transpose(1, 2)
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


def test_the_suites_of_named_cases():
    models = {name: case for case, name in named_cases("models", Choices()).items()}
    assert len(models) == 16
    window = models["gpt-oss window"]
    assert window.pattern.visible_pairs() == 128 * 8192 - 128 * 127 // 2
    assert Setting.of(window).window == 128

    def shapes(cases):
        return {(case.q_len, case.heads, case.kv_heads, case.head_dim) for case in cases}

    tuned = shapes([*models.values(), *cases_of(SUITES["attention"], Choices())])
    held_out = shapes(named_cases("held-out", Choices()))
    assert len(held_out) == 6
    assert not {shape[0] for shape in held_out} & {shape[0] for shape in tuned}
    lengths = {n for case in named_cases("short", Choices()) for n in case.document_lengths[:-1]}
    assert lengths == set(range(8, 65))
    with pytest.raises(ValueError, match="their own masks and shapes"):
        named_cases("models", Choices(lengths=[4096]))


def test_the_models_run_by_default_unless_a_shape_is_asked_for():
    assert default_suites(True, Choices(dtype="fp16")) == ["models", "attention"]
    assert default_suites(True, Choices(masks=["document"])) == ["attention"]


@pytest.mark.parametrize(("dtype", "sinks"), [("bf16", False), ("fp16", True), ("fp32", False)])
def test_right_results_pass_the_check(dtype, sinks):
    for name in [*masks.NAMES, *irregular.RULES]:
        case = Case(name, 300, 300, 2, 4, 2, 24, 16, dtype, sinks)
        for method in ["tilesieve", *["tilesieve-varlen"] * (name == "document")]:
            measured = measure.check(Entry(method, case, CPU, backward=True))
            assert measured.status == "ok", (name, measured.note)
    measure.release()


def test_a_wrong_gradient_is_not_timed(monkeypatch):
    def spoilt(self, out, d_out):
        d_q, d_k, d_v = backward(self, out, d_out)
        return d_q, d_k, d_v * 1.05

    backward = contenders.Contender.backward
    monkeypatch.setattr(contenders.Contender, "backward", spoilt)
    measured = measure.check(Entry("tilesieve", Case("causal", 300, 300), CPU, backward=True))
    assert measured.status == "wrong"
    assert measured.note.startswith("dv is off by 5")


@pytest.mark.parametrize("between_products", [False, True])
def test_only_the_settled_calls_are_timed(monkeypatch, between_products):
    """On a made-up card, whose calls take 1 ms until it has been busy for 0.3 s, and then 2."""
    now, order = [0.0], []

    def spend(what, seconds):
        order.append(what)
        now[0] += seconds

    monkeypatch.setattr(steady.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(steady.torch.cuda, "Event", lambda **_: None)
    monkeypatch.setattr(steady, "matrix_product", lambda _: lambda: spend("P", 0.005))
    milliseconds = steady.time_steadily(
        lambda: spend("c", 0.001 if now[0] < 0.3 else 0.002), "cuda", between_products
    )
    assert milliseconds == pytest.approx(2)
    assert 0.5 <= now[0] < 0.53
    assert "".join(order).replace("Pcc" if between_products else "c", "") == ""


class ScriptedWorker:
    """A turn takes as many milliseconds as the method's name has letters."""

    is_running = True

    def __init__(self, log):
        self.log = log

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, function, entry=None, *arguments):
        if function in ("find_platform", "list_backends", "release"):
            return CPU if function == "find_platform" else ["sm90"]
        if function == "keep_card_busy":
            return self.log.append(("busy" if entry else "free", None, self))
        self.log.append((function, entry.method, *arguments, self))
        if entry.method == "cuflex":
            raise WorkerFailed("no kernel")
        answers = {"check": Measurement("ok"), "is_short": arguments == ("forward",)}
        return answers.get(function, len(entry.method))


@pytest.fixture
def scripted(monkeypatch):
    log = []
    monkeypatch.setattr(session, "Worker", lambda *_: ScriptedWorker(log))
    with session.Session(session.Options(backward=True, rounds=2, timeout=1)) as opened:
        opened.open("sm90")
        yield opened, log


def test_methods_take_whole_turns_in_a_rotating_order_under_one_load(scripted):
    opened, log = scripted
    measured = opened.measure(Case("causal", 300, 300), ["a", "bb", "ccc"])
    turns = [call[1:4] for call in log if call[0] == "take_turn"]
    assert [turn[0][0] for turn in turns] == list("abc" + "abc" + "bca" + "bca")
    assert {turn[1:] for turn in turns} == {("forward", True), ("step", False)}
    assert (measured["bb"].forward_ms, measured["bb"].step_ms, measured["bb"].spread) == (2, 2, 0)


def test_the_card_is_kept_busy_except_while_it_is_timed(scripted):
    opened, log = scripted
    opened.measure(Case("causal", 300, 300), ["a", "bb"])
    phases = [name for name, _ in groupby(call[0] for call in log)]
    assert phases == ["busy", "check", "get_ready", "free", "is_short", "take_turn", "busy"]


def test_the_ballast_runs_until_it_is_ended(monkeypatch):
    products = threading.Semaphore(0)
    monkeypatch.setattr(steady, "matrix_product", lambda _: products.release)
    threads = threading.active_count()
    ballast = steady.Ballast("cpu")
    assert all(products.acquire(timeout=60) for _ in range(3))
    ballast.end()
    assert threading.active_count() == threads


def test_a_peer_is_timed_where_it_compiled_and_one_that_cannot_is_given_up(scripted):
    opened, log = scripted
    cases = [Case(name, 300, 300) for name in ("causal", "document", "full", "qk_sparse")]
    assert len({compiled_kernels("cuflex", case) for case in cases}) == 1
    opened.compile({case: ["fa4", "cuflex"] for case in cases}, print)
    homes = {call[-1] for call in log if call[1] == "fa4"}
    measured = [opened.measure(case, ["fa4", "cuflex"]) for case in cases]
    assert [(each["fa4"].status, each["cuflex"].status) for each in measured] == [
        ("ok", "failed")
    ] * 4
    assert sorted(call[1] for call in log if call[0] == "check") == ["cuflex"] * 2 + ["fa4"] * 4
    assert {call[-1] for call in log if call[1] == "fa4"} == homes


def test_a_worker_that_hangs_is_ended():
    with Worker("time", timeout=0.1) as worker, pytest.raises(WorkerFailed, match="no answer in"):
        worker.call("sleep", 1000)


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


def test_the_summary_takes_the_best_peer_of_each_row_and_pass():
    times = {
        "vit": {"tilesieve": (1, 4), "baseline": (0.5, 2), "fa4": (2, 12), "cuflex": (3, 8)},
        "gpt2": {"tilesieve": (1, 4), "baseline": (8, 8), "fa4": (9, 2), "cuflex": (8, 6)},
    }
    cases = {name: case for case, name in named_cases("models", Choices()).items()}
    results = [
        Result(method, Setting.of(cases[name]), 1, Measurement("ok", *ms), "", "", "models", name)
        for name in times
        for method, ms in times[name].items()
    ]
    summary = {
        (each.peer, each.which): (
            round(each.geometric_mean, 6),
            round(each.worst, 6),
            each.worst_row,
        )
        for each in compare(results)
    }
    assert summary["best peer", "forward"] == (4, 2, "vit")
    assert summary["best peer", "step"] == (1, 0.5, "gpt2")
    assert summary["baseline", "forward"] == (2, 0.5, "vit")


def test_another_build_is_timed_in_the_same_run(tmp_path, bench):
    assert "holds no package tilesieve" in bench("--baseline", "old", status=2).err
    (tmp_path / "old" / "tilesieve").mkdir(parents=True)
    (tmp_path / "old" / "tilesieve" / "__init__.py").write_text(OTHER_BUILD)
    printed = bench("--mask=causal,document,full", "--case=causal,doc", "--baseline=old", "--json")
    rows = {(row["method"], row["mask"]): row for row in json.loads(printed.out)["rows"]}
    assert len(rows) == 6
    assert rows["baseline", "causal"]["note"] == "tilesieve 0.0.7" != f"tilesieve {ts.__version__}"
    assert rows["baseline", "causal"]["forward_ms"] >= 20
    assert rows["baseline", "document"]["status"] == "failed"
    assert rows["tilesieve", "document"]["status"] == "ok"


def test_a_table_of_format_1_opens_whole_and_gets_no_steady_rows(tmp_path, bench):
    results = parse_results(FORMAT_1.read_text(), FORMAT_1)
    lines = [line.split(",") for line in FORMAT_1.read_text().splitlines()]
    for which in ("forward", "backward", "total"):
        stored = [float(line[lines[0].index(f"{which}_tflops")]) for line in lines[1:]]
        assert [result.tflops(which) for result in results] == pytest.approx(stored, rel=1e-5)
    (tmp_path / "b.csv").write_text(FORMAT_1.read_text())
    assert "timed call by call in turns" in bench("--resume", status=2).err
    assert (tmp_path / "b.csv").read_text() == FORMAT_1.read_text()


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
    assert table.count(",2,0,ok,") == 2
    (tmp_path / "b.csv").write_text(table.replace(",2,0,ok,", ",2.0,0,ok,"))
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
    assert all(row["status"] == "ok" and not row["step_ms"] for row in rows.values())
    pairs = {(each["method"], each["peer"]) for each in report["summary"]}
    assert {("tilesieve-int8", "tilesieve"), ("tilesieve-int8_fp8", "sdpa")} <= pairs
    assert "forward only" in bench(*both, "--backward", "--overwrite", status=2).err


def test_batch_invariance_is_compared_with_the_default(bench):
    report = json.loads(bench("--batch-invariant", "--mask", "causal", "--json").out)
    compared = {(each["method"], each["peer"], each["which"]) for each in report["summary"]}
    assert ("tilesieve-invariant", "tilesieve", "step") in compared


def test_planning_is_timed_by_calls_that_must_plan(monkeypatch):
    """A mask is planned at its first call, and not when it is built."""
    used, clock = [], [0.0]

    def attention(q, k, v, mask, **_):
        clock[0] += 1e-3 if any(mask is earlier for earlier in used) else 1.05e-3
        used.append(mask)

    monkeypatch.setattr(ts, "attention", attention)
    monkeypatch.setattr(steady, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    entry = Entry("tilesieve", Case("document", 300, 300), CPU, backward=False)
    assert measure.planning_microseconds(entry) == pytest.approx(50)


@pytest.mark.gpu
def test_a_steady_run_on_the_gpu(tmp_path, capsys):
    chosen = ["--suite=models,short", "--case=vit,encoder", "--peers=cudnn,varlen", "--rounds=1"]
    assert main(["bench", *chosen, "--json", "-o", str(tmp_path / "b.csv")]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    ours = ["tilesieve", "cudnn", "tilesieve", "tilesieve-varlen", "varlen"]
    assert [(row["method"], row["status"]) for row in rows] == [(name, "ok") for name in ours]
    assert rows[0]["device"] == torch.cuda.get_device_name()
