"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Annotated

import typer

from tilesieve._lab.tables import whole_number
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.cases import MAX_HEAD_DIM
from tilesieve._lab.workloads.packings import MAX_LENGTH

Backend = Annotated[str, typer.Option(help="sm90, sm80, cpu or sim; auto is the fastest here.")]
Masks = Annotated[
    list[str] | None,
    typer.Option("--mask", help=f"One or more of {', '.join(masks.NAMES)}; or all."),
]
Lengths = Annotated[
    list[str] | None, typer.Option("--length", help="Tokens in a sequence, such as 4096 or 32K.")
]
Documents = Annotated[
    Path | None, typer.Option(help="A file of your own document lengths, or of several packings.")
]
Batch = Annotated[int | None, typer.Option(min=1, help="Sequences in the batch.")]
Heads = Annotated[int | None, typer.Option(min=1, help="Query heads.")]
KvHeads = Annotated[int | None, typer.Option(min=1, help="KV heads; as many, unless given.")]
HeadDims = Annotated[list[str] | None, typer.Option("--head-dim", help="Channels of q and k.")]
ValueDim = Annotated[int | None, typer.Option("--dv", min=1, help="Channels of v, if they differ.")]
DType = Annotated[str | None, typer.Option(help="bf16, fp16, or fp32 on cpu.")]
Sinks = Annotated[bool, typer.Option("--sinks", help="Give each head an attention sink.")]
Packings = Annotated[list[str] | None, typer.Option("--packing", help="A built-in one, 0 to 4.")]


def words(values: Sequence[str] | None) -> list[str]:
    """The values of an option that may be repeated, or hold a list with commas."""
    parts = (part.strip() for value in values or () for part in value.split(","))
    return list(dict.fromkeys(part for part in parts if part))


def mask_names(values: Sequence[str] | None, also: Container[str] = ()) -> list[str]:
    if "all" in words(values):
        return list(masks.NAMES)
    return [word if word in also else masks.require_name(word) for word in words(values)]


def length(word: str) -> int:
    if word[-1] in "kK":
        return 1024 * whole_number(word[:-1], "--length in K", 1, MAX_LENGTH // 1024)
    return whole_number(word, "--length", 1, MAX_LENGTH)


def lengths(values: Sequence[str] | None) -> list[int]:
    return [length(word) for word in words(values)]


def head_dims(values: Sequence[str] | None) -> list[int]:
    return [whole_number(word, "--head-dim", 1, MAX_HEAD_DIM) for word in words(values)]


def packing_numbers(values: Sequence[str] | None) -> list[int]:
    return [whole_number(word, "--packing") for word in words(values)]
