"""Inputs of the kinds that have broken other attention libraries."""

import math

import pytest
import torch

import mask_cases
import oracle
import tilesieve as ts
from oracle import BF16, FP16, check, device_of, inputs


def hiding(backend, kv_len, first_row, end_row, keys=slice(None)):
    """Hides rows `first_row` to `end_row` from `keys`."""
    indices = torch.zeros(1, 1, kv_len, 4, dtype=torch.int32, device=device_of(backend))
    indices[0, 0, keys, 0], indices[0, 0, keys, 1] = first_row, end_row
    return ts.Mask.from_row_indices(indices, False), mask_cases.row_indices_rule(indices, False, 0)


@pytest.mark.parametrize("kv_len", [1, 127, 129, 16385])
def test_keys_that_end_inside_a_tile(backend, kv_len):
    mask, rule = mask_cases.row_indices(1, 70, kv_len, device_of(backend), causal=True, n=2)
    check(backend, *inputs(backend, 1, 70, kv_len, heads=1), mask, rule)


@pytest.mark.parametrize("shape", [(1, 1, 127, 1, 1), (1, 128, 127, 1, 1)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_small_odd_shapes(backend, shape, causal):
    check(backend, *inputs(backend, *shape, dims=128), causal=causal)


@pytest.mark.parametrize(
    "shape", [(2840, 32, 32, 16, 4), (1, 8192, 33792, 2, 1), (2, 7600, 7600, 32, 8)], ids=str
)
def test_large_odd_shapes(fast_backend, shape):
    dims, window = (128, None) if fast_backend != "cpu" else (4, (100, 0))
    tensors = inputs(fast_backend, *shape, dims=dims)
    check(fast_backend, *tensors, causal=True, window=window, sample=2 if shape[0] > 2 else 6)


def test_causal_with_more_rows_than_keys(backend):
    results = check(backend, *inputs(backend, 1, 4, 2, heads=8), causal=True)
    assert not results["out"][:, :2].any()
    assert (results["lse"][..., :2] == -math.inf).all()
    assert results["lse"][..., 2:].isfinite().all()


def test_causal_with_more_keys_than_rows(backend):
    results = check(backend, *inputs(backend, 1, 2, 130), causal=True)
    assert results["d_v"][0, -1].any()


@pytest.mark.parametrize("sink", [None, 0.5])
def test_every_pair_hidden(backend, sink):
    sinks = None if sink is None else torch.full((2,), sink, device=device_of(backend))
    results = check(
        backend, *inputs(backend, q_len=200), *hiding(backend, 200, 0, 200), sinks=sinks
    )
    lse = results.pop("lse")
    torch.testing.assert_close(lse, torch.full_like(lse, sink or -math.inf), rtol=0, atol=1e-6)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("causal", [False, True])
def test_whole_blocks_of_rows_see_nothing(backend, causal):
    tensors = inputs(backend, q_len=1024, heads=1)
    results = check(backend, *tensors, *hiding(backend, 1024, 256, 768), causal=causal)
    assert not results["d_q"][:, 256:768].any()


@pytest.mark.parametrize("causal", [False, True])
def test_the_first_tile_of_keys_is_seen_by_none(backend, causal):
    tensors = inputs(backend, q_len=1024, heads=1)
    results = check(backend, *tensors, *hiding(backend, 1024, 0, 1024, slice(128)), causal=causal)
    assert not results["d_k"][:, :128].any()


@pytest.mark.parametrize("dims", [64, 96, 128, (192, 128), 256], ids=str)
def test_causal_as_a_mask_and_as_the_flag(backend, dims):
    # At head dim 64, the two take the same tiles only with four heads to a KV head.
    q, k, v = inputs(backend, q_len=260, heads=4 if dims == 64 else 1, kv_heads=1, dims=dims)
    mask = ts.Mask.band(260, 260, 0, device=q.device)
    d_out = torch.randn_like(q[..., : v.shape[-1]])
    by_flag = oracle.run(backend, q, k, v, d_out=d_out, causal=True)
    by_mask = oracle.run(backend, q, k, v, mask, d_out=d_out)
    torch.testing.assert_close(by_mask, by_flag, rtol=2**-7, atol=1e-3)


def test_a_loss_on_one_document_leaves_the_other_alone(backend):
    q, k, v = inputs(backend, q_len=300)
    mask = ts.Mask.documents(torch.arange(300, device=q.device) // 170)
    for loss, other in [(slice(170), slice(170, 300)), (slice(170, 300), slice(170))]:
        d_out = torch.zeros_like(q)
        d_out[:, loss] = 1
        results = oracle.run(backend, q, k, v, mask, d_out=d_out)
        for name in ("d_q", "d_k", "d_v"):
            assert results[name][:, loss].any()
            assert not results[name][:, other].any()


def test_large_fp16_inputs(backend):
    q, k, v = (3 * x for x in inputs(backend, q_len=1024, heads=1, dims=128, dtype=FP16))
    check(backend, q, k, v, causal=True)


def test_offsets_past_32_bits(backend):
    # Only the pages that hold rows are ever touched.
    room = torch.empty(128 * 2**24 + 3 * 64, dtype=BF16, device=device_of(backend))
    fused = room.as_strided((3, 1, 129, 1, 64), (64, 0, 2**24, 64, 1))
    check(backend, *fused.copy_(torch.randn(fused.shape)), causal=True)


def test_results_past_2_to_the_31_elements(gpu_backend):
    """The last batch entry lies past 2^31 in q, out and their gradients."""
    q, k, v = inputs(gpu_backend, 1, 128, 16, heads=8, kv_heads=1, dims=128)
    d_out, copies = torch.randn_like(q), 2**31 // q.numel() + 1
    alone = oracle.run(gpu_backend, q, k, v, d_out=d_out)
    *tensors, d_out = (x.expand(copies, -1, -1, -1) for x in (q, k, v, d_out))
    together = oracle.run(gpu_backend, *tensors, d_out=d_out)
    torch.testing.assert_close(
        {n: x[-1:] for n, x in together.items()}, alone, rtol=2**-7, atol=1e-3
    )
    del together
    torch.cuda.empty_cache()


def test_a_batch_of_70000(fast_backend):
    mask, rule = mask_cases.documents(70_000, 3, device_of(fast_backend), mean=3)
    check(fast_backend, *inputs(fast_backend, 70_000, 3, heads=1, dims=8), mask, rule)


def test_the_longest_length(gpu_backend):
    length, tail = 2**24, slice(-512, None)
    q, k, v, d_out = torch.randn(4, 1, length, 1, 8, dtype=BF16, device="cuda")
    ids = torch.arange(length, device="cuda") // 256
    results = oracle.run(gpu_backend, q, k, v, ts.Mask.documents(ids), d_out=d_out)
    results = {n: x[..., tail] if n == "lse" else x[:, tail] for n, x in results.items()}
    q, k, v, d_out = (x[:, tail] for x in (q, k, v, d_out))
    visible = oracle.visibility(q, k, lambda i, j: i // 256 == j // 256, causal=True)
    oracle.assert_accurate(results, q, k, v, visible, d_out)
    torch.cuda.empty_cache()


def test_a_prompt_in_a_preallocated_cache(backend):
    q, k, v = inputs(backend, 1, 4, 16, heads=8)
    results = check(backend, q, k, v, ts.Mask.band(4, 16, 0, device=q.device), lambda i, j: j <= i)
    assert torch.equal(results["out"][:, 0], v[:, 0])


@pytest.mark.parametrize("never", [2**63 - 1, 2**32, 2**31 - 1])
def test_huge_indices_never_hide(backend, never):
    indices = torch.full((1, 1, 150, 1), never, device=device_of(backend))
    mask = ts.Mask.from_row_indices(indices, True)
    check(backend, *inputs(backend), mask, lambda i, j: j <= i)
