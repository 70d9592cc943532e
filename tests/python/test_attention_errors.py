"""Bad arguments are named, and autograd refuses what it cannot do."""

import math

import pytest
import torch

import oracle
import tilesieve as ts
from oracle import BF16, FP16, FP32, inputs
from tilesieve import Mask


def zeros(*shape, dtype=BF16):
    return torch.zeros((), dtype=dtype).expand(shape)


def call(**changes):
    tensors = {"q": zeros(2, 10, 4, 16), "k": zeros(2, 12, 2, 16), "v": zeros(2, 12, 2, 16)}
    return ts.attention(**tensors | changes)


def all_three(*shape, dtype=BF16):
    return dict.fromkeys("qkv", zeros(*shape, dtype=dtype))


def row_indices(*shape):
    return Mask.from_row_indices(zeros(*shape, 1, dtype=torch.int32), True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q must be a PyTorch tensor or a DLPack array, got list"),
        ({"v": None}, TypeError, "v must be"),
        ({"q": zeros(10, 4, 16)}, ValueError, r"q must have shape.*\[10, 4, 16\]"),
        ({"v": zeros()}, ValueError, r"v must have shape"),
        ({"k": zeros(3, 12, 2, 16)}, ValueError, "batch size"),
        ({"k": zeros(2, 12, 2, 8)}, ValueError, r"head dim.*16\].*8\]"),
        ({"v": zeros(2, 11, 2, 16)}, ValueError, r"k and v.*12.*11"),
        ({"q": zeros(2, 10, 3, 16)}, ValueError, "3 heads must be a multiple of k's 2"),
        ({"v": zeros(2, 12, 2, 513)}, ValueError, "v's head dim.*512.*513"),
        (all_three(64, 2**24 + 1, 64, 256), ValueError, r"q's length.*2\^24.*16777217"),
        ({"k": zeros(2, 12, 2, 16, dtype=FP16)}, TypeError, "bfloat16, float16 and bfloat16"),
        (all_three(1, 4, 1, 8, dtype=torch.float64), TypeError, "q must be.*float64"),
        (all_three(1, 4, 1, 8, dtype=torch.complex64), TypeError, "q has dtype complex64"),
        ({"q": torch.empty(2, 10, 4, 16, device="meta")}, ValueError, "q is on meta"),
        ({"q": torch.zeros(2, 10, 4, 16).to_sparse()}, TypeError, "q must be a dense"),
        (
            {"mask": torch.ones(10, 12, dtype=torch.bool)},
            TypeError,
            "mask must be a tilesieve.Mask",
        ),
        ({"causal": "yes"}, TypeError, "causal"),
        ({"return_lse": None}, TypeError, "return_lse"),
        ({"window": (-1, 0)}, ValueError, "left.*-1.*None"),
        ({"window": (0, -1), "causal": True}, ValueError, "right.*-1.*None"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"window": (1, 2, 3)}, ValueError, "window must be a pair"),
        ({"window": (1.5, 0)}, TypeError, "window's left side"),
        ({"scale": math.nan}, ValueError, "scale.*nan"),
        ({"scale": -math.inf}, ValueError, "scale.*inf"),
        ({"scale": 10**400}, ValueError, "scale"),
        ({"scale": "1"}, TypeError, "scale"),
        ({"softcap": 0}, ValueError, "softcap.*None.*got 0"),
        ({"softcap": -2.0}, ValueError, "softcap"),
        ({"softcap": math.nan}, ValueError, "softcap"),
        ({"softcap": math.inf}, ValueError, "softcap"),
        ({"sinks": zeros(2)}, ValueError, r"sinks must have shape \[4\], got \[2\]"),
        ({"sinks": zeros(4, dtype=FP16)}, TypeError, "sinks.*float16"),
        ({"sinks": 0.5}, TypeError, "sinks"),
        ({"precision": "int4"}, ValueError, "'int8' or 'int8_fp8', got 'int4'"),
        ({"precision": 8}, TypeError, "precision"),
        ({"backend": "sm70"}, ValueError, "'sm70'.*these run:.*'cpu'"),
        ({"backend": "sm80"}, ValueError, "CUDA tensors.*can: 'cpu', 'sim'"),
        ({"backend": None}, TypeError, "backend"),
        ({"backend": "sm90"}, ValueError, "CUDA tensors.*can: 'cpu', 'sim'"),
        (all_three(1, 4, 1, 8, dtype=FP32) | {"backend": "sim"}, TypeError, "float32.*can: 'cpu'$"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: row_indices(3, 1, 12), "batch of 3.*batch of 2"),
        (lambda: row_indices(2, 3, 12), "3 heads; 1, k's 2 or q's 4"),
        (lambda: Mask.band(9, 12, 0), "9 rows, but q has 10"),
    ],
)
def test_a_mask_of_another_shape(build, message):
    with pytest.raises(ValueError, match=message):
        call(mask=build())


def test_a_mask_for_another_length_names_both(backend):
    q, k, v = inputs(backend, 1, 4, 4000)
    with pytest.raises(ValueError, match=r"4096 keys.*4000"):
        ts.attention(q, k, v, row_indices(1, 1, 4096).to(q.device), backend=backend)


@pytest.mark.parametrize("backend", ["sim", pytest.param("sm80", marks=pytest.mark.gpu)])
def test_sm80_has_no_eight_bit_modes(backend, monkeypatch):
    monkeypatch.setenv("TILESIEVE_SIM_KERNELS", "sm80")
    with pytest.raises(ValueError, match="got 'int8'; the 8-bit modes need a Hopper GPU"):
        ts.attention(*inputs(backend), precision="int8", backend=backend)


def test_the_simulator_names_the_kernels_that_it_has(monkeypatch):
    monkeypatch.setenv("TILESIEVE_SIM_KERNELS", "sm70")
    with pytest.raises(ValueError, match="SIM_KERNELS must be 'sm90' or 'sm80', got 'sm70'"):
        ts.attention(*inputs("sim"), backend="sim")


@pytest.mark.gpu
def test_devices_must_agree():
    q, k, v = inputs("sm90", q_len=12)
    for changes, error, message in [
        ({"k": k.cpu()}, ValueError, "k is on cpu but q is on cuda:0"),
        ({"sinks": zeros(2)}, ValueError, "sinks is on cpu"),
        ({"mask": row_indices(1, 1, 12)}, ValueError, r"mask\.to\(device\)"),
        ({"backend": "cpu"}, ValueError, "CPU tensors.*can: 'sm90'"),
        (dict.fromkeys("qkv", q.float()), TypeError, "float32"),
    ]:
        with pytest.raises(error, match=message):
            ts.attention(**{"q": q, "k": k, "v": v} | changes)


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([[0, 11]], ValueError, "cu_seqlens_q.*at most 10"),
        ([[0, 6, 4]], ValueError, "cu_seqlens_q must ascend"),
        ([[0.0, 10.0]], TypeError, "cu_seqlens_q must hold integers"),
        ([[[0, 10]]], ValueError, "cu_seqlens_q must have shape"),
        ([[0, 10], [0, 5, 10]], ValueError, r"cu_seqlens_k must have shape \[2\]"),
        ([None], TypeError, "cu_seqlens_q"),
    ],
)
def test_bad_offsets(offsets, error, message):
    with pytest.raises(error, match=message):
        ts.attention_varlen(*all_three(10, 2, 8).values(), *offsets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 1.1}, "dropout must be from 0 to 1"),
        ({"fixed_seed_offset": [1]}, "fixed_seed_offset"),
        ({"group": 1}, "group"),
        ({"block_mask": [1]}, "block_mask"),
        ({"window_size": -1}, "None"),
    ],
)
def test_flashmask_options_that_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ts.flashmask_attention(*all_three(1, 4, 1, 8).values(), **options)


def test_a_second_order_gradient(fast_backend):
    q, k, v = (x.requires_grad_() for x in inputs(fast_backend))
    (first,) = torch.autograd.grad(ts.attention(q, k, v).sum(), q, create_graph=True)
    assert torch.equal(first, torch.autograd.grad(ts.attention(q, k, v).sum(), q)[0])
    with pytest.raises(RuntimeError, match="second-order"):
        first.sum().backward()


def test_a_mask_overwritten_before_the_backward_pass(backend):
    q, k, v = (x.requires_grad_() for x in inputs(backend))
    ids = torch.arange(150, device=q.device)
    mask = Mask.documents(ids // 20)
    out = ts.attention(q, k, v, mask, backend=backend)
    mask.copy_(Mask.documents(ids // 140))
    with pytest.raises(RuntimeError, match="overwritten by copy_"):
        out.sum().backward()
    oracle.check(
        backend,
        q.detach(),
        k.detach(),
        v.detach(),
        mask,
        lambda i, j: (i // 140 == j // 140) & (j <= i),
    )


def test_only_inputs_that_ask_get_gradients():
    q, k, v = inputs("cpu")
    assert not ts.attention(q, k, v).requires_grad
    ts.attention(q, k, v.requires_grad_()).sum().backward()
    assert (q.grad, k.grad) == (None, None)
    assert v.grad.any()
    with torch.no_grad():
        assert not ts.attention(q, k, v).requires_grad
