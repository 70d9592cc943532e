"""Reading text however it was saved, and writing files whole or not at all."""

from __future__ import annotations

import json
import math
import os
import re
import secrets
import stat
import unicodedata
from pathlib import Path
from typing import Any

import charset_normalizer

MAX_INPUT_BYTES = 256 << 20

# In order of preference, since a short file makes sense in several.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "utf_16_le", "utf_16_be"]
# What comes along from a terminal or a chat: colour codes, and the fence of a code block.
_PASTED = re.compile(r"\x1b\[[0-9;]*m|^```\w*$", re.MULTILINE)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))


def read_bytes(path: Path) -> bytes:
    """The contents of a file or a pipe, unless there are more than 256 MB."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= MAX_INPUT_BYTES:
            data = file.read(MAX_INPUT_BYTES + 1)
            if len(data) <= MAX_INPUT_BYTES:
                return data
    raise ValueError(f"{path} is larger than the {MAX_INPUT_BYTES >> 20} MB that an input may be")


def _preference(match: charset_normalizer.CharsetMatch) -> tuple[int, int]:
    """Every format that we read is built of ASCII."""
    return -len(str(match).encode("ascii", "ignore")), _ENCODINGS.index(match.encoding)


def read_text(path: Path) -> str:
    """Text in UTF-8, -16, -32 or Windows-1252, with plain line ends, spaces and digits."""
    data = read_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{path} is a workbook or an archive, not text: save it as CSV")
    # With a threshold, a table of signs and digits would be turned down as unlikely prose.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    readings = (str(match).rstrip("\0") for match in sorted(matches, key=_preference))
    text = next((reading for reading in readings if "\0" not in reading), None)
    if text is None:
        raise ValueError(f"{path} is binary, or text in an unknown encoding: save it as UTF-8")
    text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE))
    return _PASTED.sub("", re.sub(r"\r{0,2}\n|\r", "\n", text))


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{path}: the JSON is nested too deeply") from None


def require_writable(path: Path) -> None:
    """Raise now what `write_atomically` would raise after the work is done."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if _is_stream(path):
        return
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir():
        raise ValueError(f"cannot write {path}: {folder} is not a folder")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}: permission denied")


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, making its folders. A failure leaves the old file as it was."""
    require_writable(path)
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(path):  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".tilesieve-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
