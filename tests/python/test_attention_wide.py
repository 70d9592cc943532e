"""Head dims past 256."""

import pytest
import torch

import mask_cases
import oracle
import tilesieve as ts
from oracle import BF16, FP16, FP32, check, device_of, inputs


@pytest.fixture(params=["cpu", "sim", pytest.param("sm90", marks=pytest.mark.gpu)])
def wide_backend(request, monkeypatch):
    monkeypatch.setenv("TILESIEVE_SIM_KERNELS", "sm90")
    return request.param


def length_on(backend):
    return 700 if device_of(backend) == "cuda" else 140


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [(257, BF16), (320, FP16), (512, BF16), (512, FP16), ((512, 64), BF16), ((64, 384), BF16)],
    ids=str,
)
def test_both_passes(wide_backend, dims, dtype):
    tensors = inputs(wide_backend, 1, length_on(wide_backend), heads=1, dims=dims, dtype=dtype)
    check(wide_backend, *tensors, causal=True)


def test_fp32_on_the_cpu():
    check("cpu", *inputs("cpu", 1, 100, dims=(512, 300), dtype=FP32), through_lse=True)


@pytest.mark.parametrize("name", ["documents", "row_indices_false_4"])
def test_masks_and_grouped_heads(wide_backend, name):
    length = length_on(wide_backend)
    mask, rule = mask_cases.MASKS[name](2, length, device_of(wide_backend))
    tensors = inputs(wide_backend, 2, length, heads=2, kv_heads=1, dims=512)
    check(wide_backend, *tensors, mask, rule)


def test_a_bitmap_mask(wide_backend):
    visible = torch.rand(1, 1, 70, 200, device=device_of(wide_backend)) < 0.4
    tensors = inputs(wide_backend, 1, 70, 200, heads=1, dims=320)
    check(wide_backend, *tensors, ts.Mask.from_dense(visible), lambda i, j: visible[..., i, j])


@pytest.mark.parametrize("modified", [False, True])
def test_with_the_other_options(wide_backend, modified):
    q, k, v = inputs(wide_backend, 1, 70, 131, heads=2, kv_heads=1, dims=512)
    options = {"softcap": 3.0, "sinks": torch.randn(2, device=q.device), "through_lse": True}
    if modified:
        options |= {"bias": torch.randn(2, 70, 131, device=q.device), "dropout": 0.2, "seed": 1}
        options |= {"alibi_slopes": q.new_tensor([0.25, 0.01]), "return_max_logit": True}
    check(wide_backend, q, k, v, window=(90, 5), **options)


@pytest.mark.parametrize(("q_len", "kv_len", "heads"), [(1, 600, 16), (2, 70, 128), (135, 140, 1)])
@pytest.mark.parametrize("dims", [(576, 512), (520, 200)], ids=str)
def test_latent_heads_forward(wide_backend, q_len, kv_len, heads, dims):
    q, k, _ = inputs(wide_backend, 1, q_len, kv_len, heads, 1, dims)
    v = k[..., : dims[1]]
    with oracle.poisoned_allocations():
        out, lse = ts.attention(q, k, v, causal=True, return_lse=True, backend=wide_backend)
    visible = oracle.visibility(q, k, causal=True)
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, visible, torch.zeros_like(out))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_latent_heads_have_no_gradients(dtype):
    q, k, v = inputs("cpu", 1, 4, dims=(576, 512), dtype=dtype)
    with pytest.raises(ValueError, match="at most 512 for gradients, got 576"):
        ts.attention(q.requires_grad_(), k, v).sum().backward()


@pytest.mark.parametrize(
    ("dims", "message"), [((577, 8), "576, got 577"), ((8, 513), "512, got 513")]
)
def test_still_wider_heads_are_refused(dims, message):
    with pytest.raises(ValueError, match=f"head dim must be at most {message}"):
        ts.attention(*inputs("cpu", 1, 4, dims=dims))


@pytest.mark.parametrize("name", ["sim", pytest.param("sm80", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dims", [(264, 64), (64, 512)], ids=str)
def test_sm80_refuses_wide_heads(name, dims, monkeypatch):
    monkeypatch.setenv("TILESIEVE_SIM_KERNELS", "sm80")
    with pytest.raises(
        ValueError, match=f"up to 256, got {dims[0]} .* need a Hopper GPU or the CPU"
    ):
        ts.attention(*inputs(name, 1, 4, dims=dims), backend=name)
