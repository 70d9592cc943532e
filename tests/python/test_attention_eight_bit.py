"""precision="int8" and "int8_fp8"."""

import math
from itertools import pairwise

import pytest
import torch

import oracle
import tilesieve as ts
from mask_cases import MASKS
from oracle import BF16, FP16, FP32, device_of, inputs

LIMITS = {"int8": 0.015, "int8_fp8": 0.04}
TILE = 128


@pytest.fixture(params=["cpu", "sim", pytest.param("sm90", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("sm90", marks=pytest.mark.gpu)])
def fast_backend(request):
    return request.param


@pytest.fixture(params=LIMITS)
def precision(request):
    return request.param


@pytest.fixture(params=[128, 256])
def width(request):
    """The kernel for head dims above 128 has tiles of 64 keys, and totals in two parts."""
    return request.param


def attend(backend, precision, *arguments, **options):
    with oracle.poisoned_allocations():
        return ts.attention(
            *arguments, return_lse=True, backend=backend, precision=precision, **options
        )


def relative_error(got, want):
    return float((got.double() - want).norm() / want.norm())


def check(backend, precision, q, k, v, mask=None, rule=None, *, slack=1, **options):
    """Holds a call to its mode's limits, and returns its error."""
    out, lse = attend(backend, precision, q, k, v, mask, **options)
    band = {name: options.pop(name) for name in ("causal", "window") if name in options}
    visible = oracle.visibility(q, k, rule, **band)
    want, want_lse = oracle.exact_forward(q, k, v, visible, **options)
    torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=slack * 0.05)
    blind = ~visible.any(-1).expand(lse.shape).transpose(1, 2)
    assert not out[blind].any()
    error = relative_error(out, want)
    assert error <= slack * LIMITS[precision]
    return error


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("dims", [64, 128, (72, 40), (20, 100), 256, (192, 128), (40, 200)])
def test_head_dims(backend, precision, dims, dtype):
    error = check(backend, precision, *inputs(backend, 1, 130, 200, dims=dims, dtype=dtype))
    assert error > LIMITS[precision] / 3, "this is too exact for 8 bits"


@pytest.mark.parametrize("name", MASKS)
def test_every_mask(backend, precision, name):
    mask, rule = MASKS[name](2, 270, device_of(backend))
    check(backend, precision, *inputs(backend, 2, 270, heads=1), mask, rule)


@pytest.mark.parametrize("name", list(MASKS)[::3])
def test_masks_at_head_dim_256(backend, precision, name):
    mask, rule = MASKS[name](1, 270, device_of(backend))
    q, k, v = inputs(backend, 1, 270, heads=2, kv_heads=1, dims=256)
    check(backend, precision, q, k, v, mask, rule, softcap=20.0)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options"),
    [
        (1, 700, {"slack": 1.2}),  # the mean error of a few rows may stray
        (300, 100, {"causal": True}),
        (100, 400, {"window": (50, 20)}),
        (140, 200, {"softcap": 2.0}),
        (140, 200, {"scale": -0.1}),
        (140, 200, {"scale": 0.0, "causal": True}),
    ],
)
def test_options_with_grouped_heads_and_sinks(backend, precision, q_len, kv_len, options):
    q, k, v = inputs(backend, 2, q_len, kv_len, heads=4, kv_heads=2)
    sinks = torch.tensor([3, -math.inf, 0, 5], device=q.device)
    check(backend, precision, q, k, v, sinks=sinks, **options)


def test_varlen(backend, precision):
    q, k, v = inputs(backend, 1, 400)
    offsets = [0, 30, 30, 290, 390]
    out = ts.attention_varlen(
        *(x[0] for x in (q, k, v)),
        torch.tensor(offsets, device=q.device),
        causal=True,
        backend=backend,
        precision=precision,
    )

    def rule(i, j):
        return sum((j >= start) & (j <= i) & (i < end) for start, end in pairwise(offsets)).bool()

    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k, rule))
    assert relative_error(out, want[0]) <= LIMITS[precision]


def test_no_keys(backend, precision, width):
    out, lse = attend(backend, precision, *inputs(backend, 1, 5, 0, dims=width))
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}])
def test_an_offset_in_k_costs_no_accuracy(backend, precision, options):
    q, k, v = inputs(backend, 1, 130, 300, dims=128, dtype=FP16)
    options = options | {"sinks": torch.full((2,), 4.0, device=q.device)}
    plain = check(backend, precision, q, k, v, **options)
    k[..., ::16] += 20
    assert check(backend, precision, q, k, v, **options) <= 1.1 * plain


def test_an_offset_in_v_costs_no_accuracy(backend):
    q, k, v = inputs(backend, 1, 130, 300, dtype=FP16)
    offset = 8 * (torch.arange(64, device=q.device) % 8 == 0)
    out, _ = attend(backend, "int8_fp8", q, k, v.add_(offset))
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    assert relative_error(out - offset, want - offset) <= LIMITS["int8_fp8"]


@pytest.mark.parametrize("dims", [64, 128, 256])
@pytest.mark.parametrize("operand", ["q", "k"])
def test_outlier_channels_that_cancel_cost_no_accuracy(backend, precision, operand, dims):
    q, k, v = inputs(backend, 1, 130, 300, heads=2, kv_heads=1, dims=dims)
    large, small = (q, k) if operand == "q" else (k, q)
    large[..., 5::24] *= 128
    small[..., 5::24] /= 128
    check(backend, precision, q, k, v)


@pytest.mark.parametrize("operand", ["q", "k", "v"])
@pytest.mark.parametrize("channels", [[5], [5, 40, 99]])
def test_outlier_channels(backend, precision, operand, channels):
    """In Q or K they also make the logits ten times as large, and their errors with them."""
    q, k, v = inputs(backend, 1, 130, 512, heads=1, dims=128)
    {"q": q, "k": k, "v": v}[operand][..., channels] *= 100
    out, _ = attend(backend, precision, q, k, v)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    assert relative_error(out, want) <= {"int8": 0.03, "int8_fp8": 0.045}[precision]


def alike_within_tiles(backend, tokens, dims, **options):
    """As in GPT-2's early layers, most of a query and of a key tells its position."""
    # The error follows the few positions that are drawn, so every back end gets the same.
    drawn = inputs("cpu", 1, tokens, heads=2, kv_heads=1, dims=dims, **options)
    q, k, v = (x.to(device_of(backend)) for x in drawn)
    position = v[:, ::TILE].repeat_interleave(TILE, 1)[:, :tokens]
    return position + q / 5, 4 * position + k, v


@pytest.mark.parametrize("dims", [64, 80, 128, 256])
def test_keys_are_rounded_to_suit_the_queries_beside_them(backend, dims):
    """Rounded to nearest, they would be 0.025 off or more."""
    q, k, v = alike_within_tiles(backend, 3 * TILE, dims)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    q[:, [-8, -4], 1, 7] = math.nan  # one of them is in the last tile's sample
    out, _ = attend(backend, "int8", q, k, v)
    assert relative_error(out[:, :-TILE], want[:, :-TILE]) <= 0.02
    assert out.isnan().any(-1).sum() <= 2


@pytest.mark.parametrize("value", [1e4, math.nan])
def test_a_wild_query_leaves_the_others_accurate(backend, precision, value):
    q, k, v = inputs(backend, 1, 300, heads=1, dims=128)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    q[:, -1, :, 7] = value
    out, _ = attend(backend, precision, q, k, v)
    assert relative_error(out[:, :-1], want[:, :-1]) <= 1.3 * LIMITS[precision]


def behind_a_sink(backend, keys, position, logit, dims=128):
    """The sink's value is zero, so the output is all tail."""
    q, k, v = inputs(backend, 1, 16, keys, heads=1, dims=dims)
    q[..., 0], k[..., 0], k[:, position], v[:, position] = 8, 0, 0, 0
    k[:, position, :, 0] = logit * math.sqrt(dims) / 8
    exact = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    return attend(backend, "int8_fp8", q, k, v), exact


@pytest.mark.parametrize("position", [0, 3000, 8191])
@pytest.mark.parametrize("logit", [6, 9, 12])
def test_the_tail_behind_a_sink(backend, position, logit):
    (out, _), (want, _) = behind_a_sink(backend, 8192, position, logit)
    assert relative_error(out, want) <= 0.05


@pytest.mark.parametrize("logit", [12, 25])
def test_a_long_tail_behind_a_sink(fast_backend, logit, width):
    """The error of the sink's own score scales a whole row, and shows in lse. Apart from that, a
    sink of 25 leaves nothing of the other keys in its tile, which costs sqrt(1 / 1024)."""
    (out, lse), (want, want_lse) = behind_a_sink(fast_backend, 131072, 0, logit, width)
    excess = (lse - want_lse).transpose(1, 2)[..., None]
    assert excess.abs().max() <= 0.01 * logit
    assert relative_error(out * excess.exp(), want) <= 0.06


def test_a_sinks_small_value_survives_an_offset_in_the_others(backend):
    q, k, v = inputs(backend, 1, 16, 300, heads=1)
    q[..., 0], k[..., 0], k[:, 0, :, 0] = 8, 0, 14
    v.add_(3)[:, 0] = 0.02
    out, _ = attend(backend, "int8_fp8", q, k, v)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    assert relative_error(out, want) <= LIMITS["int8_fp8"]


@pytest.mark.parametrize("dims", [64, 256])
def test_a_faint_tail_is_not_swallowed_by_the_sum(backend, dims):
    q, k, v = inputs(backend, 1, 16, 16 * TILE, heads=1, dims=dims)
    q.zero_()[..., 0], k[..., 0], k[:, 0, :, 0] = math.sqrt(dims), 0, 11
    v.fill_(1)[:, 0], v[:, 1:TILE] = -1, -1
    out, _ = attend(backend, "int8_fp8", q, k, v)
    want, _ = oracle.exact_forward(q, k, v, oracle.visibility(q, k))
    assert (out - want).abs().max() <= 0.01


@pytest.mark.parametrize(("marked_by", "dims"), [("offsets", 64), ("a mask", 64), ("offsets", 256)])
def test_a_sequence_has_the_same_bits_beside_any_other(backend, precision, marked_by, dims):
    offsets = [0, 3, 204, 205, 1330, 1400]
    q, k, v = (x[0] for x in inputs(backend, 1, 1410, heads=2, kv_heads=1, dims=dims))
    q[:700] += q[0].clone()  # so that some tiles are steered

    def packed(q, k, v, offsets):
        bounds = torch.tensor(offsets, device=q.device)
        options = {"causal": True, "backend": backend, "precision": precision}
        with oracle.poisoned_allocations():
            if marked_by == "offsets":
                return ts.attention_varlen(q, k, v, bounds, **options)
            ids = torch.bucketize(torch.arange(len(q), device=q.device), bounds, right=True)
            return ts.attention(q[None], k[None], v[None], ts.Mask.documents(ids), **options)[0]

    together = packed(q, k, v, offsets)
    for start, end in pairwise(offsets):
        alone = packed(q[start:end], k[start:end], v[start:end], [0, end - start])
        assert torch.equal(together[start:end], alone)
    for x in (q, k, v):
        x[:3], x[204], x[1330:1400] = math.nan, math.inf, 1e30
    beside_wild = packed(q, k, v, offsets)
    for own in (slice(3, 204), slice(205, 1330), slice(1400, None)):
        assert torch.equal(beside_wild[own], together[own])


def test_more_documents_than_have_scales_of_their_own(backend, precision):
    q, k, v = inputs(backend, 1, 300)
    mask = ts.Mask.documents(torch.arange(300, device=q.device) // 5)
    ts.attention(q, k, v, mask, backend=backend)  # leaves a plan with all of them in the mask
    check(backend, precision, q, k, v, mask, lambda i, j: (i // 5 == j // 5) & (j <= i))


@pytest.mark.parametrize("flat", ["q", "k", "a channel of v"])
def test_operands_with_nothing_to_scale(backend, precision, flat):
    q, k, v = inputs(backend, 1, 150, 200)
    if flat == "q":
        q.zero_()
    elif flat == "k":
        k.copy_(k[:, :1].clone())
    else:
        v[..., 3] = 0
    check(backend, precision, q, k, v, causal=True)
    assert attend(backend, precision, q, k, v)[0][..., 3].any() == (flat != "a channel of v")


def test_the_error_stays_within_its_limit_on_many_keys(fast_backend, precision):
    check(fast_backend, precision, *inputs(fast_backend, 1, 32, 32768, heads=12, dims=128))


def test_a_long_sum_of_ones(fast_backend, precision):
    q, k, v = inputs(fast_backend, 1, 3, 131072, heads=1)
    out, lse = attend(fast_backend, precision, q.zero_(), k, v.fill_(1))
    assert (out.float() - 1).abs().max() <= 2**-8
    assert (lse - math.log(131072)).abs().max() <= 1e-3


@pytest.mark.parametrize("dims", [8, (8, 136)])
def test_a_long_sum_that_the_mean_does_not_hold(fast_backend, dims):
    """Left in the tensor cores, a sum of equal FP8 terms stops growing."""
    q, k, v = inputs(fast_backend, 1, 2, 131072, heads=1, dims=dims)
    v.fill_(1)[:, 65536:] = -1
    rows = torch.zeros(131072, dtype=torch.int32, device=q.device)
    rows[:65536], rows[65536:] = 2, 1  # row 0 sees all keys, and row 1 the first half
    mask = ts.Mask.from_row_indices(torch.stack([rows, rows * 0], -1)[None, None], causal=False)
    out, _ = attend(fast_backend, "int8_fp8", q.zero_(), k, v, mask)
    assert (out[0, :, 0].float().cpu() - torch.tensor([[0], [1]])).abs().max() <= 0.04


@pytest.mark.parametrize("hidden_by", ["bitmaps", "padding", "window", "every head of the group"])
def test_keys_hidden_from_all_rows_change_no_bit(backend, precision, hidden_by):
    q, k, v = inputs(backend, 2, 100, 330, heads=4, kv_heads=2)
    keys = torch.arange(330, device=q.device)
    if hidden_by == "padding":
        hidden = (keys < 150) | (keys % 7 == 0)
        options = {"mask": ts.Mask.padding(~hidden[None])}
    elif hidden_by == "bitmaps":
        hidden = keys % 5 == 0
        dense = (torch.rand(100, 330, device=q.device) < 0.5) & ~hidden
        dense[:-1, 1] = False
        options = {"mask": ts.Mask.from_dense(dense)}
        check(backend, precision, q, k, v, rule=lambda i, j: dense[i, j], **options)
    elif hidden_by == "window":
        hidden = keys < 190
        options = {"window": (40, None)}
    else:
        by_head = keys % torch.tensor([2, 3, 3, 2], device=q.device)[:, None] == 0
        hidden = keys % 6 == 0
        indices = torch.stack([~by_head * 100, by_head * 0], -1)[None]
        options = {"mask": ts.Mask.from_row_indices(indices, causal=False)}
        check(backend, precision, q, k, v, rule=lambda i, j: ~by_head[:, None], **options)
    before = attend(backend, precision, q, k, v, **options)
    for value in (1e4, torch.finfo(BF16).min):
        k[:, hidden], v[:, hidden] = value, value
        assert all(map(torch.equal, attend(backend, precision, q, k, v, **options), before))


@pytest.mark.parametrize("tiles", [1, 2, 3, 4, 5, 8, 9, 17, 32])
def test_every_depth_of_the_pipeline(backend, precision, tiles, width):
    """Scores grow along the keys, so that a stale or misplaced tile shows."""
    on_gpu = backend == "sm90"
    keys, scale = tiles * TILE * 128 // width, 0.1 * math.sqrt(128 / width)
    q, k, v = inputs(backend, 1, 1024 if on_gpu else TILE, keys, 40 if on_gpu else 1, dims=width)
    q[..., 0] = 3
    k[..., 0] = torch.linspace(-3, 3, keys, device=k.device)[:, None]
    out, lse = attend(backend, precision, q, k, v, scale=scale)
    want, _ = oracle.exact_forward(
        q[:, :TILE], k, v, oracle.visibility(q[:, :TILE], k), scale=scale
    )
    assert relative_error(out[:, :TILE], want) <= 1.1 * LIMITS[precision]
    for _ in range(1000 if on_gpu else 1):
        again = ts.attention(
            q, k, v, scale=scale, return_lse=True, backend=backend, precision=precision
        )
        assert all(map(torch.equal, again, (out, lse)))


@pytest.mark.parametrize("dims", [64, (64, 256)])
def test_a_shift_after_a_run_of_tiles_was_stored(backend, precision, dims):
    q, k, v = inputs(backend, 1, 64, 36 * TILE, heads=1, dims=dims)
    q[..., 0] = 4
    k[:, 16 * TILE + 5, :, 0], k[:, 21 * TILE, :, 0], k[:, 32 * TILE, :, 0] = 9, 12, 15
    check(backend, precision, q, k, v, slack=2)


def test_huge_logits_stay_finite(backend, precision):
    q, k, v = inputs(backend)
    out, lse = attend(backend, precision, q, k, v, scale=1e3, causal=True)
    assert lse.isfinite().all()
    assert out.float().abs().max() <= 1.1 * v.abs().max()


@pytest.mark.parametrize("steered", [False, True])
def test_the_cpu_rounds_as_the_kernel_does(width, steered):
    q, k, v = inputs("cpu", 1, 130, 300, dims=width, dtype=FP16)
    q += steered * q[:, :1].clone()
    on_cpu, simulated = (attend(backend, "int8", q, k, v)[0] for backend in ("cpu", "sim"))
    assert relative_error(on_cpu, simulated.double()) <= 0.001


def test_fp32_on_the_cpu(precision):
    check("cpu", precision, *inputs("cpu", dtype=FP32))


def test_refusals(backend, precision):
    q, k, v = inputs(backend, dims=(264, 128))
    with pytest.raises(ValueError, match=f"'{precision}' accepts head dims up to 256, got 264"):
        attend(backend, precision, q, k, v)
    q, k, v = inputs(backend, q_len=4)
    v.requires_grad_()
    with pytest.raises(ValueError, match=r"forward only.*no_grad"):
        attend(backend, precision, q, k, v)
    with torch.no_grad():
        assert not attend(backend, precision, q, k, v)[0].requires_grad


def test_a_mask_of_bitmaps(backend, precision):
    q, k, v = inputs(backend, 1, 200, 300, heads=2, kv_heads=1)
    visible = torch.rand(1, 2, 200, 300, device=q.device) < 0.3
    visible[..., ::9] = False
    k[:, ::9], v[:, ::9] = 1e4, 1e4
    check(backend, precision, q, k, v, ts.Mask.from_dense(visible), lambda i, j: visible)
