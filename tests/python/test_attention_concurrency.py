"""The same bits under any load; streams, threads, graphs, and the lifetime of masks."""

import contextlib
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mask_cases
import oracle
import tilesieve as ts
from oracle import assert_same_bits, device_of, inputs

gpu = pytest.mark.gpu


def both_passes(q, k, v, mask, backend="auto", **options):
    def function(q, k, v, sinks):
        return ts.attention(q, k, v, mask, sinks=sinks, return_lse=True, backend=backend, **options)

    return oracle.differentiate(function, q, k, v, q.new_ones(q.shape[2]), d_out=q)


def document_ids(length, each, device="cuda"):
    return torch.arange(length, device=device)[None] // each


def stall(milliseconds):
    """Keeps the current stream busy."""
    torch.cuda._sleep(int(milliseconds * 2e6))


@pytest.mark.parametrize(
    ("name", "dims", "repeats"),
    [("documents", 128, 1000), ("eviction", 64, 100), ("blockwise", 256, 100)],
)
def test_one_result_beside_a_busy_stream(gpu_backend, name, dims, repeats):
    mask, _ = mask_cases.MASKS[name](2, 1500, "cuda")
    tensors = inputs(gpu_backend, 2, 1500, heads=8, kv_heads=2, dims=dims)
    first = both_passes(*tensors, mask, gpu_backend)
    busy, matrix = torch.cuda.Stream(), torch.randn(2048, 2048, device="cuda", dtype=torch.half)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    expected = torch.cat([x.flatten() for x in first.values()])
    for repeat in range(repeats):
        with torch.cuda.stream(busy):
            for _ in range(repeat % 3):
                matrix @ matrix
        results = both_passes(*tensors, mask, gpu_backend).values()
        differences += (torch.cat([x.flatten() for x in results]) != expected).any()
    torch.cuda.synchronize()
    assert differences == 0


@pytest.mark.parametrize("backend", ["sim", pytest.param("sm90", marks=gpu)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dims", [128, 256])
def test_one_result_on_any_number_of_multiprocessors(backend, masked, dims, monkeypatch):
    length, counts = (2000, [1, 2, 7, 100]) if device_of(backend) == "cuda" else (260, [1])
    mask = mask_cases.blockwise(1, length, device_of(backend))[0] if masked else None
    tensors = inputs(backend, 1, length, heads=2, kv_heads=1, dims=dims)
    first = both_passes(*tensors, mask, backend, causal=True)
    for count in counts:
        monkeypatch.setenv("TILESIEVE_SMS", str(count))
        assert_same_bits(first, both_passes(*tensors, mask, backend, causal=True))


@pytest.mark.parametrize("backend", ["sim", pytest.param("sm90", marks=gpu)])
def test_few_queries_on_fewer_multiprocessors_than_items(backend, monkeypatch):
    tensors = inputs(backend, 3, 1, 600, heads=8, kv_heads=2)
    first = ts.attention(*tensors, backend=backend)
    monkeypatch.setenv("TILESIEVE_SMS", "4")
    assert torch.equal(first, ts.attention(*tensors, backend=backend))


@gpu
@pytest.mark.parametrize("kv_len", [100, 4000], ids=["whole", "split"])
def test_a_decoding_call_waits_for_the_one_that_makes_its_queries(kv_len):
    """On Hopper it starts before that one has ended."""
    q, k, v = inputs("sm90", 2, 1, kv_len, heads=8, kv_heads=2, dims=128)
    v *= 30

    def chain(between):
        results = [q]
        for _ in range(50):
            results.append(ts.attention(results[-1], k, v))
            between()
        stacked = torch.stack(results)
        for result in results[1:]:
            result.fill_(torch.nan)  # the next chain gets this memory
        return stacked

    expected = chain(torch.cuda.synchronize)
    stall(20)
    assert torch.equal(chain(lambda: None), expected)


def test_one_result_on_any_number_of_cpu_threads():
    mask, _ = mask_cases.documents(2, 300, "cpu")
    tensors = inputs("cpu", 2, 300, heads=4, kv_heads=2)
    first, threads = both_passes(*tensors, mask), torch.get_num_threads()
    try:
        for repeat in range(100):
            torch.set_num_threads(1 + repeat % 5)  # the process has one OpenMP runtime
            assert_same_bits(first, both_passes(*tensors, mask))
    finally:
        torch.set_num_threads(threads)


def test_threads_share_a_new_mask(backend):
    ids = document_ids(200, 70, device_of(backend))
    tensors = inputs(backend, 1, 200, heads=1)
    windows = [(20 * n, 0) for n in range(1, 4)]
    expected = [both_passes(*tensors, ts.Mask.documents(ids), backend, window=w) for w in windows]
    mask = ts.Mask.documents(ids)

    def work(number):
        own = torch.cuda.stream(torch.cuda.Stream()) if ids.is_cuda else contextlib.nullcontext()
        with own:
            results = both_passes(*tensors, mask, backend, window=windows[number % 3])
            assert_same_bits(expected[number % 3], results)

    if ids.is_cuda:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_new_mask_on_each_call_takes_no_more_memory(fast_backend):
    """Keeping every mask would take 400 MB."""
    q, k, v = inputs(fast_backend, 1, 1, 2**18, heads=1, dims=8)
    positions = torch.arange(2**18, device=q.device)

    def call(number):
        ts.attention(q, k, v, ts.Mask.padding(positions < 100 + number))

    # Other processes may share the GPU, so its free memory says nothing of this one.
    used = ts._native.library().gpu_bytes_held if q.is_cuda else resident_bytes
    for number in range(10):
        call(number)
    before = used()
    for number in range(100):
        call(number)
    assert used() - before < 64 << 20


@gpu
def test_building_and_using_a_mask_never_waits():
    q, k, v = inputs("sm90", 1, 500)
    ids = document_ids(500, 70)

    def step():
        mask = ts.Mask.documents(ids) & ts.Mask.band(500, 500, 0, (50, 0), "cuda")
        both_passes(q, k, v, mask.copy_(mask & mask))

    step()  # loads the kernels
    stall(300)
    stalled = torch.cuda.current_stream().record_event()
    step()
    assert not stalled.query()


@gpu
def test_a_mask_is_ordered_across_streams():
    tensors = inputs("sm90", 1, 600)
    old_ids, new_ids = document_ids(600, 70), document_ids(600, 250)
    old, new = (both_passes(*tensors, ts.Mask.documents(ids)) for ids in (old_ids, new_ids))
    replacement = ts.Mask.documents(new_ids)
    builder, planner, reader, writer = (torch.cuda.Stream() for _ in range(4))
    torch.cuda.synchronize()

    with torch.cuda.stream(builder):
        stall(20)
        mask = ts.Mask.documents(old_ids)
    with torch.cuda.stream(planner):
        first = both_passes(*tensors, mask)
    with torch.cuda.stream(reader):
        second = both_passes(*tensors, mask)
        stall(20)
        third = both_passes(*tensors, mask)
    with torch.cuda.stream(writer):
        mask.copy_(replacement)
    last = both_passes(*tensors, mask)
    torch.cuda.synchronize()
    for results in (first, second, third):
        assert_same_bits(old, results)
    assert_same_bits(new, last)


def churn(length):
    """Reuses any mask memory that is free."""
    gc.collect(0)
    return [ts.Mask.band(length, length, -length, device="cuda") for _ in range(8)]


@gpu
def test_a_mask_dropped_while_a_stream_needs_it():
    tensors, ids = inputs("sm90", 1, 600), document_ids(600, 70)
    mask, side = ts.Mask.documents(ids), torch.cuda.Stream()
    expected = ts.attention(*tensors, mask)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall(30)
        out = ts.attention(*tensors, mask)
    del mask
    churn(600)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@contextlib.contextmanager
def capturing():
    """torch.cuda.graph, without its slow emptying of caches."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()


@gpu
@pytest.mark.parametrize("how", ["copy_", "copy_ after eager use", "built inside", "copy_ inside"])
def test_a_replay_sees_new_inputs_and_a_new_mask(how):
    tensors, ids = inputs("sm90", 1, 600, heads=4, kv_heads=2), document_ids(600, 70)
    mask = ts.Mask.documents(ids)
    if how != "copy_":
        both_passes(*tensors, mask)
    with capturing() as graph:
        if how == "built inside":
            mask = ts.Mask.documents(ids)
        elif how == "copy_ inside":
            mask.copy_(ts.Mask.documents(ids))
        results = both_passes(*tensors, mask)

    for each in (250, 33):
        for x in tensors:
            x.normal_()
        ids.copy_(document_ids(600, each))
        if "inside" not in how:
            mask.copy_(ts.Mask.documents(ids))
        graph.replay()
        expected = both_passes(*tensors, ts.Mask.documents(ids))
        assert_same_bits(expected, results)
        assert_same_bits(expected, both_passes(*tensors, mask))


@gpu
def test_a_plan_that_was_only_captured_is_not_used():
    tensors, ids = inputs("sm90", 1, 600), document_ids(600, 70)
    mask, expected = ts.Mask.documents(ids), ts.attention(*tensors, ts.Mask.documents(ids))
    with capturing():
        ts.attention(*tensors, mask)
    with capturing() as second:
        out = ts.attention(*tensors, mask)
    second.replay()
    assert torch.equal(out, expected)
    assert torch.equal(ts.attention(*tensors, mask), expected)


@gpu
def test_a_graph_keeps_its_mask_alive():
    tensors, mask = inputs("sm90", 1, 600), ts.Mask.documents(document_ids(600, 70))
    expected = ts.attention(*tensors, mask)
    with capturing() as graph:
        out = ts.attention(*tensors, mask)
        del mask
    others = churn(600)
    graph.replay()
    assert torch.equal(out, expected)
    assert not any(other.to_dense().any() for other in others)


@gpu
def test_varlen_in_a_graph():
    q, k, v = (x[0] for x in inputs("sm90", 1, 600))
    offsets = torch.tensor([0, 100, 600], device="cuda")
    with capturing() as graph:
        out = ts.attention_varlen(q, k, v, offsets, causal=True)
    offsets[1] = 333
    graph.replay()
    assert torch.equal(out, ts.attention_varlen(q, k, v, offsets, causal=True))
