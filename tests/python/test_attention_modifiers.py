"""A bias, ALiBi, dropout and the largest logit, forward and backward, on every back end."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mask_cases
import oracle
import tilesieve as ts
from oracle import BF16, FP16, FP32, check, device_of, inputs
from tilesieve._lab.torch_reference import alibi_bias, dropout_factors, visible_scores


def bias_for(q, *shape, dtype=None):
    return torch.randn(shape, device=q.device).to(dtype or q.dtype)


def slopes_for(q, *leading):
    return torch.rand(*leading, q.shape[-2], device=q.device) / 8


def everything(q, k):
    batch, q_len, heads, _ = q.shape
    return {
        "bias": bias_for(q, heads, q_len, k.shape[1]),
        "alibi_slopes": slopes_for(q, batch),
        "dropout": 0.25,
        "seed": 7,
        "return_max_logit": True,
    }


ALONE = {
    "bias": ["bias"],
    "alibi": ["alibi_slopes"],
    "dropout": ["dropout", "seed"],
    "max_logit": ["return_max_logit"],
}


def alone(name, q, k):
    return {key: value for key, value in everything(q, k).items() if key in ALONE[name]}


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize("softcap", [None, 2.5])
def test_each_alone(backend, name, softcap):
    q, k, v = inputs(backend, 2, 135, 203, heads=1)
    check(backend, q, k, v, causal=softcap is None, softcap=softcap, **alone(name, q, k))


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.parametrize(("heads", "dtype"), [(1, BF16), (3, FP16)], ids=str)
def test_each_alone_in_its_own_kernel(backend, name, heads, dtype):
    """The second document has inner steps, and the third starts at an odd key."""
    dims = 64 if name in ("bias", "dropout") else 128
    q, k, v = inputs(backend, 1, 496, heads=heads, kv_heads=1, dims=dims, dtype=dtype)
    ids = torch.bucketize(*(torch.tensor(x, device=q.device) for x in (range(496), [7, 458])))
    mask = ts.Mask.documents(ids[None], causal=heads == 1)
    rule = lambda i, j: (ids[i] == ids[j]) & ((j <= i) | (heads > 1))  # noqa: E731
    check(backend, q, k, v, mask, rule, **alone(name, q, k))


@pytest.mark.parametrize("slope", [2.0, -0.02])
def test_alibi_far_from_the_diagonal(backend, slope):
    """A steep slope leaves whole tiles without weight, unless a score makes up for it."""
    q, k, v = inputs(backend, 1, 140, 800, heads=1, dims=128)
    q[0, 100, 0, 0] = k[0, 300, 0, 0] = 110
    q[0, :100, 0, 0] = q[0, 101:, 0, 0] = 0
    slopes = torch.tensor([slope], device=q.device)
    out = check(backend, q, k, v, causal=True, alibi_slopes=slopes)["out"]
    assert torch.equal(out[0, 100], v[0, 300])


@pytest.mark.parametrize(
    ("dims", "dtype"),
    [(13, BF16), (64, FP16), (80, BF16), (128, BF16), (128, FP16), ((192, 128), BF16), (256, FP16)],
    ids=str,
)
def test_all_together_in_every_kernel_variant(backend, dims, dtype):
    length = 700 if device_of(backend) == "cuda" else 170
    q, k, v = inputs(backend, q_len=length, heads=2, kv_heads=1, dims=dims, dtype=dtype)
    check(backend, q, k, v, causal=True, **everything(q, k))


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_with_a_soft_cap_sinks_and_any_scale(backend, scale):
    q, k, v = inputs(backend, 1, 140, 100)
    options = {"scale": scale, "softcap": 3.0, "sinks": torch.tensor([0.5, 4], device=q.device)}
    check(backend, q, k, v, causal=True, through_lse=True, **options, **everything(q, k))


def test_fp32_on_the_cpu():
    mask, rule = mask_cases.prefix_lm(2, 300, "cpu")
    q, k, v = inputs("cpu", 2, 300, dims=(48, 20), dtype=FP32)
    check("cpu", q, k, v, mask, rule, through_lse=True, softcap=4.0, **everything(q, k))


def speckled(batch, length, device):
    visible = torch.rand(batch, 1, length, length, device=device) < 0.4
    visible[..., :70, 130:] = False
    return ts.Mask.from_dense(visible), lambda i, j: visible[..., i, j]


MASKS = mask_cases.MASKS | {"bitmaps": speckled}


@pytest.mark.parametrize("name", MASKS)
def test_every_mask(backend, name):
    length = 700 if device_of(backend) == "cuda" else 200
    mask, rule = MASKS[name](2, length, device_of(backend))
    q, k, v = inputs(backend, 2, length, heads=1)
    check(backend, q, k, v, mask, rule, **everything(q, k))


@pytest.mark.parametrize(
    ("q_len", "kv_len", "group"), [(1, 100, 4), (5, 130, 3), (3, 70, 32), (70, 90, 7), (140, 65, 4)]
)
def test_packed_heads(backend, q_len, kv_len, group):
    q, k, v = inputs(backend, 1, q_len, kv_len, 2 * group, 2)
    check(backend, q, k, v, causal=True, **everything(q, k))


@pytest.mark.parametrize("name", ALONE)
def test_few_queries_with_many_keys(backend, name):
    """A GPU splits these keys, unless the call drops weights or wants the largest logit."""
    q, k, v = inputs(backend, 1, 2, 1100, 2, 1)
    check(backend, q, k, v, causal=True, **alone(name, q, k))


@pytest.mark.parametrize("axes", ["".join(x) for x in itertools.product("b1", "h1", "q1", "k1")])
def test_the_bias_broadcasts_over_any_axes(backend, axes):
    q, k, v = inputs(backend, 2, 70, 133, heads=2, kv_heads=1)
    shape = [{"b": 2, "h": 2, "q": 70, "k": 133, "1": 1}[axis] for axis in axes]
    bias = bias_for(q, *shape, dtype=FP32 if axes.count("1") % 2 else BF16)
    results = check(backend, q, k, v, bias=bias, causal=True, through_lse=True)
    assert results["d_bias"].dtype == bias.dtype


@pytest.mark.parametrize("shape", [(600, 600), (2, 1, 1, 600), (600, 1), ()], ids=str)
def test_a_bias_shared_by_differently_packed_documents(fast_backend, shape):
    mask, rule = mask_cases.documents(2, 600, device_of(fast_backend), mean=250)
    q, k, v = inputs(fast_backend, 2, 600, dims=16)
    check(fast_backend, q, k, v, mask, rule, bias=bias_for(q, *shape), through_lse=True)


BIAS_LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "heads_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "odd_address": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "odd_stride": lambda x: torch.cat([x, x[..., :3] * math.nan], -1)[..., :-3],
    "expanded_rows": lambda x: x[:, :, :1].expand(x.shape),
    "expanded_keys": lambda x: x[..., :1].expand(x.shape),
    "toeplitz": lambda x: x.as_strided(x.shape, (0, 500, 1, 1)),
}


@pytest.mark.parametrize("layout", BIAS_LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_strides_of_the_bias_do_not_change_the_bits(backend, layout, dtype):
    q, k, v = inputs(backend, 1, 40, 134)
    bias, d_out = BIAS_LAYOUTS[layout](bias_for(q, 1, 2, 40, 134, dtype=dtype)), torch.randn_like(q)
    oracle.assert_same_bits(
        oracle.run(backend, q, k, v, bias=bias, d_out=d_out),
        oracle.run(backend, q, k, v, bias=bias.contiguous(), d_out=d_out),
    )


@pytest.mark.parametrize("softcap", [None, 2.5])
def test_minus_infinity_hides_a_pair(backend, softcap):
    q, k, v = inputs(backend, 1, 140, 270)
    bias = bias_for(q, 2, 140, 270)
    bias[torch.rand_like(bias) < 0.3] = bias[0, :, :128] = bias[:, 5:9] = -math.inf
    results = check(backend, q, k, v, bias=bias, softcap=softcap, return_max_logit=True)
    assert not results["d_bias"][bias.isneginf()].any()
    assert not results["out"][:, 5:9].any()
    assert results["lse"][..., 5:9].isneginf().all()


@pytest.mark.parametrize("softcap", [None, 2.5])
def test_the_cpu_ignores_what_keys_hold_if_the_bias_hides_them(softcap):
    q, k, v = inputs("cpu", 1, 100, 200)
    keep = mask_cases.run_numbers(1, 200, "cpu", 10) % 2 == 0
    options = {"bias": keep[0].float().log(), "d_out": torch.randn_like(q), "softcap": softcap}
    before = oracle.run("cpu", q, k, v, **options)
    k[~keep], v[~keep] = math.nan, math.inf
    oracle.assert_same_bits(before, oracle.run("cpu", q, k, v, **options))


def test_a_mask_hides_any_bias(backend):
    q, k, v = inputs(backend, heads=1)
    bias, d_out = bias_for(q, 150, 150), torch.randn_like(q)
    spoilt = bias.masked_fill(torch.ones_like(bias).triu(1).bool(), math.nan)
    options = {"d_out": d_out, "causal": True, "return_max_logit": True}
    oracle.assert_same_bits(
        oracle.run(backend, q, k, v, bias=bias, **options),
        oracle.run(backend, q, k, v, bias=spoilt, **options),
    )


@pytest.mark.parametrize(
    ("lowest", "dtype"),
    [(-1e4, FP32), (-1e9, FP32), (torch.finfo(FP32).min, FP32), (torch.finfo(BF16).min, BF16)],
    ids=str,
)
def test_padded_rows_of_an_additive_mask(backend, lowest, dtype):
    """Such a row's lse has lost the log of its sum. Beside -1e9, fp32 loses its scores too."""
    q, k, v = inputs(backend, 1, 140, 200, heads=1)
    d_out, visible = torch.randn_like(q), oracle.visibility(q, k)
    bias = torch.zeros(140, 200, dtype=dtype, device=q.device)
    bias[:, 150:] = bias[100:] = bias[3] = lowest
    padded = bias[:, :1] != 0
    results = oracle.run(backend, q, k, v, bias=bias, d_out=d_out)

    scores = visible_scores(q.double(), k.double(), visible)[0, 0]
    same_weights = torch.where(padded, 0 if lowest == -1e4 else -scores, (bias == 0).double().log())
    assert (results.pop("lse")[0, 0][padded[:, 0]] < max(lowest, -1e38) * 0.99).all()
    oracle.assert_accurate(results, q, k, v, visible, d_out, bias=same_weights)


def test_a_bias_without_a_gradient_changes_no_other(backend):
    q, k, v = inputs(backend, heads=1)
    bias, d_out = bias_for(q, 150, 150), torch.randn_like(q)

    def function(q, k, v, _):
        return ts.attention(q, k, v, bias=bias, return_lse=True, backend=backend)

    results = oracle.differentiate(function, q, k, v, d_out=d_out)
    oracle.assert_same_bits(results, oracle.run(backend, q, k, v, bias=bias, d_out=d_out))


@pytest.mark.parametrize("compile_it", [False, True])
def test_only_the_bias_needs_a_gradient(device, compile_it):
    q, k, v = (x.to(device) for x in inputs("cpu", q_len=20))
    bias = bias_for(q, 20, 20).requires_grad_()
    attend = torch.compile(ts.attention, backend="aot_eager") if compile_it else ts.attention
    attend(q, k, v, bias=bias).backward(q)
    assert torch.equal(bias.grad, oracle.run("auto", q, k, v, bias=bias, d_out=q)["d_bias"])


@pytest.mark.parametrize("shape", [(300, 300), (2, 1, 1, 300), (4, 300, 1), (1,)], ids=str)
def test_gradients_are_reproducible(fast_backend, shape):
    q, k, v = inputs(fast_backend, 2, 300, heads=4, kv_heads=2, dims=16)
    options = everything(q, k) | {"bias": bias_for(q, *shape, dtype=FP32), "d_out": q}
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            runs.append(oracle.run(fast_backend, q, k, v, **options))
    finally:
        torch.set_num_threads(threads)
    for other in runs[1:]:
        oracle.assert_same_bits(runs[0], other)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_alibi_with_strided_slopes_and_more_rows_than_keys(backend, dtype):
    q, k, v = inputs(backend, 1, 150, 90)
    slopes = torch.tensor([0.5, 0, -0.03, 0], dtype=dtype, device=q.device)[::2]
    check(backend, q, k, v, alibi_slopes=slopes)


@pytest.mark.parametrize("band", [{}, {"causal": True}, {"window": (20, 3)}], ids=str)
@pytest.mark.parametrize(
    ("k_offsets", "own_slopes"),
    [
        (None, False),
        (None, True),
        ([0, 100, 130, 150, 150, 290], False),
        ([0, 9, 9, 40, 45, 290], True),
    ],
    ids=str,
)
def test_packed_sequences(backend, band, k_offsets, own_slopes):
    q_offsets = [0, 1, 1, 140, 170, 190]  # an empty sequence, and tokens past the last
    q, k, v = inputs(backend, 1, 200, 200 if k_offsets is None else 300, heads=2, kv_heads=1)
    slopes = slopes_for(q, 5) if own_slopes else slopes_for(q)
    offsets = [x and q.new_tensor(x, dtype=torch.int32) for x in (q_offsets, k_offsets)]
    options = {"alibi_slopes": slopes, "dropout": 0.2, "seed": 3, "return_max_logit": True, **band}

    def function(q, k, v, _):
        out, lse, max_logit = ts.attention_varlen(
            q[0], k[0], v[0], *offsets, return_lse=True, backend=backend, **options
        )
        return out[None], lse[None], max_logit

    d_out = torch.randn_like(q)
    with oracle.poisoned_allocations():
        results = oracle.differentiate(function, q, k, v, d_out=d_out)

    visible = q.new_zeros(1, 2, 200, k.shape[1], dtype=torch.bool)
    alibi, every_row = visible.double(), torch.arange(200, device=q.device)
    for number in range(5):
        rows, keys = (slice(*x[number : number + 2]) for x in (q_offsets, k_offsets or q_offsets))
        length = keys.stop - keys.start
        visible[..., rows, keys] = oracle.visibility(q[:, rows], k[:, keys], **band)
        positions = every_row[rows] - rows.stop + length
        alibi[..., rows, keys] = alibi_bias(slopes.expand(5, 2)[number], positions, length)
    factors = dropout_factors(0.2, 3, 1, 2, every_row, k.shape[1])
    oracle.assert_accurate(results, q, k, v, visible, d_out, alibi=alibi, factors=factors)


def kept_pairs(backend, batch, heads, length, **options):
    """As both passes see them, [batch, heads, rows, keys]: `out` and `d_v` pick weights out."""
    eye = torch.eye(length, dtype=BF16, device=device_of(backend))
    v = eye[None, :, None].expand(batch, -1, heads, -1)
    q = v.new_zeros(batch, length, heads, 8)
    results = oracle.run(backend, q, q, v, d_out=v, **options)
    return results["out"].transpose(1, 2) != 0, results["d_v"].permute(0, 2, 3, 1) != 0


@pytest.mark.parametrize(
    ("share", "seed"), [(0.1, 0), (0.5, -(2**63)), (0.9, 2**64 - 1), (1, 5)], ids=str
)
def test_every_back_end_drops_the_same_pairs(backend, share, seed):
    forward, backward = kept_pairs(backend, 2, 2, 136, dropout=share, seed=seed)
    expected = dropout_factors(share, seed, 2, 2, torch.arange(136), 136) != 0
    assert torch.equal(forward.cpu(), expected)
    assert torch.equal(backward.cpu(), expected)


def standard_score(samples):
    """Of the mean of samples that should be independent, with mean 0 and variance 1."""
    return abs(samples.mean().item()) * math.sqrt(samples.numel())


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])
def test_pairs_drop_independently(share):
    def normalised(seed):
        kept = kept_pairs("cpu", 2, 4, 512, dropout=share, seed=seed)[0]
        return (kept.float() - (1 - share)) / math.sqrt(share * (1 - share))

    x = normalised(0)
    assert standard_score(x) < 4.5
    assert standard_score(x * normalised(1)) < 4.5
    assert standard_score(x[0] * x[1]) < 4.5
    assert standard_score(x[:, 1:] * x[:, :-1]) < 4.5
    for rows, keys in itertools.product((0, 1, 2, 8, 64), (-1, 0, 1, 2, 3, 8, 64)):
        if rows or keys:
            assert standard_score(x * x.roll((rows, keys), (2, 3))) < 4.5, (rows, keys)
    for axis in (2, 3):  # the counts of rows and of keys vary as binomial ones do
        assert standard_score((x.sum(axis) ** 2 / 512 - 1) / math.sqrt(2)) < 4.5


def test_lse_and_max_logit_ignore_dropout(backend):
    q, k, v = inputs(backend, heads=1)
    options = {"return_lse": True, "return_max_logit": True, "backend": backend}
    dropped = ts.attention(q, k, v, dropout=0.5, **options)
    torch.testing.assert_close(dropped[1:], ts.attention(q, k, v, **options)[1:], rtol=0, atol=1e-5)


def test_max_logit_ignores_sinks_and_has_no_gradient(backend):
    q, k, v = inputs(backend, 1, 20, heads=2)
    mask = ts.Mask.from_dense(
        torch.arange(2, device=q.device).view(1, 2, 1, 1).expand(1, 2, 20, 20) == 0
    )
    options = {"sinks": q.new_full((2,), 50), "return_max_logit": True, "backend": backend}
    out, max_logit = ts.attention(q.requires_grad_(), k, v, mask, **options)
    largest = (q[0, :, 0].double() @ k[0, :, 0].double().T).max().item() / 8
    assert max_logit.tolist() == [pytest.approx(largest, abs=1e-3), -math.inf]
    assert (out.requires_grad, max_logit.requires_grad, max_logit.dtype) == (True, False, FP32)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"q_len": 0, "kv_len": 9}, {"kv_len": 0}], ids=str)
def test_empty_axes(backend, empty):
    q, k, v = inputs(backend, **{"batch": 2, "q_len": 40, **empty})
    options = everything(q, k) | {"bias": bias_for(q, 2, 1, 1)}
    results = check(backend, q, k, v, **options)
    assert results["max_logit"].isneginf().all()
    assert not results["d_bias"].any()


def dropping(x, bias):
    out, max_logit = ts.attention(2 * x, x, x, bias=bias, dropout=0.3, return_max_logit=True)
    return out + max_logit[:, None]


def step(function, device, seed=1):
    """A result and its gradients, from fixed inputs."""
    x = torch.linspace(0, 999, 1280, device=device).sin().to(BF16).view(1, 40, 2, 16)
    leaves = [x.requires_grad_(), torch.linspace(-1, 1, 40, device=device).requires_grad_()]
    if seed is not None:
        torch.manual_seed(seed)
    out = function(*leaves)
    out.backward(torch.ones_like(out))
    return out, *(leaf.grad for leaf in leaves)


def test_pytorchs_generator_supplies_the_seed(device):
    first, second = step(dropping, device), step(dropping, device, seed=None)
    torch.testing.assert_close(step(dropping, device), first, rtol=0, atol=0)
    assert not torch.equal(first[0], second[0])


def test_only_a_call_that_lacks_a_seed_draws_one():
    q, state = torch.ones(1, 4, 1, 8), torch.get_rng_state()
    ts.attention(q, q, q, dropout=0.0, return_max_logit=True)
    ts.attention(q, q, q, dropout=0.5, seed=3)
    assert torch.equal(torch.get_rng_state(), state)


WRAPPERS = {
    "reentrant": lambda f: lambda *x: checkpoint(f, *x, use_reentrant=True),
    "checkpoint": lambda f: lambda *x: checkpoint(f, *x, use_reentrant=False),
    "compile": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_dropout_inside_pytorchs_wrappers(device, wrapper):
    torch.compiler.reset()
    wrapped = WRAPPERS[wrapper](dropping)
    for seed in (1, 2):
        expected = step(dropping, device, seed)
        torch.testing.assert_close(step(wrapped, device, seed), expected, rtol=0, atol=0)


def test_a_compiled_checkpoint_recomputes_the_same_pairs(device):
    """On a GPU it has a generator of its own, so eager calls are no reference."""
    torch.compiler.reset()
    eye = torch.eye(64, dtype=BF16, device=device)[None, :, None]
    attend = WRAPPERS["checkpoint"](lambda v: ts.attention(eye, eye, v, dropout=0.5))
    attend, v, seen = WRAPPERS["compile"](attend), eye.clone().requires_grad_(), []
    for _ in range(2):
        out = attend(v)
        (d_v,) = torch.autograd.grad(out, v, eye)
        seen.append(out != 0)
        assert torch.equal(seen[-1], d_v.transpose(1, 3) != 0)
    assert not torch.equal(*seen)


def test_a_seed_is_an_integer_or_a_tensor(device):
    torch.compiler.reset()
    q = inputs("cpu", q_len=20)[0].to(device)

    def attend(seed):
        return ts.attention(q, q, q, dropout=0.5, seed=seed)

    compiled = WRAPPERS["compile"](attend)
    for seed in (5, 6, -7):
        expected = attend(seed)
        for same in (np.int64(seed), seed % 2**64, torch.tensor([seed], device=device)):
            assert torch.equal(attend(same), expected)
        assert torch.equal(compiled(seed), expected)
        assert torch.equal(compiled(torch.tensor(seed, device=device)), expected)


def test_a_seed_changed_before_the_backward_pass():
    q, seed = torch.ones(1, 4, 1, 8, requires_grad=True), torch.tensor(1)
    out = ts.attention(q, q, q, dropout=0.5, seed=seed)
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_pairs(gpu_backend):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        kept_pairs(gpu_backend, 1, 2, 128, dropout=0.5)
        with torch.cuda.graph(graph, stream=stream):
            forward, backward = kept_pairs(gpu_backend, 1, 2, 128, dropout=0.5)
        seen = []
        for _ in range(2):
            graph.replay()
            assert torch.equal(forward, backward)
            seen.append(forward.clone())
        assert 0.45 < (seen[0] != seen[1]).float().mean() < 0.55


@pytest.mark.parametrize("compile_it", [False, True])
def test_autocast_keeps_the_precision_of_the_bias_and_slopes(device, compile_it):
    torch.compiler.reset()
    q = torch.randn(1, 20, 2, 8, device=device)
    bias, slopes = bias_for(q, 20, 20), slopes_for(q).half()

    def automatic(q, bias, slopes):
        with torch.autocast(device, BF16):
            return ts.attention(q, q, q, bias=bias, alibi_slopes=slopes)

    function = WRAPPERS["compile"](automatic) if compile_it else automatic
    expected = ts.attention(*[q.to(BF16)] * 3, bias=bias, alibi_slopes=slopes.float())
    assert torch.equal(function(q, bias, slopes), expected)


def test_numpy_arrays():
    q, k, v = inputs("cpu", 2, 30, dtype=FP32)
    options = everything(q, k)
    expected = ts.attention(q, k, v, **options)
    options |= {name: options[name].numpy() for name in ("bias", "alibi_slopes")}
    arrays = q.numpy(), k.numpy(), v.numpy()
    for seed in (7, np.array([7])):
        for got, want in zip(
            ts.attention(*arrays, **options | {"seed": seed}), expected, strict=True
        ):
            assert isinstance(got, np.ndarray)
            assert np.array_equal(got, want)
    assert not np.array_equal(*(ts.attention(*arrays, dropout=0.5) for _ in range(2)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": torch.zeros(10, 11)}, ValueError, r"bias must broadcast.*\[2, 4, 10, 12\].*11\]"),
        ({"bias": torch.zeros(2, 10, 12)}, ValueError, "bias must broadcast"),
        ({"bias": torch.zeros(1, 2, 4, 10, 12)}, ValueError, "bias"),
        ({"bias": torch.zeros(12, dtype=FP16)}, TypeError, "bias must be float32.*got float16"),
        ({"bias": torch.zeros(12, dtype=torch.bool)}, TypeError, "bias.*bool"),
        ({"bias": 1.0}, TypeError, "bias must be a PyTorch tensor"),
        (
            {"alibi_slopes": torch.zeros(2)},
            ValueError,
            r"alibi_slopes.*\[4\] or \[2, 4\], got \[2\]",
        ),
        ({"alibi_slopes": torch.zeros(3, 4)}, ValueError, "alibi_slopes must have shape"),
        ({"alibi_slopes": torch.zeros(())}, ValueError, "alibi_slopes must have shape"),
        ({"alibi_slopes": torch.zeros(4).double()}, TypeError, "alibi_slopes.*float64"),
        ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, ValueError, "has no gradient"),
        ({"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes must be"),
        ({"dropout": -0.1}, ValueError, "dropout must be from 0 to 1, got -0.1"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"dropout": math.nan}, ValueError, "dropout.*nan"),
        ({"dropout": None}, TypeError, "dropout must be a number"),
        ({"dropout": True}, TypeError, "dropout must be a number"),
        ({"dropout": torch.zeros(2)}, TypeError, "dropout must be a number"),
        ({"dropout": 0.1, "seed": 1.0}, TypeError, "seed must be an integer"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed must be from"),
        ({"dropout": 0.1, "seed": torch.zeros(1)}, TypeError, "seed.*int64"),
        ({"dropout": 0.1, "seed": torch.arange(2)}, ValueError, "seed must have one element"),
        ({"return_max_logit": "yes"}, TypeError, "return_max_logit"),
        ({"batch_invariant": None}, TypeError, "batch_invariant"),
        ({"dropout": 0.1, "precision": "int8"}, ValueError, "dropout needs precision 'native'"),
        ({"bias": torch.zeros(1), "precision": "int8"}, ValueError, "bias needs precision"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ts.attention(*inputs("cpu", 2, 10, 12, 4, 2, 16), **options)
