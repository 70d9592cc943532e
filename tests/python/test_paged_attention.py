"""`paged_attention` against float64, and against the bits of `attention`."""

import itertools
import math
import os

import numpy as np
import pytest
import torch

import oracle
import tilesieve as ts
from oracle import BF16, FP16, FP32, among_nans, device_of, inputs
from serving_support import E4M3, assert_equal, batch_of, check, integers, paged

# Decoding, a chunk, a whole prompt, no new token, no key, and more rows than keys.
MIXED = [(1, 300), (70, 200), (9, 9), (0, 40), (1, 0), (1, 1), (5, 3)]
SHORT = [(1, 150), (20, 45)]


def is_sm80(backend):
    return "sm80" in (backend, backend == "sim" and os.environ["TILESIEVE_SIM_KERNELS"])


@pytest.mark.parametrize("page_size", [1, 5, 16, 24, 256])
def test_any_mix_on_any_pages(backend, page_size):
    out, lse = check(backend, batch_of(backend, MIXED, (2, 1), page_size=page_size))
    assert out.is_contiguous()
    assert (out.dtype, lse.dtype) == (BF16, FP32)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype"),
    [
        ((1, 1), 128, FP16),
        ((7, 1), 80, BF16),
        ((6, 2), (192, 128), BF16),
        ((2, 1), 256, FP16),
        ((2, 2), (20, 3), BF16),
    ],
)
def test_shapes(backend, heads, dims, dtype):
    for page_size in (3, 32):
        check(backend, batch_of(backend, SHORT, heads, dims, page_size, dtype))


@pytest.mark.parametrize(("heads", "requests"), [((24, 8), [(50, 60)]), ((130, 1), [(1, 300)])])
def test_many_heads_over_several_blocks(backend, heads, requests):
    check(backend, batch_of(backend, requests, heads, 16))


def test_float32_on_the_cpu():
    check("cpu", batch_of("cpu", MIXED, dtype=FP32))


@pytest.mark.parametrize(
    "options",
    [
        {"window": (40, None)},
        {"window": (0, 0)},
        {"causal": False},
        {"causal": False, "window": (130, 7)},
        {"softcap": 2.0, "scale": -0.3},
    ],
    ids=str,
)
def test_options(backend, options):
    sinks = torch.randn(2, device=device_of(backend))
    check(backend, batch_of(backend, MIXED, (2, 1)), sinks=sinks, **options)


def test_one_long_request_among_short_ones(backend):
    """On a GPU its keys are split, and the parts merged."""
    batch = batch_of(backend, [(1, 30), (3, 1700), (1, 900)], (4, 2))
    check(backend, batch, sinks=torch.randn(4, device=device_of(backend)))


@pytest.mark.parametrize(("requests", "length"), [(66, 2600), (131, 1300)])
def test_requests_of_like_length(fast_backend, requests, length):
    """On a GPU they get just the splits that fill whole waves."""
    lengths = [(1, length - i) for i in range(requests)]
    check(fast_backend, batch_of(fast_backend, lengths, (1, 1), dims=16, page_size=64))


def test_hundreds_of_requests(backend):
    requests = [(int(i % 37 == 0), 1 + i % 11) for i in range(600)]
    check(backend, batch_of(backend, requests, (1, 1), page_size=8))


def test_one_token_each_by_default(backend):
    batch = batch_of(backend, [(1, 20), (1, 0), (1, 140)])
    table, lengths = batch.page_table.long().t().contiguous().t(), batch.kv_lens.long()
    out = among_nans(torch.zeros_like(batch.q))
    assert ts.paged_attention(*batch[:3], table, lengths, out=out, backend=backend) is out
    assert torch.equal(out, check(backend, batch)[0])


def test_tokens_past_the_last_offset_see_nothing(backend):
    batch = batch_of(backend, SHORT)
    q = torch.cat([batch.q, torch.full_like(batch.q, math.nan)])
    out, _ = check(backend, batch._replace(q=q), sinks=torch.randn(4, device=q.device))
    assert not out[len(batch.q) :].any()


def test_nothing_to_attend(backend):
    batch = batch_of(backend, [(2, 0)])
    empty = batch._replace(k_cache=batch.k_cache[:0], v_cache=batch.v_cache[:0])
    for each in (empty, empty._replace(page_table=batch.page_table[:, :0])):
        out, lse = each.attend(backend)
        assert not out.any()
        assert lse.isneginf().all()
    assert batch_of(backend, [(0, 5)]).attend(backend)[0].shape == (0, 4, 64)


@pytest.mark.parametrize("stored", [None, E4M3])
def test_other_layouts_are_views(backend, stored):
    batch = batch_of(backend, SHORT, stored=stored)
    scales = {"k_scale": 0.5, "v_scale": 2.0} if stored else {}
    expected = check(backend, batch, **scales)

    def heads_first(cache):
        return cache.transpose(1, 2).contiguous().transpose(1, 2)

    def unaligned(cache):
        return cache.new_empty(*cache.shape[:3], 67)[..., 1:65].copy_(cache)

    for change in (heads_first, unaligned):
        other = batch._replace(k_cache=change(batch.k_cache), v_cache=change(batch.v_cache))
        assert_equal(other.attend(backend, **scales), expected)


def test_requests_may_share_pages(backend):
    batch = batch_of(backend, [(1, 100), (2, 50)])
    batch.page_table[1, :3] = batch.page_table[0, :3]
    for parts in (batch.keys, batch.values):
        parts[1][:48] = parts[0][:48]
    check(backend, batch)


@pytest.mark.parametrize("page_size", [4, 16])
def test_keys_before_the_window_are_never_read(backend, page_size):
    batch, window = batch_of(backend, [(3, 301)], page_size=page_size), (100, 0)
    expected = check(backend, batch, window=window)
    column, slot = divmod(298 - 100, page_size)
    for cache in (batch.k_cache, batch.v_cache):
        cache[batch.page_table[0, column], :slot] = math.nan
    batch.page_table[0, :column] = -1
    assert_equal(batch.attend(backend, window=window), expected)


def test_a_request_spoils_no_other(backend):
    batch = batch_of(backend, [(2, 40), (3, 70), (1, 20)])
    expected, _ = batch.attend(backend)
    batch.q[2:5] = math.inf
    batch.v_cache[batch.page_table[1, :5]] = math.nan
    out, _ = batch.attend(backend)
    assert out[2:5].isnan().all()
    assert torch.equal(out[[0, 1, 5]], expected[[0, 1, 5]])


@pytest.mark.parametrize("window", [None, (2, 0), (30, 0)])
def test_draft_trees(backend, window):
    requests = [(64, 160), (5, 700), (1, 9), (70, 80), (6, 6)]
    parents = [
        int(torch.randint(max(node - 4, -1), node, ())) if new <= 64 else node - 1
        for new, _ in requests
        for node in range(new)
    ]
    batch = batch_of(backend, requests, (3, 1))
    check(backend, batch, parents=integers(parents, batch.q.device), window=window)


@pytest.mark.parametrize(
    ("dtype", "dims", "page_size"),
    [
        (BF16, 128, 16),
        (BF16, 64, 32),
        (FP16, 64, 3),
        (BF16, 80, 16),
        (BF16, 72, 16),
        (BF16, (192, 128), 8),
        (FP16, (192, 128), 5),
    ],
)
def test_fp8_caches(backend, dtype, dims, page_size):
    batch = batch_of(backend, [(1, 600), (20, 45)], (4, 2), dims, page_size, dtype, E4M3)
    by_head = torch.tensor([0.3, 1.7], device=batch.q.device)
    check(backend, batch, k_scale=by_head, v_scale=0.01)
    check(backend, batch, k_scale=by_head[1], v_scale=by_head.to(dtype), softcap=3.0)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_every_fp8_value_is_read_exactly(backend, dtype):
    device = device_of(backend)
    values = torch.arange(256, dtype=torch.uint8, device=device).view(E4M3).view(4, 1, 1, 64)
    keys = torch.zeros_like(values)
    q = torch.ones(4, 1, 64, dtype=dtype, device=device)
    table, lengths = integers([[0], [1], [2], [3]], device), integers([1] * 4, device)
    out = ts.paged_attention(q, keys, values, table, lengths, k_scale=1, v_scale=1, backend=backend)
    torch.testing.assert_close(out, values[:, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


def test_an_fp8_cache_of_128k_keys(fast_backend):
    batch = batch_of(fast_backend, [(2, 2**17)], (2, 1), 32, stored=E4M3)
    for invariant in (False, True):
        check(fast_backend, batch, k_scale=2.0, v_scale=0.5, batch_invariant=invariant)


@pytest.mark.parametrize(("page_size", "stored"), [(16, None), (3, None), (16, E4M3)])
@pytest.mark.parametrize("new", [3, 5], ids=["few_rows", "many_rows"])
def test_latent_attention(backend, page_size, stored, new):
    batch = batch_of(backend, [(1, 300), (new, 40)], (16, 1), (576, 512), page_size, stored=stored)
    scales = {"k_scale": 0.5, "v_scale": 0.5} if stored else {}
    latent = batch._replace(
        v_cache=batch.k_cache[..., :512], values=[k[..., :512] for k in batch.keys]
    )
    if is_sm80(backend):
        with pytest.raises(ValueError, match="accepts head dims up to 256, got 576"):
            latent.attend(backend, **scales)
        return
    check(backend, latent, **scales)
    check(backend, batch, **scales)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype", "options"),
    [
        ((4, 1), 64, BF16, {}),
        ((1, 1), 128, FP16, {"window": (70, 0), "softcap": 5.0}),
        ((1, 1), 96, BF16, {}),
        ((1, 1), (192, 128), BF16, {}),
        ((1, 1), 256, BF16, {"window": (130, 0)}),
    ],
)
def test_the_same_bits_in_training_prefill_and_decoding(backend, heads, dims, dtype, options):
    lengths = [37, 290]
    whole = batch_of(backend, [(n, n) for n in lengths], heads, dims, dtype=dtype)
    q = whole.q * 4  # so that rows shift their weights more than once
    sinks = torch.randn(heads[0], device=q.device)
    options = {"sinks": sinks, "batch_invariant": True, **options}
    trained = ts.attention_varlen(
        q.detach().requires_grad_(),
        torch.cat(whole.keys),
        torch.cat(whole.values),
        whole.cu_seqlens_q,
        causal=True,
        return_lse=True,
        backend=backend,
        **options,
    )
    chunks = [*itertools.pairwise([0, 101, 260, 287, 288]), (289, 290), (5, 6)]
    for page_size, step in ((16, chunks[::2]), (3, chunks[1::2])):
        rows = [lengths[0] + row for begin, end in step for row in range(begin, end)]
        keys, values = ([x[1][:end] for _, end in step] for x in (whole.keys, whole.values))
        batch = paged(q[rows], keys, values, [end - begin for begin, end in step], page_size)
        assert_equal(batch.attend(backend, **options), (trained[0][rows], trained[1][:, rows]))


@pytest.mark.parametrize("window", [None, (70, 0), (0, 0)])
def test_the_same_bits_in_chunks_without_pages(backend, window):
    q, k, v = inputs(backend, q_len=300, heads=1)
    options = {"causal": True, "window": window, "batch_invariant": True, "backend": backend}
    whole = ts.attention(q, k, v, **options)[0]
    nans = torch.full_like(k[:, :21], math.nan)
    for begin, end in ((217, 260), (299, 300)):
        rows, keys, values = q[:, begin:end], k[:, :end], v[:, :end]
        assert torch.equal(ts.attention(rows, keys, values, **options)[0], whole[begin:end])

        keys, values = (torch.cat([nans, x], 1) for x in (keys, values))
        padding = ts.Mask.padding(torch.arange(21 + end, device=q.device)[None] >= 21)
        out = ts.attention(rows, keys, values, padding, **options)
        assert torch.equal(out[0], whole[begin:end])

        offsets = [integers(x, q.device) for x in ([0, 2, 2 + end - begin], [0, 21, 21 + end])]
        rows = torch.cat([q[0, :2], rows[0]])
        out = ts.attention_varlen(rows, keys[0], values[0], *offsets, **options)
        assert torch.equal(out[2:], whole[begin:end])


def test_an_invariant_chunk_under_a_window_has_gradients(backend):
    tensors = inputs(backend, batch=2, q_len=40, kv_len=250, heads=1)
    options = {"causal": True, "window": (30, 0), "d_out": torch.randn_like(tensors[0])}
    results = oracle.run(backend, *tensors, batch_invariant=True, **options)
    visible = oracle.visibility(*tensors[:2], causal=True, window=(30, 0))
    oracle.assert_accurate(results, *tensors, visible, options["d_out"])


def test_a_long_chunk_has_its_own_bits_in_any_batch(backend):
    batch = batch_of(backend, [(129, 700), (1, 500)], (1, 1))
    alone = paged(batch.q[:129], batch.keys[:1], batch.values[:1], [129], 5)
    assert torch.equal(batch.attend(backend)[0][:129], alone.attend(backend)[0])


def test_numpy_arrays_and_lists():
    batch = batch_of("cpu", SHORT, dtype=FP16)
    arguments = [x.numpy() for x in batch[:3]] + [x.tolist() for x in batch[3:6]]
    out = ts.paged_attention(*arguments)
    assert isinstance(out, np.ndarray)
    assert np.array_equal(out, batch.attend("cpu")[0].numpy())
