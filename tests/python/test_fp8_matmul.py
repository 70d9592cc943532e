import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilesieve as ts
from fp8_support import (
    ACTIVATIONS,
    E4M3,
    E5M2,
    amid_nans,
    assert_near,
    bits,
    operand,
    product,
)
from oracle import device_of
from tilesieve._arrays import Array
from tilesieve.fp8._calls import Call

PAIRINGS = [(a, b) for a in ("tensor", "row") for b in ("tensor", "row", "block")]
PAIRINGS.append(("group", "block"))
SUMMATIONS = {"fast": ("row", "row"), "precise": ("row", "row"), "scaled": ("group", "block")}

on_sm90 = pytest.mark.parametrize(
    "backend", ["sim", pytest.param("sm90", marks=pytest.mark.gpu)], indirect=True
)


def operands(m, n, k, backend, scalings=("row", "row"), dtypes=(E4M3, E4M3)):
    a, scale_a = operand((m, k), scalings[0], backend, dtypes[0])
    b, scale_b = operand((n, k), scalings[1], backend, dtypes[1])
    return a, b, scale_a, scale_b


def check(arguments, backend, tolerance=1e-3, bias=None, activation=None, **options):
    options.setdefault("out_dtype", "fp32")
    y = ts.fp8.matmul(*arguments, bias=bias, activation=activation, backend=backend, **options)
    assert y.is_contiguous()
    assert_near(y, product(*arguments, bias, activation), tolerance)
    return y


@pytest.mark.parametrize("scalings", PAIRINGS, ids="-".join)
@pytest.mark.parametrize("m", [5, 129])
def test_every_pairing_of_scales(backend, scalings, m):
    check(operands(m, 136, 272, backend, scalings), backend)


@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
@pytest.mark.parametrize("summation", SUMMATIONS)
@pytest.mark.parametrize("m", [9, 256])
def test_e5m2(backend, dtypes, summation, m):
    arguments = operands(m, 256, 144, backend, SUMMATIONS[summation], dtypes)
    check(arguments, backend, accumulate="fast" if summation == "fast" else "precise")


@pytest.mark.parametrize("n", [576, 2112])
@pytest.mark.parametrize("k", [64, 1152])
def test_block_scales_with_partial_blocks(backend, n, k):
    check(operands(3, n, k, backend, ("group", "block")), backend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bias_and_activation(backend, activation, bias_dtype):
    bias = amid_nans(torch.randn(72).to(bias_dtype), backend)
    check(operands(20, 72, 64, backend), backend, bias=bias, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(backend, activation):
    far = torch.tensor([-3e38, -1e10, -100, 100, 1e10, 1e38, float("nan")])
    x = torch.cat([torch.linspace(-12, 12, 249), far])
    zeros = torch.zeros(len(x), 16, dtype=E4M3, device=device_of(backend))
    y = ts.fp8.matmul(
        zeros[:1],
        zeros,
        1.0,
        1.0,
        bias=x.to(zeros.device),
        activation=activation,
        out_dtype="fp32",
        backend=backend,
    )
    expected = ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(y[0].cpu().double(), expected, rtol=2e-6, atol=3e-7, equal_nan=True)


@pytest.mark.parametrize("out_dtype", ["bf16", "fp16", torch.bfloat16, "float16"], ids=str)
@pytest.mark.parametrize(("m", "n"), [(7, 64), (130, 200), (130, 131)])
def test_16_bit_output_is_the_rounded_fp32_output(backend, out_dtype, m, n):
    arguments = operands(m, n, 48, backend)
    y = ts.fp8.matmul(*arguments, out_dtype=out_dtype, backend=backend)
    assert y.dtype == (torch.bfloat16 if "bf" in str(out_dtype) else torch.float16)
    assert bits(y) == bits(check(arguments, backend).to(y.dtype))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("m", [7, 130])
def test_fp8_output_is_scaled_and_saturates(backend, dtype, m):
    largest = torch.finfo(dtype).max
    a, b, scale_a, scale_b = operands(m, 132, 48, backend)
    arguments = a, b, scale_a * largest / 3, scale_b
    exact = check(arguments, backend).cpu() / 0.5
    assert (exact.abs() > largest).any()
    for out_scale in (0.5, amid_nans(torch.tensor(0.5), backend)):
        y = ts.fp8.matmul(*arguments, out_dtype=dtype, out_scale=out_scale, backend=backend)
        assert bits(y) == bits(exact.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("activation", ["silu", "gelu", None])
@pytest.mark.parametrize("scalings", [("row", "tensor"), ("group", "block")], ids="-".join)
@pytest.mark.parametrize("m", [3, 140])
def test_gated(backend, activation, scalings, m):
    a, gate, scale_a, scale_gate = operands(m, 200, 160, backend, scalings)
    up, scale_up = operand((200, 160), scalings[1], backend)
    bias_gate, bias_up = (amid_nans(torch.randn(200), backend) for _ in range(2))
    y = ts.fp8.gated_matmul(
        *(a, gate, up, scale_a, scale_gate, scale_up),
        bias_gate=bias_gate,
        bias_up=bias_up,
        activation=activation,
        out_dtype="fp32",
        backend=backend,
    )
    expected = product(a, gate, scale_a, scale_gate, bias_gate, activation)
    assert_near(y, expected * product(a, up, scale_a, scale_up, bias_up))


@pytest.mark.parametrize("summation", SUMMATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_every_variant_and_the_same_bits_without_split_k(backend, summation, gated):
    """The simulator runs each kernel on one schedule, and each schedule on one kernel."""
    m, n, k = (517, 1112, 2448) if backend in ("sm90", "sm80") else (37, 136, 272)
    a, b, scale_a, scale_b = operands(m, n, k, backend, SUMMATIONS[summation])
    call = Call(a, b, None, scale_a, scale_b, fast=summation == "fast", backend=backend)
    expected = product(a, b, scale_a, scale_b)
    if gated:
        up, scale_up = operand((n, k), SUMMATIONS[summation][1], backend)
        call = call._replace(up=up, scale_up=scale_up, activation="silu")
        expected = ACTIVATIONS["silu"](expected) * product(a, up, scale_a, scale_up)
    poisoned = amid_nans(torch.full((m, n), torch.nan, dtype=torch.float16), backend)
    invariant = call._replace(batch_invariant=True).explain(poisoned).candidates
    seen, results = set(), set()
    for variant in call.explain(poisoned).candidates:
        parts = set(re.split(r"(?<=stages\d)\d?_", variant))
        if backend == "sim" and parts <= seen:
            continue
        seen |= parts
        y = call.run_into(poisoned.fill_(torch.nan), variant)
        assert_near(y, expected, 5e-3 if summation == "fast" else 1e-3)
        if variant in invariant:
            results.add(bits(y))
    assert len(results) == 1


@on_sm90
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("m", "n"), [(70, 40), (130, 200), (200, 264)])
def test_boxes_that_end_short_or_lie_past_the_end(backend, m, n, gated):
    """On the simulator, the rows that no box brings hold NaN."""
    a, b, scale_a, scale_b = operands(m, n, 144, backend)
    call = Call(a, b, None, scale_a, scale_b, backend=backend)
    expected = product(a, b, scale_a, scale_b)
    if gated:
        up, scale_up = operand((n, 144), "row", backend)
        call = call._replace(up=up, scale_up=scale_up)
        expected *= product(a, up, scale_a, scale_up)
    schedules = ("cluster2x1_band8", "cluster1x2_band16", "cluster2x2_band8", "split2")
    variants = [f"wide128x128_stages6_{schedule}" for schedule in schedules]
    out = amid_nans(torch.empty(m, n, dtype=torch.float16), backend)
    for variant in (*variants, "narrow64x128_stages8_split2_prefetch"):
        assert_near(call.run_into(out.fill_(torch.nan), variant), expected)


@on_sm90
@pytest.mark.parametrize(
    "variant",
    [
        "wide128x64_stages8_split2",
        "wide128x144_stages5_cluster1x1_band16",
        "narrow16x64_stages10_split3_prefetch",
    ],
)
def test_group_scales_give_the_same_bits_in_any_layout(backend, variant):
    """Aligned rows of fp32 are read four steps at a time. 20 steps go round the scales' ring."""
    a, b, scale_a, scale_b = operands(67, 64, 20 * 128, backend, SUMMATIONS["scaled"])
    scale_a.copy_(scale_a.bfloat16())
    padded = torch.nn.functional.pad(scale_a, (1, 3), value=torch.nan)
    results = set()
    for scale in (scale_a, scale_a.bfloat16(), scale_a.T.contiguous().T, padded[:, 1:-3]):
        call = Call(a, b, None, scale, scale_b, backend=backend)
        y = call.run_into(call.empty_output("float32"), variant)
        assert_near(y, product(a, b, scale_a, scale_b))
        results.add(bits(y))
    assert len(results) == 1


@pytest.mark.parametrize("summation", SUMMATIONS)
def test_batch_invariant_rows_do_not_depend_on_m(backend, summation):
    a, b, scale_a, scale_b = operands(130, 64, 1024, backend, SUMMATIONS[summation])
    accumulate = "fast" if summation == "fast" else "precise"
    options = {"accumulate": accumulate, "out_dtype": "fp32", "backend": backend}
    rows = [
        ts.fp8.matmul(a[:m], b, scale_a[:m], scale_b, batch_invariant=True, **options)[0]
        for m in (1, 20, 130)
    ]
    assert len(set(map(bits, rows))) == 1


VIEWS = {
    "corner": lambda x: x[:64, :96],
    "ragged corner": lambda x: x[:64, :91],
    "off by one": lambda x: x[1:65, 1:97],
    "transposed": lambda x: x.T[:64, :96],
    "every other": lambda x: x[:128:2, :192:2],
    "one row repeated": lambda x: x[:1, :96].expand(64, 96),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(backend, view):
    a, b, scale_a, scale_b = operands(208, 208, 208, backend)
    check((VIEWS[view](a), VIEWS[view](b), scale_a[:128:2], scale_b[:64]), backend)


def test_a_row_that_ends_inside_a_chunk_ignores_the_rest_of_it(backend):
    a, b, scale_a, scale_b = operands(5, 24, 144, backend)
    for matrix in (a, b):
        matrix.view(torch.uint8)[:, 133:] = 0xFF
    check((a[:, :133], b[:, :133], scale_a, scale_b), backend)


def test_512_by_512_views_of_larger_matrices(fast_backend):
    a, b, scale_a, scale_b = operands(1024, 1024, 1024, fast_backend, ("tensor", "tensor"))
    check((a[:512, :512], b[512:, 512:], scale_a, scale_b), fast_backend)


@pytest.mark.parametrize("scalings", [("row", "row"), ("group", "block")], ids="-".join)
@pytest.mark.parametrize(
    "layout", ["shared b", "batched b", "one row each", "axes that do not fold"]
)
def test_batches(fast_backend, scalings, layout):
    rows = 1 if layout == "one row each" else 5
    a, scale_a = operand((2, 3, rows, 144), scalings[0], fast_backend)
    b, scale_b = operand((2, 3, 40, 144), scalings[1], fast_backend)
    if layout in ("shared b", "one row each"):
        b, scale_b = b[0, 0], scale_b[0, 0]
    if layout == "axes that do not fold":
        a, b, scale_a, scale_b = (x.transpose(0, 1) for x in (a, b, scale_a, scale_b))
    check((a, b, scale_a, scale_b), fast_backend)


def test_the_spellings_of_a_scale_mean_the_same(backend):
    a, scale_a = operand((2, 6, 32), "row", backend)
    b, _ = operand((8, 32), "tensor", backend)
    scale_a = scale_a.bfloat16().float()
    half = torch.tensor(0.5, device=a.device)
    expected = bits(check((a, b, scale_a, half), backend))
    for spelling in (scale_a[..., 0], scale_a.flatten(), scale_a.view(12, 1), scale_a.bfloat16()):
        for other in (0.5, np.float32(0.5), half.view(1, 1), half.half(), half.expand(8)):
            y = ts.fp8.matmul(a, b, spelling, other, out_dtype="fp32", backend=backend)
            assert bits(y) == expected


@pytest.mark.parametrize("sizes", [(0, 8, 16), (4, 0, 16), (4, 8, 0)], ids=str)
@pytest.mark.parametrize("scalings", [("row", "tensor"), ("group", "block")], ids="-".join)
def test_empty_sizes(backend, sizes, scalings):
    bias = amid_nans(torch.randn(sizes[1]), backend)
    check(operands(*sizes, backend, scalings), backend, bias=bias, activation="relu")


@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(1, 140), st.integers(1, 270), st.integers(1, 300)),
    scalings=st.sampled_from(PAIRINGS),
)
def test_any_sizes(backend, sizes, scalings):
    torch.manual_seed(0)
    check(operands(*sizes, backend, scalings), backend, 2e-3)


def test_nan_stays_in_its_row_and_column(backend):
    a, b, scale_a, scale_b = operands(20, 24, 40, backend)
    a.view(torch.uint8)[3, 39] = b.view(torch.uint8)[5, 0] = 0x7F
    y = ts.fp8.matmul(a, b, scale_a, scale_b, activation="relu", backend=backend)
    assert torch.equal(y.isnan().cpu(), product(a, b, scale_a, scale_b).isnan())


def test_arrays_without_pytorch():
    x = np.random.default_rng(0).standard_normal((6, 48), np.float32)
    xq, scale = ts.fp8.quantize(Array.from_numpy(x))
    y = ts.fp8.matmul(xq, xq, scale, scale, out_dtype=np.float32)
    assert_near(torch.from_numpy(y.numpy()), torch.from_numpy(x @ x.T).double(), 0.05)


def test_threads(fast_backend):
    cases = [operands(m, 128, 256, fast_backend) for m in range(1, 200, 13)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda arguments: check(arguments, fast_backend), cases))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale_a": torch.ones(3)}, ValueError, r"scale_a has shape \[3\].*\[4, 1\].*\[4, 2\]"),
        ({"scale_b": torch.ones(1, 300)}, ValueError, r"one value.*\[300, 1\].*\[3, 2\] \(block"),
        ({"scale_a": torch.ones(4, 2)}, ValueError, "go with block scales only"),
        ({"scale_b": torch.ones(300, 2)}, ValueError, "scale_b has shape"),
        ({"scale_a": torch.ones(1).double()}, TypeError, "scale_a must be float32"),
        ({"scale_a": None}, TypeError, "scale_a must be a number or an array"),
        ({"scale_a": float("nan")}, ValueError, "scale_a must be finite"),
        ({"a": torch.ones(4, 256)}, TypeError, "a must be float8"),
        ({"a": torch.ones(256).to(E4M3)}, ValueError, "a must have at least 2 axes"),
        ({"b": torch.ones(256, 300).to(E4M3)}, ValueError, r"b must be \[N, 256\]"),
        ({"b": torch.ones(2, 300, 256).to(E4M3)}, ValueError, "b has shape"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[300\]"),
        ({"activation": "tanh"}, ValueError, "activation must be one of None, 'relu'"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be one of"),
        ({"out_scale": 0.5}, ValueError, "out_scale is for FP8 output only"),
        ({"out_scale": 0, "out_dtype": "e4m3"}, ValueError, "out_scale must be finite and not 0"),
        ({"accumulate": True}, ValueError, "accumulate must be one of"),
        ({"backend": "sm90"}, ValueError, "Back ends that can: 'cpu'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    a, b, _, _ = operands(4, 300, 256, "cpu")
    with pytest.raises(error, match=message):
        ts.fp8.matmul(**{"a": a, "b": b, "scale_a": 1.0, "scale_b": 1.0, **change})


def test_gate_and_up_must_match():
    a, gate, _, _ = operands(4, 8, 16, "cpu")
    with pytest.raises(ValueError, match="up must have gate's shape"):
        ts.fp8.gated_matmul(a, gate, gate[:4], 1, 1, 1)
    with pytest.raises(TypeError, match="up, like gate, must be float8_e4m3fn"):
        ts.fp8.gated_matmul(a, gate, gate.to(E5M2), 1, 1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("scalings", [("row", "row"), ("group", "block")], ids="-".join)
@pytest.mark.parametrize("sizes", [(16, 2112, 16384), (2100, 4096, 4096)], ids=str)
@pytest.mark.parametrize("kernels", ["sm90", "sm80"])
def test_long_precise_sums(kernels, scalings, sizes):
    check(operands(*sizes, kernels, scalings), kernels)


@pytest.mark.gpu
def test_a_graph_replays_on_new_values_after_a_larger_product():
    a, b, scale_a, scale_b = operands(8, 256, 1001, "sm90")  # this K needs a workspace
    ts.fp8.matmul(a, b, scale_a, scale_b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ts.fp8.matmul(a, b, scale_a, scale_b, out_dtype="fp32")
    check(operands(512, 1024, 2001, "sm90"), "sm90")
    a.copy_(operand(a.shape, "row", "sm90")[0])
    scale_b.mul_(3)
    graph.replay()
    assert_near(y, product(a, b, scale_a, scale_b))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [16, 512])
def test_a_chain_of_overlapping_launches_sees_each_result(m):
    """Each kernel starts while the one that writes its operands, weights too, still runs."""
    x, _, _, _ = operands(1024, 1, 1024, "sm90")

    def chain(between):
        y = x
        for _ in range(12):
            weights = ts.fp8.matmul(y, x, 1 / 256, 1.0, out_dtype="e4m3")
            between()
            z = ts.fp8.matmul(x[:m], weights, 1 / 256, 1.0)
            between()
            y = ts.fp8.quantize(z.repeat(1024 // m, 1), "group", scale=z[:1, :1].abs() + 8)[0]
        return y

    expected = bits(chain(torch.cuda.synchronize))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert bits(y) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("k", [2048, 2047], ids=["in place", "copied"])
def test_a_layer_waits_for_weights_that_are_still_being_written(k):
    """Its product starts while the slow quantizer of a transposed matrix runs, in every replay."""
    source = torch.randn(k, 256, device="cuda")
    x = torch.randn(16, k, device="cuda", dtype=torch.bfloat16)

    def run(between):
        weight, scale = ts.fp8.quantize(source.T, "block")
        between()
        return ts.fp8.Linear(weight, scale)(x)

    run(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(lambda: None)
    for _ in range(10):
        source.normal_()
        graph.replay()
        assert bits(y) == bits(run(torch.cuda.synchronize))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["sm90", "sm80"])
def test_an_output_past_2_to_the_31_elements(kernels):
    a, b, scale_a, scale_b = operands(2**16 + 8, 2**15, 32, kernels)
    y = ts.fp8.matmul(a, b, scale_a, scale_b, backend=kernels)
    assert_near(y[-16:], product(a[-16:], b, scale_a[-16:], scale_b), 3e-3)
