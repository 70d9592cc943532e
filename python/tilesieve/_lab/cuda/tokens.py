"""Preprocessed C++ as tokens that know their source line, and can be replaced in place."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_LINE_MARKER = re.compile(r'^# (\d+) "((?:[^"\\\n]|\\.)*)"([ \d]*)\n', re.MULTILINE)
_SYSTEM_HEADER = "3"
# Angle brackets come one by one, so that `>>` and `<< <` need no special care.
_TOKEN = re.compile(
    r"""
    (?P<directive>^\#.*)
    | (?:u8|[uUL])?R"(?P<fence>[^(\s]*)\((?s:.*?)\)(?P=fence)"
    | (?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    | \.?\d(?:[eEpP][+-]|[\w.'])*
    | [\w$]+ | :: | -> | \S
    """,
    re.VERBOSE | re.MULTILINE,
)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


@dataclass
class Token:
    text: str
    start: int
    file: str
    line: int
    replacement: str | None = None

    @property
    def output(self) -> str:
        return self.text if self.replacement is None else self.replacement

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"not modelled: {self.file}:{self.line}: {what}")


def tokenize(source: str) -> list[Token]:
    """The tokens outside system headers."""
    tokens = []
    markers = list(_LINE_MARKER.finditer(source))
    ends = [*(marker.start() for marker in markers[1:]), len(source)]
    for marker, end in zip(markers, ends, strict=True):
        if _SYSTEM_HEADER in marker[3].split():
            continue
        file = re.sub(r"\\(.)", r"\1", marker[2])
        line, counted = int(marker[1]), marker.end()
        for match in _TOKEN.finditer(source, marker.end(), end):
            line += source.count("\n", counted, match.start())
            counted = match.start()
            if not match["directive"]:
                tokens.append(Token(match[0], match.start(), file, line))
    return tokens


def rewritten(source: str, tokens: Iterable[Token]) -> str:
    """`source` with the tokens' replacements. Every line keeps its number."""
    parts, done = [], 0
    for token in tokens:
        if token.replacement is not None:
            parts += [source[done : token.start], token.replacement, "\n" * token.text.count("\n")]
            done = token.start + len(token.text)
    return "".join([*parts, source[done:]])


def partner(tokens: list[Token], index: int) -> int:
    """Where the bracket at `index` is closed, or where it was opened."""
    step = 1 if tokens[index].text in _OPENING else -1
    depth = 0
    for at in range(index, len(tokens) if step > 0 else -1, step):
        depth += (tokens[at].text in _OPENING) - (tokens[at].text in _CLOSING)
        if depth == 0:
            return at
    token = tokens[index]
    raise ValueError(f"{token.file}:{token.line}: this `{token.text}` has no partner")


def after(tokens: list[Token], index: int) -> int:
    """The index after a token, or after all that it opens."""
    return (partner(tokens, index) if tokens[index].text in _OPENING else index) + 1


def before(tokens: list[Token], index: int) -> int:
    """The index before a token, or before all that it closes."""
    return (partner(tokens, index) if tokens[index].text in _CLOSING else index) - 1


def spelled(tokens: Iterable[Token]) -> str:
    """The tokens on one line, with a space wherever the source has any."""
    text, end = "", None
    for token in tokens:
        text += token.text if end in (None, token.start) else f" {token.text}"
        end = token.start + len(token.text)
    return text


def erase(tokens: Iterable[Token]) -> None:
    for token in tokens:
        token.replacement = ""
