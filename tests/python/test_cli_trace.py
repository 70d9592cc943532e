"""`tilesieve trace`, and `schedule --trace`."""

import json
from itertools import accumulate, pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tilesieve as ts
from tilesieve._lab.traces import recording, saved, tensor_cores
from tilesieve._lab.traces.trace import Lane, Span, Trace
from tilesieve.cli import main

STORED = str(Path(__file__).parent / "data" / "forward_trace_v1.json")
KINDS = {"wait for operands": "wait", "QK": "product", "PV": "product", "softmax": "work"}
KINDS |= {"wait for readers": "wait", "load": "work"}


def lane(role, warp, step, steps=20):
    stages, cycles = zip(*step * steps, strict=True)
    times = pairwise(accumulate(cycles, initial=0))
    return Lane(role, warp, [Span(name, *ends) for name, ends in zip(stages, times, strict=True)])


def write_trace(path, waiting=100, softmax=1300, problem="made up"):
    step = [("wait for operands", waiting), ("QK", 400), ("softmax", softmax), ("PV", 200)]
    loader = lane("loader", 0, [("wait for readers", 1800), ("load", 200)])
    lanes = [loader, lane("math", 4, step), lane("math", 8, step)]
    saved.write(path, Trace("forward", problem, "no card", 0, 1e-3, 1.02e-3, KINDS, lanes))
    return str(path)


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.json")


def as_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_table_gives_busy_and_waiting_time(capsys, trace):
    result = as_json(capsys, "trace", "--load", trace)
    assert (result["steps"], result["cycles_a_step"]) == (20, 2000)
    assert result["waiting"] == pytest.approx({"math": 0.05, "loader": 0.9})
    assert result["cost_of_stamps"] == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("costs", "stage"),
    [({}, "softmax"), ({"softmax": 500}, "QK"), ({"waiting": 2000}, "wait for operands")],
)
def test_the_limiting_stage_is_named(capsys, tmp_path, costs, stage):
    assert main(["trace", "--load", write_trace(tmp_path / "trace.json", **costs)]) == 0
    assert f"The limiting stage is {stage}." in capsys.readouterr().out


def test_a_saved_trace_is_exported(tmp_path):
    trace = write_trace(tmp_path / "trace.json", problem="<b>&$x^$")
    copy, perfetto, picture = (tmp_path / name for name in ("copy.json", "p.json", "t.svg"))
    outputs = ["-o", copy, "--perfetto", perfetto, "--timeline", picture]
    assert main(["trace", "--load", trace, *map(str, outputs)]) == 0
    assert copy.read_text() == (tmp_path / "trace.json").read_text()
    events = json.loads(perfetto.read_text())["traceEvents"]
    assert sum(event["dur"] for event in events if event["name"] == "QK") == pytest.approx(16)
    assert ElementTree.parse(picture).find(".//{*}b") is None
    assert "&lt;b&gt;&amp;$x^$" in picture.read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"format": "tilesieve trace"', '"traceEvents": []', "Perfetto"),
        ('"seconds": 0.001', '"seconds": 0', "`seconds`"),
        ('"cycles":[1800,', '"cycles":[-1,', "lanes[0].cycles"),
        ('"cycles":[1800,', '"cycles":[', "40 entries"),
        ('"role":"math"', '"role":"idle"', "took no step"),
        ("\n ]\n}", "", "line"),
    ],
)
def test_a_damaged_trace_names_the_cause(capsys, tmp_path, trace, old, new, cause):
    damaged = tmp_path / "damaged.json"
    damaged.write_text((tmp_path / "trace.json").read_text().replace(old, new))
    assert main(["trace", "--load", str(damaged), "-o", trace]) != 0
    assert cause in capsys.readouterr().err
    assert saved.read(tmp_path / "trace.json").steps == 20


def test_an_export_cannot_replace_the_trace(capsys, trace):
    assert main(["trace", "--load", trace, "--perfetto", trace]) != 0
    assert "both name" in capsys.readouterr().err


def test_stamps_are_read_across_the_wrap_of_the_clock():
    def warp(role, *clocks):
        words = [clock % 2**24 << 8 | stage for stage, clock in enumerate(clocks)]
        return recording.WarpStamps(role, np.array(words, np.uint32).tobytes(), False)

    warps = [warp("loader", 2**24 + 5, 2**24 + 9), warp("math", 2**24 - 10, 2**24 - 1, 2**24 + 30)]
    loader, math = recording.lanes_of(warps, ["a", "b", "c"])
    assert loader.spans == [("a", 15, 19)]
    assert math.spans == [("a", 0, 9), ("b", 9, 40)]


@pytest.mark.skipif("sm90" in ts.backends(), reason="there is a Hopper GPU")
def test_recording_says_that_it_needs_a_gpu(capsys):
    assert main(["trace"]) != 0
    assert "needs a Hopper GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "stage"),
    [("forward", "softmax"), ("backward", "softmax"), ("int8_fp8", "PV"), ("fp8", "store")],
)
def test_each_kernel_is_recorded(capsys, kernel, stage):
    size = ["--shape", "1024,1024,1024"] if kernel == "fp8" else ["--length", "1K"]
    result = as_json(capsys, "trace", kernel, *size)
    assert stage in {time["stage"] for time in result["stages"] if time["role"] == "math"}
    assert len(result["waiting"]) > 1
    assert 0 < result["tensor_cores_busy"] <= 1


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "steps"), [("forward", 8), ("int8", 8), ("backward", 16)])
def test_every_tile_counts_as_a_step(capsys, monkeypatch, kernel, steps):
    monkeypatch.setenv("TILESIEVE_SMS", "1")
    result = as_json(capsys, "trace", kernel, "--mask", "full", "--length", "1K", "--heads", "1")
    assert result["steps"] == 8 * steps  # for each of 8 items


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [["128"], ["192", "--dv", "128"], ["256"]], ids=" ".join)
def test_backward_products_do_not_count_as_waiting_for_a_step(capsys, head_dim):
    problem = ["--mask", "full", "--length", "2K", "--head-dim", *head_dim]
    stages = as_json(capsys, "trace", "backward", *problem)["stages"]
    shares = {time["stage"]: time["share"] for time in stages if time["role"] == "math"}
    assert shares["wait for step"] < shares["dV, dK and dQ"]


def test_the_schedule_takes_a_traces_costs(capsys, trace):
    result = as_json(capsys, "schedule", "--trace", trace)
    assert result["depth"] == 0
    assert result["per_tile"] == pytest.approx(result["measured_per_tile"], rel=0.03)
    faster = as_json(capsys, "schedule", "--trace", trace, "--softmax", "800")
    assert faster["per_tile"] == pytest.approx(result["per_tile"] - 500, rel=0.03)


def test_a_trace_from_an_h200_opens_and_is_predicted(capsys):
    result = as_json(capsys, "trace", "--load", STORED)
    assert (result["steps"], result["limit"]["stage"]) == (247, "softmax")
    predicted = as_json(capsys, "schedule", "--trace", STORED)["per_tile"]
    assert predicted == pytest.approx(result["cycles_a_step"], rel=0.15)


@pytest.mark.parametrize(
    ("kernel", "problem", "warpgroups", "cycles"),
    [
        ("forward", "causal, 1 x 8K, 16 x 128 bf16", 2, 2048),
        ("forward", "full, 2 x 300, 8/2 x 72 bf16", 2, 1280),
        ("int8", "full, 2 x 300, 8/2 x 72 bf16", 2, 1536),
        ("forward", "full, 1 x 8K, 8 x 192/128 bf16", 2, 1920),
        ("forward", "full, 1 x 8K, 32 x 64 bf16", 3, 1152),
        ("int8", "full, 1 x 8K, 16 x 128 bf16", 2, 1536),
        ("int8_fp8", "full, 1 x 8K, 8 x 192/128 bf16", 2, 1024),
        ("backward", "full, 1 x 8K, 16 x 128 bf16", 2, 2560),
        ("backward", "full, 1 x 8K, 16 x 64 bf16", 2, 2560),
        ("backward", "full, 4 x 257, 16 x 64 bf16", 2, 1920),
        ("fp8", "4096 x 4096 x 4096, row scales, wide128x256_stages4_cluster2x1_band8", 2, 1024),
    ],
)
def test_the_tensor_cores_own_time(kernel, problem, warpgroups, cycles):
    lanes = [lane("math", 4 * n, [("wait for operands", 9), ("QK", 9)]) for n in range(warpgroups)]
    trace = tensor_cores.counted(Trace(kernel, problem, "", 0, 1, 1, KINDS, lanes))
    assert trace.tensor_core_cycles == cycles


def test_a_kernel_near_the_floor_is_called_busy(capsys, tmp_path):
    path = write_trace(tmp_path / "t.json", softmax=1650, problem="full, 1 x 8K, 16 x 128 bf16")
    assert main(["trace", "--load", path]) == 0
    printed = capsys.readouterr().out
    assert "are 87% busy" in printed
    assert "The tensor cores are the limit" in printed


@pytest.mark.parametrize("options", [[], ["--softmax", "0", "--latency", "0"]])
def test_no_prediction_is_under_the_tensor_cores_time(capsys, options):
    result = as_json(capsys, "schedule", "--trace", STORED, *options)
    assert min(depth["per_tile"] for depth in result["depths"]) >= 2048


def test_a_long_schedule_shows_a_window(capsys):
    assert main(["schedule", "--trace", STORED]) == 0
    assert "S123--" in capsys.readouterr().out


def test_the_schedule_needs_costs(capsys):
    assert main(["schedule", "--qk", "1", "--pv", "1"]) != 0
    assert "missing --softmax, --rescale" in capsys.readouterr().err
