"""A sequence's results are its own: no neighbour, padding or place in the row reaches them."""

import itertools
import math

import pytest
import torch

import oracle
import tilesieve as ts
from oracle import device_of, inputs


def documents(lengths, device, causal=True):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return ts.Mask.from_cu_seqlens(offsets, sum(lengths), causal)


def rows_of(results, rows):
    return {name: x[..., rows] if name == "lse" else x[:, rows] for name, x in results.items()}


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 1)])
def test_nan_stays_in_its_document(backend, heads, kv_heads):
    q, k, v = inputs(backend, 1, 230, heads=heads, kv_heads=kv_heads)
    d_out = torch.randn_like(q)
    mask = documents([37, 150, 43], q.device)
    clean = oracle.run(backend, q, k, v, mask, d_out=d_out)

    for x in (q, k, v, d_out):
        x[:, :37] = x[:, 187:] = math.nan
    spoiled = oracle.run(backend, q, k, v, mask, d_out=d_out)
    middle = slice(37, 187)
    oracle.assert_same_bits(rows_of(clean, middle), rows_of(spoiled, middle))
    assert spoiled["out"][:, :37].isnan().all()


@pytest.mark.parametrize("q_len", [1, 140])
def test_unwritten_cache_slots_are_not_read(backend, q_len):
    q, k, v = inputs(backend, 1, q_len, 400, heads=2, kv_heads=1)
    d_out = torch.randn_like(q)
    q_offsets, k_offsets = (
        torch.tensor([0, end], dtype=torch.int32, device=q.device) for end in (q_len, 171)
    )
    mask = ts.Mask.from_cu_seqlens(q_offsets, q_len, cu_seqlens_k=k_offsets, kv_length=400)
    clean = oracle.run(backend, q, k, v, mask, d_out=d_out)

    k[:, 171:] = v[:, 171:] = math.nan
    oracle.assert_same_bits(clean, oracle.run(backend, q, k, v, mask, d_out=d_out))
    assert not clean["d_k"][:, 171:].any()


@pytest.mark.parametrize("causal", [False, True])
def test_a_document_has_the_same_output_wherever_it_is_packed(backend, causal):
    length = 150
    own = inputs(backend, 1, length, heads=2, kv_heads=1)

    def packed_after(before):
        others = inputs(backend, 1, before, heads=2, kv_heads=1)
        q, k, v = (torch.cat(pair, 1) for pair in zip(others, own, strict=True))
        mask = documents([before, length], device_of(backend), causal)
        out, lse = ts.attention(q, k, v, mask, return_lse=True, backend=backend)
        return rows_of({"out": out, "lse": lse}, slice(before, None))

    oracle.assert_same_bits(packed_after(1), packed_after(77))


@pytest.mark.parametrize("causal", [False, True])
def test_a_document_has_the_same_output_among_many_short_ones(backend, causal):
    """Those give the call other tiles."""
    q, k, v = inputs(backend, 1, 400, heads=1)
    lengths = [290, 1, 40, 0, 65, 3, 1]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=q.device)
    options = {"causal": causal, "return_lse": True, "backend": backend}
    out, lse = ts.attention_varlen(q[0], k[0], v[0], offsets, **options)

    mask = documents(lengths, q.device, causal)
    usual = ts.attention(q, k, v, mask, return_lse=True, backend=backend)
    assert torch.equal(out, usual[0][0])
    assert torch.equal(lse, usual[1][0])


@pytest.mark.parametrize(("kv_len", "window"), [(256, None), (250, None), (384, (150, 0))])
@pytest.mark.parametrize("dims", [64, 256])
def test_rows_that_start_between_key_tiles(backend, kv_len, window, dims):
    """Their first block may be short, so that the later ones follow the diagonal."""
    q, k, v = inputs(backend, 1, 201, kv_len, heads=1, dims=dims)
    oracle.check(backend, q, k, v, causal=True, window=window)


@pytest.mark.parametrize("dims", [72, 80])
def test_packed_images(backend, dims):
    q, k, v = inputs(backend, 1, 420, heads=1, dims=dims)
    ids = torch.arange(420, device=q.device) // 390
    mask = ts.Mask.documents(ids[None], causal=False)
    oracle.check(backend, q, k, v, mask, lambda i, j: ids[i] == ids[j])


@pytest.mark.parametrize("group", [3, 5, 6, 7, 12])
def test_groups_of_any_size_are_packed(backend, group):
    q, k, v = inputs(backend, 1, 133, heads=group, kv_heads=1)
    ids = torch.arange(133, device=q.device) // 90
    mask = ts.Mask.documents(ids[None])
    oracle.check(backend, q, k, v, mask, lambda i, j: (ids[i] == ids[j]) & (j <= i))


@pytest.mark.parametrize("own_masks", [False, True])
def test_many_heads_over_documents_of_unlike_lengths(backend, own_masks):
    """The schedule sorts only the last heads' items by length."""
    q, k, v = inputs(backend, 2, 320, heads=6)
    positions = torch.arange(320, device=q.device)
    ids = torch.stack([(positions - 200).clamp(min=0) // 2, positions.clamp(max=120) // 2])
    ids = ids if own_masks else ids[:1]
    with oracle.poisoned_allocations():
        out = ts.attention(q, k, v, ts.Mask.documents(ids), backend=backend)
    visible = (ids[:, None, :, None] == ids[:, None, None]).tril()
    want, _ = oracle.exact_forward(q, k, v, visible)
    torch.testing.assert_close(out.double(), want, atol=0.02, rtol=0.01)
