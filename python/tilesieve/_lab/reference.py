"""The float64 reference, the accuracy rule and seeded inputs, for NumPy arrays.

NumPy has no bf16, so such arrays hold its bits as uint16.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilesieve import _native
from tilesieve._lab import precisions

Array = NDArray[Any]

STORAGE: dict[str, type[np.generic]] = {"bf16": np.uint16, "fp16": np.float16, "fp32": np.float32}


def gaussian(shape: Sequence[int], dtype: str, seed: int) -> Array:
    """Values of mean 0 and variance 1 that are the same bits on every machine."""
    if dtype not in STORAGE:
        raise ValueError(f"dtype is {dtype!r}; {', '.join(STORAGE)} are accepted")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed is {seed}; 0 to 2**63 - 1 are accepted")
    array = np.empty(shape, STORAGE[dtype])
    _native.library().fill_gaussian(_for_library(array.reshape(-1)), seed)
    return array


def to_float(array: Array) -> Array:
    """The array's values, in at least fp32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


@dataclass(frozen=True)
class Case:
    """A call of `flashmask_attention`, whose `causal` also says how `indices` are read."""

    q: Array
    k: Array
    v: Array
    indices: Array | None = None
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Array | None = None
    d_out: Array | None = None  # asks for gradients
    d_lse: Array | None = None
    bias: Array | None = None  # four axes, of which those of length 1 broadcast
    alibi_slopes: Array | None = None  # [batch, heads]
    dropout: float = 0.0
    seed: int = 0
    with_max_logit: bool = False

    def __post_init__(self) -> None:
        # The library's reference trusts what passes here.
        if not self.q.ndim == self.k.ndim == self.v.ndim == 4:
            raise ValueError("q, k and v must be [batch, tokens, heads, channels]")
        shapes = self.shapes()
        for name in ("q", "k", "v", "sinks", "d_out", "d_lse", "bias", "alibi_slopes"):
            if (array := getattr(self, name)) is None:
                continue
            _require_shape(name, array, shapes[name.removeprefix("d_")])
            if array.dtype not in STORAGE.values():
                raise TypeError(f"{name} is {array.dtype}; bf16 bits, fp16 and fp32 are accepted")
        self._require_group("k", self.k.shape[2])
        if self.indices is not None:
            self._check_indices(self.indices)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each input and result. A gradient has the shape of its tensor."""
        batch, q_len, heads, head_dim = self.q.shape
        kv_len, kv_heads, value_dim = *self.k.shape[1:3], self.v.shape[3]
        scores = (batch, heads, q_len, kv_len)
        given = scores if self.bias is None or self.bias.ndim != 4 else self.bias.shape
        return {
            "q": self.q.shape,
            "k": (batch, kv_len, kv_heads, head_dim),
            "v": (batch, kv_len, kv_heads, value_dim),
            "out": (batch, q_len, heads, value_dim),
            "lse": (batch, heads, q_len),
            "sinks": (heads,),
            "max_logit": (heads,),
            "alibi_slopes": (batch, heads),
            "bias": tuple(1 if own == 1 else n for own, n in zip(given, scores, strict=True)),
        }

    def _require_group(self, name: str, heads: int) -> None:
        if heads == 0 or self.q.shape[2] % heads:
            raise ValueError(f"{name} has {heads} heads, which do not divide {self.q.shape[2]}")

    def _check_indices(self, indices: Array) -> None:
        batch, kv_len = self.k.shape[:2]
        columns = (1, 2) if self.causal else (2, 4)
        if indices.dtype != np.int32:
            raise TypeError(f"indices is {indices.dtype}; int32 is accepted")
        shape = indices.shape
        if not (
            len(shape) == 4
            and shape[0] in (1, batch)
            and shape[2] == kv_len
            and shape[3] in columns
        ):
            raise ValueError(
                f"indices has shape {shape}; [1 or {batch}, heads, {kv_len}, "
                f"{columns[0]} or {columns[1]}] is accepted"
            )
        self._require_group("indices", shape[1])


@dataclass(frozen=True)
class Sample:
    """The part of the results to compute; None is a whole axis. A KV head brings its query heads.

    A key's gradients cost a pass over every row that sees it, unless that row's `d_out` is zero.
    """

    batches: Sequence[int] | None = None
    kv_heads: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    keys: Sequence[int] | None = None

    @classmethod
    def spread(cls, case: Case, count: int = 32) -> Sample:
        """`count` rows and keys from end to end, of the first and last batch entry and KV head."""
        return cls(
            *(
                np.linspace(0, length - 1, min(most, length)).round().astype(int).tolist()
                for length, most in zip(_axis_lengths(case), (2, 2, count, count), strict=True)
            )
        )


class Verdict(NamedTuple):
    name: str
    error: float  # the largest; infinite if the result holds a NaN
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class Expectation:
    """Float64 results on a sample, by name: out, lse, max_logit and the gradients, such as d_q.

    max_logit and d_sinks need every batch entry and row in the sample, and d_bias every head too.
    """

    values: dict[str, Array]
    tolerances: dict[str, float]
    _shapes: dict[str, tuple[int, ...]]
    _selections: dict[str, tuple[list[int], ...]]

    def check(self, **results: Array) -> list[Verdict]:
        """Judges a back end's whole results by the accuracy rule."""
        verdicts = []
        for name, result in results.items():
            if name not in self.values:
                raise ValueError(f"there is no reference for {name}, only {', '.join(self.values)}")
            tensor = name.removeprefix("d_")
            _require_shape(name, result, self._shapes[tensor])
            actual = to_float(result[np.ix_(*self._selections[tensor])])
            differs = actual != self.values[name]  # equal infinities are no error
            error = float(np.abs(actual[differs] - self.values[name][differs]).max(initial=0))
            error = math.inf if math.isnan(error) else error
            tolerance = self.tolerances[name]
            verdicts.append(Verdict(name, error, tolerance, error <= tolerance))
        return verdicts

    def check_eight_bit(self, precision: str, out: Array, lse: Array) -> list[Verdict]:
        """Judges by that mode's limits. The error of `out` is a relative L2 distance."""
        wanted = self.values["out"]
        distance = np.linalg.norm(to_float(out[np.ix_(*self._selections["out"])]) - wanted)
        error = float(distance / max(float(np.linalg.norm(wanted)), 1e-300))
        error = math.inf if math.isnan(error) else error
        limit = precisions.relative_l2_limit(precision, int(wanted.any(-1).sum()))
        lse_error = self.check(lse=lse)[0].error
        return [
            Verdict("out", error, limit, error <= limit),
            Verdict("lse", lse_error, precisions.LSE_LIMIT, lse_error <= precisions.LSE_LIMIT),
        ]


def expect(case: Case, sample: Sample | None = None) -> Expectation:
    wanted = vars(sample or Sample())
    axes = [
        _chosen_indices(name, indices, length)
        for (name, indices), length in zip(wanted.items(), _axis_lengths(case), strict=True)
    ]
    batches, kv_heads, rows, keys = axes
    group_size = case.q.shape[2] // case.k.shape[2]
    heads = [kv_head * group_size + member for kv_head in kv_heads for member in range(group_size)]
    selections: dict[str, tuple[list[int], ...]] = {
        **dict.fromkeys(("q", "out"), (batches, rows, heads)),
        **dict.fromkeys(("k", "v"), (batches, keys, kv_heads)),
        "lse": (batches, heads, rows),
        **dict.fromkeys(("sinks", "max_logit"), (heads,)),
        "bias": tuple(list(range(length)) for length in case.shapes()["bias"][:3]),
    }

    arrays = (case.q, case.k, case.v, case.sinks, case.d_out, case.d_lse, case.indices)
    results = _native.library().reference_attention(
        *(None if array is None else _for_library(array) for array in arrays),
        bool(case.causal),
        *(case.window or (None, None)),
        case.scale,
        case.softcap,
        *(None if x is None else _for_library(x) for x in (case.bias, case.alibi_slopes)),
        float(case.dropout),
        case.seed,
        case.with_max_logit,
        *axes,
    )

    expectation = Expectation({}, {}, case.shapes(), selections)
    for name, values, tolerance in results:
        tensor = name.removeprefix("d_")
        shape = (*map(len, selections[tensor]), *case.shapes()[tensor][3:])
        expectation.values[str(name)] = np.frombuffer(values, np.float64).reshape(shape)
        expectation.tolerances[str(name)] = tolerance
    return expectation


def _axis_lengths(case: Case) -> tuple[int, int, int, int]:
    """In the order of Sample's fields."""
    return case.q.shape[0], case.k.shape[2], case.q.shape[1], case.k.shape[1]


def _chosen_indices(name: str, indices: Sequence[int] | None, length: int) -> list[int]:
    if indices is None:
        return list(range(length))
    chosen = [int(index) for index in indices]
    if len(set(chosen)) < len(chosen) or not all(0 <= index < length for index in chosen):
        raise ValueError(f"the sample's {name} must be distinct and below {length}, not {chosen}")
    return chosen


def _require_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; {shape} is accepted")


def _for_library(array: Array) -> Array:
    writable = np.require(array, requirements="W")  # DLPack may refuse a read-only array
    return writable.view(np.int16) if array.dtype == np.uint16 else writable
