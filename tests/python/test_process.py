"""Living in a PyTorch process: its allocator, its errors and its forks."""

import multiprocessing

import pytest
import torch

import tilesieve as ts

gpu = pytest.mark.gpu
MIB = 1 << 20
KEYS = 4 * MIB  # a mask takes 16 bytes for each


def threaded_work():
    dense = torch.rand(1100, 1100, generator=torch.Generator().manual_seed(0)) < 0.5
    mask, q = ts.Mask.from_dense(dense), torch.ones(1, 1100, 2, 8)
    assert torch.equal(mask.to_dense()[0, 0], dense)
    assert torch.allclose(ts.attention(q, q, q, mask), q)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_threaded_calls():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)  # the process has one OpenMP runtime
    child = multiprocessing.get_context("fork").Process(target=threaded_work)
    try:
        threaded_work()
        child.start()
        child.join(120)
        status = child.exitcode
        child.kill()
        threaded_work()
    finally:
        torch.set_num_threads(threads)
    assert status == 0


def positions():
    return torch.zeros(1, dtype=torch.int8, device="cuda").expand(KEYS)


@gpu
@pytest.mark.parametrize(
    "build",
    [
        lambda: ts.Mask.padding(positions()),
        lambda: ts.Mask.band(1, KEYS, 0, device="cuda"),
        lambda: ts.Mask.band(1, KEYS, 0).to("cuda"),
    ],
    ids=["from a tensor", "from numbers", "moved"],
)
def test_pytorch_counts_a_masks_memory_and_gets_it_back(build):
    q = torch.zeros(1, 1, 1, 8, device="cuda", dtype=torch.half)
    k = q.new_zeros(1, KEYS, 1, 8)
    torch.cuda.synchronize()
    build()  # frees what earlier tests left to other streams
    before = torch.cuda.memory_allocated()
    mask = build()
    assert torch.cuda.memory_allocated() - before >= 64 * MIB
    ts.attention(q, k, k, mask)
    del mask
    assert torch.cuda.memory_allocated() <= before


@gpu
def test_a_mask_takes_pytorchs_free_cache():
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    keep, reserved = positions(), torch.cuda.memory_reserved()
    before = torch.cuda.memory_allocated()
    mask = ts.Mask.padding(keep)
    assert torch.cuda.memory_allocated() > before
    assert (mask.kv_len, torch.cuda.memory_reserved()) == (KEYS, reserved)


@gpu
def test_running_out_of_memory_is_pytorchs_error():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        ts.Mask.padding(positions().expand(8192, KEYS))
    q = torch.zeros(1, 1, 1, 8, device="cuda", dtype=torch.half)
    repeated = q.expand(8192, KEYS, 1, 8)  # the call needs a copy
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        ts.attention(q.expand(8192, 1, 1, 8), repeated, repeated)
    assert not ts.attention(q, q, q, ts.Mask.padding(positions()[:1])).any()
