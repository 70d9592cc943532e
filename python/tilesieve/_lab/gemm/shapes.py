"""Shapes to tune: typed, in a table, or among the keys of a PaddleNLP tuning file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilesieve._lab.files import parse_json, read_text
from tilesieve._lab.tables import parse_table, whole_number

MAX_LENGTH = 2**24

# "<32, 4096, 4096>", "dual_gemm<32, 4096, 4096>", or either followed by ", split_k".
_PADDLE_KEY = re.compile(r"\s*(\w*)\s*<([^<>]*)>.*", re.DOTALL)


@dataclass(frozen=True)
class Shape:
    name: str
    m: int | None  # None stands for every M that is being tuned
    n: int
    k: int
    gate: str | None = None  # the activation of a gated product
    bias: bool = False
    experts: int = 0  # of a grouped product
    top_k: int = 1  # the rows that each token brings


def _sizes(parts: Sequence[str], where: str) -> tuple[int, int, int]:
    if len(parts) != 3:
        raise ValueError(f"{where}: expected three sizes, M,N,K, such as 16,4096,4096")
    m, n, k = (
        whole_number(part.strip(), f"{where}: {name}", 1, MAX_LENGTH)
        for name, part in zip("MNK", parts, strict=True)
    )
    return m, n, k


def parse_sizes(text: str) -> tuple[int, int, int]:
    return _sizes(re.split(r"\s*[,xX]\s*|\s+", text.strip()), f"--shape {text!r}")


def parse_shape(text: str) -> Shape:
    return Shape("", *parse_sizes(text))


def _paddle_shapes(text: str, path: Path) -> list[Shape]:
    shapes = []
    for key in parse_json(text, path):
        match = _PADDLE_KEY.fullmatch(key)
        if match is None:
            raise ValueError(
                f"{path}: the key {key[:60]!r} is no shape; a PaddleNLP tuning file has keys such "
                "as '<32, 4096, 4096>'. A model's config.json goes to --config"
            )
        sizes = _sizes(match[2].split(","), f"{path}, key {key[:60]!r}")
        shapes.append(Shape("", *sizes, gate="silu" if "dual" in match[1] else None))
    return shapes


def _table_shapes(text: str, path: Path) -> list[Shape]:
    return [
        Shape(
            row.text("name"),
            row.integer("M", 1, MAX_LENGTH),
            row.integer("N", 1, MAX_LENGTH),
            row.integer("K", 1, MAX_LENGTH),
        )
        for row in parse_table(text, path, ("M", "N", "K"), ("name",))
    ]


def read_shapes(path: Path) -> list[Shape]:
    """Told apart by content, not by suffix."""
    text = read_text(path)
    shapes = (_paddle_shapes if text.lstrip().startswith("{") else _table_shapes)(text, path)
    if not shapes:
        raise ValueError(f"{path}: holds no shapes")
    return shapes
