"""Runs clang-tidy on a build's C++ files, several to a translation unit.

Alone, a file spends most of its time on the same standard headers as all the others. So files with
the same options are put in front of one another with -include.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FILES_IN_A_BATCH = 8
CONFIG = Path(__file__).parents[1] / ".clang-tidy"
# clang-tidy looks for unused using-declarations and namespace aliases in the main file only.
MUST_BE_MAIN = re.compile(r"^\s*(using (?!namespace )[^=;]+;|namespace \w+ =)", re.MULTILINE)


class Batch(NamedTuple):
    options: tuple[str, ...]
    files: Sequence[Path]  # the first is the main file


def files_by_options(build: Path, wanted: Sequence[Path]) -> dict[tuple[str, ...], list[Path]]:
    groups = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        if file.suffix == ".cpp" and (not wanted or any(map(file.samefile, wanted))):
            words = shlex.split(entry["command"])
            groups[tuple(words[1 : words.index("-o")])].append(file)
    return groups


def batches_of(options: tuple[str, ...], files: Sequence[Path]) -> Iterator[Batch]:
    """Files are dealt in turn, because neighbours are the likeliest to share a private name."""
    mains = [file for file in files if MUST_BE_MAIN.search(file.read_text())]
    ordered = mains + [file for file in files if file not in mains]
    count = max(len(mains), -(-len(files) // FILES_IN_A_BATCH))
    return (Batch(options, ordered[first::count]) for first in range(count))


def clang_tidy(batch: Batch, more_options: Sequence[str]) -> subprocess.CompletedProcess[str]:
    main, *others = batch.files
    with tempfile.NamedTemporaryFile("w", suffix=".hpp") as prelude:
        prelude.writelines(f'#include "{file}"  // NOLINT\n' for file in others)
        prelude.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", str(main), "--"]
        command += [*batch.options, *more_options, f"-include{prelude.name}"]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def findings(batch: Batch, more_options: Sequence[str]) -> list[str]:
    main, *others = batch.files
    done = clang_tidy(batch, more_options)
    if done.returncode == 0:
        return []
    if others and (clash := re.search(r"^.*\[clang-diagnostic-error\]", done.stdout, re.MULTILINE)):
        print(f"tidy: splitting a batch for {clash[0]}", flush=True)
        halves = (batch._replace(files=batch.files[first::2]) for first in range(2))
        return [text for half in halves for text in findings(half, more_options)]
    texts = re.split(r"^(?=\S.*: error: )", done.stdout, flags=re.MULTILINE)
    return texts[1:] or [f"{main}: clang-tidy failed\n{done.stdout}"]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="*", help="by default, all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_intermixed_args(arguments)

    groups = files_by_options(given.build, given.files)
    batches = [batch for group in groups.items() for batch in batches_of(*group)]
    if not batches:
        parser.error(f"{given.build} compiles no such C++ file")
    batches.sort(key=lambda batch: -len(batch.files))
    # For omp.h, which clang-tidy does not bring.
    headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    with ThreadPoolExecutor(given.jobs) as pool:
        results = pool.map(lambda batch: findings(batch, [f"-idirafter{headers}"]), batches)
        found = sorted({text for texts in results for text in texts})
    count = sum(map(len, groups.values()))
    print(*found, f"tidy: {count} files, {len(found)} findings", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
