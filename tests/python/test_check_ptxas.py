"""The check of ptxas's report fails on kernels that deserve it, compiled by the real ptxas."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import check_ptxas
import sass

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="there is no nvcc")
needs_cuobjdump = pytest.mark.skipif(not shutil.which("cuobjdump"), reason="there is no cuobjdump")

CLEAN = "__global__ void clean(float* x) { x[threadIdx.x] += 1; }"

# Without launch bounds, ptxas ignores setmaxnreg and says so as mere info.
IGNORED_SETMAXNREG = """
__global__ void regroup(float* x) {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  x[threadIdx.x] += 1;
}
"""

# 64 values are live at once, in 32 registers.
SPILLING = """
__device__ __forceinline__ void reverse(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
__global__ __launch_bounds__(1024, 2) void hoard(volatile float* x, int rounds) {
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) BODY
}
"""
SPILLS_AFTER_LOOP = SPILLING.replace("BODY", "x[round] = 1; reverse(x);")
SPILLS_IN_LOOP = SPILLING.replace("BODY", "reverse(x);")

# Each thread waits for flags of its own.
DIVERGENT_WAITS = """
__global__ void spin(volatile int* flags) {
  while (flags[threadIdx.x] == 0) {}
  while (flags[threadIdx.x + 1024] == 0) {}
  while (flags[threadIdx.x + 2048] == 0) {}
}
"""


@pytest.fixture
def check(tmp_path, capsys):
    """Compiles a source as the build does, and returns the check's status and output."""

    def compile_and_check(source, allowed="", output="k.o"):
        (tmp_path / "kernel.cu").write_text(source)
        (tmp_path / "allowed.txt").write_text(allowed)
        command = [NVCC, "-gencode=arch=compute_90a,code=sm_90a", "-c", "kernel.cu", "-o", output]
        launcher = Path(check_ptxas.__file__).with_name("keep_ptxas_report.sh")
        subprocess.run(["sh", launcher, *command], cwd=tmp_path, check=True)
        entry = {
            "directory": str(tmp_path),
            "file": str(tmp_path / "kernel.cu"),
            "command": shlex.join(command),
        }
        (tmp_path / "compile_commands.json").write_text(json.dumps([entry]))
        status = check_ptxas.main(
            [str(tmp_path), f"--sources={tmp_path}", f"--allowed={tmp_path}/allowed.txt"]
        )
        return status, "".join(capsys.readouterr())

    return compile_and_check


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "allowed", "status", "message"),
    [
        (CLEAN, "", 0, "1 kernels, 0 faults"),
        ("int no_kernel;", "", 1, "no report names a kernel"),
        (IGNORED_SETMAXNREG, "", 1, "C75"),
        (SPILLS_AFTER_LOOP, "999 | 0 | another | a reason", 1, "0 are allowed"),
        (SPILLS_AFTER_LOOP, "8 | 0 | hoard | a reason", 1, "8 are allowed"),
        (CLEAN, "999 | 0 | hoard", 2, "allowed.txt:1"),
        pytest.param(
            SPILLS_AFTER_LOOP, "999 | 0 | hoard | a", 0, "0 faults", marks=needs_cuobjdump
        ),
        pytest.param(SPILLS_IN_LOOP, "9999 | 0 | hoard | a", 1, "main loop", marks=needs_cuobjdump),
        pytest.param(
            SPILLS_IN_LOOP, "9999 | 999 | hoard | a", 0, "0 faults", marks=needs_cuobjdump
        ),
    ],
    ids=["clean", "empty", "c75", "unlisted", "too_many", "no_reason", "listed", "in_loop", "both"],
)
def test_verdict(check, source, allowed, status, message):
    actual_status, output = check(source, allowed)
    assert message in output
    assert actual_status == status


@needs_nvcc
@needs_cuobjdump
def test_divergent_waits_fail_only_in_the_kernels_that_must_have_none(check):
    assert check(DIVERGENT_WAITS)[0] == 0
    assert check(CLEAN, output="training.cu.o")[0] == 0
    status, output = check(DIVERGENT_WAITS, output="training.cu.o")
    assert "3 divergent waits" in output
    assert status == 1


@needs_nvcc
def test_a_kernel_file_left_out_of_the_build_fails(check, tmp_path):
    (tmp_path / "forgotten.cu").write_text(CLEAN)
    status, output = check(CLEAN)
    assert "forgotten.cu is not compiled" in output
    assert status == 1


@needs_nvcc
@needs_cuobjdump
def test_each_architecture_has_a_listing_of_its_own(tmp_path):
    (tmp_path / "kernel.cu").write_text(CLEAN)
    command = [NVCC, "-gencode=arch=compute_80,code=[sm_80,sm_90]", "-c", "kernel.cu", "-o", "k.o"]
    subprocess.run(command, cwd=tmp_path, check=True)
    listings = sass.disassemble(tmp_path / "k.o", "_Z5cleanPf")
    assert [listing.count("/*0000*/") for listing in listings] == [1, 1]


def test_the_main_loop_is_the_innermost_with_a_product_and_owns_its_slow_path():
    listing = """
        /*0000*/ STL [R1], R0 ;
        /*0010*/ LDL R0, [R1] ;
        /*0020*/ @!P0 BRA 0x90 ;
        /*0030*/ HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24 ;
        /*0040*/ LDL.LU R2, [R1+0x4] ;
        /*0050*/ @P1 BRA 0x20 ;
        /*0060*/ STL [R1], R0 ;
        /*0070*/ @P2 BRA 0x10 ;
        /*0080*/ EXIT ;
        /*0090*/ LDL R3, [R1+0x8] ;
        /*00a0*/ @!P0 BRA 0x90 ;
        /*00b0*/ BRA 0x30 ;
    """
    assert [spill.address for spill in sass.main_loop_spills(listing)] == [0x40, 0x90]


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        ("FFMA R5, R24, R160.reuse, R5", None),
        ("FFMA R4, R24, R160.reuse, R4", "8 FFMAs on one register bank"),
        ("R2UR UR8, R4", "8 moves to uniform registers"),
    ],
)
def test_stalls_fail_in_the_wide_products_main_loop(instruction, fault):
    code = ["NOP", "QGMMA.64x64x32.F32 R24, gdesc[UR4], R24", *[instruction] * 8, "@P0 BRA 0x10"]
    listing = "".join(f"/*{16 * i:04x}*/ {text} ;\n" for i, text in enumerate([*code, "EXIT"]))
    faults = list(check_ptxas.stall_faults([f"WideKernel\n{listing}", f"Other\n{listing}"]))
    assert faults == ([f"WideKernel has {fault} in a main loop; 7 are allowed"] if fault else [])
