"""The float64 reference against PyTorch's autograd, its sampling, and the input generator."""

import dataclasses
import hashlib
import math

import numpy as np
import pytest
import torch

import oracle
from tilesieve._lab.reference import Case, Sample, expect, gaussian, to_float
from tilesieve._lab.torch_reference import (
    alibi_bias,
    dropout_factors,
    visible_scores,
    weighted_sum,
    weights_and_lse,
)
from tilesieve._lab.workloads.masks import Pattern

Q_LEN, KV_LEN = 23, 31


def make_case(dtype="fp32", causal=False, columns=4, **options):
    indices = np.random.default_rng(0).integers(-3, Q_LEN + 9, (2, 2, KV_LEN, columns), np.int32)
    return Case(
        q=gaussian((2, Q_LEN, 4, 8), dtype, 1),
        k=gaussian((2, KV_LEN, 2, 8), dtype, 2),
        v=gaussian((2, KV_LEN, 2, 5), dtype, 3),
        indices=indices,
        causal=causal,
        sinks=gaussian((4,), "fp32", 4),
        d_out=gaussian((2, Q_LEN, 4, 5), dtype, 5),
        d_lse=gaussian((2, 4, Q_LEN), "fp32", 6),
        **options,
    )


def hidden_pairs(case):
    row = torch.arange(Q_LEN)[:, None]
    ahead = torch.arange(KV_LEN) - (row + KV_LEN - Q_LEN)
    r = torch.tensor(case.indices).repeat_interleave(2, dim=1)[:, :, None].unbind(-1)
    hidden = {
        (True, 1): lambda: (ahead > 0) | (row >= r[0]),
        (True, 2): lambda: (ahead > 0) | (r[0] <= row) & (row < r[1]),
        (False, 2): lambda: (row >= r[0]) | (row < r[1]),
        (False, 4): lambda: (r[0] <= row) & (row < r[1]) | (r[2] <= row) & (row < r[3]),
    }[case.causal, len(r)]()
    left, right = case.window or (math.inf, math.inf)
    return hidden | (ahead < -left) | (ahead > right)


def by_pytorch(case, dtype):
    def tensor(array):
        return torch.tensor(to_float(array)).to(dtype).requires_grad_()

    inputs = q, k, v, sinks = [tensor(x) for x in (case.q, case.k, case.v, case.sinks)]
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, dim=2))
    scores = scores * (8**-0.5 if case.scale is None else case.scale)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    scores = scores.masked_fill(hidden_pairs(case), -math.inf)
    logits = torch.cat([scores, sinks[:, None, None].expand(2, 4, Q_LEN, 1)], dim=3)
    out = torch.einsum(
        "bhij,bjhd->bihd", logits.softmax(3)[..., :-1], v.repeat_interleave(2, dim=2)
    )
    lse = logits.logsumexp(3)
    gradients = torch.autograd.grad([out, lse], inputs, [tensor(case.d_out), tensor(case.d_lse)])
    names = ["out", "lse", "d_q", "d_k", "d_v", "d_sinks"]
    return {
        n: x.detach().double().numpy() for n, x in zip(names, [out, lse, *gradients], strict=True)
    }


@pytest.mark.parametrize(("causal", "columns"), [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize("options", [{}, {"window": (9, 2), "scale": -0.7, "softcap": 1.5}])
def test_matches_autograd_in_float64(causal, columns, options):
    case = make_case(causal=causal, columns=columns, **options)
    values = expect(case).values
    for name, wanted in by_pytorch(case, torch.float64).items():
        np.testing.assert_allclose(values[name], wanted, rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("shape", [(2, 4, Q_LEN, KV_LEN), (1, 4, 1, KV_LEN), (2, 1, Q_LEN, 1)])
def test_the_two_references_agree_on_score_modifiers(shape):
    bias, slopes = gaussian(shape, "fp32", 7), gaussian((2, 4), "fp32", 8) / 8
    bias[bias > 1.5] = -math.inf
    modifiers = {"bias": bias, "alibi_slopes": slopes, "dropout": 0.3, "seed": 11}
    case = make_case(softcap=1.5, with_max_logit=True, **modifiers)
    rows, visible = torch.arange(Q_LEN), ~hidden_pairs(case)
    alibi = alibi_bias(torch.tensor(slopes), rows + KV_LEN - Q_LEN, KV_LEN)
    factors = dropout_factors(0.3, 11, 2, 4, rows, KV_LEN)

    def function(q, k, v, sinks, bias):
        scoring = {"softcap": 1.5, "bias": bias + alibi}
        weights, lse = weights_and_lse(q, k, visible, sinks=sinks, **scoring)
        max_logit = visible_scores(q, k, visible, **scoring).detach().amax((0, 2, 3))
        return weighted_sum(weights * factors, v), lse, max_logit

    arrays = case.q, case.k, case.v, case.sinks, case.d_out, case.d_lse, bias
    wanted = oracle.differentiate(function, *(torch.tensor(x).double() for x in arrays))
    values = {name: torch.tensor(x) for name, x in expect(case).values.items()}
    torch.testing.assert_close(values, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_tolerance_is_a_few_times_pytorchs_own_error(name, dtype):
    case = make_case(name)
    case.d_lse[...] = 0  # PyTorch rounds that path's gradient apart, and so more often
    results = by_pytorch(case, dtype)
    for verdict in expect(case).check(**{n: results[n] for n in ("out", "d_q", "d_k", "d_v")}):
        assert verdict.error < verdict.tolerance < 8 * verdict.error, verdict


def test_a_sample_is_a_part_of_the_whole():
    case = make_case()
    case.d_out[:, 5:9] = case.d_lse[:, :, 7:12] = 0
    whole = expect(case).values
    part = expect(case, Sample(batches=[1], kv_heads=[1], rows=[22, 3], keys=[0, 17, 30]))
    assert part.values["out"].shape == (1, 2, 2, 5)
    assert "d_sinks" not in part.values
    del whole["d_sinks"]
    assert all(verdict.error < 1e-12 for verdict in part.check(**whole))
    assert Sample.spread(case, 3) == Sample([0, 1], [0, 1], [0, 11, 22], [0, 15, 30])


@pytest.mark.parametrize(("causal", "columns"), [(True, 1), (True, 2), (False, 2), (False, 4)])
@pytest.mark.parametrize("window", [None, (70, 3), (None, 0)])
def test_both_references_agree_where_most_tiles_are_empty(causal, columns, window):
    q_len, kv_len = 200, 330
    near = np.arange(kv_len)[:, None] + q_len - kv_len
    offsets = {1: [9], 2: [9, 150] if causal else [9, -70], 4: [9, 150, -300, -2]}[columns]
    indices = (near + offsets).astype(np.int32)
    q, k, v, d_out = (
        gaussian((1, n, 1, 4), "fp32", seed)
        for seed, n in enumerate((q_len, kv_len, kv_len, q_len))
    )
    values = expect(Case(q, k, v, indices[None, None], causal, window, d_out=d_out)).values

    q, k, v = (torch.tensor(x).double().requires_grad_() for x in (q, k, v))
    rule = Pattern(q_len, kv_len, causal, indices).rule(torch.from_numpy)
    weights, _ = weights_and_lse(q, k, oracle.visibility(q, k, rule, window=window))
    out = weighted_sum(weights, v)
    out.backward(torch.tensor(d_out).double())
    for name, wanted in {"out": out.detach(), "d_k": k.grad, "d_v": v.grad}.items():
        np.testing.assert_allclose(values[name], wanted, rtol=0, atol=1e-12, err_msg=name)


def test_a_wrong_value_or_a_nan_fails_and_a_blind_row_passes():
    expectation = expect(dataclasses.replace(make_case(columns=2, window=(0, 0)), sinks=None))
    assert np.isneginf(expectation.values["lse"]).any()
    assert all(verdict.passed for verdict in expectation.check(**expectation.values))
    for change in (1e-3, math.nan):
        out = expectation.values["out"].copy()
        out[1, 2, 3, 4] += change
        assert not expectation.check(out=out)[0].passed


def test_refuses_what_it_would_read_out_of_bounds():
    case = make_case()
    with pytest.raises(ValueError, match="v has shape"):
        dataclasses.replace(case, v=case.v[:, 1:])
    with pytest.raises(ValueError, match="indices has shape"):
        dataclasses.replace(case, causal=True)
    with pytest.raises(ValueError, match="rows must be distinct and below 23"):
        expect(case, Sample(rows=[23]))


@pytest.mark.parametrize(
    ("dtype", "digest"),
    [("bf16", "9531b6eae349139b"), ("fp16", "9d1a074eaf4b864b"), ("fp32", "76113008875d199b")],
)
def test_inputs_never_change(dtype, digest):
    """Recorded results depend on these bits."""
    values = gaussian((300, 1000), dtype, seed=7)
    assert hashlib.sha256(values).hexdigest()[:16] == digest
    assert abs(to_float(values).mean()) < 0.01
    assert abs(to_float(values).std() - 1) < 0.01
    other = gaussian((300, 1000), dtype, seed=8)
    assert abs((to_float(values) * to_float(other)).mean()) < 0.01
