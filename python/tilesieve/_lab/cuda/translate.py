"""Turns what is not C++ in preprocessed CUDA into calls of src/hw/sim/cuda/include."""

from __future__ import annotations

import json
from typing import NamedTuple

from tilesieve._lab.cuda import ptx
from tilesieve._lab.cuda.tokens import (
    Token,
    after,
    before,
    erase,
    partner,
    rewritten,
    spelled,
    tokenize,
)

_CUDA = "::tilesieve::hw::sim::cuda::"
_SPACES = ("__shared__", "__device__", "__constant__", "__managed__")
_ATTRIBUTES = ("__attribute__", "alignas")
_CLASS_KEYS = ("struct", "union", "class", "enum")


class _Declaration(NamedTuple):
    """Of variables, from the first specifier to the semicolon."""

    tokens: list[Token]
    names: list[Token]

    def has(self, word: str) -> bool:
        return any(token.text == word for token in self.tokens)


def _declaration(tokens: list[Token], keyword: int) -> _Declaration | None:
    """None unless the declarators are plain names or arrays: so for every function."""
    start = keyword
    while start > 0 and tokens[start - 1].text not in (";", "{", "}", ":", "(", ","):
        start = before(tokens, start - 1) + 1
    names: list[Token] = []
    name, angles, in_initializer, in_class_head = None, 0, False, False
    at = keyword
    while at < len(tokens):
        text = tokens[at].text
        if text in (",", ";") and angles == 0:
            if name is None:
                return None
            names.append(name)
            name, in_initializer = None, False
            if text == ";":
                return _Declaration(tokens[start : at + 1], names)
        elif in_initializer:
            pass
        elif text in (*_ATTRIBUTES, "decltype"):
            at += 1
        elif text in ("<", ">"):
            angles += 1 if text == "<" else -1
        elif angles > 0:
            pass
        elif text in ("(", "operator", "->") or (text == "{" and not name and not in_class_head):
            return None
        elif text == "{" and in_class_head:
            name, in_class_head = None, False
        elif text in ("=", "{"):
            in_initializer = True
        elif text in _CLASS_KEYS:
            in_class_head = True
        elif text.isidentifier() and text not in _SPACES:
            name = tokens[at]
        at = after(tokens, at)
    return None


def _reference(name: Token, kind: str, storage: str) -> str:
    """Being static and constant, it needs no capture, and its use is no access."""
    address = f"reinterpret_cast<{kind}*>({storage}.bytes + {_CUDA}kMargin)"
    return f"static {kind}& {name.text} = *{address};"


def _shared(tokens: list[Token], keyword: int) -> None:
    """The declaration becomes a typedef, and each name a reference to the simulator's storage."""
    declaration = _declaration(tokens, keyword)
    if declaration is None:
        raise tokens[keyword].refusal("a __shared__ declaration of anything but names and arrays")
    # The storage is aligned for anything, and a typedef takes no alignas.
    words, at = declaration.tokens, 0
    while at < len(words):
        if words[at].text in _ATTRIBUTES:
            erase(words[at : after(words, at + 1)])
        elif words[at].text in ("static", "extern", *_SPACES):
            erase([words[at]])
        at = after(words, at)
    tokens[keyword].replacement = "typedef"
    references = []
    for name in declaration.names:
        name.replacement = kind = f"tilesieve_shared_{name.start}"
        if declaration.has("extern"):
            storage = f"{_CUDA}dynamic_shared"
        else:
            references.append(
                f'struct {kind}_tag {{ static const char* name() {{ return "{name.text}"; }} }};'
            )
            storage = f"{_CUDA}StaticShared<{kind}, {kind}_tag>::variable.storage"
        references.append(_reference(name, kind, storage))
    words[-1].replacement = " ".join([";", *references])


def _device(tokens: list[Token], keyword: int) -> None:
    """A variable's name becomes a reference to the simulator's copy. A function stays as it is."""
    erase([tokens[keyword]])
    declaration = _declaration(tokens, keyword)
    if declaration is None or declaration.has("__shared__"):
        return
    is_plain_constant = declaration.has("const") and not any(map(declaration.has, "[*"))
    if is_plain_constant or declaration.has("constexpr"):  # constant expressions may need it
        return
    for word in ("template", "extern"):
        if declaration.has(word):
            raise tokens[keyword].refusal(f"a {tokens[keyword].text} variable with `{word}`")
    constant = json.dumps(declaration.has("__constant__"))
    references = []
    for name in declaration.names:
        name.replacement = initial = f"tilesieve_initial_{name.start}"
        kind, holder = f"decltype({initial})", f"tilesieve_variable_{name.start}"
        references += [
            f'static {_CUDA}DeviceVariable<{kind}> {holder}("{name.text}", {initial}, {constant});',
            _reference(name, kind, f"{holder}.storage"),
        ]
    declaration.tokens[-1].replacement = " ".join([";", *references])


def _has_three(tokens: list[Token], index: int, bracket: str) -> bool:
    return [token.text for token in tokens[index : index + 3]] == [bracket] * 3


def _callee_start(tokens: list[Token], end: int) -> int:
    """Of `a::b<c>`, `table[i]` or `(*pointer)`, which ends before `end`."""
    at = end - 1
    while at >= 0:
        if tokens[at].text == ")":
            return partner(tokens, at)
        if tokens[at].text == "]":
            at = before(tokens, at)
            continue
        angles = 0
        while at >= 0 and (angles := angles + (tokens[at].text == ">")) > 0:
            angles -= tokens[at].text == "<"
            at = before(tokens, at)
        if tokens[at - 1].text not in ("::", ".", "->"):
            return at
        owner = tokens[at - 2].text
        if owner in ("else", "do", "return") or not (owner.isidentifier() or owner in ">]"):
            return at - 1
        at -= 2
    raise tokens[end].refusal("this way of naming a kernel")


def _launch(tokens: list[Token], opening: int) -> None:
    closing = opening + 3
    while not (_has_three(tokens, closing, ">") and spelled(tokens[closing + 3 :][:1]) == "("):
        if closing >= len(tokens) or tokens[closing].text == ";":
            raise tokens[opening].refusal("`<<<` without `>>>(`")
        closing = after(tokens, closing)
    callee = tokens[_callee_start(tokens, opening) : opening]
    kernel = spelled(callee)
    erase([*callee, *tokens[opening : opening + 3], *tokens[closing : closing + 3]])
    callee[0].replacement = (
        f" {_CUDA}launcher({json.dumps(kernel, ensure_ascii=False)}, {{}},"
        f" [&](auto tilesieve_probe) -> decltype(tilesieve_probe({kernel})) {{ return {{}}; }},"
        ' [&](const auto&... tilesieve_arguments) __attribute__((no_sanitize("thread")))'
        f" {{ {kernel}(tilesieve_arguments...); }}, "
    )
    tokens[closing].replacement = ")"


def translate(source: str) -> str:
    """C++ with the same lines as `source`, which is the preprocessor's output."""
    tokens = tokenize(source)
    for index, token in enumerate(tokens):
        if token.replacement is not None:
            continue
        if token.text == "__shared__":
            _shared(tokens, index)
        elif token.text in _SPACES:
            _device(tokens, index)
        elif token.text in ptx.KEYWORDS:
            ptx.translate(tokens, index)
        elif _has_three(tokens, index, "<") and tokens[index - 1].text != "operator":
            _launch(tokens, index)
    return rewritten(source, tokens)
