"""Packings from a user's file. Whatever a reader leaves out, it says."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilesieve._lab.files import read_text
from tilesieve._lab.tables import Row, has_columns, parse_whole_table, simplified, whole_number
from tilesieve._lab.workloads.packings import MAX_LENGTH, Packing

Warn = Callable[[str], None]
Document = Mapping[str, int]  # a length, and whichever of the other fields were given

# Each field's name, then what else people call it. Case and punctuation do not matter.
_LENGTH = (
    *("length", "lengths", "tokens", "seq_len", "seq_lens", "seq_length", "seq_lengths"),
    *("sequence_length", "sequence_lengths", "num_tokens", "n_tokens", "token_count"),
    *("doc_len", "doc_lens", "doc_length", "doc_lengths", "document_length", "document_lengths"),
    *("len", "lens"),
)
_PREFIX = ("prefix", "prefixes", "prefix_len", "prefix_lens", "prefix_length", "prefix_lengths")
_DROPPED = ("dropped", "drop", "is_dropped")
_COUNT = ("count", "counts", "frequency", "repeats", "num_docs", "num_documents")
_FIELDS = (_LENGTH, _PREFIX, _DROPPED, _COUNT)
_FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0}

_SAMPLE = re.compile(r"sample\s*\d+\W+num_docs\W*(\d+)\W*?:([^#]*)(?:#(.*))?", re.IGNORECASE)
_ONLY_NUMBERS = re.compile(r"[\W_]*\d[\d\W_]*")


def _packing(where: str, given: Sequence[Document]) -> Packing:
    tokens = sum(each["length"] * each.get("count", 1) for each in given)
    if not 0 < tokens <= MAX_LENGTH:
        raise ValueError(f"{where}: the documents hold {tokens} tokens; expected 1 to {MAX_LENGTH}")
    documents, number = [], 0
    for each in given:
        length, count = each["length"], each.get("count", 1)
        prefix = each.get("prefix", length // 5)
        if prefix > length:
            raise ValueError(f"{where}: a prefix of {prefix} in a document of {length} tokens")
        if length:
            numbers = range(number, number + count)
            documents += [(length, prefix, bool(each.get("dropped", n % 4 == 1))) for n in numbers]
        number += count
    # Named by content, so that results follow the packing wherever its file is moved or edited.
    name = f"own-{zlib.crc32(repr(documents).encode()):08x}"
    return Packing(name, *zip(*documents, strict=True))


def _from_columns(where: str, columns: Mapping[str, Sequence[int]]) -> Packing:
    count = len(columns["length"])
    for field, values in columns.items():
        if len(values) != count:
            raise ValueError(f"{where}: {len(values)} values of {field} for {count} documents")
    rows = zip(*columns.values(), strict=True)
    return _packing(where, [dict(zip(columns, row, strict=True)) for row in rows])


def _value(field: str, text: str, where: str) -> int:
    if field == "dropped" and text.casefold() in _FLAGS:
        return _FLAGS[text.casefold()]
    return whole_number(text, where, 0, 1 if field == "dropped" else MAX_LENGTH)


def _values(field: str, text: str, where: str) -> list[int]:
    words = re.findall(r"[^\s,;|()\[\]\"']+", text)
    return [_value(field, word, f"{where}: a value") for word in words]


def _lines(text: str, path: Path) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))


def _flashmask_packings(text: str, path: Path) -> list[Packing]:
    """The lines of FlashMask's `kernel_test_seq_info.txt`: (prefix, length) pairs, then flags."""
    packings = []
    total = None
    for where, line in _lines(text, path):
        if line.lstrip().startswith("#"):
            continue
        if heading := re.search(r"total\s+length\W*(\d[\d,]*\d|\d)", line, re.IGNORECASE):
            total = whole_number(heading[1], f"{where}: the total length")
        if sample := _SAMPLE.search(line):
            pairs = _values("length", sample[2], where)
            if len(pairs) != 2 * int(sample[1]):
                raise ValueError(
                    f"{where}: expected {sample[1]} (prefix, length) pairs; "
                    f"found {len(pairs)} numbers"
                )
            flags = {} if sample[3] is None else {"dropped": _values("dropped", sample[3], where)}
            columns = {"length": pairs[1::2], "prefix": pairs[::2], **flags}
            packings.append(_from_columns(where, columns))
            if total not in (None, packings[-1].total):
                raise ValueError(
                    f"{where}: the lengths add up to {packings[-1].total}, not to {total}"
                )
        elif not heading and (
            re.search(r"(?i)sample\s*\d|\(\d+,\s*\d+\)", line) or _ONLY_NUMBERS.fullmatch(line)
        ):
            raise ValueError(f"{where}: expected `Sample N, num_docs N: [(prefix, length), ...]`")
    return packings


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {key} appears twice")
    return dict(pairs)


def _json_values(text: str, path: Path) -> list[tuple[str, Any]]:
    """The one value of a JSON file, or the many of JSON Lines, and where each starts."""
    decoder, start = json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"\S")
    values, line, counted, end = [], 1, 0, 0
    while found := start.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        values.append((f"{path}, line {line}", value))
    return values


def _keys_by_field(entry: Mapping[str, Any], where: str) -> dict[str, str]:
    spelled = {simplified(key): key for key in entry}
    keys = {
        names[0]: spelled[name]
        for names in _FIELDS
        if (name := next((n for n in map(simplified, names) if n in spelled), None))
    }
    if "length" not in keys:
        raise ValueError(
            f"{where}: found the keys {', '.join(entry)}; expected lengths, "
            "and optionally prefixes and dropped"
        )
    return keys


def _json_packings(items: Sequence[tuple[str, Any]], where: str, unread: set[str]) -> list[Packing]:
    """Each item is a document, or else each is a packing. Keys that go unread join `unread`."""
    packings, documents = [], []
    for place, item in items:
        if isinstance(item, list):
            inner = [(f"{place}, item {number}", each) for number, each in enumerate(item, 1)]
            packings += _json_packings(inner, place, unread)
            continue
        entry = item if isinstance(item, dict) else {"length": item}
        keys = _keys_by_field(entry, place)
        unread.update(entry.keys() - keys.values())
        is_packing = isinstance(entry[keys["length"]], list)
        columns = {}
        for field, key in keys.items():
            if isinstance(entry[key], list) != is_packing:
                raise ValueError(f"{place}: only one of {key} and {keys['length']} is a list")
            values = entry[key] if is_packing else [entry[key]]
            columns[field] = [_value(field, str(value), f"{place}: {key}") for value in values]
        if is_packing:
            packings.append(_from_columns(place, columns))
        else:
            documents.append({field: values[0] for field, values in columns.items()})
    if packings and documents:
        raise ValueError(f"{where}: single documents stand beside whole packings")
    return packings or [_packing(where, documents)]


def _document_in(row: Row) -> Document:
    return {
        field: _value(field, text, f"{row.where}: {field}")
        if field == "dropped"
        else row.integer(field, 0, MAX_LENGTH)
        for field, text in row.cells.items()
    }


def _documents_in(rows: Sequence[Row]) -> list[Document]:
    """A row called "total" or "sum" is a total only if it adds up: it may be a document's name."""
    documents: list[Document] = []
    sums = (0, 0)  # of the column, and of the tokens
    for row in rows:
        if row.is_called_total and documents:
            adds_up = not row.has("length") or row.integer("length") in sums
            if adds_up != (row is rows[-1]):
                raise ValueError(
                    f"{row.where} may be a total or a document: the lengths above it add up to "
                    f"{sums[0]}. Remove the row, or rename it"
                )
            if adds_up:
                break
        documents.append(_document_in(row))
        length, count = documents[-1]["length"], documents[-1].get("count", 1)
        sums = sums[0] + length, sums[1] + length * count
    return documents


def _table_packing(text: str, path: Path, warn: Warn) -> Packing:
    table = parse_whole_table(text, path, [_LENGTH], _FIELDS[1:])
    for number, (where, line) in enumerate(_lines(text, path), 1):
        if number < table.header_line and _ONLY_NUMBERS.fullmatch(line):
            raise ValueError(f"{where}: numbers above the header on line {table.header_line}")
        if number > table.header_line and re.fullmatch(r'\s*"?--?"?\s*', line):
            raise ValueError(f"{where}: a document has no length")
    if table.other_columns:
        warn(f"{path}: these columns are not read: {', '.join(table.other_columns)}")
    if table.comments:
        more = f", and so are {len(table.comments) - 1} more" * (len(table.comments) > 1)
        warn(f"{table.comments[0]} is taken for a comment{more}")
    return _packing(str(path), _documents_in(table.rows))


def _listed_packing(text: str, path: Path, warn: Warn) -> Packing:
    lines: list[list[int]] = []
    for where, whole_line in _lines(text, path):
        line = whole_line.partition("#")[0].strip().rstrip(",;")
        if re.fullmatch(r"\"?[1-9]\d{0,2}[, ]\d{3}\"?", line) and "\n" in text:
            raise ValueError(
                f"{where}: {line!r} may be one length or two; write one length a line without "
                "thousands separators"
            )
        if not lines and re.search(r"^\W*[^\W\d]", line):
            raise ValueError(
                f"{where}: {line[:40]!r} is neither lengths, nor a header with a column of them: "
                "call that column length, seq_len or num_tokens"
            )
        if values := _values("length", line, where):
            lines.append(values)
    if len(lines) > 1 and set(map(len, lines)) in ({2}, {3}):
        warn(f"{path}: every number is read as a length. If these are columns, add a header")
    return _from_columns(str(path), {"length": [length for line in lines for length in line]})


def _without_prose(text: str) -> str:
    """Blanks the comments above the data, but for a last one that has as many cells as the data.

    That may be a header, such as numpy.savetxt writes.
    """

    def cells(line: str) -> int:
        return len(re.split(r"\s*[,;|]\s*|\s+", line.removeprefix("# ").strip()))

    lines = text.split("\n")
    first = next((i for i, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    data = lines[first]
    above = lines[first - 1] if first and not has_columns(data, [_LENGTH]) else ""
    if has_columns(above, [_LENGTH]) and cells(above) == cells(data):
        first -= 1
    return "\n" * first + "\n".join(lines[first:])


def read_packings(path: Path, warn: Warn) -> list[Packing]:
    """A list of lengths, a table, JSON, JSON Lines, or FlashMask's packings file."""
    text = read_text(path).strip(" \t").rstrip()
    if _SAMPLE.search(text):
        return _flashmask_packings(text, path)
    text = _without_prose(text)
    if text.lstrip().startswith(("[", "{")):
        unread: set[str] = set()
        packings = _json_packings(_json_values(text, path), str(path), unread)
        if unread:
            warn(f"{path}: these keys are not read: {', '.join(sorted(unread))}")
        return packings
    reader = _table_packing if has_columns(text, [_LENGTH]) else _listed_packing
    return [reader(text, path, warn)]
