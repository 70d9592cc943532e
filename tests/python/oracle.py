"""The accuracy rule that back ends must meet, against the float64 reference in PyTorch.

A visibility rule is a function of row and key indices, `i` [rows, 1] and `j` [keys], whose result
broadcasts to [batch, mask heads, rows, keys].
"""

import contextlib
import math

import torch

import tilesieve as ts
from tilesieve._lab.torch_reference import (
    alibi_bias,
    dropout_factors,
    visible_scores,
    weighted_sum,
    weights_and_lse,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def device_of(backend):
    return "cuda" if backend in ("sm90", "sm80") else "cpu"


def among_nans(values):
    """`values` as a view, with NaNs before, after and between its rows and heads."""
    *outer, rows, heads, channels = values.shape
    room = values.new_full((*outer, rows + 2, heads + 1, channels + 16), math.nan)
    return room[..., 1:-1, :heads, 8:-8].copy_(values)


def inputs(backend, batch=1, q_len=150, kv_len=None, heads=2, kv_heads=None, dims=64, dtype=BF16):
    """Gaussian q, k and v. `dims` is a head dim, or a pair with the value dim."""
    head_dim, value_dim = (dims, dims) if isinstance(dims, int) else dims
    keys = (batch, q_len if kv_len is None else kv_len, heads if kv_heads is None else kv_heads)
    shapes = [(batch, q_len, heads, head_dim), (*keys, head_dim), (*keys, value_dim)]
    return [among_nans(torch.randn(s, device=device_of(backend)).to(dtype)) for s in shapes]


@contextlib.contextmanager
def poisoned_allocations():
    """Has PyTorch fill new memory, so outputs and workspaces, with NaN or 0xFF."""
    # The public switch would import the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def differentiate(function, q, k, v, sinks=None, d_out=None, d_lse=None, bias=None):
    """The results of `function(q, k, v, sinks) -> (out, lse)` and their gradients, by name.

    The function also gets the bias if there is one, and may also return `max_logit`.
    """
    given = {"d_q": q, "d_k": k, "d_v": v, "d_sinks": sinks}
    given |= {} if bias is None else {"d_bias": bias}
    leaves = {name: x.detach().requires_grad_() for name, x in given.items() if x is not None}
    out, lse, *more = function(*map(leaves.get, given))
    seeds = [(y, d.to(y.dtype)) for y, d in ((out, d_out), (lse, d_lse)) if d is not None]
    results, result_gradients = zip(*seeds, strict=True)
    gradients = torch.autograd.grad(
        results, list(leaves.values()), result_gradients, materialize_grads=True
    )
    results = dict(
        zip(("out", "lse", "max_logit"), (out.detach(), lse.detach(), *more), strict=False)
    )
    return results | dict(zip(leaves, gradients, strict=True))


def run(backend, q, k, v, mask=None, *, sinks=None, bias=None, d_out=None, d_lse=None, **options):
    """tilesieve's results and gradients."""

    def function(q, k, v, sinks, bias=None):
        given = {"sinks": sinks, "bias": bias, "return_lse": True, "backend": backend}
        return ts.attention(q, k, v, mask, **given, **options)

    with poisoned_allocations():
        return differentiate(function, q, k, v, sinks, d_out, d_lse, bias)


class _Round(torch.autograd.Function):
    """Stores a value, and its gradient, in `dtype`."""

    @staticmethod
    def forward(ctx, values, dtype):
        ctx.dtype = dtype
        return values.to(dtype, copy=True).double()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).double(), None


def _by_query_head(x, heads, axis):
    return x.repeat_interleave(heads // x.shape[axis], axis)


def _weights(q, k, sinks, visible, scale, softcap, dtype, bias=None):
    """The weights [batch, heads, rows, keys], and lse."""
    options = {"sinks": sinks, "scale": scale, "softcap": softcap, "bias": bias}
    return weights_and_lse(q, k, visible, **options, stored=lambda x: _Round.apply(x, dtype))


def _term_sizes(q, k, v, weights, d_out, d_lse, scale, bias, factors):
    """For each result, the largest sum of its terms' magnitudes."""
    group = q.shape[2] // k.shape[2]
    q, d_out = q.abs(), d_out.abs()
    k, v = (_by_query_head(x.abs(), q.shape[2], 2) for x in (k, v))
    d_weights = torch.einsum("bihd,bjhd->bhij", d_out, v) * factors
    row_terms = (weights * d_weights).sum(-1) + (0 if d_lse is None else d_lse.abs())
    d_logits = weights * (d_weights + row_terms[..., None])
    d_scores = d_logits * abs(scale)
    sizes = {
        "out": torch.einsum("bhij,bjhd->bihd", weights * factors, v),
        "d_q": torch.einsum("bhij,bjhd->bihd", d_scores, k),
        "d_k": torch.einsum("bhij,bihd->bjhd", d_scores, q) * group,
        "d_v": torch.einsum("bhij,bihd->bjhd", weights * factors, d_out) * group,
        "d_sinks": ((1 - weights.sum(-1)).abs() * row_terms).sum((0, 2)),
        "d_bias": d_logits.sum_to_size(() if bias is None else bias.shape),
    }
    return {name: _largest(size) for name, size in sizes.items()}


def _largest(values):
    return values.abs().max().item() if values.numel() else 0.0


def visibility(q, k, rule=None, causal=False, window=None, rows=None):
    """Booleans [batch or 1, heads, rows, keys]."""
    q_len, kv_len = q.shape[1], k.shape[1]
    i = (torch.arange(q_len, device=q.device) if rows is None else rows)[:, None]
    j = torch.arange(kv_len, device=q.device)
    position = i + kv_len - q_len
    left, right = window or (None, None)
    visible = torch.ones(1, 1, len(i), kv_len, dtype=torch.bool, device=q.device)
    if rule is not None:
        visible = visible & rule(i, j)
    if causal:
        visible = visible & (j <= position)
    if left is not None:
        visible = visible & (position - j <= left)
    if right is not None:
        visible = visible & (j - position <= right)
    return _by_query_head(visible, q.shape[2], 1)


def exact_forward(q, k, v, visible, *, sinks=None, scale=None, softcap=None):
    """`out` and `lse` in float64."""
    q, k, v, sinks = (x if x is None else x.double() for x in (q, k, v, sinks))
    weights, lse = _weights(q, k, sinks, visible, scale, softcap, torch.float64)
    return weighted_sum(weights, v), lse


def assert_accurate(
    actual, q, k, v, visible, d_out, d_lse=None, *, sinks=None, scale=None, softcap=None, bias=None,
    alibi=None, factors=1, slack=1
):  # fmt: skip
    """Holds the results in `actual` to the accuracy rule.

    `alibi` is what ALiBi adds to the scores, and `factors` what dropout multiplies the weights by.

    The rule compares two largest errors. Over a handful of values, or of rows for d_sinks, the
    plain one can be small by luck, so such cases pass a `slack` above 1.
    """
    dtype = q.dtype
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    q, k, v, sinks, bias, d_out = (
        x if x is None else x.double() for x in (q, k, v, sinks, bias, d_out)
    )

    drops = torch.is_tensor(factors)

    def added(bias):
        return bias if alibi is None else alibi + (0 if bias is None else bias)

    def evaluate(dtype):
        def function(q, k, v, sinks, bias=None):
            weights, lse = _weights(q, k, sinks, visible, scale, softcap, dtype, added(bias))
            return weighted_sum(
                _Round.apply(weights * factors, dtype) if drops else weights, v
            ), lse

        return differentiate(function, q, k, v, sinks, d_out, d_lse, bias)

    exact, plain = evaluate(torch.float64), evaluate(dtype)
    weights, _ = _weights(q, k, sinks, visible, scale, softcap, torch.float64, added(bias))
    sizes = _term_sizes(q, k, v, weights, d_out, d_lse, scale, bias, factors)
    if "max_logit" in actual:
        scores = visible_scores(q, k, visible, scale=scale, softcap=softcap, bias=added(bias))
        by_head = scores.transpose(0, 1).flatten(1)
        exact["max_logit"] = torch.nn.functional.pad(by_head, (0, 1), value=-math.inf).amax(1)
    for name, got in actual.items():
        want = exact[name]
        assert got.shape == want.shape, name
        if name in ("lse", "max_logit"):
            torch.testing.assert_close(
                got.double(), want, rtol=0, atol=1e-3 + (softcap or 0) / 2048
            )
            continue
        limits = torch.finfo(dtype)
        rounding = limits.eps / 2 * max(_largest(want), limits.smallest_normal)
        allowed = 2 * _largest(plain[name].to(dtype) - want) + rounding + 1e-5 * sizes[name]
        error = _largest(got - want)
        assert error <= slack * allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def check(
    backend, q, k, v, mask=None, rule=None, *, sample=None, through_lse=False, slack=1, **options
):
    """Runs both passes, holds them to the accuracy rule, and returns the results.

    With `sample`, only that many rows have a gradient and are compared. They still reach all keys.
    """
    batch, q_len, heads, _ = q.shape
    rows = torch.arange(q_len, device=q.device)
    if sample is not None:
        rows = torch.linspace(0, q_len - 1, sample, device=q.device).long().unique()
    d_out = among_nans(q.new_zeros(batch, q_len, heads, v.shape[-1]))
    d_out[:, rows] = torch.randn_like(d_out[:, rows])
    d_lse = torch.randn(batch, heads, q_len, device=q.device) if through_lse else None

    results = run(backend, q, k, v, mask, d_out=d_out, d_lse=d_lse, **options)
    assert results["out"].is_contiguous()
    assert (results["out"].dtype, results["lse"].dtype) == (q.dtype, FP32)
    assert all(
        x.isfinite().all() for name, x in results.items() if name not in ("lse", "max_logit")
    )

    band = {name: options.pop(name) for name in ("causal", "window") if name in options}
    sampled = {name: results[name][:, rows] for name in ("out", "d_q")}
    sampled["lse"] = results["lse"][..., rows]
    visible = visibility(q, k, rule, rows=rows, **band)
    kv_len = k.shape[1]
    options.pop("return_max_logit", None)
    if (slopes := options.pop("alibi_slopes", None)) is not None:
        options["alibi"] = alibi_bias(slopes, rows + kv_len - q_len, kv_len)
    if "dropout" in options:
        share, seed = options.pop("dropout"), int(options.pop("seed"))
        options["factors"] = dropout_factors(share, seed, batch, heads, rows, kv_len)
    assert_accurate(
        results | sampled, q[:, rows], k, v, visible, d_out[:, rows], d_lse, slack=slack, **options
    )
    return results


def assert_same_bits(first, second):
    for name in first:
        assert torch.equal(first[name], second[name]), name
