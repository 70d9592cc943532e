"""`tilesieve run` and `info`, and what all commands have in common."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tilesieve as ts
from tilesieve import _ops
from tilesieve._lab.workloads import masks
from tilesieve.cli import _COMMANDS, main

SMALL = ["--length", "200", "--heads", "2", "--head-dim", "32"]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch, tmp_path):
    monkeypatch.setattr("tilesieve._lab.trial._SECONDS_OF_TIMING", 1e-4)
    monkeypatch.chdir(tmp_path)


def run(capsys, *arguments, status=0, backend="cpu"):
    assert main(["run", "--backend", backend, *arguments, "--json"]) == status
    out, err = capsys.readouterr()
    return err if status == 2 else json.loads(out)["cases"]


@pytest.mark.parametrize("name", _COMMANDS)
def test_every_command_has_help(capsys, name):
    assert main([name, "--help"]) == 0
    assert f"tilesieve {name}" in capsys.readouterr().out


def test_no_arguments_and_no_pytorch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    script = "import sys, tilesieve.cli as c; sys.modules['torch'] = None; exit(c.main(['run']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "causal_document" in done.stdout
    assert done.stdout.endswith("test success\n")


def test_info(capsys):
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["backends"] == ts.backends()
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"tilesieve {ts.__version__}\n"


@pytest.mark.parametrize(
    ("content", "state"), [('{"entries": [{}, {}]}', "2 entries"), ('{"entr', "unreadable")]
)
def test_info_describes_the_tuning_cache(tmp_path, capsys, monkeypatch, content, state):
    (tmp_path / "cache.json").write_text(content)
    monkeypatch.setenv("TILESIEVE_CACHE", str(tmp_path / "cache.json"))
    assert main(["info"]) == 0
    assert f"cache.json ({state})" in capsys.readouterr().out


def test_every_mask_with_gradients(capsys, backend):
    options = ["--mask", "all", "--kv-heads", "1", "--sinks", "--backward"]
    cases = run(capsys, *SMALL, *options, backend=backend)
    assert [case["name"] for case in cases] == list(masks.NAMES)
    checked = {check["name"] for check in cases[0]["checks"]}
    assert checked == {"out", "lse", "d_q", "d_k", "d_v", "d_sinks"}


def test_own_documents_count_visible_pairs(tmp_path, capsys):
    (tmp_path / "lengths.txt").write_text("100\n50\n")
    (case,) = run(
        capsys, "--documents", "lengths.txt", "--heads", "3", "--batch", "2", "--dv", "64"
    )
    assert case["operations"] == 2 * (128 + 64) * (5050 + 1275) * 3 * 2


@pytest.mark.parametrize("length", ["200", "3000"], ids=["whole", "sampled"])
@pytest.mark.parametrize("result", ["d_q", "d_k"])
def test_a_wrong_tile_fails(capsys, monkeypatch, length, result):
    def spoilt(inputs, results, d_out, d_lse, gradients, options):
        backward_into(inputs, results, d_out, d_lse, gradients, options)
        getattr(gradients, result[-1]).stored()[:, 64:128] = 0

    backward_into = _ops.backward_into
    monkeypatch.setattr(_ops, "backward_into", spoilt)
    (case,) = run(
        capsys, *SMALL[2:], "--length", length, "--mask", "causal", "--backward", status=1
    )
    assert case["checked_whole"] == (length == "200")
    assert [check["name"] for check in case["checks"] if not check["passed"]] == [result]


def test_cases_and_their_names(capsys):
    first, second = run(capsys, "--cases", "64,10,300,16; 32,5,7;")
    assert (first["name"], first["dtype"]) == ("case_float_H_64_S0_10_S1_300", "fp16")
    assert (first["wanted_tile"], first["tile"]) == ([16], [64, 64])
    assert second["operations"] == 4 * 32 * 5 * 7
    names = ["case_float_H_32_S0_5_S1_7", "case_float_H_128_S0_128_S1_1024"]
    picked = run(capsys, "--cases", "64,10,300;32,5,7", "-c", names[0], "-c", names[1])
    assert [case["name"] for case in picked] == names


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "tile"),
    [
        ("64,200,100", [128, 128]),
        ("64,200,100,256", [192, 96]),
        ("64,20,1500,160,64", [192, 96]),
        ("64,1536,20", [192, 96]),
        ("64,1536,20,128,512", [128, 128]),
        ("128,200,100,256,64", [192, 64]),
        ("128,200,100,128,96", [128, 96]),
        ("128,200,100,128,64", [128, 64]),
        ("256,200,100,256", [128, 64]),
    ],
)
def test_the_nearest_compiled_tile_runs(capsys, case, tile):
    (outcome,) = run(capsys, "--backend", "sm90", "--cases", case)
    assert outcome["tile"] == tile


def test_the_simulator_names_the_tile_that_it_ran(capsys):
    (outcome,) = run(capsys, "--backend", "sim", "--cases", "128,200,100,256,64")
    assert outcome["tile"] == [128, 128]


def test_a_saved_case_loads_again(capsys):
    (saved,) = run(capsys, *SMALL, "--mask", "document", "--sinks", "--backward", "--save", "cases")
    (loaded,) = run(capsys, "--load", "cases", "--backward")
    assert loaded["checks"][:6] == saved["checks"]
    assert "d_k.npy" in [check["name"] for check in loaded["checks"]]


def test_a_users_arrays_and_expected_output(tmp_path, capsys):
    q, k, v = np.random.default_rng(0).standard_normal((3, 40, 16)).astype(np.float16)
    weights = np.exp(q.astype(float) @ k.T / 4)
    out = weights @ v / weights.sum(axis=1, keepdims=True)
    for name, array in {"q": q, "k": np.asfortranarray(k), "v": v, "out": out}.items():
        np.save(name, array)
    assert run(capsys, "--load", ".")[0]["dtype"] == "fp16"
    np.save("out", out + 0.01)
    assert not run(capsys, "--load", ".", status=1)[0]["checks"][-1]["passed"]
    np.save("v", v[1:])
    assert "v has shape (1, 39, 1, 16)" in run(capsys, "--load", ".", status=2)
    np.save("v", v.astype(float) * 1e6)
    assert "v.npy holds values that are not finite in fp16" in run(capsys, "--load", ".", status=2)
    (tmp_path / "v.npy").write_text("1,2,3")
    assert "v.npy is not an array" in run(capsys, "--load", ".", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mask [red]", "mask is '[red]'; expected one of full, causal"),
        ("--length 0", "--length is '0'"),
        ("--head-dim 257", "from 1 to 256"),
        ("--heads 3 --kv-heads 2", "3 heads are no multiple of 2"),
        ("--dtype fp64", "expected one of bf16, fp16, fp32"),
        ("--backend tpu", "this machine runs"),
        ("--packing 5", "0 to 4"),
        ("--mask causal --packing 1", "none of these masks uses a packing"),
        ("--documents absent.txt", "absent.txt: No such file"),
        ("--length 16384K --batch 4096", "GiB of memory"),
        ("--cases 128,128", "is not HEAD_SIZE,S0,S1"),
        ("--cases 128,x,128", "S0 of the case '128,x,128' is 'x'"),
        ("--cases 128,128,128 --mask causal", "cannot go with --mask"),
        ("-c nothing", "there are case_float_H_128_S0_128_S1_1024"),
        ("--load absent", "is not a folder"),
    ],
)
def test_bad_input_names_the_cause(capsys, arguments, message):
    assert message in run(capsys, *arguments.split(), status=2)


@pytest.mark.parametrize(("precision", "least"), [("int8", 0.005), ("int8_fp8", 0.02)])
def test_eight_bit_precisions(capsys, precision, least):
    (case,) = run(capsys, *SMALL, "--precision", precision)
    assert case["checks"][0]["name"] == "out"
    assert least < case["checks"][0]["error"] < 3 * least
    assert "forward only" in run(capsys, *SMALL, "--precision", precision, "--backward", status=2)
    assert "one of native, int8" in run(capsys, *SMALL, "--precision", "int4", status=2)
