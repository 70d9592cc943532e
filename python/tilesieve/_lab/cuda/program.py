"""Builds a CUDA file against the simulator, and runs it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import tilesieve
from tilesieve import _native
from tilesieve._lab.cuda.translate import translate
from tilesieve._lab.files import read_bytes
from tilesieve._lab.simulated import BankLine, Finding

SUFFIXES = (".cu", ".cuh", ".cpp", ".cc")

_REFUSAL = "not modelled"
_SHOWN_ERRORS = 5
# The toolkit's headers that have no file of their own here, and what stands for each.
_ALIASES = {
    "cuda.h": "cuda_runtime.h",
    "cuda_runtime_api.h": "cuda_runtime.h",
    "device_launch_parameters.h": "cuda_runtime.h",
    "vector_types.h": "cuda_runtime.h",
    "vector_functions.h": "cuda_runtime.h",
    "cuda_pipeline_primitives.h": "cuda_pipeline.h",
}


class Run(NamedTuple):
    """One run of a program's `main`, up to its first fault."""

    launches: Counter[str]
    banks: list[BankLine]
    finding: Finding | None
    output: str


def _header_folders() -> list[Path]:
    """The wheel's, or else a checkout's. The first holds hw/."""
    package = Path(tilesieve.__file__).parent
    if (package / "include").is_dir():
        return [package / "include/tilesieve/seam", package / "include"]
    return [package.parents[1] / "src", package.parents[1] / "include"]


def _compiler() -> list[str]:
    """$CXX if it is GCC, whose instrumentation the simulator knows, and otherwise g++."""
    for words in (shlex.split(os.environ.get("CXX", "")), ["g++"]):
        if words and shutil.which(words[0]):
            probe = [*words, "-dM", "-E", "-x", "c++", os.devnull]
            macros = subprocess.run(probe, capture_output=True, text=True, check=False).stdout
            version = re.search(r"__GNUC__ (\d+)", macros)
            if version and int(version[1]) >= 11:  # clang says 4
                return words
    raise ValueError("simulating a file takes g++ 11 or later, on PATH or in $CXX")


def _compile(path: Path, command: Sequence[str | Path]) -> None:
    result = subprocess.run(
        command,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
        check=False,
    )
    if result.returncode == 0:
        return
    if "undefined reference to `main'" in result.stderr:
        raise ValueError(f"{path} has no `main`: add one that allocates and launches the kernels")
    lines = result.stderr.splitlines()
    errors = [line for line in lines if re.search("error: |undefined ref|required from here", line)]
    # Columns count the translated text.
    shown = [re.sub(r"(:\d+):\d+:", r"\1:", line) for line in (errors or lines)[:_SHOWN_ERRORS]]
    heading = f"{path} has an error, or uses what the simulator does not model:"
    raise ValueError("\n  ".join([heading, *shown]))


def _ending(status: int) -> str:
    if status < 0:
        return f"was stopped by a signal: {signal.strsignal(-status)}"
    return f"exited with status {status}"


class Program(NamedTuple):
    source: Path
    executable: Path

    def run(self, arguments: Sequence[str], seed: int, *, count_banks: bool = False) -> Run:
        """Raise ValueError if the program meets what is not modelled, or launches nothing."""
        with tempfile.NamedTemporaryFile(dir=self.executable.parent) as results:
            settings = {"RESULTS": results.name, "SEED": seed, "BANKS": int(count_banks)}
            process = subprocess.run(
                [self.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {f"TILESIEVE_SIM_{k}": str(v) for k, v in settings.items()},
                check=False,
            )
            records = results.read().decode(errors="replace").split("\0\x1e")[:-1]
        run = Run(Counter(), [], None, process.stdout.decode(errors="replace"))
        for kind, *fields in (record.split("\0") for record in records):
            if kind == "launch":
                run.launches[fields[0]] += 1
            elif kind == "banks":
                kernel, file, line, instruction, *counts = fields
                run.banks.append(BankLine(kernel, file, int(line), instruction, *map(int, counts)))
            elif fields[0] == _REFUSAL:
                raise ValueError(fields[1])
            else:
                return run._replace(finding=Finding(fields[0], fields[1], seed))
        if process.returncode != 0:
            report = f"the program {_ending(process.returncode)}\n  seed:   {seed}"
            return run._replace(finding=Finding("program failed", report, seed))
        if not run.launches:
            raise ValueError(f"{self.source} launched no kernel, so nothing was checked")
        return run


@contextmanager
def built(path: Path, options: Sequence[str] = ()) -> Iterator[Program]:
    """`options` are the preprocessor's."""
    if b"\0" in read_bytes(path):
        raise ValueError(f"{path} is binary or in UTF-16, which compilers do not read: use UTF-8")
    headers = _header_folders()
    simulator = headers[0] / "hw/sim"
    listed = (simulator / "instrument.flags").read_text().splitlines()
    flags = [line for line in listed if line.startswith("-")]
    compiler = [*_compiler(), *flags, "-std=gnu++20", "-w", "-fwrapv", "-pthread"]
    library = _native.library_path("tilesieve_simulator").parent
    with tempfile.TemporaryDirectory(prefix="tilesieve-") as name:
        folder = Path(name)
        for alias, header in _ALIASES.items():
            (folder / alias).write_text(f"#include <{header}>\n")
        text, compiled, executable = folder / "main.ii", folder / "main.o", folder / "main"
        search = [f"-isystem{where}" for where in (simulator / "cuda/include", folder, *headers)]
        prelude = ["-DTILESIEVE_SIM", f"-include{simulator}/cuda/include/cuda_runtime.h"]
        # With tracking, a system header's macro would make its expansion look like system code.
        preprocess = ["-E", "-ftrack-macro-expansion=0", "-x", "c++", "-o", str(text)]
        operand = f"./{path}" if str(path).startswith(("-", "@")) else path
        _compile(path, [*compiler, *search, *prelude, *options, *preprocess, operand])
        source = text.read_text(encoding="utf-8", errors="surrogateescape")
        text.write_text(translate(source), encoding="utf-8", errors="surrogateescape")
        relative_lines = f"-fdebug-prefix-map={Path.cwd()}=."
        _compile(path, [*compiler, relative_lines, "-c", text, "-o", compiled])
        # Without -fsanitize, the sanitizers' own run times stay out.
        linker = [word for word in compiler if not word.startswith("-fsanitize")]
        link = [f"-L{library}", "-ltilesieve_simulator", "-Xlinker", f"-rpath={library}"]
        _compile(path, [*linker, compiled, *link, "-o", executable])
        yield Program(path, executable)
