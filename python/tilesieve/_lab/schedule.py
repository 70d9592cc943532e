"""A model of the attention pipeline: four stages for each key tile, on two units.

Each warpgroup gives each unit its work in program order. A unit does one stage at a time, and
takes whichever warpgroup's can start first.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

UNIT_OF = {"qk": "matrix", "softmax": "vector", "pv": "matrix", "rescale": "vector"}
UNITS = ("matrix", "vector")
MAX_DEPTH = 8
MAX_TILES = 4096
_WORTH_A_BUFFER = 0.01  # of the total time


@dataclass(frozen=True)
class Pipeline:
    costs: Mapping[str, float]
    tiles: int
    depth: int  # how many tiles QK runs ahead of PV
    warpgroups: int = 1
    latency: float = 0  # before one unit can use the other's result
    # False for measured costs, which already hold what the warpgroups cost each other there.
    share_vector_unit: bool = True

    def unit_for(self, warpgroup: int, unit: str) -> tuple[str, int]:
        return unit, 0 if unit == "matrix" or self.share_vector_unit else warpgroup


@dataclass(frozen=True)
class Slot:
    stage: str
    warpgroup: int
    tile: int
    start: float
    end: float


@dataclass(frozen=True)
class Schedule:
    pipeline: Pipeline
    slots: list[Slot]

    @property
    def total(self) -> float:
        return max(slot.end for slot in self.slots)

    def utilisation(self, unit: str) -> float:
        busy = sum(slot.end - slot.start for slot in self.slots if UNIT_OF[slot.stage] == unit)
        copies = {self.pipeline.unit_for(slot.warpgroup, unit) for slot in self.slots}
        return busy / self.total / len(copies)

    def buffers(self, writer: str, reader: str) -> int:
        """The most tiles that a warpgroup holds from the start of `writer` to `reader`'s end."""

        def peak(warpgroup: int) -> int:
            own = [slot for slot in self.slots if slot.warpgroup == warpgroup]
            taken = [(slot.start, 1) for slot in own if slot.stage == writer]
            freed = [(slot.end, -1) for slot in own if slot.stage == reader]
            return max(1, *accumulate(change for _, change in sorted(taken + freed)))

        return max(map(peak, range(self.pipeline.warpgroups)))


def _program(pipeline: Pipeline, unit: str) -> Iterator[tuple[str, int]]:
    if unit == "vector":
        order = [
            (stage, tile) for tile in range(pipeline.tiles) for stage in ("softmax", "rescale")
        ]
    else:
        steps = range(pipeline.tiles + pipeline.depth)
        order = [pair for step in steps for pair in (("qk", step), ("pv", step - pipeline.depth))]
    # The first tile has no sum to rescale.
    return (pair for pair in order if 0 <= pair[1] < pipeline.tiles and pair != ("rescale", 0))


def _input_of(stage: str, tile: int) -> tuple[str, int] | None:
    """What a stage needs from the other unit. Program order covers its own."""
    return {
        "qk": None,
        "softmax": ("qk", tile),
        "rescale": ("pv", tile - 1),
        "pv": ("rescale" if tile else "softmax", tile),
    }[stage]


def predict(pipeline: Pipeline) -> Schedule:
    queues = {
        (warpgroup, unit): deque(_program(pipeline, unit))
        for warpgroup in range(pipeline.warpgroups)
        for unit in UNITS
    }
    unit_free = {pipeline.unit_for(*queue): 0.0 for queue in queues}
    queue_free = dict.fromkeys(queues, 0.0)
    ends: dict[tuple[int, str, int], float] = {}

    def candidates() -> Iterator[tuple[float, float, int, str]]:
        for (warpgroup, unit), queue in queues.items():
            if not queue:
                continue
            ready = queue_free[warpgroup, unit]
            if needed := _input_of(*queue[0]):
                if (warpgroup, *needed) not in ends:
                    continue
                ready = max(ready, ends[(warpgroup, *needed)] + pipeline.latency)
            yield max(ready, unit_free[pipeline.unit_for(warpgroup, unit)]), ready, warpgroup, unit

    slots = []
    while any(queues.values()):
        start, _, warpgroup, unit = min(candidates())  # on a tie, the one that waited longest
        stage, tile = queues[warpgroup, unit].popleft()
        end = start + pipeline.costs[stage]
        unit_free[pipeline.unit_for(warpgroup, unit)] = end
        queue_free[warpgroup, unit] = ends[warpgroup, stage, tile] = end
        slots.append(Slot(stage, warpgroup, tile, start, end))
    return Schedule(pipeline, slots)


def by_depth(pipeline: Pipeline) -> list[Schedule]:
    depths = range(max(min(MAX_DEPTH, pipeline.tiles - 1), pipeline.depth) + 1)
    return [predict(replace(pipeline, depth=depth)) for depth in depths]


def best_depth(schedules: list[Schedule]) -> int:
    """The shallowest that comes within 1% of the fastest."""
    enough = min(schedule.total for schedule in schedules) * (1 + _WORTH_A_BUFFER)
    return min(schedule.pipeline.depth for schedule in schedules if schedule.total <= enough)
