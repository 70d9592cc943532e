"""Numbers of the kinds that trained models make, and Gaussian inputs do not."""

import pytest
import torch

import oracle
import tilesieve as ts
from oracle import FP16, inputs


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def test_what_keys_and_values_have_in_common_stays_out_of_the_gradients(backend):
    q, k, v = inputs(backend, 1, 200, heads=1)
    k += 8 * torch.randn_like(k[:, :1])
    v += 8 * torch.randn_like(v[:, :1])
    q *= 0.25
    d_out = torch.randn_like(q)
    got = oracle.run(backend, q, k, v, d_out=d_out, causal=True)

    visible = oracle.visibility(q, k, causal=True)
    want = oracle.differentiate(
        lambda q, k, v, _: oracle.exact_forward(q, k, v, visible),
        *(x.double() for x in (q, k, v)),
        d_out=d_out,
    )
    assert relative_error(got["d_q"], want["d_q"]) < 0.03
    assert relative_error(got["d_k"], want["d_k"]) < 0.01


@pytest.mark.parametrize("size", [1e5, 1e12, 1e17])
def test_huge_scores_choose_the_largest(backend, size):
    q, k, v = inputs(backend, 1, 140, heads=1)
    q, k = q * size, k * size
    out = ts.attention(q, k, v, backend=backend)
    chosen = torch.einsum("id,jd->ij", q[0, :, 0].double(), k[0, :, 0].double()).argmax(1)
    assert torch.equal(out, v[:, chosen])


def test_fp16_keeps_a_long_tail_behind_a_sink(backend):
    q, k, v = (torch.zeros_like(x) for x in inputs(backend, 1, 130, 2048, heads=1, dtype=FP16))
    q[..., 0] = 1
    k[:, 0, :, 0] = 18  # all other weights are e^-18, below fp16's smallest number
    v[:, 1:] = 1000
    out = ts.attention(q, k, v, scale=1.0, backend=backend)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k), scale=1.0)
    assert relative_error(out, want) < 0.005


def test_recording_for_autograd_changes_no_bit(backend):
    q, k, v = inputs(backend, 1, 200, heads=2, kv_heads=1, dims=128)
    recorded = oracle.run(backend, q, k, v, d_out=torch.randn_like(q), causal=True)
    assert torch.equal(recorded["out"], ts.attention(q, k, v, causal=True, backend=backend))
