"""Attention as plain functions of adopted arrays, with no autograd and no framework."""

from __future__ import annotations

import functools
from typing import Any

from tilesieve._arrays import adopt, adopt_integers, dtype_of, empty_like
from tilesieve._native import library
from tilesieve._options import FIRST_PLAIN, PLAIN, Inputs, Options, Results, checked_plain

__all__ = ["Inputs", "Options", "Results"]

# The order in which a bound call takes its arguments. It may be given only the first ones.
_FORWARD = (*Inputs._fields, *Options._fields[:FIRST_PLAIN], *Results._fields, "saved")
_BACKWARD = (*_FORWARD, "d_out", "d_lse", *(f"d_{name}" for name in Inputs._fields))


def _by_name(plain: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(PLAIN, checked_plain(plain), strict=True))


@functools.lru_cache(maxsize=256, typed=True)
def bound(*plain: Any) -> Any:
    """The library's attention with these plain options, which are so checked and read only once.

    It runs the backward pass if it is given gradients, and returns the mask's version.
    """
    return library().bind_attention(_by_name(plain), _BACKWARD)


def adopt_all(given: Inputs, options: Options) -> tuple[Inputs, Options]:
    """The caller's arguments, as the functions below take them. The seed is left to `_seeds`."""
    mask, rows, keys, slopes, seed = options[:5]
    plain = checked_plain(options[FIRST_PLAIN:])
    q, k, v, sinks, bias = given
    sinks = None if sinks is None else adopt(sinks, "sinks")
    bias = None if bias is None else adopt(bias, "bias")
    inputs = Inputs(adopt(q, "q"), adopt(k, "k"), adopt(v, "v"), sinks, bias)
    rows = None if rows is None else adopt_integers(rows, "cu_seqlens_q")
    keys = None if keys is None else adopt_integers(keys, "cu_seqlens_k")
    slopes = None if slopes is None else adopt(slopes, "alibi_slopes")
    return inputs, Options(mask, rows, keys, slopes, seed, *plain)


def check_inputs(inputs: Inputs, options: Options) -> None:
    """A call does this itself. If it fails sooner, this says what is wrong with q, k and v."""
    library().attention_check_inputs(*inputs[:3], options.cu_seqlens_q is not None)


def allocate_results(
    q: Any,
    v: Any,
    *,
    with_lse: bool = True,
    for_backward: bool = False,
    with_max_logit: bool = False,
) -> Results:
    *batch, rows, heads, _ = q.shape
    shape = (*batch, rows, heads, v.shape[-1])
    return Results(
        empty_like(q, shape),
        empty_like(q, (*batch, heads, rows), "float32") if with_lse or for_backward else None,
        empty_like(q, shape, "int8") if for_backward and dtype_of(q) != "float32" else None,
        empty_like(q, (heads,), "float32") if with_max_logit else None,
    )


def empty_results(inputs: Inputs, options: Options, **which: bool) -> Results:
    """Not initialised. `which` is for `allocate_results`."""
    try:
        return allocate_results(inputs.q, inputs.v, **which)
    except Exception:
        check_inputs(inputs, options)
        raise


def empty_gradients(inputs: Inputs, with_d_bias: bool = True) -> Inputs:
    wanted = inputs if with_d_bias else inputs[:-1]
    return Inputs(*(None if x is None else empty_like(x, x.shape) for x in wanted))


def forward_into(inputs: Inputs, results: Results, options: Options) -> None:
    bound(*options[FIRST_PLAIN:])(*inputs, *options[:FIRST_PLAIN], *results)


def backward_into(
    inputs: Inputs, results: Results, d_out: Any, d_lse: Any, gradients: Inputs, options: Options
) -> None:
    call = bound(*options[FIRST_PLAIN:])
    call(*inputs, *options[:FIRST_PLAIN], *results, None, d_out, d_lse, *gradients)


def forward(inputs: Inputs, options: Options, **which: bool) -> Results:
    results = empty_results(inputs, options, **which)
    forward_into(inputs, results, options)
    return results


def backward(inputs: Inputs, results: Results, d_out: Any, d_lse: Any, options: Options) -> Inputs:
    gradients = empty_gradients(inputs)
    backward_into(inputs, results, d_out, d_lse, gradients, options)
    return gradients


@functools.cache
def _bound_near(export: str, rows: int, keys: int, *plain: Any) -> Any:
    fixed = _by_name(plain) | {"wanted_rows": rows, "wanted_keys": keys}
    return getattr(library(), export)(fixed, _FORWARD)


def _near(
    export: str, wanted: tuple[int, int], inputs: Inputs, results: Results, options: Options
) -> Any:
    call = _bound_near(export, *wanted, *options[FIRST_PLAIN:])
    return call(*inputs, *options[:FIRST_PLAIN], *results)


def forward_near(
    wanted: tuple[int, int], inputs: Inputs, results: Results, options: Options
) -> None:
    """`forward_into` on the compiled tile nearest to those rows and keys; 0 leaves one open."""
    _near("bind_attention", wanted, inputs, results, options)


def forward_tile(
    wanted: tuple[int, int], inputs: Inputs, results: Results, options: Options
) -> tuple[int, int]:
    """The rows and keys of the tiles that `forward_near` would use."""
    rows, keys = _near("bind_attention_tile", wanted, inputs, results, options)
    return rows, keys
