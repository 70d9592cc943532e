"""Which of Nsight Compute's metrics count which bank conflicts. Their names differ by chip."""

from __future__ import annotations

import re
from typing import NamedTuple

KINDS = ("load", "store", "ldmatrix", "stmatrix", "cp.async", "atomic")
ALL = "all"

_KIND_OF_OPERATION = dict(zip(("ld", "st", "ldsm", "stsm", "ldgsts", "atom"), KINDS, strict=True))
_KINDS_OF_OPCODE = {
    "LDS": ("load",),
    "STS": ("store",),
    "LDSM": ("load", "ldmatrix"),
    "STSM": ("store", "stmatrix"),
    "LDGSTS": ("cp.async",),
    "ATOMS": ("atomic",),
}
_METRIC = re.compile(
    r"(?P<unit>l1tex__|sm(?:sp)?__sass_l1tex_)data_bank_conflicts_pipe_lsu_mem_shared"
    r"(?:_op_(?P<operation>ld|st|ldsm|stsm|ldgsts|atom))?(?:\.(?P<rollup>sum|avg|min|max))?"
)

# From the most trusted source of a count to the least.
CACHE_COUNTER, INSTRUCTION_COUNTER, SOURCE_PAGE, ADVICE = range(4)


class Metric(NamedTuple):
    kind: str
    source: int
    rollup: str | None


def parse(name: str) -> Metric | None:
    """What a metric counts, if it counts conflicts in shared memory."""
    match = _METRIC.fullmatch(re.sub(r"\s*[\[(].*", "", name.strip().lower()))
    if match is None:
        return None
    return Metric(
        _KIND_OF_OPERATION.get(match["operation"], ALL),
        CACHE_COUNTER if match["unit"] == "l1tex__" else INSTRUCTION_COUNTER,
        match["rollup"],
    )


def kinds_of_instruction(sass: str) -> tuple[str, ...]:
    opcode = re.match(r"\s*(?:@\S+\s+)?([A-Z]+)", sass.upper())
    return _KINDS_OF_OPCODE.get(opcode[1], ()) if opcode else ()


def choose(offered: list[str]) -> list[str]:
    """Of a device's metrics, the best for each kind, as `--metrics` takes them."""
    best: dict[str, tuple[int, str]] = {}
    for name in offered:
        if (metric := parse(name)) and metric.rollup is None:
            candidate = (metric.source, name)
            best[metric.kind] = min(best.get(metric.kind, candidate), candidate)
    if len(best) > 1:
        best.pop(ALL, None)  # on Hopper it also counts the tensor cores' own reads
    return [f"{name}.sum" for _, name in sorted(best.values())]
