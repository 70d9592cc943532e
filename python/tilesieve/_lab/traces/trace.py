"""What the warps of one block did, and when."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

WAIT, PRODUCT, WORK = KINDS = ("wait", "product", "work")
MATH = "math"  # the role that all others serve
STARTS_A_STEP = "wait for operands"


class Span(NamedTuple):
    stage: str
    start: int  # in cycles of the SM's clock, from the block's first stamp
    end: int

    @property
    def cycles(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Lane:
    """One warp's spans: at least one, and without gaps."""

    role: str
    warp: int
    spans: Sequence[Span]
    truncated: bool = False  # it ran out of room for stamps

    @property
    def cycles(self) -> int:
        return self.spans[-1].end - self.spans[0].start

    def step_starts(self) -> list[int]:
        """A step that waits twice in a row, as for scales and then operands, is one step."""
        runs = groupby(self.spans, lambda span: span.stage)
        return [next(run).start for stage, run in runs if stage == STARTS_A_STEP]


@dataclass(frozen=True)
class Trace:
    kernel: str
    problem: str
    device: str
    block: int
    seconds: float  # of the call
    traced_seconds: float  # of the call with stamps
    kinds: Mapping[str, str]  # of the stages, in the order of tables and legends
    lanes: Sequence[Lane]
    # What each product of a step takes the tensor cores; empty if that is not known.
    product_cycles: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.math_lanes or not all(
            lane.step_starts() and lane.cycles for lane in self.math_lanes
        ):
            raise ValueError(f"the math warps of block {self.block} took no step")

    @property
    def title(self) -> str:
        return f"{self.kernel}: {self.problem}"

    @property
    def math_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes if lane.role == MATH]

    @property
    def cost_of_stamps(self) -> float:
        return self.traced_seconds / self.seconds - 1

    @property
    def steps(self) -> int:
        return min(len(lane.step_starts()) for lane in self.math_lanes)

    @property
    def cycles_a_step(self) -> float:
        """Prologues and epilogues included."""
        lanes = self.math_lanes
        return sum(lane.cycles for lane in lanes) / sum(len(lane.step_starts()) for lane in lanes)

    @property
    def tensor_core_cycles(self) -> int:
        """No step can take less."""
        return sum(self.product_cycles.values())

    @property
    def tensor_cores_busy(self) -> float | None:
        return self.tensor_core_cycles / self.cycles_a_step if self.product_cycles else None

    def name_of(self, lane: Lane) -> str:
        peers = [other.warp for other in self.lanes if other.role == lane.role]
        return lane.role if len(peers) == 1 else f"{lane.role} {peers.index(lane.warp)}"
