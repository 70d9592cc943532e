import json
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

import tilesieve as ts
from fp8_support import (
    E5M2,
    assert_near,
    bits,
    explain,
    operand,
    product,
)
from oracle import device_of
from tilesieve.fp8._tuning import bucket


def operands(m, n=64, k=256, backend="cpu", scaling="row"):
    a, scale_a = operand((m, k), "tensor", backend)
    b, scale_b = operand((n, k), scaling, backend)
    return a, b, scale_a, scale_b


def tune(m=16, n=64, k=256, **options):
    return ts.fp8.tune(m, n, k, device="cpu", **options)


def entries(path):
    return json.loads(path.read_text())["entries"]


def edit_entries(path, **fields):
    changed = [entry | fields for entry in entries(path)]
    path.write_text(json.dumps({"version": 1, "entries": changed}))


def test_buckets():
    counts = [0, 1, 16, 17, 100, 128, 129, 193, 257, 1000, 1025, 8192, 10**7]
    expected = [16, 16, 16, 32, 128, 128, 192, 256, 384, 1024, 1536, 8192, 16384]
    assert [bucket(m) for m in counts] == expected


def test_a_call_does_not_tune_unless_asked(cache):
    ts.fp8.matmul(*operands(4))
    with ts.fp8.tuning():
        ts.fp8.matmul(*operands(4), backend="sim")
        with ts.fp8.tuning(False):
            ts.fp8.matmul(*operands(4))
    assert not cache.parent.exists()


def test_the_call_that_tunes_and_the_next_agree_and_leave_the_inputs(cache, fast_backend):
    arguments = operands(100, 256, 1024, fast_backend)
    before = [bits(x) for x in arguments]
    with ts.fp8.tuning():
        first = ts.fp8.matmul(*arguments, out_dtype="fp32")
        saved = cache.read_text()
        second = ts.fp8.matmul(*arguments, out_dtype="fp32")
    assert bits(first) == bits(second) == bits(ts.fp8.matmul(*arguments, out_dtype="fp32"))
    assert_near(first, product(*arguments))
    assert [bits(x) for x in arguments] == before
    assert cache.read_text() == saved
    [entry] = entries(cache)
    assert (entry["m"], entry["n"], entry["k"]) == (128, 256, 1024)
    assert 0 < entry["microseconds"] <= entry["default_microseconds"]
    assert entry["candidates"] > 1


@pytest.mark.parametrize(
    "options",
    [
        {"scaling": "block", "bias": True, "activation": "gelu"},
        {"gated": True, "activation": "silu", "out_dtype": "e4m3"},
        {"batch": 3, "a_dtype": "e5m2", "accumulate": "fast", "batch_invariant": True},
    ],
    ids=str,
)
def test_the_tuner_accepts_right_results_of_every_kind(fast_backend, options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = ts.fp8.tune(20, 77, 300, device=device_of(fast_backend), **options)
    assert (result.m, result.was_cached) == (32, False)
    assert ts.fp8.tune(32, 77, 300, device=device_of(fast_backend), **options).was_cached


def test_the_bucket_serves_first_and_then_the_nearest_tuned_m(cache):
    assert explain(*operands(100)).source == "cost model"
    tune(128)
    slowest = explain(*operands(100)).candidates[-1]
    edit_entries(cache, variant=slowest)
    assert explain(*operands(101))[:2] == (slowest, "entry")
    assert explain(*operands(101, n=80)).source == "cost model"
    # Another bucket borrows a variant that suits it, and not one that does not.
    edit_entries(cache, variant=explain(*operands(64)).candidates[0])
    assert explain(*operands(63)).source == "nearest entry"
    edit_entries(cache, variant=explain(*operands(64)).candidates[-1])
    assert explain(*operands(62)).source == "cost model"


def test_each_kind_of_product_has_its_own_entry(cache):
    a, b, scale_a, scale_b = operands(4)
    with ts.fp8.tuning():
        ts.fp8.matmul(a, b, scale_a, scale_b)
        ts.fp8.matmul(a.to(E5M2), b, scale_a, scale_b)
        ts.fp8.matmul(*operands(4, scaling="tensor"))
        ts.fp8.matmul(*operands(4, scaling="block"))
        ts.fp8.gated_matmul(a, b, b, scale_a, scale_b, scale_b)
        for options in (
            {"out_dtype": "fp16"},
            {"activation": "silu"},
            {"bias": torch.ones(64)},
            {"accumulate": "fast"},
            {"batch_invariant": True},
        ):
            ts.fp8.matmul(a, b, scale_a, scale_b, **options)
    assert len(entries(cache)) == 10
    assert tune(scaling="block").was_cached


@pytest.mark.parametrize("change", [{"variant": "gone"}, {"kernels": 0}, {"device": "another"}])
def test_a_stale_entry_is_a_miss(cache, change):
    tune()
    edit_entries(cache, **change)
    assert explain(*operands(3)).source == "cost model"
    assert not tune().was_cached
    assert len(entries(cache)) == (1 if "variant" in change else 2)


def test_a_truncated_cache_is_kept_aside_and_its_whole_entries_survive(cache):
    for n in (16, 32, 48):
        tune(n=n)
    truncated = cache.read_text()[:-40]
    cache.write_text(truncated)
    arguments = operands(3, n=16)
    with pytest.warns(RuntimeWarning, match=f"{cache} was damaged"):
        y = ts.fp8.matmul(*arguments, out_dtype="fp32")
    assert_near(y, product(*arguments))
    assert cache.with_name("gemm.json.damaged").read_text() == truncated
    assert [entry["n"] for entry in entries(cache)] == [16, 32]


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[]", b"[" * 10**5, b'{"version": 1, "entries": [{"m": "x"}]}'],
    ids=len,
)
def test_no_damaged_cache_is_overwritten(cache, content):
    cache.parent.mkdir()
    for aside in ("gemm.json.damaged", "gemm.json.damaged2"):
        cache.write_bytes(content)
        with pytest.warns(RuntimeWarning, match="was damaged"):
            tune()
        assert cache.with_name(aside).read_bytes() == content


def test_a_newer_format_is_left_alone(cache):
    cache.parent.mkdir()
    cache.write_text('{"version": 2}')
    with pytest.warns(RuntimeWarning, match="format version 2"):
        tune()
    assert cache.read_text() == '{"version": 2}'


@pytest.mark.parametrize("obstacle", ["read-only", "folder", "under a file"])
def test_a_cache_that_cannot_be_saved_warns_and_lives_in_memory(cache, obstacle):
    if obstacle == "read-only":
        tune(n=16)
        cache.chmod(0o444)
    elif obstacle == "folder":
        cache.mkdir(parents=True)
    else:
        cache.parent.touch()
    with pytest.warns(RuntimeWarning, match=str(cache)):
        tune()
    assert tune().was_cached
    if obstacle == "read-only":
        assert len(entries(cache)) == 1


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("TILESIEVE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tune()
    assert ts.fp8.cache_path() == tmp_path / "tilesieve" / "gemm.json"
    assert len(entries(ts.fp8.cache_path())) == 1


TUNE_AND_REPORT = """
import sys
sys.modules["torch"] = None  # starts sooner
import tilesieve as ts
for k in range(1, int(sys.argv[2])):
    ts.fp8.tune(1, int(sys.argv[1]), k, device="cpu")
    print(k, flush=True)
"""


def test_concurrent_and_killed_runs_lose_no_finished_entry(cache):
    def start(n, count):
        command = [sys.executable, "-c", TUNE_AND_REPORT, str(n), str(count)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    runs = {1: start(1, 10**6)} | {n: start(n, 13) for n in (2, 3, 4)}
    try:
        first = runs[1].stdout.readline()
        time.sleep(0.1)
    finally:
        runs[1].kill()
    finished = {(1, int(first))}
    for n, run in runs.items():
        with run:
            finished |= {(n, int(k)) for k in run.stdout.read().split()}
        assert run.returncode == (-signal.SIGKILL if n == 1 else 0)
    assert finished <= {(entry["n"], entry["k"]) for entry in entries(cache)}
    assert not list(cache.parent.glob("*damaged*"))


@pytest.mark.gpu
def test_nothing_is_tuned_during_a_capture(cache):
    arguments = operands(8, backend="sm90")
    graph = torch.cuda.CUDAGraph()
    with ts.fp8.tuning(), torch.cuda.graph(graph):
        y = ts.fp8.matmul(*arguments, out_dtype="fp32")
    graph.replay()
    assert_near(y, product(*arguments))
    assert not cache.exists()


def test_the_simulator_cannot_be_tuned():
    with pytest.raises(ValueError, match="'sim' cannot be tuned"):
        tune(backend="sim")


def test_each_set_of_kernels_reads_only_its_own_entries(cache, monkeypatch):
    tune()
    arguments = operands(16)
    for device, kernels, variant in (
        ("simulator, 8 SMs", "sm90", "narrow64x64_stages6_split2_prefetch"),
        ("simulator, 8 SMs, sm80", "sm80", "mma64x64_stages6_band16"),
    ):
        own = cache.with_name(f"{kernels}.json")
        own.write_bytes(cache.read_bytes())
        edit_entries(own, device=device, variant=variant)
        monkeypatch.setenv("TILESIEVE_CACHE", str(own))
        for simulated in ("sm90", "sm80"):
            monkeypatch.setenv("TILESIEVE_SIM_KERNELS", simulated)
            chosen = explain(*arguments, backend="sim").variant
            assert (chosen == variant) == (simulated == kernels)


def test_an_entry_for_a_paired_variant_of_the_first_release_serves(cache):
    tune()
    variant = "wide128x128_stages6_paired_cluster1x2_band16"
    edit_entries(cache, device="simulator, 8 SMs", variant=variant)
    assert explain(*operands(16), backend="sim").variant == variant.replace("_paired", "")


def test_a_cache_of_format_1_serves_and_keeps_its_entries(cache):
    """Written by 0.1.0; its device and variant are the simulator's, so that it serves anywhere."""
    cache.parent.mkdir()
    cache.write_bytes((Path(__file__).parent / "data" / "tuning_cache_v1.json").read_bytes())
    (old,) = entries(cache)
    assert explain(*operands(16), backend="sim")[:2] == (old["variant"], "entry")
    tune(experts=2)
    assert old in entries(cache)


@pytest.mark.gpu
def test_sm80_is_tuned_apart_from_sm90(cache):
    assert ts.fp8.tune(64, 512, 512, backend="sm80").variant.startswith("mma")
    assert not ts.fp8.tune(64, 512, 512, backend="sm90").was_cached
    assert len(entries(cache)) == 2
