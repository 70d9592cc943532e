"""`check` and `banks` on users' CUDA files."""

import contextlib
import functools
import json
import re
import shlex
from pathlib import Path

import pytest

from tilesieve._lab.cuda import program
from tilesieve.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/cuda"
DATA = Path(__file__).parent / "data/cuda"
SEEDS = range(6)


@pytest.fixture(scope="module")
def build():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda path: stack.enter_context(program.built(path)))


def line_with(path, text):
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path.name}:{number}"


def expect(built, right, wrong, hazard, phrases):
    """Under every schedule the fault is found, and is gone once the suggestion is followed."""
    for seed in SEEDS:
        run = built.run(right, seed)
        assert run.finding is None, f"{run.finding.report}\n{run.output}"
        finding = built.run(wrong, seed).finding
        assert finding is not None
        assert finding.hazard == hazard, finding.report
        for phrase in phrases:
            assert re.search(rf"{re.escape(phrase)}(?!\d)", finding.report), finding.report


BARRIER = "__syncthreads() between the two"
ATOMIC = "use an atomic"
REFILL = "fix:    __syncthreads() after the loads from this stage, before the copy that refills it"


@pytest.mark.parametrize(
    ("name", "hazard", "code", "phrases"),
    [
        ("reduction", "race", "partial[at] +=", ["shared `partial`", BARRIER]),
        ("warp_reduction", "race", "lane < half", ["__syncwarp()"]),
        ("transpose", "race", "= tile[threadIdx.x][row]", ["shared `tile`", BARRIER]),
        ("transpose padded", "out of bounds", "y + row < rows_out", ["which has 25600"]),
        ("scan", "race", "sums[own] += earlier", ["the dynamic shared memory", BARRIER]),
        ("matmul", "race", "sum += a_tile", [BARRIER]),
        ("pipeline", "race", "float4 four", ["is overwritten while it may still be read", REFILL]),
        ("pipeline early", "race", "float4 four", ["wait_prior(2) and __syncthreads() before"]),
        ("histogram", "race", "++bins", [ATOMIC]),
        (
            "stencil",
            "out of bounds",
            "tile[i] =",
            ["4 bytes at 268 from the start of shared `tile`"],
        ),
        ("dot", "race", "*result += sum", [ATOMIC]),
        ("sort", "race", None, ["shared `held`", BARRIER]),
        ("last_block", "race", "partial[blockIdx.x] =", ["__threadfence() after the first"]),
        ("vote", "deadlock", "__ballot_sync", ["and 3 more in a warp vote", "in __syncthreads"]),
    ],
)
def test_the_usual_kernels_right_and_with_a_fault(build, name, hazard, code, phrases):
    stem, *arguments = name.split()
    path = EXAMPLES / f"{stem}.cu"
    place = f"/{stem}.cu" if code is None else line_with(path, code)
    expect(build(path), arguments, [*arguments, "fault"], hazard, [place, *phrases])


@pytest.mark.parametrize(
    ("name", "hazard", "phrase"),
    [
        ("missing_barrier", "race", BARRIER),
        ("lost_update", "race", ATOMIC),
        ("volatile_update", "race", ATOMIC),
        ("one_place", "race", "give each thread a place of its own"),
        ("blocks_share_a_place", "race", "give each block a place of its own"),
        ("blocks_late_write", "race", "in a later kernel"),
        ("blocks_fence_too_narrow", "race", "__threadfence() after the first"),
        ("blocks_lock_without_fence", "race", "__threadfence() after the signal is seen"),
        ("struct_result", "race", "written twice"),
        ("struct_argument", "race", BARRIER),
        ("through_memcpy", "race", "written twice"),
        ("through_the_library", "race", "written twice"),
        ("through_sincos", "race", "written twice"),
        ("shuffle_orders_nothing", "race", "__syncwarp()"),
        ("copy_without_commit", "race", "__pipeline_commit(), __pipeline_wait_prior(0) and"),
        ("copy_without_barrier", "race", "__syncthreads() after the wait"),
        ("plain_spin", "race", "atomic at"),
        ("copy_in_flight", "unfinished work", "__pipeline_wait_prior(0) before the exit"),
        ("past_the_end", "out of bounds", "4 bytes at 1024 from the start of the allocation at"),
        ("before_the_start", "out of bounds", "4 bytes at -4 from"),
        ("past_dynamic_shared", "out of bounds", "the dynamic shared memory, which has 256"),
        ("past_a_device_array", "out of bounds", "4 bytes at 32 from the start of `table`"),
        ("writes_a_constant", "out of bounds", "`constants`"),
        ("long_copy", "out of bounds", "1028 bytes"),
        ("freed", "out of bounds", "freed"),
        ("host_pointer", "out of bounds", "the host's"),
        ("unwritten", "unwritten read", "shared `s`"),
        ("misaligned", "misuse", "multiple of 16"),
        ("outside_its_mask", "misuse", "leaves out its own lane"),
        ("large_block", "misuse", "2048 x 1 x 1"),
        ("much_shared", "misuse", "cudaFuncSetAttribute"),
        ("two_barriers", "deadlock", "the same __syncthreads()"),
        ("endless_spin", "deadlock", "spin loop"),
    ],
)
def test_a_fault_is_named_with_its_line(build, name, hazard, phrase):
    path = DATA / "faults.cu"
    expect(build(path), [name, "fixed"], [name], hazard, [line_with(path, f"[{name}]"), phrase])


@pytest.mark.parametrize(
    ("name", "phrase"),
    [("inline_ptx", "`bar.sync`"), ("recursion", "recursive"), ("two_streams", "second stream")],
)
def test_what_is_not_modelled_is_refused_with_its_line(build, name, phrase):
    path = DATA / "faults.cu"
    with pytest.raises(ValueError, match="not modelled") as refusal:
        build(path).run([name], 0)
    assert line_with(path, f"[{name}]") in str(refusal.value)
    assert phrase in str(refusal.value)


def test_a_program_that_fails_or_launches_nothing_does_not_pass(build):
    built = build(DATA / "faults.cu")
    assert "status 3" in built.run(["wrong_result"], 0).finding.report
    with pytest.raises(ValueError, match="launched no kernel"):
        built.run(["launches_nothing"], 0)


def test_the_ways_to_write_a_right_kernel(build):
    for seed in SEEDS:
        run = build(DATA / "language.cu").run([], seed)
        assert run.finding is None, f"{run.finding.report}\n{run.output}"
        assert run.output == "all as expected\n"


@pytest.mark.parametrize(
    ("name", "hazard"),
    [
        ("barrier", "race"),
        ("by_reference", "race"),
        ("update", "race"),
        ("bounds", "out of bounds"),
    ],
)
def test_plain_accesses_in_a_kernel_on_the_seam(build, name, hazard):
    path = DATA / "on_the_seam.cu"
    expect(build(path), ["none"], [name], hazard, [line_with(path, f"[{name}]")])


def test_padding_removes_the_conflicts_of_a_transpose(build):
    def costs(*arguments):
        lines = build(EXAMPLES / "transpose.cu").run(arguments, 0, count_banks=True).banks
        return {line.instruction: (line.instructions, line.conflicts) for line in lines}

    # Of the 80 rows' three stretches, two have 32 lanes and one 16.
    assert costs() == {"st.32": (288, 0), "ld.32": (240, 80 * (31 + 31 + 15))}
    assert costs("padded") == {"st.32": (288, 0), "ld.32": (240, 0)}


def test_the_commands_print_what_the_docs_show(capsys, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    page = (ROOT / "docs/tools/cuda-files.md").read_text()
    sessions = re.findall(r"^\$ tilesieve (.*)\n((?:[^$`].*\n|\n)+)", page, re.MULTILINE)
    statuses = []
    for command, shown in sessions:
        statuses.append(main(shlex.split(command)))
        assert capsys.readouterr().out.strip() == shown.strip()
    assert statuses == [1, 1]


def test_a_file_as_users_keep_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my headers").mkdir()
    Path("my headers/k.cuh").write_text("__global__ void k(int* p) { p[threadIdx.x / N] = 1; }\n")
    source = '// gr\xfc\xdfe\n#include "k.cuh"\n'
    source += "int main() { int* p; cudaMalloc(&p, 8); k<<<1, 2>>>(p); }"
    Path("k (1) é.cu").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    assert main(["check", "k (1) é.cu", "-I", "my headers", "-DN=2", "--json"]) == 1
    (fault,) = json.loads(capsys.readouterr().out)["faults"]
    assert "store at my headers/k.cuh:1 by thread 1 of block 0" in fault["report"]
    assert "the allocation at k (1) é.cu:3" in fault["report"]
    assert main([*shlex.split(fault["replay"].replace("N=2", "N=1"))[1:], "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["launches"] == {"k": 1}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"\n#include <cub/no_such.cuh>\n", "k.cu:2: fatal error: cub/no_such.cuh"),
        (b"__global__ void k() {\n  tex2D(0);\n}", "k.cu:2: error: 'tex2D'"),
        (b"__global__ void k() {}", "has no `main`"),
        (b"__global__ void k() {\n  __shared__ int (*p)[2];\n}", "not modelled: k.cu:2"),
        (b"int main() { k<<<1, 1", "k.cu:1"),
        ("int main() {}".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_file_that_cannot_be_simulated_says_why(tmp_path, capsys, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    Path("k.cu").write_bytes(source)
    assert main(["check", "k.cu"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check missing.cu", "missing.cu: No such file"),
        ("check a.cu b.cu", "give one file"),
        ("check a.cu --list", "not for a file"),
        ("banks forward -DN=1", "go with a file"),
    ],
)
def test_bad_usage(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
