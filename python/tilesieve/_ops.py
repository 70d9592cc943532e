"""Attention as plain functions of adopted arrays, with no autograd and no framework."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilesieve._arrays import adopt, adopt_integers, empty_like
from tilesieve._mask_handle import MaskHandle
from tilesieve._native import library


class Options(NamedTuple):
    """What a call takes besides the arrays that have gradients, in the library's order."""

    mask: MaskHandle | None = None
    cu_seqlens_q: Any = None  # with it, arrays have no batch axis
    cu_seqlens_k: Any = None
    causal: bool = False
    left: int | None = None
    right: int | None = None
    scale: float | None = None
    softcap: float | None = None
    deterministic: bool = True
    backend: str = "auto"
    precision: str = "native"


class Inputs(NamedTuple):
    """The arrays that have gradients, or those gradients."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None


def adopt_all(given: Inputs, options: Options) -> tuple[Inputs, Options]:
    """The caller's arrays, as the functions below take them."""
    q, k, v, sinks = given
    sinks = None if sinks is None else adopt(sinks, "sinks")
    inputs = Inputs(adopt(q, "q"), adopt(k, "k"), adopt(v, "v"), sinks)
    if options.cu_seqlens_q is None:
        return inputs, options
    rows, keys = options.cu_seqlens_q, options.cu_seqlens_k
    return inputs, options._replace(
        cu_seqlens_q=adopt_integers(rows, "cu_seqlens_q"),
        cu_seqlens_k=None if keys is None else adopt_integers(keys, "cu_seqlens_k"),
    )


def empty_results(inputs: Inputs, options: Options, *, with_lse: bool = True) -> tuple[Any, Any]:
    """`out` and `lse`, not initialised."""
    q, k, v, _ = inputs
    try:
        return allocate_results(q, v, with_lse=with_lse)
    except Exception:
        # The call itself checks the inputs. If they fail sooner, this says what is wrong with them.
        library().attention_check_inputs(q, k, v, options.cu_seqlens_q is not None)
        raise


def allocate_results(q: Any, v: Any, *, with_lse: bool = True) -> tuple[Any, Any]:
    *batch, rows, heads, _ = q.shape
    out = empty_like(q, (*batch, rows, heads, v.shape[-1]))
    return out, empty_like(q, (*batch, heads, rows), "float32") if with_lse else None


def empty_gradients(inputs: Inputs) -> Inputs:
    return Inputs(*(None if x is None else empty_like(x, x.shape) for x in inputs))


def forward_into(inputs: Inputs, out: Any, lse: Any, options: Options) -> None:
    q, k, v, sinks = inputs
    library().attention_forward(q, k, v, out, lse, sinks, *options)


def backward_into(
    inputs: Inputs, out: Any, lse: Any, d_out: Any, d_lse: Any, gradients: Inputs, options: Options
) -> None:
    q, k, v, sinks = inputs
    library().attention_backward(q, k, v, out, lse, d_out, d_lse, *gradients, sinks, *options)


def forward(inputs: Inputs, options: Options, *, with_lse: bool = True) -> tuple[Any, Any]:
    out, lse = empty_results(inputs, options, with_lse=with_lse)
    forward_into(inputs, out, lse, options)
    return out, lse


def backward(
    inputs: Inputs, out: Any, lse: Any, d_out: Any, d_lse: Any, options: Options
) -> Inputs:
    gradients = empty_gradients(inputs)
    backward_into(inputs, out, lse, d_out, d_lse, gradients, options)
    return gradients


def forward_near(
    wanted: tuple[int, int], inputs: Inputs, out: Any, lse: Any, options: Options
) -> None:
    """`forward_into` on the compiled tile nearest to those rows and keys; 0 leaves one open."""
    q, k, v, sinks = inputs
    library().attention_forward_near(*wanted, q, k, v, out, lse, sinks, *options)


def forward_tile(
    wanted: tuple[int, int], inputs: Inputs, out: Any, options: Options
) -> tuple[int, int]:
    """The rows and keys of the tiles that `forward_near` would use."""
    q, k, v, sinks = inputs
    rows, keys = library().attention_forward_tile(*wanted, q, k, v, out, sinks, *options)
    return rows, keys
