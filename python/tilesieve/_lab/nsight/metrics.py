"""Which of Nsight Compute's metrics count which bank conflicts. Their names differ by chip."""

from __future__ import annotations

import re
from typing import NamedTuple

KINDS = ("load", "store", "ldmatrix", "stmatrix", "cp.async", "atomic")
OTHER, ALL = "other", "all"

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
    r"(?P<name>\w+_data_bank_conflicts_pipe_lsu_mem_shared(?:_op_(?P<operation>[a-z]+))?(?P<part>\w*))"
    r"(?:\.(?P<rollup>[\w.]+))?"
)


class Metric(NamedTuple):
    name: str
    kind: str
    rollup: str | None
    is_part: bool  # of its kind, such as the copies that bypass the cache


def parse(name: str) -> Metric | None:
    """What a metric counts, if it counts conflicts in shared memory."""
    match = _METRIC.fullmatch(re.sub(r"\s*[\[(].*", "", name.lower()).strip("*` "))
    if match is None:
        return None
    kind = _KIND_OF_OPERATION.get(match["operation"], OTHER) if match["operation"] else ALL
    return Metric(match["name"], kind, match["rollup"], bool(match["part"]))


def kinds_of_instruction(sass: str) -> tuple[str, ...]:
    opcode = re.match(r"\s*(?:@\S+\s+)?([A-Z]+)", sass.upper())
    return _KINDS_OF_OPCODE.get(opcode[1], ()) if opcode else ()


def choose(offered: list[str]) -> list[str]:
    """Of a device's metrics, the best for each kind, as `--metrics` takes them."""
    best: dict[str, tuple[bool, str]] = {}
    for name in offered:
        metric = parse(name)
        if metric and metric.rollup is None and not metric.is_part and metric.kind != OTHER:
            candidate = (not name.startswith("l1tex__"), name)  # the cache's own counter is best
            best[metric.kind] = min(best.get(metric.kind, candidate), candidate)
    if len(best) > 1:
        best.pop(ALL, None)  # on Hopper it also counts the tensor cores' own reads
    return [f"{name}.sum" for _, name in sorted(best.values())]
