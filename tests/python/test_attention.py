"""What attention computes, forward and backward, on every back end."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mask_cases
import oracle
import tilesieve as ts
from oracle import BF16, FP16, FP32, check, device_of, inputs
from tilesieve import _ops

TUNED_DIMS = [64, 128, (192, 128), 256]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("dims", TUNED_DIMS, ids=str)
@pytest.mark.parametrize("softcap", [None, 2.5])
def test_every_kernel_variant(backend, dims, dtype, softcap):
    length = 700 if device_of(backend) == "cuda" else 270
    mask, rule = mask_cases.documents(1, length, device_of(backend), mean=200)
    tensors = inputs(backend, q_len=length, heads=2, kv_heads=1, dims=dims, dtype=dtype)
    check(backend, *tensors, mask, rule, softcap=softcap)


@pytest.mark.parametrize("dims", [1, 13, 32, 72, 80, 96, 160, 250, (64, 256), (200, 24)], ids=str)
def test_other_head_dims(backend, dims):
    check(backend, *inputs(backend, dims=dims), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_many_rows_of_small_heads(backend, causal):
    """On Hopper, these take tiles of 192 rows."""
    kv_len = 2000 if device_of(backend) == "cuda" else 250
    check(backend, *inputs(backend, 1, 1600, kv_len, heads=1, dims=56), causal=causal)


@pytest.mark.parametrize(("q_len", "group"), [(1, 4), (5, 4), (3, 32), (2, 3), (7, 1)])
@pytest.mark.parametrize("kv_len", [100, 1100], ids=["whole", "split"])
def test_few_queries(backend, q_len, group, kv_len):
    check(backend, *inputs(backend, 2, q_len, kv_len, 2 * group, 2), causal=True)


@pytest.mark.parametrize("last_reads_all", [False, True])
def test_grouped_heads_on_documents_of_several_tiles(backend, last_reads_all):
    """The backward pass then visits a key tile's rows in two parts."""
    ends = torch.tensor([200, 750, 900], device=device_of(backend))
    end = ends[torch.bucketize(torch.arange(900, device=ends.device), ends, right=True)]
    back = end.clamp(min=750 if last_reads_all else 900)
    mask = ts.Mask.from_row_indices(torch.stack([end, back], -1).int()[None, None], causal=True)
    tensors = inputs(backend, 1, 900, heads=2, kv_heads=1, dims=128)
    check(backend, *tensors, mask, lambda i, j: (j <= i) & ((i < end[j]) | (i >= back[j])))


def test_fp32_on_the_cpu():
    mask, rule = mask_cases.prefix_lm(2, 200, "cpu")
    check("cpu", *inputs("cpu", 2, 200, dims=(48, 20), dtype=FP32), mask, rule, through_lse=True)


@pytest.mark.parametrize("name", mask_cases.MASKS)
def test_every_mask(backend, name):
    length = 1100 if device_of(backend) == "cuda" else 300
    mask, rule = mask_cases.MASKS[name](2, length, device_of(backend))
    heads, dims = (4, 128) if device_of(backend) == "cuda" else (1, 64)
    check(backend, *inputs(backend, 2, length, heads=heads, dims=dims), mask, rule)


@pytest.mark.parametrize("mask_heads", [1, 2, 6])
@pytest.mark.parametrize("mask_batch", [1, 2])
def test_grouped_heads_read_their_own_mask(backend, mask_batch, mask_heads):
    mask, rule = mask_cases.row_indices(
        mask_batch, 140, 200, device_of(backend), causal=False, n=4, heads=mask_heads, stretch=70
    )
    check(backend, *inputs(backend, 2, 140, 200, heads=6, kv_heads=2), mask, rule)


@pytest.mark.parametrize(
    "window", [(0, 0), (37, None), (None, 5), (130, 140), (2**70, 2**31)], ids=str
)
@pytest.mark.parametrize(("q_len", "kv_len"), [(150, 290), (290, 150)])
def test_windows(backend, window, q_len, kv_len):
    tensors = inputs(backend, 1, q_len, kv_len, heads=1)
    if window[0] == 2**70:
        d_out = torch.ones_like(tensors[0])
        unbounded = oracle.run(backend, *tensors, d_out=d_out)
        oracle.assert_same_bits(
            unbounded, oracle.run(backend, *tensors, d_out=d_out, window=window)
        )
    else:
        check(backend, *tensors, window=window)


def test_one_mask_serves_many_kinds_of_call(backend):
    """More of them than a mask keeps plans for, and then the first again."""
    mask, rule = mask_cases.padding(1, 140, device_of(backend))
    for call in [*range(10), 0]:
        tensors = inputs(backend, 1, 20 + call % 2 * 120, 140, heads=1)
        check(backend, *tensors, mask, rule, causal=call % 3 == 0, window=(50 + call, 9))


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_any_finite_scale(backend, scale, softcap):
    check(backend, *inputs(backend), causal=True, scale=scale, softcap=softcap)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("through_lse", [False, True])
def test_sinks(backend, dtype, through_lse):
    values = [0.5, 0, -math.inf, 0, 4, 0, -3, 0, 30, 0, 2, 0]
    sinks = torch.tensor(values, dtype=dtype, device=device_of(backend))[::2]
    tensors = inputs(backend, 2, 140, 100, heads=6, kv_heads=3)
    results = check(backend, *tensors, causal=True, sinks=sinks, through_lse=through_lse)
    assert results["d_sinks"].dtype == dtype
    assert results["d_sinks"][1] == 0


def test_a_loss_on_lse_alone(backend):
    q, k, v = inputs(backend)
    d_lse = torch.ones((), device=q.device).expand(1, 2, 150)
    results = oracle.run(backend, q, k, v, d_lse=d_lse, causal=True)
    visible = oracle.visibility(q, k, causal=True)
    oracle.assert_accurate(results, q, k, v, visible, torch.zeros_like(q), d_lse)


def test_scores_far_apart(backend):
    """The running maximum jumps by hundreds, upwards for some rows and downwards for others."""
    q, k, v = inputs(backend, 1, 130, 400, heads=1)
    k[..., 0] = torch.linspace(-400, 400, 400, device=k.device)[:, None]
    check(backend, q, k, v)


def test_hidden_keys_have_no_effect(backend):
    q, k, v = inputs(backend, 1, 100, 300)
    keep = mask_cases.run_numbers(1, 300, q.device, 10) % 2 == 0
    mask, d_out = ts.Mask.padding(keep), torch.randn_like(q)
    before = oracle.run(backend, q, k, v, mask, d_out=d_out)
    k[~keep], v[~keep] = 1e30, -1e30
    oracle.assert_same_bits(before, oracle.run(backend, q, k, v, mask, d_out=d_out))
    assert not before["d_k"][~keep].any()
    assert not before["d_v"][~keep].any()


LAYOUTS = {
    "fused": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels_first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "odd_address": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "odd_stride": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "broadcast_batch": lambda x: x[:1].expand(x.shape),
    "broadcast_rows": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_change_the_bits(backend, layout):
    *views, d_out = map(LAYOUTS[layout], [*inputs(backend, 2, 70), inputs(backend, 2, 70)[0]])
    dense = [x.contiguous() for x in views]
    oracle.assert_same_bits(
        oracle.run(backend, *views, d_out=d_out, causal=True),
        oracle.run(backend, *dense, d_out=d_out.contiguous(), causal=True),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fused", "heads_first"])
def test_views_that_the_hardware_reads_are_not_copied(layout):
    q, k, v = map(LAYOUTS[layout], inputs("sm90", 2, 2048, heads=4))
    torch.cuda.reset_peak_memory_stats()
    out = ts.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < out.nbytes // 4


@pytest.mark.parametrize("dims", [64, (72, 40), 13], ids=str)
def test_nothing_is_written_outside_the_results(backend, dims):
    """C++ callers bring their own outputs, with any strides."""
    given = _ops.Inputs(*inputs(backend, 2, 131, 70, dims=dims))
    options = _ops.Options(causal=True, backend=backend)
    out, lse, residual, _ = _ops.empty_results(given, options, for_backward=True)
    d_out = torch.randn_like(out)
    out, *gradients = (oracle.among_nans(torch.full_like(x, math.nan)) for x in (out, *given[:3]))
    lse = oracle.among_nans(torch.full_like(lse, math.nan))
    written = _ops.Results(out, lse, residual)
    _ops.forward_into(given, written, options)
    _ops.backward_into(given, written, d_out, None, _ops.Inputs(*gradients), options)

    results = dict(zip(["out", "lse", "d_q", "d_k", "d_v"], [out, lse, *gradients], strict=True))
    oracle.assert_same_bits(results, oracle.run(backend, *given[:3], d_out=d_out, causal=True))
    for name, result in results.items():
        assert (~result._base.isnan()).sum() == result.numel(), name


@pytest.mark.parametrize(
    "empty",
    [
        {"batch": 0},
        {"q_len": 0, "kv_len": 9},
        {"kv_len": 0},
        {"q_len": 0},
        {"dims": (0, 8)},
        {"dims": (8, 0)},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_empty_axes(backend, empty, masked):
    q, k, v = inputs(backend, **{"batch": 2, "q_len": 40, **empty})
    keep = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
    mask = ts.Mask.padding(keep) if masked else None
    sinks = torch.tensor([0.5, -math.inf], device=q.device) if masked else None
    check(backend, q, k, v, mask, sinks=sinks, through_lse=True)


def test_no_heads(backend):
    q, k, v = inputs(backend, heads=0, kv_heads=2)
    results = oracle.run(backend, q, k, v, d_out=q)
    assert results["out"].shape == q.shape
    assert not results["d_k"].any()


def test_deterministic_false_is_accepted(backend):
    q, k, v = inputs(backend)
    out = ts.attention(q, k, v, deterministic=False, backend=backend)
    assert torch.equal(out, ts.attention(q, k, v, backend=backend))


lengths = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 192, 256, 257])
sides = st.none() | st.integers(0, 300)


@settings(max_examples=30)
@given(data=st.data())
def test_random_shapes_and_masks(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 999), label="seed"))
    batch, kv_heads, group = (
        data.draw(st.integers(1, 2), label=n) for n in ("batch", "heads", "group")
    )
    q_len, kv_len = data.draw(lengths, label="q_len"), data.draw(lengths, label="kv_len")
    causal, n = data.draw(st.sampled_from(mask_cases.ROW_INDEX_FORMS), label="form")
    mask, rule = mask_cases.row_indices(
        batch,
        q_len,
        kv_len,
        device_of(backend),
        causal=causal,
        n=n,
        heads=data.draw(st.sampled_from([1, kv_heads, kv_heads * group]), label="mask heads"),
        stretch=data.draw(st.sampled_from([1, 50, 128, 400]), label="stretch"),
    )
    dims = data.draw(st.sampled_from([40, *TUNED_DIMS]), label="dims")
    dtype = data.draw(st.sampled_from([BF16, FP16]), label="dtype")
    check(
        backend,
        *inputs(backend, batch, q_len, kv_len, kv_heads * group, kv_heads, dims, dtype),
        mask,
        rule,
        causal=data.draw(st.booleans(), label="causal"),
        window=data.draw(st.tuples(sides, sides), label="window"),
        through_lse=data.draw(st.booleans(), label="through lse"),
        slack=2,  # a random mask may leave only a few pairs
    )


@pytest.mark.parametrize("name", ["out", "lse", "d_q", "d_k", "d_v"])
def test_the_oracle_notices_one_wrong_key(name):
    q, k, v = inputs("cpu")
    d_out = torch.randn_like(q)
    wrong = oracle.run("cpu", q, k, v, d_out=d_out, window=(40, 0))
    visible = oracle.visibility(q, k, window=(41, 0))
    with pytest.raises(AssertionError):
        oracle.assert_accurate({name: wrong[name]}, q, k, v, visible, d_out)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's own, at any graph break
@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_inside_pytorchs_wrappers(wrapper):
    def layer(x, ids):
        return ts.attention(2 * x, x, x, ts.Mask.documents(ids) & ts.Mask.band(150, 150, -1)).sin()

    if wrapper == "compile":
        wrapped = torch.compile(layer, backend="eager")
    else:
        wrapped = functools.partial(checkpoint, layer, use_reentrant=False)
    x = inputs("cpu")[0].requires_grad_()
    for each in (40, 90):
        ids = torch.arange(150) // each
        gradients = [torch.autograd.grad(f(x, ids).sum(), x)[0] for f in (layer, wrapped)]
        assert torch.equal(*gradients)
