"""The calls that `banks --ncu` profiles: small enough for the simulator to repeat them."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tilesieve import _devices, _ops
from tilesieve._arrays import Array
from tilesieve._lab import simulated

COMMAND = (sys.executable, "-m", "tilesieve._lab.nsight.workload")


def run(backend: str) -> None:
    device = "cpu" if backend == "sim" else "cuda:0"
    values = np.random.default_rng(0).standard_normal((4, 1, 1024, 2, 128))
    q, k, v, d_out = (Array.from_numpy(x, "bfloat16", device) for x in values)
    inputs = _ops.Inputs(q, k, v)
    options = _ops.Options(causal=True, backend=backend)
    results = _ops.forward(inputs, options, for_backward=True)
    _ops.backward(inputs, results, d_out, None, options)
    _devices.synchronize(q.device)


def _words(profiled_name: str) -> set[str]:
    """{"prepare", "rows"} for `entry<PrepareRowsKernel<...>>`."""
    struct = re.search(r"(\w+)Kernel\b", profiled_name)
    return (
        set(re.findall(r"[a-z0-9]+", re.sub(r"\B([A-Z])", r" \1", struct[1]).lower()))
        if struct
        else set()
    )


def predict(profiled_names: Sequence[str]) -> dict[str, int]:
    """The simulator's conflicts, for those profiled kernels that use shared memory."""
    totals: Counter[str] = Counter()
    for line in simulated.banks_of(lambda: run("sim")):
        totals[line.kernel] += line.conflicts
    return {
        name: conflicts
        for name in profiled_names
        for kernel, conflicts in totals.items()
        if _words(name) and _words(name) <= set(kernel.split("_"))
    }


if __name__ == "__main__":
    run("sm90")
