"""Which nvcc a build takes, and what an old driver is told."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import build_backend
from tilesieve import _native

ROOT = Path(__file__).parents[2]


def fake_nvcc(folder, release, report=""):
    path = folder / "bin" / "nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n{report}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    def install(release):
        nvcc = fake_nvcc(tmp_path / "cuda", release)
        monkeypatch.setenv("PATH", f"{nvcc.parent}:{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
        monkeypatch.setenv("CUDACXX", "")
        monkeypatch.setenv("CMAKE_ARGS", "")
        monkeypatch.chdir(ROOT)
        return nvcc

    return install


@pytest.mark.parametrize(
    ("release", "cmake_args", "settings", "fetches"),
    [
        ("12.8", "", None, True),
        ("12.9", "", None, False),
        ("13.0", "", None, False),
        ("12.8", "-DTILESIEVE_CUDA=OFF", None, False),
        ("12.8", "-DTILESIEVE_CUDA=ON", None, True),
        ("12.8", "", {"cmake.define.TILESIEVE_CUDA": "OFF"}, False),
    ],
)
def test_pip_fetches_nvcc_if_none_is_suitable(
    machine_with, monkeypatch, release, cmake_args, settings, fetches
):
    machine_with(release)
    monkeypatch.setenv("CMAKE_ARGS", cmake_args)
    assert (build_backend.NVCC in build_backend.get_requires_for_build_wheel(settings)) == fetches


def test_the_fetched_nvcc_is_used(machine_with, tmp_path, monkeypatch):
    machine_with("12.8")
    toolkit = tmp_path / "packages" / "nvidia" / "cu13"
    fetched = fake_nvcc(toolkit, "13.0")
    (toolkit / "lib").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "packages")
    monkeypatch.setattr(build_backend.backend, "build_wheel", lambda *_: os.environ["CUDACXX"])
    assert build_backend.build_wheel("dist") == str(fetched.resolve())
    assert (toolkit / "lib64").is_dir()


def test_make_and_pip_fetch_the_same_nvcc():
    assert f'nvcc = ["{build_backend.NVCC}"]' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("report", "status"),
    [
        ("echo 'ptxas info    : Used 168 registers' >&2", 0),
        ("echo 'ptxas info    : (C7510) Potential Performance Loss: serialized' >&2", 1),
        ("exit 3", 3),
    ],
)
def test_a_build_stops_at_a_slow_kernel(tmp_path, report, status):
    nvcc = fake_nvcc(tmp_path, "13.0", report)
    done = subprocess.run(["sh", ROOT / "tools/refuse_slow_kernels.sh", nvcc], capture_output=True)
    assert done.returncode == status
    assert (b"slow kernels" in done.stderr) == (status == 1)


OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }'
ON_AN_OLD_DRIVER = """
import sys
sys.modules["torch"] = None  # it would need a whole driver
import tilesieve as ts
from tilesieve.cli import main
main(["info", "--json"])
ts.Mask.global_window(8, 1, 2, device="cuda")
"""


def test_an_old_driver_is_named_with_its_cure(tmp_path):
    major = _native.cuda_versions()[0] // 1000
    if not major:
        pytest.skip("this build has no CUDA")
    compile_it = ["c++", "-xc++", "-shared", "-fPIC", f"-DVERSION={major - 1}040", "-"]
    subprocess.run(
        [*compile_it, "-o", tmp_path / "libcuda.so.1"], input=OLD_DRIVER, text=True, check=True
    )
    done = subprocess.run(
        [sys.executable, "-c", ON_AN_OLD_DRIVER],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    reason = json.loads(done.stdout)["why_no_gpu"]
    assert f"driver is too old: it runs builds up to CUDA {major - 1}.4" in reason
    assert "Update it to " in reason
    assert reason in done.stderr
