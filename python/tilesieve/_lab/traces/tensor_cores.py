"""The tensor cores' own time for a step's products. Stamps show only how long a warp waits."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from tilesieve._lab.traces.trace import Trace

# A Hopper SM's dense rate. That of 8-bit operands is twice as high.
_MULTIPLY_ADDS_A_CYCLE = 2048
_ROWS_OF_A_WARPGROUP = 64
_FP8_STEP_DEPTH = 128

# As in src/attention/sm90/variants.cuh. For each head dim and value dim: the keys of a forward
# step, and the rows times the keys of a backward one.
_TILES = {
    (64, 64): (128, 96 * 128),
    (80, 80): (128, 64 * 128),
    (96, 96): (128, 64 * 128),
    (128, 128): (128, 64 * 128),
    (192, 128): (96, 48 * 128),
    (256, 256): (64, 64 * 64),
}
_KEYS_OF_THREE_WARPGROUPS = 96
_SPEEDS_OF_QK_AND_PV = {"forward": (1, 1), "int8": (2, 1), "int8_fp8": (2, 2)}


def _compiled_head_dims(problem: str, multiple: int) -> tuple[int, int] | None:
    match = re.search(r" x (\d+)(?:/(\d+))? bf16", problem)
    if match is None:
        return None
    head_dim, value_dim = (-(-int(n) // multiple) * multiple for n in match.groups(match[1]))
    return next(((d, dv) for d, dv in _TILES if head_dim <= d and value_dim <= dv), None)


def _has_tall_backward_tile(problem: str) -> bool:
    """At head dim 64, as `with_plain_backward_shape` decides."""
    match = re.search(r" x (\d+)(K?),", problem)
    rows = int(match[1]) * (1024 if match[2] else 1) if match else 0
    return math.ceil(rows / 96) >= 1.2 * math.ceil(rows / 128)


def _cycles_a_step(
    kernel: str, problem: str, warpgroups: int, from_first_release: bool
) -> dict[str, int]:
    """For each product, over all math warpgroups; nothing if `problem` does not tell the tile."""
    # The 8-bit kernels pad head dims to multiples of 64, as all kernels of release 0.1.0 did.
    multiple = 64 if from_first_release or kernel.startswith("int8") else 1
    dims, tile = _compiled_head_dims(problem, multiple), re.search(r"(\d+)x(\d+)_stages", problem)
    if kernel.startswith("int8") and dims == (192, 128):
        dims = (256, 256)
    work: dict[str, int] = {}
    if kernel == "fp8" and tile:
        work["product"] = int(tile[1]) * int(tile[2]) * _FP8_STEP_DEPTH // 2
    elif kernel == "backward" and dims:
        depths = {"QK": dims[0], "dP": dims[1], "dV": dims[1], "dK": dims[0], "dQ": dims[0]}
        is_tall = dims == (64, 64) and not from_first_release and _has_tall_backward_tile(problem)
        pairs = 128 * 128 if is_tall else _TILES[dims][1]
        work = {name: pairs * depth for name, depth in depths.items()}
    elif kernel in _SPEEDS_OF_QK_AND_PV and dims:
        keys = _KEYS_OF_THREE_WARPGROUPS if warpgroups == 3 else _TILES[dims][0]
        pairs = warpgroups * _ROWS_OF_A_WARPGROUP * keys
        qk_speed, pv_speed = _SPEEDS_OF_QK_AND_PV[kernel]
        work = {"QK": pairs * dims[0] // qk_speed, "PV": pairs * dims[1] // pv_speed}
    return {name: count // _MULTIPLY_ADDS_A_CYCLE for name, count in work.items()}


def counted(trace: Trace, *, from_first_release: bool = False) -> Trace:
    cycles = _cycles_a_step(trace.kernel, trace.problem, len(trace.math_lanes), from_first_release)
    return replace(trace, product_cycles=cycles)
