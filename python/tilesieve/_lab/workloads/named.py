"""One-head fp16 cases without a mask, spelled `HEAD_SIZE,S0,S1[,TILE_Q[,TILE_KV]]`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tilesieve._lab.tables import whole_number
from tilesieve._lab.workloads.cases import MAX_HEAD_DIM, Case
from tilesieve._lab.workloads.packings import MAX_LENGTH

_FIELDS = {"HEAD_SIZE": MAX_HEAD_DIM} | dict.fromkeys(("S0", "S1", "TILE_Q", "TILE_KV"), MAX_LENGTH)
_BUILT_IN = (
    "128,128,1024; 128,128,2048; 128,128,4096; 128,128,8192; 128,512,2048; 128,2048,2048;"
    "128,16384,16384; 64,2048,2048; 256,2048,2048"
)


@dataclass(frozen=True)
class NamedCase:
    name: str
    case: Case
    wanted_tile: tuple[int, ...] = ()


def _parse_one(text: str) -> NamedCase:
    words = [word.strip() for word in text.strip().removesuffix(",").split(",")]
    if not 3 <= len(words) <= len(_FIELDS):
        raise ValueError(f"the case {text.strip()!r} is not HEAD_SIZE,S0,S1[,TILE_Q[,TILE_KV]]")
    head_dim, q_len, kv_len, *tile = (
        whole_number(word, f"{field} of the case {text.strip()!r}", 1, limit)
        for word, (field, limit) in zip(words, _FIELDS.items(), strict=False)
    )
    case = Case("full", q_len, kv_len, head_dim=head_dim, value_dim=head_dim, dtype="fp16")
    return NamedCase(f"case_float_H_{head_dim}_S0_{q_len}_S1_{kv_len}", case, tuple(tile))


def parse_cases(text: str) -> list[NamedCase]:
    """Cases between semicolons, or the word `built-in`."""
    parts = re.split(r"[;\n]", _BUILT_IN if text in ("built-in", "builtin") else text)
    cases = [_parse_one(part) for part in parts if part.strip()]
    if not cases:
        raise ValueError("--cases is empty; expected HEAD_SIZE,S0,S1[,TILE_Q[,TILE_KV]];...")
    return cases


def pick(names: Sequence[str], listed: Sequence[NamedCase]) -> list[NamedCase]:
    """By name, from `listed` or else the built-in set."""
    built_in = parse_cases(_BUILT_IN)
    picked = []
    for name in names:
        found = [c for c in listed if c.name == name] or [c for c in built_in if c.name == name]
        if not found:
            known = ", ".join(dict.fromkeys(case.name for case in (*listed, *built_in)))
            raise ValueError(f"there is no case {name!r}; there are {known}")
        picked += found
    return picked
