"""Few queries on long, uneven keys: how they are split, and the bits that must not depend on it."""

import itertools
import math

import pytest
import torch

import oracle
import tilesieve as ts
from oracle import BF16, FP16, inputs
from serving_support import assert_equal, batch_of, check, integers, paged, visible_pairs


def visible_in_step(q, k, q_offsets, k_offsets, **band):
    visible = torch.zeros(q.shape[1], k.shape[1], dtype=torch.bool)
    for rows, keys in zip(*map(itertools.pairwise, (q_offsets, k_offsets)), strict=True):
        pairs = visible_pairs(rows[1] - rows[0], keys[1] - keys[0], **band)
        visible[slice(*rows), slice(*keys)] = pairs
    return visible.to(q.device).expand(1, q.shape[2], -1, -1)


@pytest.mark.parametrize(
    "band", [{"causal": True}, {"causal": False}, {"causal": True, "window": (200, 0)}], ids=str
)
def test_a_varlen_step(backend, band):
    # Tokens before the first sequence and after the last; no rows, no keys, and too few keys.
    q_offsets, k_offsets = [2, 3, 3, 7, 8, 11, 12], [50, 950, 990, 1140, 1140, 1142, 1200]
    q, k, v = inputs(backend, 1, 14, 1230, heads=4, kv_heads=2)
    visible = visible_in_step(q, k, q_offsets, k_offsets, **band)
    offsets = integers(q_offsets, q.device), integers(k_offsets, q.device).long()
    unseen = ~visible[0, 0].any(0)[:, None, None]

    def function(q, k, v, sinks):
        k, v = (x[0].masked_fill(unseen, math.nan) for x in (k, v))
        out, lse = ts.attention_varlen(
            q[0], k, v, *offsets, sinks=sinks, return_lse=True, backend=backend, **band
        )
        return out[None], lse[None]

    d_out, sinks = torch.randn_like(q), torch.randn(4, device=q.device)
    with oracle.poisoned_allocations():
        results = oracle.differentiate(function, q, k, v, sinks, d_out)
    oracle.assert_accurate(results, q, k, v, visible, d_out, sinks=sinks)
    assert_equal(function(q, k, v, sinks), (results["out"], results["lse"]))


@pytest.mark.parametrize(
    ("heads", "dims", "window"), [(1, 128, None), (4, 64, None), (1, 64, (90, 0))]
)
def test_a_long_chunk_has_its_own_bits_beside_decoding(backend, heads, dims, window):
    q, k, v = (x[0] for x in inputs(backend, 1, 131, 4400, heads, kv_heads=1, dims=dims))
    options = {"causal": True, "window": window, "backend": backend}
    offsets = integers([0, 130, 131], q.device), integers([0, 330, 4400], q.device)
    alone = ts.attention_varlen(q[:130], k[:330], v[:330], *(x[:2] for x in offsets), **options)
    assert torch.equal(ts.attention_varlen(q, k, v, *offsets, **options)[:130], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("k_offsets", [[0, 900, 100], [0, 100, 10**6], [-5, 100, 900]])
def test_bad_offsets_in_a_varlen_step(gpu_backend, k_offsets):
    q, k, v = (x[0] for x in inputs(gpu_backend, 1, 2, 900))
    rows = integers([0, 1, 2], "cuda")
    out = ts.attention_varlen(q, k, v, rows, integers(k_offsets, "cuda"), backend=gpu_backend)
    assert out.isnan().all()
    with pytest.raises(ValueError, match=r"cu_seqlens_k.*earlier call"):
        ts.attention_varlen(q, k, v, rows, rows)


def test_a_band_splits_each_cache_by_its_length(backend):
    lengths = [1500, 3, 700, 0, 260, 130]
    q, k, v = inputs(backend, len(lengths), 2, 1600, heads=2, kv_heads=1)
    mask = ts.Mask.band(2, 1600, integers(lengths, q.device) - 2, (None, 0))
    d_out = torch.randn_like(q)
    results = oracle.run(backend, q, k, v, mask, d_out=d_out)
    visible = mask.to_dense().expand(-1, 2, -1, -1)
    oracle.assert_accurate(results, q, k, v, visible, d_out)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "window"),
    [((2, 1), 64, BF16, None), ((1, 1), 128, FP16, (1100, 0)), ((1, 1), (192, 128), BF16, None)],
)
def test_the_same_bits_over_several_segments(backend, heads, dims, dtype, window):
    """One block sums a chunk's segments, and in a decoding step each is a split."""
    length, first = 2300, 2170
    whole = batch_of(backend, [(length - first, length)], heads, dims, dtype=dtype)
    whole = whole._replace(q=whole.q * 4)
    (k,), (v,), q = whole.keys, whole.values, whole.q
    options = {"sinks": torch.randn(heads[0], device=q.device), "batch_invariant": True}
    options["window"] = window
    expected = check(backend, whole, **options)

    def dense(q, end):
        out, lse = ts.attention(
            q[None],
            k[None, :end],
            v[None, :end],
            causal=True,
            return_lse=True,
            backend=backend,
            **options,
        )
        return out[0], lse[0]

    assert_equal(dense(q.detach().requires_grad_(), length), expected)
    for begin, end in ((0, 1), (127, 130)):
        wanted = expected[0][begin:end], expected[1][:, begin:end]
        keys = first + end
        step = paged(q[begin:end], [k[:keys]], [v[:keys]], [end - begin], 16)
        assert_equal(step.attend(backend, **options), wanted)
        assert_equal(dense(q[begin:end], keys), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dims"), [((32, 8), 128), ((64, 8), 64), ((4, 2), 256), ((16, 1), (576, 512))]
)
def test_a_sampler_and_a_trainer_agree_on_long_documents(heads, dims):
    lengths = [1024, 5000, 300, 2049, 9000]
    whole = batch_of("sm90", [(n, n) for n in lengths], heads, dims)
    options = {"batch_invariant": True, "return_lse": True, "causal": True}
    out, lse = ts.attention_varlen(
        whole.q, torch.cat(whole.keys), torch.cat(whole.values), whole.cu_seqlens_q, **options
    )
    assert_equal(ts.paged_attention(*whole[:6], **options), (out, lse))
    # The last has more partial results than the workspace holds, so only some requests are split.
    for new, copies in ((1, 1), (1, 40), (100, 8)):
        ends = whole.cu_seqlens_q[1:].repeat(copies)
        rows = (ends[:, None] - torch.arange(new, 0, -1, device="cuda")).flatten()
        offsets = torch.arange(len(ends) + 1, device="cuda") * new
        table, kv_lens = whole.page_table.repeat(copies, 1), whole.kv_lens.repeat(copies)
        step = ts.paged_attention(whole.q[rows], *whole[1:3], table, kv_lens, offsets, **options)
        assert_equal(step, (out[rows], lse[:, rows]))


def test_segments_keep_the_largest_logit_and_the_gradients(backend):
    q, k, v = inputs(backend, 1, 20, 1200, heads=1)
    k[:, :100] *= 2
    options = {"batch_invariant": True, "backend": backend}
    _, largest = ts.attention(q, k, v, return_max_logit=True, scale=1.0, **options)
    torch.testing.assert_close(largest[0], (q[0, :, 0].float() @ k[0, :, 0].float().T).max())
    d_out = torch.randn_like(q)
    results = oracle.run(backend, q, k, v, batch_invariant=True, d_out=d_out)
    oracle.assert_accurate(results, q, k, v, oracle.visibility(q, k), d_out)
