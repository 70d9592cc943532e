"""Packed sequences, and the function with Paddle's argument names."""

import itertools

import pytest
import torch

import mask_cases
import oracle
import tilesieve as ts
from drop_in_support import assert_drops_a_quarter
from oracle import device_of, inputs


def visible_in_sequences(q, k, q_offsets, k_offsets, **band):
    visible = q.new_zeros(1, q.shape[2], q.shape[1], k.shape[1], dtype=torch.bool)
    for rows, keys in zip(
        itertools.pairwise(q_offsets), itertools.pairwise(k_offsets), strict=True
    ):
        rows, keys = slice(*rows), slice(*keys)
        visible[..., rows, keys] = oracle.visibility(q[:, rows], k[:, keys], **band)
    return visible


@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (20, 3)}], ids=str)
@pytest.mark.parametrize("k_offsets", [None, [0, 100, 130, 150, 150, 290]], ids=["self", "cross"])
def test_sequences_align_on_their_own(backend, band, k_offsets):
    q_offsets = [0, 1, 1, 140, 170, 250]  # an empty sequence, and tokens past the last
    q, k, v = inputs(backend, 1, 260, 260 if k_offsets is None else 300, heads=4, kv_heads=2)
    sinks = torch.randn(4, device=q.device) if band.get("causal") else None
    offsets = [
        x and torch.tensor(x, dtype=torch.int32, device=q.device) for x in (q_offsets, k_offsets)
    ]

    def function(q, k, v, sinks):
        out, lse = ts.attention_varlen(
            q[0], k[0], v[0], *offsets, sinks=sinks, return_lse=True, backend=backend, **band
        )
        return out[None], lse[None]

    d_out, d_lse = torch.randn_like(q), torch.randn(1, 4, 260, device=q.device)
    with oracle.poisoned_allocations():
        results = oracle.differentiate(function, q, k, v, sinks, d_out, d_lse)
    visible = visible_in_sequences(q, k, q_offsets, k_offsets or q_offsets, **band)
    oracle.assert_accurate(results, q, k, v, visible, d_out, d_lse, sinks=sinks)


@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_from_two_sets_of_offsets(device, causal):
    q_offsets, k_offsets = [0, 5, 5, 9, 12], [0, 3, 7, 15, 15]
    mask = ts.Mask.from_cu_seqlens(
        torch.tensor(q_offsets, device=device),
        13,
        causal,
        cu_seqlens_k=torch.tensor(k_offsets, device=device),
        kv_length=17,
    )
    q, k = torch.empty(1, 13, 1, 0), torch.empty(1, 17, 1, 0)
    expected = visible_in_sequences(q, k, q_offsets, k_offsets, causal=causal)
    assert torch.equal(mask.to_dense().cpu(), expected)


@pytest.mark.parametrize("tokens", [0, 5])
def test_no_sequences(backend, tokens):
    q, k, v = (x[0] for x in inputs(backend, q_len=tokens))
    offsets = torch.zeros(1, dtype=torch.int32, device=q.device)
    out, lse = ts.attention_varlen(q, k, v, offsets, return_lse=True, backend=backend)
    assert (out.shape, lse.shape) == ((tokens, 2, 64), (2, tokens))
    assert not out.any()
    assert lse.isneginf().all()


def test_offsets_changed_before_the_backward_pass():
    q, k, v = (x[0].requires_grad_() for x in inputs("cpu"))
    offsets = torch.tensor([0, 70, 150])
    out = ts.attention_varlen(q, k, v, offsets)
    offsets[1] = 20
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_offsets_as_a_list():
    q, k, v = (x[0].requires_grad_() for x in inputs("cpu"))
    gradients = [
        torch.autograd.grad(ts.attention_varlen(q, k, v, offsets).sum(), k)[0]
        for offsets in ([0, 70, 150], torch.tensor([0, 70, 150]))
    ]
    assert torch.equal(*gradients)


@pytest.mark.parametrize(("causal", "n"), [*mask_cases.ROW_INDEX_FORMS, (True, None)])
def test_flashmask_attention(fast_backend, causal, n):
    q, k, v = inputs(fast_backend, 2, 100, 150)
    indices = n and torch.randint(0, 101, (2, 1, 150, n), device=device_of(fast_backend)).int()
    sinks, d_out = torch.randn(2, device=q.device), torch.randn_like(q)

    def function(q, k, v, sinks):
        return ts.flashmask_attention(
            q,
            k,
            v,
            indices,
            dropout=0.1,
            training=False,
            return_seed_offset=False,
            fixed_seed_offset=None,
            rng_name="",
            use_varlen=False,
            causal=causal,
            window_size=60,
            return_softmax_lse=True,
            softmax_scale=0.2,
            learnable_sink=sinks,
        )

    results = oracle.differentiate(function, q, k, v, sinks, d_out)
    rule = n and mask_cases.row_indices_rule(indices, causal, 100)
    visible = oracle.visibility(q, k, rule, causal, (60, 60))
    oracle.assert_accurate(results, q, k, v, visible, d_out, sinks=sinks, scale=0.2)


def test_flashmask_dropout(device):
    assert_drops_a_quarter(lambda *x: ts.flashmask_attention(*x, dropout=0.25), device)
    q = torch.randn(1, 50, 2, 16, device=device).half()
    out, _, pair = ts.flashmask_attention(
        q, q, q, dropout=0.25, return_softmax_lse=True, return_seed_offset=True
    )

    def again(given):
        return ts.flashmask_attention(q, q, q, dropout=0.25, fixed_seed_offset=given)

    assert torch.equal(again(pair), out)
    pair[1] += 4
    assert not torch.equal(again(pair), out)
    assert torch.equal(again(pair), again(pair.cpu().numpy()))
