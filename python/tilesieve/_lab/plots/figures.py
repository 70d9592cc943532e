"""What all pictures share: a style, safe text, and saving."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tilesieve._lab.files import require_writable, write_atomically

# Matplotlib would announce its first search for fonts, which happens on import.
logging.getLogger("matplotlib").setLevel(logging.ERROR)

import matplotlib.style  # noqa: E402
from matplotlib import font_manager  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

__all__ = ["COLOURS", "GREY", "Figure", "drawable", "require_picture_path", "save"]

# Okabe and Ito's, which readers with any colour vision can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
GREY = "#666666"

_FONT = "DejaVu Sans"  # comes with Matplotlib
_STYLE: dict[str, Any] = {
    "font.family": _FONT,
    "font.size": 9,
    "text.parse_math": False,
    "svg.hashsalt": "tilesieve",
    "savefig.dpi": 120,
}
_METADATA: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}}


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


def drawable(text: str) -> str:
    """A user's text, with what the font lacks spelled as its code."""
    return "".join(c if ord(c) in _glyphs() else f"\\u{ord(c):04x}" for c in text)


def require_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _METADATA:
        raise ValueError(f"the picture is named {path}; expected a name ending in .png or .svg")
    require_writable(path)


def save(draw: Callable[[], Figure], paths: Sequence[Path]) -> None:
    """The same data give the same files, whatever the user's Matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = draw()
        for path in paths:
            suffix, picture = path.suffix.lower(), io.BytesIO()
            figure.savefig(picture, format=suffix[1:], metadata=_METADATA[suffix])
            write_atomically(path, picture.getvalue())
