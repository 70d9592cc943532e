"""How documents fill a sequence: the built-in packings, and those from a user's file."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import accumulate, cycle, pairwise
from pathlib import Path
from typing import Any

from tilesieve._lab.files import read_text
from tilesieve._lab.tables import has_columns, parse_table, whole_number

MAX_LENGTH = 1 << 24
BUILT_IN_COUNT = 5
DEFAULT_PACKING = 2


@dataclass(frozen=True)
class Packing:
    """For each document: its tokens, how many are its prefix, and whether `qk_sparse` drops it."""

    name: str
    lengths: tuple[int, ...]
    prefixes: tuple[int, ...]
    dropped: tuple[bool, ...]

    @property
    def total(self) -> int:
        return sum(self.lengths)


@cache
def _documents() -> Any:
    return json.loads(resources.files(__package__).joinpath("documents.json").read_text())


def built_in_packing(length: int, number: int = DEFAULT_PACKING) -> Packing:
    """A packing drawn for 8K, 32K or 128K tokens; for other lengths the next one, scaled."""
    if not 0 <= number < BUILT_IN_COUNT:
        raise ValueError(f"packing is {number}; the built-in ones are 0 to {BUILT_IN_COUNT - 1}")
    drawn_for = sorted(map(int, _documents()["packings"]))
    source = next((size for size in drawn_for if size >= length), drawn_for[-1])
    drawn = _documents()["packings"][str(source)][number]
    ends = [end * length // source for end in accumulate(drawn["lengths"], initial=0)]
    documents = [
        (end - start, min(prefix * length // source, end - start), bool(dropped))
        for (start, end), prefix, dropped in zip(
            pairwise(ends), drawn["prefixes"], drawn["dropped"], strict=True
        )
        if end > start
    ]
    return Packing(str(number), *zip(*documents, strict=True))


def short_document_lengths(length: int) -> tuple[int, ...]:
    """Documents of about 300 tokens, the last one cut to fit."""
    drawn = _documents()["short"]
    lengths = []
    for size in cycle(drawn.get(str(length), drawn["131072"])):
        if length == 0:
            break
        lengths.append(min(size, length))
        length -= lengths[-1]
    return tuple(lengths)


def _own_packing(
    where: str,
    lengths: Sequence[int],
    prefixes: Sequence[int] | None = None,
    dropped: Sequence[int] | None = None,
) -> Packing:
    if prefixes is None:
        prefixes = [length // 5 for length in lengths]
    if dropped is None:
        dropped = [number % 4 == 1 for number in range(len(lengths))]
    for name, values in (("prefixes", prefixes), ("dropped flags", dropped)):
        if len(values) != len(lengths):
            raise ValueError(f"{where}: {len(values)} {name} for {len(lengths)} documents")
    if not 0 < sum(lengths) <= MAX_LENGTH:
        raise ValueError(
            f"{where}: the documents hold {sum(lengths)} tokens; expected 1 to {MAX_LENGTH}"
        )
    documents = list(zip(lengths, prefixes, map(bool, dropped), strict=True))
    for length, prefix, _ in documents:
        if prefix > length:
            raise ValueError(f"{where}: a prefix of {prefix} in a document of {length} tokens")
    documents = [document for document in documents if document[0]]
    # Named by content, so that results follow the packing wherever its file is moved or edited.
    name = f"own-{zlib.crc32(repr(documents).encode()):08x}"
    return Packing(name, *zip(*documents, strict=True))


def _numbers(text: str, where: str, maximum: int = MAX_LENGTH) -> list[int]:
    words = re.findall(r"[^\s,;|()\[\]\"']+", text)
    return [whole_number(word, f"{where}: a value", 0, maximum) for word in words]


_SAMPLE = re.compile(r"sample\s*\d+\W+num_docs\W*(\d+)\W*?:([^#]*)(?:#(.*))?", re.IGNORECASE)


def _flashmask_packings(text: str, path: Path) -> list[Packing]:
    """The lines of FlashMask's `kernel_test_seq_info.txt`: (prefix, length) pairs, then flags."""
    packings = []
    total = None
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{path}, line {number}"
        if line.lstrip().startswith("#"):
            continue
        if heading := re.search(r"total\s+length\W*(\d[\d,]*\d|\d)", line, re.IGNORECASE):
            total = whole_number(heading[1], f"{where}: the total length")
        elif sample := _SAMPLE.search(line):
            pairs = _numbers(sample[2], where)
            if len(pairs) != 2 * int(sample[1]):
                raise ValueError(
                    f"{where}: expected {sample[1]} (prefix, length) pairs; "
                    f"found {len(pairs)} numbers"
                )
            flags = None if sample[3] is None else _numbers(sample[3], where, 1)
            packings.append(_own_packing(where, pairs[1::2], pairs[::2], flags))
            if total not in (None, packings[-1].total):
                raise ValueError(
                    f"{where}: the lengths add up to {packings[-1].total}, not to {total}"
                )
        elif re.search(r"sample\s*\d|\(\d+,\s*\d+\)", line, re.IGNORECASE):
            raise ValueError(f"{where}: expected `Sample N, num_docs N: [(prefix, length), ...]`")
    return packings


def _json_packings(value: Any, where: str) -> list[Packing]:
    def integers(key: str, values: Any) -> list[int]:
        if not isinstance(values, list):
            raise ValueError(f"{where}: {key} must be a list of whole numbers")
        spelled = (str(int(item) if isinstance(item, bool) else item) for item in values)
        return [whole_number(item, f"{where}: one of {key}") for item in spelled]

    if isinstance(value, dict):
        keys = ("lengths", "prefixes", "dropped")
        if "lengths" not in value or not value.keys() <= set(keys):
            raise ValueError(
                f"{where}: found the keys {', '.join(value)}; expected lengths, "
                "and optionally prefixes and dropped"
            )
        return [_own_packing(where, **{key: integers(key, value[key]) for key in value})]
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return [
            packing
            for number, item in enumerate(value, 1)
            for packing in _json_packings(item, f"{where}, packing {number}")
        ]
    return [_own_packing(where, integers("lengths", value))]


def _table_packing(text: str, path: Path, column: str) -> Packing:
    rows = parse_table(text, path, [column], ["prefix", "dropped"])

    def optional(name: str, maximum: int) -> list[int] | None:
        if not rows or name not in rows[0].cells:
            return None
        return [row.integer(name, 0, maximum) for row in rows]

    lengths = [row.integer(column, 0, MAX_LENGTH) for row in rows]
    return _own_packing(str(path), lengths, optional("prefix", MAX_LENGTH), optional("dropped", 1))


def _listed_packing(text: str, path: Path) -> Packing:
    lines = [
        (f"{path}, line {number}", line.partition("#")[0].strip().rstrip(",;"))
        for number, line in enumerate(text.split("\n"), 1)
    ]
    lengths = []
    for where, line in lines:
        if re.fullmatch(r"\"?[1-9]\d{0,2}[, ]\d{3}\"?", line) and len(lines) > 1:
            raise ValueError(
                f"{where}: {line!r} may be one length or two; write one length a line without "
                "thousands separators"
            )
        lengths += _numbers(line, where)
    return _own_packing(str(path), lengths)


def read_packings(path: Path) -> list[Packing]:
    """A list of lengths, a table with a `length` column, JSON, or FlashMask's packings file."""
    text = read_text(path).strip(" \t").rstrip()
    if _SAMPLE.search(text):
        return _flashmask_packings(text, path)
    if text.lstrip().startswith(("[", "{")):
        try:
            return _json_packings(json.loads(text), str(path))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    for column in ("length", "lengths", "tokens"):
        if has_columns(text, [column]):
            return [_table_packing(text, path, column)]
    return [_listed_packing(text, path)]
