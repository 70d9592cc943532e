"""Which cases a benchmark runs, and against whom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tilesieve._lab.bench.listed import LISTED
from tilesieve._lab.bench.methods import OURS_VARLEN
from tilesieve._lab.workloads import irregular, masks
from tilesieve._lab.workloads.cases import Case
from tilesieve._lab.workloads.packings import (
    BUILT_IN_COUNT,
    DEFAULT_PACKING,
    Packing,
    built_in_packing,
)

_FASTEST_PEERS = ("cudnn", "cuflex", "cuflex-varlen", "fa3", "fa4")
_USUAL_PEERS = ("flex", *_FASTEST_PEERS)


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class Suite:
    masks: Sequence[str] = masks.NAMES
    lengths: Sequence[int] = (8192, 32768)
    tokens: int = 32768  # in a batch
    heads: Sequence[Heads] = (Heads(32, 32, 128, 128),)
    packings: Sequence[int] = (DEFAULT_PACKING,)
    dtype: str = "bf16"
    gpu_peers: Sequence[str] = _USUAL_PEERS


SUITES = {
    "attention": Suite(),
    "masked": Suite(masks=masks.SPARSE),
    "dense": Suite(masks=masks.DENSE),
    "irregular": Suite(masks=tuple(irregular.RULES), lengths=(16384,), gpu_peers=("flex",)),
    "head-dims": Suite(
        masks=masks.DENSE,
        lengths=(8192,),
        heads=(
            Heads(64, 64, 64, 64),
            Heads(32, 8, 128, 128),
            Heads(16, 16, 192, 128),
            Heads(16, 16, 256, 256),
        ),
        gpu_peers=_FASTEST_PEERS,
    ),
    "flashmask": Suite(
        lengths=(8192, 32768, 131072), tokens=131072, packings=range(BUILT_IN_COUNT)
    ),
    "cpu": Suite(
        masks=("causal", "causal_document"),
        lengths=(8192,),
        tokens=8192,
        heads=(Heads(2, 2, 128, 128),),
        dtype="fp32",
    ),
}


SUITE_NAMES = (*LISTED, *SUITES)


@dataclass(frozen=True)
class Choices:
    """What a user asked for in place of a suite's own values."""

    masks: Sequence[str] = ()
    lengths: Sequence[int] = ()
    batch: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dims: Sequence[int] = ()
    value_dim: int | None = None
    dtype: str | None = None
    sinks: bool = False
    packings: Sequence[int] = ()
    own_packings: Sequence[Packing] = ()


def _heads(suite: Suite, choices: Choices) -> Iterator[Heads]:
    def with_head_dim(head_dim: int) -> Heads:
        # Without a shape of that head dim in the suite, the model keeps its width.
        count = max(suite.heads[0].count * suite.heads[0].head_dim // head_dim, 1)
        own = (heads for heads in suite.heads if heads.head_dim == head_dim)
        return next(own, Heads(count, count, head_dim, head_dim))

    for heads in list(map(with_head_dim, choices.head_dims)) or suite.heads:
        yield replace(
            heads,
            count=choices.heads or heads.count,
            kv_count=choices.kv_heads or choices.heads or heads.kv_count,
            value_dim=choices.value_dim or heads.value_dim,
        )


def _packings(suite: Suite, choices: Choices) -> list[Packing]:
    if not choices.own_packings:
        numbers = choices.packings or suite.packings
        lengths = choices.lengths or suite.lengths
        return [built_in_packing(length, number) for length, number in product(lengths, numbers)]
    if choices.packings:
        raise ValueError("--packing picks a built-in packing, so it cannot go with --documents")
    totals = sorted({packing.total for packing in choices.own_packings})
    if missing := set(choices.lengths) - set(totals):
        raise ValueError(
            f"--length is {min(missing)}, but the packings of --documents hold "
            f"{', '.join(map(str, totals))} tokens"
        )
    return [own for own in choices.own_packings if own.total in (choices.lengths or totals)]


def cases_of(suite: Suite, choices: Choices) -> list[Case]:
    """Cases of one shape follow each other. A mask that uses no packing runs once for a length."""
    names = choices.masks or suite.masks
    if choices.own_packings or choices.packings:
        using = [name for name in names if name in masks.USING_A_PACKING]
        if not using:
            raise ValueError(
                "none of these masks uses a packing; those that do are "
                + ", ".join(masks.USING_A_PACKING)
            )
    cases = (
        Case(
            mask=name,
            q_len=packing.total,
            kv_len=packing.total,
            batch=choices.batch or max(suite.tokens // packing.total, 1),
            heads=heads.count,
            kv_heads=heads.kv_count,
            head_dim=heads.head_dim,
            value_dim=heads.value_dim,
            dtype=choices.dtype or suite.dtype,
            sinks=choices.sinks,
            packing=packing if name in masks.USING_A_PACKING else None,
        )
        for heads, packing, name in product(
            _heads(suite, choices), _packings(suite, choices), names
        )
    )
    return list(dict.fromkeys(cases))


def default_suites(on_gpu: bool, choices: Choices) -> list[str]:
    if not on_gpu:
        return ["cpu"]
    return ["attention"] if _reshapes(choices) else ["models", "attention"]


def _reshapes(choices: Choices) -> bool:
    return any(vars(replace(choices, dtype=None, sinks=False)).values())


def named_cases(suite: str, choices: Choices) -> dict[Case, str]:
    """A suite's cases, each with its name if it has one."""
    if suite in SUITES:
        return dict.fromkeys(cases_of(SUITES[suite], choices), "")
    if _reshapes(choices):
        raise ValueError(
            f"the cases of the suite {suite} have their own masks and shapes: --case picks some, "
            "and only --dtype and --sinks change them"
        )
    return {
        replace(case, dtype=choices.dtype or case.dtype, sinks=choices.sinks): name
        for name, case in LISTED[suite].items()
    }


def gpu_peers(suite: str) -> Sequence[str]:
    if suite in SUITES:
        return SUITES[suite].gpu_peers
    return ("varlen",) if suite == "short" else _USUAL_PEERS


def our_other_calls(suite: str) -> Sequence[str]:
    """Short sequences' peer gets offsets alone, so we are timed that way too."""
    return (OURS_VARLEN,) if suite == "short" else ()
