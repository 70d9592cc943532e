"""The shipped ground truth, and `tilesieve golden` itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tilesieve import _ops
from tilesieve._lab.golden import files
from tilesieve.cli import main

CASE = "qk_sparse, 1 x 333/333, 1 x 48 fp32 sinks"
OLD_CASE = "causal, 1 x 1/700, 1 x 128 bf16"


def test_the_bits_are_those_recorded(capsys, backend):
    assert main(["golden", "check", "--backend", backend]) == 0, capsys.readouterr().out


def test_the_portable_code_has_its_own_bits(monkeypatch):
    monkeypatch.setenv("TILESIEVE_CPU_ISA", "portable")
    command = [sys.executable, "-m", "tilesieve", "golden", "check", "--backend", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "cpu-portable" in done.stdout


@pytest.fixture
def golden(tmp_path, capsys):
    def run(action, only=CASE, status=0):
        options = ["--backend", "cpu", "--dir", str(tmp_path), "--only", only, "--json"]
        assert main(["golden", action, *options]) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out)["backends"][0]["findings"]

    return run


def scale_d_v(monkeypatch, factor):
    def scaled(inputs, results, d_out, d_lse, gradients, options):
        backward_into(inputs, results, d_out, d_lse, gradients, options)
        gradients.v.stored()[:] *= factor

    backward_into = _ops.backward_into
    monkeypatch.setattr(_ops, "backward_into", scaled)


@pytest.mark.parametrize(("factor", "within_tolerance"), [(1 + 2**-23, True), (1.01, False)])
def test_a_mismatch_says_what_changed_and_how_badly(golden, monkeypatch, factor, within_tolerance):
    golden("record")
    assert golden("check") == []
    scale_d_v(monkeypatch, factor)
    (finding,) = golden("check", status=1)
    assert (finding["changed"], finding["within_tolerance"]) == (["d_v"], within_tolerance)


def test_a_wrong_result_is_never_recorded(tmp_path, golden, monkeypatch):
    golden("record")
    (path,) = tmp_path.iterdir()
    before = path.read_text()
    scale_d_v(monkeypatch, 1.01)
    assert "not recorded: d_v is off" in golden("record", status=1)[0]["problem"]
    assert path.read_text() == before


def test_a_missing_file_or_case_fails(golden):
    other = CASE.replace("qk_sparse", "sliding_window")
    assert "does not exist" in golden("check", status=1)[0]["problem"]
    golden("record")
    assert golden("check", other, status=1)[0]["problem"] == "missing from the file"
    golden("record", other)
    assert golden("check") == golden("check", other) == []


def test_a_file_of_a_later_version_is_left_alone(tmp_path, golden):
    golden("record")
    (path,) = tmp_path.iterdir()
    path.write_text('{"version": 2}')
    assert "version is 2; expected 1" in golden("record", status=2)
    assert path.read_text() == '{"version": 2}'


def test_a_file_of_an_older_generation_opens_and_is_named(capsys):
    folder = Path(__file__).parent / "data" / "truth"
    main(["golden", "check", "--backend", "sim", "--dir", str(folder), "--only", OLD_CASE])
    printed = capsys.readouterr().out
    assert "of 1 cases match" in printed
    assert "missing" not in printed
    assert f"generation 1, and these kernels are of generation {files.generation('sim')}" in printed


def test_only_todays_generation_is_shipped():
    for path in files.SHIPPED.iterdir():
        kernels = path.stem.rpartition("-")[0].removesuffix("-portable")
        assert files.generation_of(path) == files.GENERATIONS[kernels], path.name
