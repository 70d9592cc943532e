"""Attention's arguments, under the names that src/bindings/attention.cpp lists.

A new plain option is a field of `Options`. Its check, its way to the library and its place in
PyTorch's operators all follow from its name and annotation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilesieve._arguments import flag, number, optional_number, text
from tilesieve._mask_handle import MaskHandle


class Inputs(NamedTuple):
    """The arrays that have gradients, or those gradients."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None
    bias: Any = None


class Results(NamedTuple):
    """What the forward pass writes, and the backward pass reads."""

    out: Any
    lse: Any = None
    out_residual: Any = None  # more bits of a 16-bit `out`
    max_logit: Any = None


class Wanted(NamedTuple):
    """Which results the caller gets after `out`."""

    lse: bool = False
    max_logit: bool = False

    def of(self, out: Any, lse: Any, max_logit: Any) -> Any:
        if self.max_logit:
            return (out, lse, max_logit) if self.lse else (out, max_logit)
        return (out, lse) if self.lse else out


class Options(NamedTuple):
    """The arguments without gradients: first those that hold memory, then the plain ones."""

    mask: MaskHandle | None = None
    cu_seqlens_q: Any = None  # with it, arrays have no batch axis
    cu_seqlens_k: Any = None
    alibi_slopes: Any = None
    seed: Any = None
    causal: bool = False
    left: int | None = None
    right: int | None = None
    scale: float | None = None
    softcap: float | None = None
    deterministic: bool = True
    backend: str = "auto"
    precision: str = "native"
    dropout: float = 0.0
    batch_invariant: bool = False


class _Kind(NamedTuple):
    check: Callable[[Any, str], Any]
    in_schema: str


_KINDS: dict[object, _Kind] = {
    bool: _Kind(flag, "bool"),
    int | None: _Kind(lambda side, _: side, "SymInt?"),  # `window_sides` has checked it
    float: _Kind(number, "float"),
    float | None: _Kind(optional_number, "float?"),
    str: _Kind(text, "str"),
}
PLAIN = {name: _KINDS[kind] for name, kind in Options.__annotations__.items() if kind in _KINDS}
FIRST_PLAIN = len(Options._fields) - len(PLAIN)


def checked_plain(values: tuple[Any, ...]) -> list[Any]:
    """The plain options as Python's own types. The library checks their values."""
    return [kind.check(x, name) for (name, kind), x in zip(PLAIN.items(), values, strict=True)]
