"""Fails if a GPU kernel was not compiled, lost its asynchrony, spills, diverges or stalls.

Reads a build that was configured with -DTILESIEVE_PTXAS_REPORT=ON.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import sass

# ptxas prints some of these as mere info: wgmma serialised, setmaxnreg ignored, a wait injected.
LOST_ASYNCHRONY = re.compile(r"^.*\bC75\d\d\b.*$", re.MULTILINE)
PROPERTIES = re.compile(r"Function properties for (\S+)\n.* (\d+) bytes spill stores")
# Stamps take registers, so these kernels may spill. `tilesieve trace` measures what that costs.
TRACED_TARGET = "tilesieve_trace.dir"
# ptxas puts a YIELD into each wait that it takes for divergent, and a math warp has two at most.
# More mean that a loader has lost its uniform registers, which costs these kernels 5%.
UNIFORM_SOURCES = ("training.cu", "inference.cu")
MOST_YIELDS = 2
# The wide FP8 kernel loses 4% where its sums share banks with their parts, and 25% or more where
# its descriptors have left the uniform registers. A few such instructions do no harm.
PRODUCT_SOURCES = ("fast_products.cu", "precise_products.cu", "scaled_products.cu")
MOST_STALLS = 7


@dataclass(frozen=True)
class Allowance:
    most_bytes: int
    most_in_main_loops: int
    name: re.Pattern[str]


@dataclass(frozen=True)
class Kernel:
    object_file: Path
    symbol: str
    spilled_bytes: int


def read_allowances(path: Path) -> list[Allowance]:
    allowances = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if not line.strip() or line.startswith("#"):
            continue
        fields = [field.strip() for field in line.split(" | ", 3)]
        if len(fields) != 4 or not all(map(str.isdigit, fields[:2])) or not all(fields):
            expected = "bytes | accesses | name | reason"
            raise ValueError(f"{path}:{number}: expected {expected!r}, got {line!r}")
        allowances.append(Allowance(int(fields[0]), int(fields[1]), re.compile(fields[2])))
    return allowances


def cuda_objects(build: Path) -> dict[Path, Path]:
    """The source of each object file that nvcc makes."""
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if entry["file"].endswith(".cu"):
            words = shlex.split(entry["command"])
            object_file = Path(entry["directory"], words[words.index("-o") + 1])
            objects[object_file] = Path(entry["file"]).resolve()
    return objects


def spill_faults(kernel: Kernel, allowances: list[Allowance]) -> Iterator[str]:
    name = subprocess.check_output(["c++filt", kernel.symbol], text=True).strip()
    listed = [a for a in allowances if a.name.search(name)]
    allowed = max((a.most_bytes for a in listed), default=0)
    if kernel.spilled_bytes > allowed:
        yield f"{name} spills {kernel.spilled_bytes} bytes; {allowed} are allowed"
        return
    allowed = max(a.most_in_main_loops for a in listed)
    listings = sass.disassemble(kernel.object_file, kernel.symbol)
    spills = max(map(sass.main_loop_spills, listings), key=len)
    if len(spills) > allowed:
        yield (
            f"{name} touches local memory {len(spills)} times in a main loop, first at "
            f"{spills[0].address:#x}: {spills[0].text}; {allowed} are allowed"
        )


def divergence_faults(object_file: Path) -> Iterator[str]:
    for function in sass.listings_in(object_file):
        if (count := function.count("YIELD")) > MOST_YIELDS:
            yield f"{function.split()[0]} has {count} divergent waits; {MOST_YIELDS} are allowed"


def stall_faults(listings: list[str]) -> Iterator[str]:
    for function in listings:
        symbol = function.split()[0]
        if "WideKernel" not in symbol:
            continue
        code = sass.main_loop_code(function)
        for what, count in (
            ("FFMAs on one register bank", sum(map(sass.reads_one_bank, code))),
            ("moves to uniform registers", sum("R2UR" in line.text for line in code)),
        ):
            if count > MOST_STALLS:
                yield f"{symbol} has {count} {what} in a main loop; {MOST_STALLS} are allowed"


def check(build: Path, sources: Path, allowances: list[Allowance]) -> tuple[int, list[str]]:
    """How many kernels there are, and what is wrong."""
    objects = cuda_objects(build)
    faults = [
        f"{source} is not compiled for the GPU"
        for source in sorted(sources.resolve().rglob("*.cu"))
        if source not in objects.values()
    ]
    kernels = []
    for object_file, source in objects.items():
        report_file = Path(f"{object_file}.ptxas")
        if not (report_file.is_file() and object_file.is_file()):
            faults.append(f"{source} has no report: build with -DTILESIEVE_PTXAS_REPORT=ON")
            continue
        report = report_file.read_text()
        faults += [f"{source}: {line}" for line in LOST_ASYNCHRONY.findall(report)]
        if TRACED_TARGET not in object_file.parts:
            kernels += [Kernel(object_file, f, int(n)) for f, n in PROPERTIES.findall(report)]
    spilling = [kernel for kernel in kernels if kernel.spilled_bytes]
    with ThreadPoolExecutor() as pool:
        for found in pool.map(lambda kernel: list(spill_faults(kernel, allowances)), spilling):
            faults += found
        uniform = [
            file for file in {k.object_file for k in kernels} if file.stem in UNIFORM_SOURCES
        ]
        for found in pool.map(lambda file: list(divergence_faults(file)), uniform):
            faults += found
        products = {k.object_file for k in kernels if k.object_file.stem in PRODUCT_SOURCES}
        for listings in pool.map(sass.listings_in, products):
            faults += stall_faults(listings)
    if not kernels:
        faults.append("no report names a kernel")
    return len(kernels), faults


def main(arguments: list[str] | None = None) -> int:
    tools = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--sources", type=Path, default=tools.parent / "src")
    parser.add_argument("--allowed", type=Path, default=tools / "allowed_spills.txt")
    options = parser.parse_args(arguments)
    try:
        count, faults = check(options.build, options.sources, read_allowances(options.allowed))
    except (OSError, ValueError, re.error, subprocess.CalledProcessError) as error:
        print(f"check_ptxas: {error}", file=sys.stderr)
        return 2
    print(*faults, f"ptxas: {count} kernels, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
