"""The grouped products of a mixture's experts."""

import json

import pytest
import torch

import tilesieve as ts
from fp8_support import amid_nans, assert_near, bits, operand, product
from oracle import device_of
from tilesieve.fp8._calls import Call

# Empty experts at both ends and between, one of several tiles, and edges inside a warp's rows.
COUNTS = [0, 5, 140, 0, 0, 16, 1, 0]


def offsets_of(counts, backend):
    return torch.tensor(counts).cumsum(0).to(device_of(backend), torch.int32)


def weights(experts, n, k, scaling, backend):
    b, scale = operand((experts, n, k), "row" if scaling == "tensor" else scaling, backend)
    return b, scale[:, 0, 0] if scaling == "tensor" else scale


def operands(counts, n, k, backend, scaling="row", unowned=3):
    of_a = "group" if scaling == "block" else scaling
    a, scale_a = operand((sum(counts) + unowned, k), of_a, backend)
    b, scale_b = weights(len(counts), n, k, scaling, backend)
    return a, b, scale_a, scale_b, offsets_of(counts, backend)


def expected(a, b, scale_a, scale_b, offsets, bias=None, activation=None):
    y, start = torch.zeros(len(a), b.shape[1], dtype=torch.float64), 0
    for e, end in enumerate(offsets.tolist()):
        of_rows = scale_a[start:end] if scale_a.dim() else scale_a
        own_bias = None if bias is None else bias[e]
        y[start:end] = product(a[start:end], b[e], of_rows, scale_b[e], own_bias, activation)
        start = end
    return y


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_each_row_meets_its_experts_weights_scales_and_bias(backend, scaling):
    arguments = operands(COUNTS, 136, 272, backend, scaling)
    options = {"bias": amid_nans(torch.randn(8, 136).bfloat16(), backend), "activation": "gelu"}
    y = ts.fp8.grouped_matmul(*arguments, **options, out_dtype="fp32", backend=backend)
    assert_near(y, expected(*arguments, **options))
    assert not y[-3:].any()


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_gated_from_the_halves_of_one_tensor(backend, scaling):
    a, both, scale_a, scales, offsets = operands([3, 0, 20], 256, 144, backend, scaling)
    (gate, up), (scale_gate, scale_up) = both.chunk(2, 1), scales.chunk(2, 1)
    bias_gate, bias_up = amid_nans(torch.randn(3, 256), backend).chunk(2, 1)
    y = ts.fp8.grouped_gated_matmul(
        *(a, gate, up, scale_a, scale_gate, scale_up, offsets),
        bias_gate=bias_gate,
        bias_up=bias_up,
        backend=backend,
    )
    gated = expected(a, gate, scale_a, scale_gate, offsets, bias_gate, "silu")
    assert_near(y, gated * expected(a, up, scale_a, scale_up, offsets, bias_up), 4e-3)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_every_variant_has_the_dense_products_bits(backend, scaling):
    """And no NaN in one expert's rows reaches its neighbour, though their tiles overlap."""
    simulated = backend == "sim"
    counts, n, k = ([19, 0, 2], 72, 144) if simulated else ([*COUNTS, 2500, 300], 520, 400)
    a, b, scale_a, scale_b, offsets = operands(counts, n, k, backend, scaling)
    a.view(torch.uint8)[19] = 255
    options = {"batch_invariant": True, "backend": backend}
    ends = offsets.tolist()
    dense = [
        ts.fp8.matmul(a[start:end], b[e], scale_a[start:end], scale_b[e], **options)
        for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
    wanted = torch.cat([*dense, dense[0].new_zeros(3, n)])
    call = Call(a, b, None, scale_a, scale_b, offsets=offsets, **options)
    names = call.explain(wanted).candidates
    if simulated:
        names = {name.partition("_")[0]: name for name in reversed(names)}.values()
    for name in names:
        assert bits(call.run_into(amid_nans(wanted + 1, backend), name)) == bits(wanted), name


@pytest.mark.parametrize(
    ("counts", "k", "unowned"),
    [([0, 0], 32, 5), ([0, 0], 32, 0), ([7], 32, 0), ([2, 3], 0, 1), ([2, 3], 37, 1)],
    ids=["no expert in use", "no rows", "one expert", "K of 0", "unaligned"],
)
def test_edge_sizes(backend, counts, k, unowned):
    arguments = operands(counts, 13, k, backend, unowned=unowned)
    y = ts.fp8.grouped_matmul(*arguments, out_dtype="fp32", backend=backend)
    assert_near(y, expected(*arguments))


def test_more_experts_than_a_block_has_threads(backend):
    counts = [e % 97 == 0 for e in range(300)]
    a, b, scale_a, scale_b, offsets = operands(counts, 8, 16, backend)
    strided = offsets.repeat_interleave(2)[::2]
    y = ts.fp8.grouped_matmul(a, b, scale_a, scale_b[..., 0], strided, backend=backend)
    assert_near(y, expected(a, b, scale_a, scale_b, offsets), 4e-3)


def test_as_many_experts_as_channels_is_not_ambiguous():
    arguments = operands([1, 2, 3, 4], 4, 16, "cpu", "tensor")
    assert_near(ts.fp8.grouped_matmul(*arguments, out_dtype="fp32"), expected(*arguments))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"offsets": torch.tensor([3, 2]).int()}, ValueError, r"offsets\[1\] is 2; .* from 3"),
        ({"offsets": torch.tensor([2, 9]).int()}, ValueError, "to 8, the rows of a"),
        ({"offsets": torch.tensor([0, 2, 5]).int()}, ValueError, "with no leading 0"),
        ({"offsets": torch.tensor([2, 5])}, TypeError, "offsets must be int32"),
        ({"scale_b": torch.ones(4, 1)}, ValueError, "the 2 experts as its first axis"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[2, 4\]"),
        ({"b": torch.ones(4, 16).to(torch.float8_e4m3fn)}, ValueError, r"must be \[E, N, 16\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    names = ("a", "b", "scale_a", "scale_b", "offsets")
    arguments = dict(zip(names, operands([2, 3], 4, 16, "cpu"), strict=True))
    with pytest.raises(error, match=message):
        ts.fp8.grouped_matmul(**arguments | change)


@pytest.mark.parametrize("ends", [[3, 2], [-1, 4], [2, 2**31 - 1]], ids=str)
def test_bad_offsets_on_a_gpu_give_nan_and_raise_at_the_next_call(gpu_backend, ends):
    *arguments, offsets = operands([2, 3], 40, 64, gpu_backend)
    assert (
        ts.fp8.grouped_matmul(*arguments, offsets.new_tensor(ends), backend=gpu_backend)
        .isnan()
        .all()
    )
    with pytest.raises(ValueError, match=r"offsets\[\d\] is .* in an earlier call"):
        ts.fp8.grouped_matmul(*arguments, offsets, backend=gpu_backend)
    y = ts.fp8.grouped_matmul(*arguments, offsets, backend=gpu_backend)
    assert_near(y, expected(*arguments, offsets), 4e-3)


@pytest.mark.parametrize("m", [24, 3000])
def test_one_graph_serves_any_routing(gpu_backend, m):
    arguments = operands([m, 0, 0, 0, 0, 0], 264, 512, gpu_backend, unowned=0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = [ts.fp8.grouped_matmul(*arguments, backend=gpu_backend) for _ in range(3)][-1]
    for _ in range(5):
        arguments[-1].copy_(torch.randint(m + 1, (6,)).sort().values)
        graph.replay()
        assert_near(y, expected(*arguments), 4e-3)


def test_tuning_files_it_apart_from_a_batched_product(fast_backend, cache):
    arguments = operands([9, 0, 20], 64, 256, fast_backend)
    with ts.fp8.tuning():
        y = ts.fp8.grouped_matmul(*arguments, backend=fast_backend)
    assert_near(y, expected(*arguments), 4e-3)
    (entry,) = json.loads(cache.read_text())["entries"]
    assert (entry["epilogue"], entry["batch"], entry["m"]) == ("grouped none", 3, 32)
    assert ts.fp8.tune(32, 64, 256, experts=3, backend=fast_backend).was_cached
    assert not ts.fp8.tune(32, 64, 256, batch=3, backend=fast_backend).was_cached


def test_torch_compile_keeps_one_graph(fast_backend):
    arguments = operands([4, 0, 9], 24, 64, fast_backend)
    compiled = torch.compile(ts.fp8.grouped_matmul, fullgraph=True, backend="aot_eager")
    assert bits(compiled(*arguments)) == bits(ts.fp8.grouped_matmul(*arguments))
