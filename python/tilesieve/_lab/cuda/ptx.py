"""Inline PTX. cp.async and its groups become calls; any other instruction, a refusal."""

from __future__ import annotations

import json
import re

from tilesieve._lab.cuda.tokens import Token, after, erase, partner, spelled

KEYWORDS = ("asm", "__asm", "__asm__")

_CUDA = "::tilesieve::hw::sim::cuda::"
_OPERAND = r"(%\d+|\d+)"
_COPY = re.compile(
    r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::\d+B)?"
    rf" ?\[ ?(%\d+) ?\] ?, ?\[ ?(%\d+) ?\] ?, ?{_OPERAND}(?: ?, ?{_OPERAND})?"
)
_WAIT = re.compile(rf"cp\.async\.wait_group {_OPERAND}")


def _instructions(inside: list[Token]) -> list[str]:
    text = ""
    for token in inside:
        if token.text in (":", "::"):
            break
        text += re.sub(r'^R"(\w*)\(|\)\w*"$|^"|"$', "", token.text)
    statements = re.sub(r"\\[nt]|[{}]", " ", text).split(";")
    return [" ".join(statement.split()) for statement in statements if statement.strip()]


def _operands(inside: list[Token]) -> list[str]:
    found, at = [], 0
    while at < len(inside):
        if inside[at].text == "(":
            found.append(spelled(inside[at : after(inside, at)]))
        at = after(inside, at)
    return found


def _call(instruction: str, operands: list[str]) -> str | None:
    def value(word: str) -> str:
        return operands[int(word[1:])] if word.startswith("%") else word

    if any(int(number) >= len(operands) for number in re.findall(r"%(\d+)", instruction)):
        return None
    if copy := _COPY.fullmatch(instruction):
        to, source, size, filled = (value(word) for word in copy.groups(default=copy[3]))
        target = f"{_CUDA}from_shared_window({to})"
        return f"{_CUDA}start_copy({target}, (const void*){source}, {size}, {filled})"
    if wait := _WAIT.fullmatch(instruction):
        return f"{_CUDA}wait_copy_groups({value(wait[1])})"
    return {
        "cp.async.commit_group": f"{_CUDA}commit_copy_group()",
        "cp.async.wait_all": f"{_CUDA}commit_copy_group(), {_CUDA}wait_copy_groups(0)",
    }.get(instruction)


def translate(tokens: list[Token], keyword: int) -> None:
    """Replace one statement. A refusal comes when it is reached, so unused helpers do no harm."""
    opening = next((at for at in range(keyword, len(tokens)) if tokens[at].text == "("), None)
    if opening is None:
        return
    closing = partner(tokens, opening)
    inside = tokens[opening + 1 : closing]
    instructions, operands = _instructions(inside), _operands(inside)
    calls = [_call(instruction, operands) for instruction in instructions]
    if None in calls:
        unknown = [text for text, call in zip(instructions, calls, strict=True) if call is None]
        opcodes = [re.sub(r"^@\S+ ", "", text).split()[0] for text in unknown]
        named = ", ".join(f"`{code}`" for code in dict.fromkeys(opcodes) if code != ".reg")
        calls = [f"{_CUDA}refuse({json.dumps(f'inline PTX: {named}')})"]
    erase(tokens[keyword : closing + 1])
    tokens[keyword].replacement = ", ".join(filter(None, calls))
