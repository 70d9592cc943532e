"""`tilesieve tune`"""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tilesieve import fp8
from tilesieve._devices import parse_device
from tilesieve._lab import machine
from tilesieve._lab.files import read_json
from tilesieve._lab.gemm.layers import Model, shapes_of
from tilesieve._lab.gemm.models import MODELS, Config, built_in, from_config, scaling_of
from tilesieve._lab.gemm.shapes import MAX_LENGTH, Shape, parse_shape, read_shapes
from tilesieve._lab.tables import whole_number
from tilesieve.cli._options import words
from tilesieve.cli._output import (
    CHECK_FAILED,
    JsonFlag,
    note,
    print_json,
    print_table,
    progress,
    say,
    significant,
    warn,
)
from tilesieve.fp8 import _options as fp8_options
from tilesieve.fp8._tuning import bucket, buckets_up_to

_DEFAULT_MAX_M = {"cuda": 8192, "cpu": 16}
_CASE = ("m", "n", "k", "experts", "gated", "activation", "bias")

Row = dict[str, Any]


def command(
    model: Annotated[str | None, typer.Option(help=f"One of {', '.join(MODELS)}.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A Hugging Face config.json, or its folder.")
    ] = None,
    shapes: Annotated[
        list[Path] | None,
        typer.Option(help="A table with the columns M, N and K, or a PaddleNLP tuning file."),
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="M,N,K", help="One shape.")] = None,
    tp: Annotated[int | None, typer.Option(min=1, help="A model's tensor-parallel size.")] = None,
    m: Annotated[list[str] | None, typer.Option("--m", help="A model's token counts.")] = None,
    max_m: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_LENGTH, help="Or all up to this: 8192, and 16 on the CPU."),
    ] = None,
    scaling: Annotated[
        str | None, typer.Option(help="The weights': tensor, row or block. The model's, else row.")
    ] = None,
    accumulate: Annotated[str, typer.Option(help="precise or fast.")] = "precise",
    a_dtype: Annotated[str, typer.Option(help="e4m3 or e5m2.")] = "e4m3",
    b_dtype: Annotated[str, typer.Option(help="e4m3 or e5m2.")] = "e4m3",
    out_dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, e4m3 or e5m2.")] = "bf16",
    bias: Annotated[bool, typer.Option("--bias", help="The products add a bias.")] = False,
    activation: Annotated[
        str | None, typer.Option(help="For listed shapes: relu, gelu, gelu_tanh or silu.")
    ] = None,
    gated: Annotated[bool, typer.Option("--gated", help="Listed shapes are gated.")] = False,
    experts: Annotated[
        int,
        typer.Option(
            min=0, max=65536, help="Listed shapes are grouped; M counts all experts' rows."
        ),
    ] = 0,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="For calls with that option.")
    ] = False,
    backend: Annotated[
        str, typer.Option(help="sm90, sm80 or cpu; auto is the fastest here.")
    ] = "auto",
    again: Annotated[bool, typer.Option("--again", help="Measure cached shapes too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the shapes.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the fastest kernel for each FP8 product, and save it in the cache.

    Each shape is saved as it finishes, so a stopped run goes on where it left off.
    """
    if model is not None and config is not None:
        raise ValueError("give --model or --config, not both")
    owner, fields = _model(model, config)
    listed = [*map(parse_shape, shape or ()), *(s for f in shapes or () for s in read_shapes(f))]
    if owner is None and not listed:
        raise ValueError(
            "name what to tune: --model, --config FILE, --shapes FILE or --shape M,N,K"
        )
    if owner is None and (tp or m or max_m):
        raise ValueError("--tp, --m and --max-m go with --model or --config")
    if not listed and (gated or activation or experts):
        raise ValueError("--gated, --activation and --experts go with --shapes or --shape")
    machine.refuse_to_time_simulator(backend)
    device = parse_device("cuda" if machine.is_on_gpu(machine.require_backend(backend)) else "cpu")
    fp8_options.one_of(activation, "--activation", fp8_options.ACTIVATIONS)
    settings = {
        "scaling": fp8_options.one_of(
            scaling or (owner and scaling_of(fields, owner.source)) or "row",
            "--scaling",
            fp8_options.OF_WEIGHTS,
        ),
        "accumulate": fp8_options.one_of(accumulate, "--accumulate", ("precise", "fast")),
        "a_dtype": fp8_options.dtype_name(a_dtype, "--a-dtype", fp8_options.FP8_DTYPES),
        "b_dtype": fp8_options.dtype_name(b_dtype, "--b-dtype", fp8_options.FP8_DTYPES),
        "out_dtype": fp8_options.dtype_name(out_dtype, "--out-dtype", fp8_options.OUT_DTYPES),
        "batch_invariant": batch_invariant,
    }

    counts = _token_counts(words(m), max_m, device.type)
    layers = [
        replace(layer, m=count)
        for layer in (shapes_of(owner, tp or 1) if owner else ())
        for count in _rows_of(layer, counts, bool(m))
    ]
    listed = [replace(one, experts=experts) for one in listed]
    if owner and owner.left_out:
        warn(f"{owner.source}: these weights are not tuned: {', '.join(owner.left_out)}")
    rows = _distinct(
        [_row(s, s.gate is not None, s.gate, bias) for s in layers]
        + [_row(s, gated or s.gate is not None, activation, bias) for s in listed]
    )
    started = time.monotonic()
    failures = (
        0
        if dry_run
        else _tune_all(rows, {**settings, "device": device, "again": again, "backend": backend})
    )
    if as_json:
        print_json({"cache": str(fp8.cache_path()), "device": device, **settings, "shapes": rows})
    else:
        _print_rows(rows, dry_run)
    if not dry_run:
        note(f"{time.monotonic() - started:.1f} s. The cache is {fp8.cache_path()}")
    if failures:
        raise typer.Exit(CHECK_FAILED)


def _model(name: str | None, path: Path | None) -> tuple[Model | None, Config]:
    if path is not None:
        path = path / "config.json" if path.is_dir() else path
        return from_config(read_json(path), str(path))
    return (None, {}) if name is None else built_in(name)


def _token_counts(named: Sequence[str], limit: int | None, device_type: str) -> list[int]:
    if named and limit:
        raise ValueError("give --m or --max-m, not both")
    if named:
        return [whole_number(word, "--m", 1, MAX_LENGTH) for word in named]
    return buckets_up_to(limit or _DEFAULT_MAX_M[device_type])


def _rows_of(layer: Shape, tokens: Sequence[int], are_named: bool) -> list[int]:
    """Each token brings a row to several experts, so their buckets are not the tokens'."""
    if are_named or not layer.experts:
        return [count * layer.top_k for count in tokens]
    return buckets_up_to(max(tokens) * layer.top_k, grouped=True)


def _row(shape: Shape, gated: bool, activation: str | None, bias: bool) -> Row:
    return {
        "name": shape.name,
        "m": shape.m,
        "n": shape.n,
        "k": shape.k,
        "gated": gated,
        "activation": activation or ("silu" if gated else None),
        "bias": bias or shape.bias,
        "experts": shape.experts,
        "bucket": bucket(shape.m or 1, shape.experts > 0),
    }


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """Rows that differ only in their names are one."""
    first: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        first.setdefault(tuple(value for field, value in row.items() if field != "name"), row)
    return list(first.values())


def _tune_all(rows: Sequence[Row], settings: dict[str, Any]) -> int:
    """Adds each row's result to it, and returns how many failed."""
    failures = 0
    with progress(len(rows)) as start:
        for row in rows:
            label = f"{row['name']} M={row['m']} N={row['n']} K={row['k']}".strip()
            start(label)
            case = {field: row[field] for field in _CASE}
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    row.update(asdict(fp8.tune(**case, **settings)), m=row["m"])
                except RuntimeError as error:  # such as a shape too large for the device
                    row["error"] = str(error)
                    warn(f"{label}: {error}")
                    failures += 1
            for warning in caught:
                warn(str(warning.message))
    return failures


def _epilogue(row: Row) -> str:
    parts = ("gated" if row["gated"] else "", row["activation"], "bias" if row["bias"] else "")
    experts = f"{row['experts']} experts" if row["experts"] else ""
    return " ".join(filter(None, (experts, *parts)))


def _print_rows(rows: Sequence[Row], dry_run: bool) -> None:
    headings = ["layer", "M", "N", "K", "epilogue", "tuned at M"]
    lines = [[r["name"], r["m"], r["n"], r["k"], _epilogue(r), r["bucket"]] for r in rows]
    if dry_run:
        return print_table(headings, lines, left=(0, 4))
    gains = []
    for row, line in zip(rows, lines, strict=True):
        if "error" in row:
            line += ["", "", "", "failed"]
            continue
        default, tuned = row["default_microseconds"], row["microseconds"]
        gains.append(default / tuned if min(default, tuned) > 0 else 1)
        variant = row["variant"] + (" (cached)" if row["was_cached"] else "")
        line += [significant(default), significant(tuned), f"{gains[-1]:.2f}x", variant]
    print_table([*headings, "default us", "tuned us", "gain", "variant"], lines, left=(0, 4, 9))
    if gains:
        say(f"Gain: {statistics.geometric_mean(gains):.2f}x on average, {max(gains):.2f}x at most")
    return None
