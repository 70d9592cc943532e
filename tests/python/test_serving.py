"""`append_kv` and `merge`; and all serving calls under the compiler, in graphs and on bad input."""

import math

import pytest
import torch

import tilesieve as ts
from oracle import BF16, FP16, FP32, among_nans, device_of
from serving_support import E4M3, assert_equal, batch_of, check, integers

gpu = pytest.mark.gpu


def bits(values):
    return values.contiguous().view(torch.uint8)


@pytest.mark.parametrize(
    ("dtype", "stored", "dims"),
    [(BF16, BF16, (64, 32)), (FP16, FP16, (21, 3)), (FP32, FP32, (8, 8)), (BF16, E4M3, (32, 20))],
)
def test_append_kv(backend, dtype, stored, dims):
    device = device_of(backend)
    new = [among_nans((torch.randn(40, 2, d, device=device) * 200).to(dtype)) for d in dims]
    caches = [torch.randn(9, 2, 5, d, device=device).to(stored).transpose(1, 2) for d in dims]
    slots = torch.randperm(45, device=device)[:40]
    slots[::7] = -1 - slots[::7]
    by_head = torch.tensor([0.3, 7.0], device=device)
    scales = {"k_scale": by_head, "v_scale": 0.5} if stored == E4M3 else {}

    expected = [cache.float() for cache in caches]
    kept = slots >= 0
    for cache, x, scale in zip(expected, new, (by_head[:, None], 0.5), strict=True):
        x = (x.float() / scale).clamp(-448, 448) if scales else x.float()
        cache[slots[kept] // 5, slots[kept] % 5] = x[kept]
    ts.append_kv(*new, *caches, slots, backend=backend, **scales)
    assert_equal(map(bits, caches), (bits(x.to(stored)) for x in expected))


def test_a_latent_cache_stores_its_keys_alone(device):
    k, cache = torch.randn(2, 1, 576, device=device), torch.zeros(1, 2, 1, 576, device=device)
    ts.append_kv(k, -k[..., :512], cache, cache[..., :512], integers([1, 0], device))
    assert torch.equal(cache[0], k.flip(0))


def merged_in_float64(outs, lses):
    outs, lses = torch.stack(outs).double(), torch.stack(lses).double()
    return (lses.softmax(0).mT[..., None] * outs).sum(0), lses.logsumexp(0)


@pytest.mark.parametrize(
    ("parts", "shape", "dtype"),
    [(1, (3, 2, 8), FP32), (3, (2, 5, 3, 64), BF16), (40, (5, 3, 13), FP16)],
)
def test_merge(backend, parts, shape, dtype):
    device = device_of(backend)
    outs = [among_nans(torch.randn(shape, device=device).to(dtype)) for _ in range(parts)]
    lses = [500 + 3 * torch.randn(shape[:-1], device=device).mT for _ in range(parts)]
    out, lse = ts.merge(outs, lses, backend=backend)
    exact = merged_in_float64(outs, lses)
    assert (out.dtype, lse.dtype) == (dtype, FP32)
    torch.testing.assert_close(out.double(), exact[0], rtol=torch.finfo(dtype).eps, atol=1e-4)
    torch.testing.assert_close(lse.double(), exact[1], rtol=0, atol=1e-4)


def test_merge_passes_over_parts_that_saw_nothing(backend):
    device = device_of(backend)
    outs = torch.tensor([[math.nan, math.nan, 1], [2, math.nan, 1]], device=device)
    lses = torch.tensor([[-math.inf, -math.inf, math.nan], [3, -math.inf, 0]], device=device)
    out, lse = ts.merge(outs.view(2, 3, 1, 1), lses.view(2, 1, 3), backend=backend)
    assert str(out.flatten().tolist()) == "[2.0, 0.0, nan]"
    assert str(lse.flatten().tolist()) == "[3.0, -inf, nan]"


def test_merged_parts_have_the_gradients_of_the_whole():
    q, k, v = leaves = [torch.randn(1, 9, 2, 8, requires_grad=True) for _ in range(3)]
    whole = ts.attention(q, k, v, causal=True, return_lse=True)
    early = ts.attention(q, k[:, :4], v[:, :4], window=(None, 5), return_lse=True)
    late = ts.attention(q, k[:, 4:], v[:, 4:], causal=True, return_lse=True)
    merged = ts.merge(*zip(early, late, strict=True))
    seeds = [torch.randn_like(x) for x in whole]
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, seeds) for x in (merged, whole)))


@pytest.mark.parametrize("latent", [False, True])
def test_a_compiled_step(device, latent):
    def step(q, k, k_cache, v_cache, slots, table, lengths, scale, out):
        v_cache = k_cache[..., :32] if latent else v_cache
        scales = {"k_scale": scale, "v_scale": 0.5}
        ts.append_kv(k, k[..., :32], k_cache, v_cache, slots, **scales)
        parts = [
            ts.paged_attention(q, k_cache, v_cache, table, lengths, return_lse=True, **options)
            for options in ({"out": out, **scales}, {"window": (3, 0), **scales})
        ]
        return ts.merge([x for x, _ in parts], [x for _, x in parts])

    def run(function):
        torch.manual_seed(0)
        backend = "sm90" if device == "cuda" else "cpu"
        batch = batch_of(backend, [(1, 20), (1, 5)], dims=(64, 32), stored=E4M3)
        k = torch.randn(2, 2, 64, device=device, dtype=BF16)
        slots = batch.page_table[[0, 1], [1, 0]] * 16 + integers([3, 4], device)
        scale, out = torch.tensor(0.5, device=device), torch.zeros_like(batch.q[..., :32])
        results = function(batch.q, k, *batch[1:3], slots, *batch[3:5], scale, out)
        return *results, out, bits(batch.k_cache), bits(batch.v_cache)

    compiler = "inductor" if device == "cuda" else "aot_eager"
    assert_equal(run(torch.compile(step, fullgraph=True, backend=compiler)), run(step))


@gpu
def test_one_graph_serves_any_lengths_and_pages(gpu_backend):
    def batch(requests):
        each = batch_of(gpu_backend, requests, (8, 2), 128)
        table = integers([[-1] * 400] * 3, "cuda")
        table[:, : each.page_table.shape[1]] = each.page_table
        caches = [torch.cat([x, x.new_zeros(500 - len(x), *x.shape[1:])]) for x in each[1:3]]
        q = torch.cat([each.q, each.q.new_zeros(200 - len(each.q), 8, 128)])
        return each._replace(q=q, k_cache=caches[0], v_cache=caches[1], page_table=table)

    held, graph = batch([(1, 1)] * 3), torch.cuda.CUDAGraph()
    held.attend(gpu_backend)
    with torch.cuda.graph(graph):
        results = ts.paged_attention(*held[:6], return_lse=True, backend=gpu_backend)
    for requests in ([(1, 6000), (4, 50), (0, 0)], [(190, 900), (1, 3000), (9, 9)]):
        other = batch(requests)
        for target, source in zip(held[:6], other[:6], strict=True):
            target.copy_(source)
        graph.replay()
        assert_equal(results, check(gpu_backend, other))


# Values, which a GPU has to check for itself: the argument, an entry, its value, and the message.
BAD_VALUES = [
    ("page_table", (1, 2), -1, r"page_table must name one of the cache's 53 pages.*\[1, 2\] is -1"),
    ("page_table", (0, 43), 53, r"page_table must.*\[0, 43\] is 53"),
    ("kv_lens", 1, -2, "kv_lens must be from 0 to 720.*entry 1 is -2"),
    ("kv_lens", 2, 2**31 - 1, "kv_lens must be from 0 to 720.*entry 2 is 2147483647"),
    ("cu_seqlens_q", 0, 1, "cu_seqlens_q must ascend from 0 to at most 74.*entry 0 is 1"),
    ("cu_seqlens_q", 2, 0, "cu_seqlens_q must.*entry 2 is 0, after 1"),
    ("cu_seqlens_q", 3, 75, "cu_seqlens_q must.*entry 3 is 75"),
    ("parents", 2, 1, "parents must be -1 or an earlier token.*entry 2, token 1 of 3, is 1"),
    ("parents", 9, 0, "parents must be -1, 0, 1.*more than 64.*entry 9, token 5 of 70, is 0"),
    ("v_scale", 1, 0, "v_scale must be finite and positive.*head 1 it is 0"),
]


def good_arguments(backend):
    batch = batch_of(backend, [(1, 700), (3, 40), (70, 70)], stored=E4M3)
    device = batch.q.device
    return {
        **dict(zip(batch._fields[:6], batch, strict=False)),
        "parents": integers([-1, -1, 0, 0, *range(-1, 69)], device),
        "k_scale": 1.0,
        "v_scale": torch.ones(2, device=device),
        "backend": backend,
    }


@pytest.mark.parametrize(("name", "index", "value", "message"), BAD_VALUES)
def test_bad_values(fast_backend, name, index, value, message):
    good = good_arguments(fast_backend)
    bad = good | {name: good[name].clone()}
    bad[name][index] = value
    if fast_backend != "cpu":
        assert all(x.isnan().all() for x in ts.paged_attention(**bad, return_lse=True))
        bad, message = good, f"{message}.*earlier call"
    with pytest.raises(ValueError, match=message):
        ts.paged_attention(**bad)
    assert ts.paged_attention(**good).isfinite().all()


def test_a_bad_slot(fast_backend):
    device = device_of(fast_backend)
    room, new = torch.zeros(2, 4, 4, 1, 8, device=device), torch.ones(2, 1, 8, device=device)
    slots = integers([3, 8], device)
    message = "slots must be below 8, the cache's pages x page_size; entry 1 is 8"
    if device == "cuda":
        ts.append_kv(new, new, *room[:, :2], slots, backend=fast_backend)
        assert room[:, 0, 3].isnan().all()
        room[:, 0, 3] = 0
        slots, message = integers([0, 1], device), f"{message}.*earlier call"
    with pytest.raises(ValueError, match=message):
        ts.append_kv(new, new, *room[:, :2], slots, backend=fast_backend)
    assert not room.any()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: x[None], ValueError, r"q must have shape \[tokens, heads, head_dim\]"),
        ("q", lambda x: x[:, :3], ValueError, "q's 3 heads must be a multiple of k_cache's 2"),
        ("q", lambda x: x[..., :8], ValueError, "q and k_cache must have the same head dim"),
        ("q", lambda x: x.double(), TypeError, "q must be bfloat16, float16 or float32, got"),
        ("q", lambda x: x.clone().requires_grad_(), RuntimeError, "q needs a gradient"),
        ("k_cache", lambda x: x.half(), TypeError, "k_cache must be float8_e4m3fn or have q's"),
        ("k_cache", lambda x: x[0], ValueError, r"k_cache must have shape \[pages, page_size"),
        ("v_cache", lambda x: x.to(BF16), TypeError, "k_cache and v_cache must have one dtype"),
        ("v_cache", lambda x: x[:, :8], ValueError, "must have the same pages, page_size"),
        ("v_cache", lambda x: x[..., ::2], ValueError, "last axis must have a stride of 1, got 2"),
        ("page_table", lambda x: x.float(), TypeError, "page_table must be int32 or int64, got"),
        ("page_table", lambda x: x[0], ValueError, r"shape \[requests, max_pages\], got \[45\]"),
        ("kv_lens", lambda x: x[:2], ValueError, r"kv_lens must have shape \[3\], got \[2\]"),
        ("cu_seqlens_q", lambda x: x[1:], ValueError, r"cu_seqlens_q must have shape \[4\]"),
        ("cu_seqlens_q", lambda _: None, ValueError, "page_table's 3 requests, got 74"),
        ("parents", lambda x: x[1:], ValueError, r"parents must have shape \[74\]"),
        ("causal", lambda _: False, ValueError, "parents needs causal=True"),
        ("k_scale", lambda _: None, ValueError, "k_scale is missing, and the cache is float8"),
        ("k_scale", lambda _: -1, ValueError, "k_scale must be finite and positive.*got -1"),
        ("v_scale", lambda x: x.repeat(2), ValueError, r"one value or have shape \[2\], got \[4\]"),
        ("sinks", lambda _: torch.ones(2), ValueError, r"sinks must have shape \[4\]"),
        ("out", lambda _: torch.ones(74, 4, 64), TypeError, "out must be bfloat16, got float32"),
        ("window", lambda _: (-1, 0), ValueError, "window's left side must be at least 0"),
    ],
)
def test_bad_arguments(name, change, error, message):
    arguments = good_arguments("cpu")
    with pytest.raises(error, match=message):
        ts.paged_attention(**arguments | {name: change(arguments.get(name))})


def test_bad_arguments_of_append_kv_and_merge():
    new, cache, lse = torch.ones(2, 1, 8), torch.ones(2, 4, 1, 8), torch.ones(1, 2)
    with pytest.raises(ValueError, match=r"v must have shape \[2, 1, 8\], got \[1, 1, 8\]"):
        ts.append_kv(new, new[:1], cache, cache, [0, 1])
    with pytest.raises(ValueError, match="k_scale was given, and the cache is float32"):
        ts.append_kv(new, new, cache, cache, [0, 1], k_scale=1)
    with pytest.raises(ValueError, match="k_cache must be writable"):
        ts.append_kv(new, new, cache.numpy().astype(">f4"), cache, [0, 1])
    with pytest.raises(ValueError, match=r"outs and lses must have one length.*got 2 and 1"):
        ts.merge([new, new], [lse])
    with pytest.raises(ValueError, match=r"lses\[1\] must have shape \[1, 2\], got \[2, 1\]"):
        ts.merge([new, new], [lse, lse.T])
    with pytest.raises(TypeError, match="outs must have one dtype, got float32 and float16"):
        ts.merge([new, new.half()], [lse, lse])
