"""The pipeline model's inputs, from a forward kernel's trace."""

from __future__ import annotations

from tilesieve._lab.schedule import MAX_TILES, Pipeline
from tilesieve._lab.traces.analysis import stage_times, waiting_shares
from tilesieve._lab.traces.trace import MATH, Trace

_STAGE_OF = {"qk": "QK", "softmax": "softmax", "pv": "PV", "rescale": "rescale"}
_HANDOVERS_A_TILE = 2  # to the vector unit, and back


def pipeline_of(trace: Trace) -> Pipeline:
    """The kernel has one score buffer, which is depth 0.

    A product costs the tensor cores' own time. Only where that is not known does a warp's wait for
    it stand in, which leaves out whatever ran behind the softmax.
    """
    times = stage_times(trace)
    cycles = {time.stage: time.share * trace.cycles_a_step for time in times if time.role == MATH}
    if not {"QK", "softmax", "PV"} <= cycles.keys():
        raise ValueError(
            f"--trace is of the kernel {trace.kernel}; the model needs forward, int8 or int8_fp8"
        )
    warpgroups = len(trace.math_lanes)
    cycles |= {name: total / warpgroups for name, total in trace.product_cycles.items()}
    return Pipeline(
        costs={name: round(cycles.get(stage, 0)) for name, stage in _STAGE_OF.items()},
        tiles=min(trace.steps, MAX_TILES),
        depth=0,
        warpgroups=warpgroups,
        latency=round(waiting_shares(times)[MATH] * trace.cycles_a_step / _HANDOVERS_A_TILE),
        share_vector_unit=False,
    )
