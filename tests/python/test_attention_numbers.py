"""Numbers of the kinds that trained models make, and Gaussian inputs do not."""

import pytest
import torch

import oracle
import tilesieve as ts
from oracle import BF16, FP16, inputs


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


@pytest.mark.parametrize(
    ("dims", "heads", "dtype"), [(64, 4, BF16), (128, 1, BF16), (128, 1, FP16)]
)
@pytest.mark.parametrize("rise", [0, 3, 6, 100])
def test_scores_that_rise_from_tile_to_tile(backend, dims, heads, dtype, rise):
    """By so much that a row's sum leaps, that its shift must follow, or that weights overflow."""
    q, k, v = inputs(backend, 1, 130, 640, heads=heads, kv_heads=1, dims=dims, dtype=dtype)
    q *= 2**-7
    q[:, ::3, :, 0] = 1
    k[0, :, 0, 0] = torch.arange(640) // 200 * rise
    mask = ts.Mask.padding(torch.arange(640, device=q.device)[None] < 630)
    out, lse = ts.attention(q, k, v, mask, scale=1.0, return_lse=True, backend=backend)

    visible = oracle.visibility(q, k, lambda i, j: j < 630)
    want_out, want_lse = oracle.exact_forward(q, k, v, visible, scale=1.0)
    assert relative_error(out, want_out) < 0.005
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-3, rtol=0)


@pytest.mark.parametrize("offset", [0, -50])
def test_max_logit_is_found_in_any_tile(backend, offset):
    q, k, v = inputs(backend, 1, 130, 512, heads=4, dims=128)
    q[..., 0], k[..., 0] = 8, offset
    for head in range(4):
        k[0, 128 * head + 70, head, 1:] = q[0, 5, head, 1:] / 2
    _, max_logit = ts.attention(q, k, v, scale=0.1, return_max_logit=True, backend=backend)
    want = 0.1 * torch.einsum("ihd,jhd->hij", q[0].double(), k[0].double()).amax((1, 2))
    torch.testing.assert_close(max_logit.double(), want, atol=1e-3, rtol=0)
