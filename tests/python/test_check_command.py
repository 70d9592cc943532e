"""`check` and `banks` on the real kernels, and the simulator as a back end."""

import json
import shlex
import shutil
import time

import numpy as np
import pytest

import tilesieve as ts
from tilesieve._lab import simulated
from tilesieve._lab.nsight import workload
from tilesieve.cli import main


def run(capsys, *words):
    status = main([*words, "--json"])
    return status, json.loads(capsys.readouterr().out)


def reports(result):
    return "\n\n".join(f"{fault['report']}\n{fault['replay']}" for fault in result["faults"])


def test_no_kernel_has_a_race_or_a_deadlock(capsys):
    status, result = run(capsys, "check")
    assert status == 0, reports(result)
    assert result["schedules"] == 6
    assert {"forward/bf16/128x128", "backward/bf16/256x256", "planner"} <= set(result["cases"])
    assert {"sm80_forward/bf16/128x128", "sm80_backward/bf16/256x256"} <= set(result["cases"])


def test_nor_has_a_variant_that_synchronises_like_another():
    distinct = simulated.select([], [], every_variant=False)
    others = [case for case in simulated.select([], [], every_variant=True) if case not in distinct]
    assert any(case.variant == "forward/fp16/64x64" for case in others)
    results = simulated.run_all(others, lambda c: simulated.check(c, sum(c.position), 1), print)
    assert [(str(case), finding.report) for case, finding in results if finding] == []


def test_no_kernel_has_a_bank_conflict(capsys):
    status, result = run(capsys, "banks", "--max", "0")
    assert [line for line in result["lines"] if line["conflicts"]] == []
    assert status == 0
    seen = {(line["kernel"], line["instruction"]) for line in result["lines"]}
    assert {("attention_forward", "stmatrix.x4"), ("attention_backward", "ld.128")} <= seen
    assert ("sm80_attention_backward", "cp.async.128") in seen
    assert all(line["wavefronts"] >= line["instructions"] > 0 for line in result["lines"])


def test_a_conflict_fails_the_limit(capsys, monkeypatch):
    line = simulated.BankLine("kernel", "kernel.cuh", 7, "ld.32", 1, 8, 7)
    monkeypatch.setattr(simulated, "banks", lambda _case: [line])
    cases = len(simulated.select(["planner"], [], every_variant=True))
    assert cases > 1
    assert main(["banks", "planner", "--max", str(7 * cases)]) == 0
    assert main(["banks", "planner", "--max", str(7 * cases - 1)]) == 1
    output = capsys.readouterr()
    assert "kernel.cuh:7" in output.out
    assert f"kernel has {7 * cases} conflicts" in output.err


def test_a_fault_is_printed_with_the_command_that_replays_it(capsys, monkeypatch):
    calls = []

    def check(case, first_seed, schedules):
        calls.append((str(case), first_seed, schedules))
        return simulated.Finding("race", "race in [kernel]", 4) if case.name == "causal" else None

    monkeypatch.setattr(simulated, "check", check)
    assert main(["check", "forward/bf16/64x64"]) == 1
    output = capsys.readouterr().out
    assert "race in [kernel]" in output
    replay = output.split("replay: ")[1].splitlines()[0]
    calls.clear()
    assert main(shlex.split(replay)[1:]) == 1
    assert calls == [("forward/bf16/64x64 causal", 4, 1)]


def test_a_name_picks_variants(capsys):
    _, distinct = run(capsys, "check", "forward", "--list")
    _, every = run(capsys, "check", "forward", "--list", "--all")
    _, named = run(capsys, "check", "*/fp16/64x64", "--list")
    assert set(distinct) < set(every)
    assert all(name.startswith("forward/") for name in every)
    kinds = "forward", "backward", "int8", "int8_fp8"
    kinds += "tall_forward", "sm80_forward", "sm80_backward", "paged", "sm80_paged"
    kinds += ("one_cell_forward",)
    assert set(named) == {f"{kind}/fp16/64x64" for kind in kinds} | {"forward/fp16/64x64/low"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["check", "sideways"], "no kernel matches 'sideways'; there are append_kv, backward, "),
        (["check", "int8/fp32"], "there are int8/bf16/64x64, "),
        (["check", "forward", "--case", "none"], "no case matches 'none'; there are 1-tile"),
        (["check", "--seed", "-1"], "--seed"),
        (["check", "--schedules", "0"], "--schedules"),
        (["banks", "--ncu", "--log", "file"], "give one of them"),
        (["banks", "--log", "file", "forward"], "takes no kernels"),
    ],
)
def test_bad_usage_names_its_cause(capsys, monkeypatch, words, cause):
    monkeypatch.setenv("TERM", "dumb")
    assert main(words) == 2
    assert cause in capsys.readouterr().err


def test_profiled_kernels_are_matched_to_simulated_ones():
    names = ["void entry<ForwardKernel<Forward<BFloat16>>>(Params)", "somebody_elses(float *)"]
    assert workload.predict(names) == {names[0]: 0}


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("ncu") is None, reason="needs Nsight Compute")
def test_nsight_measures_the_kernels_beside_the_simulator(capsys):
    status = main(["banks", "--ncu", "--json"])
    output = capsys.readouterr()
    if "ERR_NVGPUCTRPERM" in output.err:
        pytest.skip("no permission to read the GPU's counters")
    assert status == 0, output.err
    for kernel in ("ForwardKernel", "BackwardKernel"):
        (measured,) = (k for k in json.loads(output.out)["kernels"] if kernel in k["name"])
        assert measured["simulated"] == 0
        assert {"load", "store"} <= set(measured["conflicts"])


def test_a_problem_too_large_to_simulate_is_refused_at_once():
    q = np.zeros((1, 32768, 1, 8), np.float16)
    start = time.process_time()
    with pytest.raises(ValueError, match=r"at most 16384 tiles .* makes 65536"):
        ts.attention(q, q, q, backend="sim")
    assert time.process_time() - start < 5
