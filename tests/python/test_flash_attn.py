"""`tilesieve.integrations.flash_attn`, against what FlashAttention-2's documentation says."""

import pytest
import torch

from drop_in_support import (
    assert_drops_a_quarter,
    assert_near,
    assert_near_with_gradients,
    each_sequence,
    gaussians,
    never_waiting,
    offsets_of,
)
from tilesieve.integrations import flash_attn

HEADS, KV_HEADS, DIM, BATCH, CAPACITY, PAGE = 4, 2, 32, 3, 96, 16
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"window_size": (9, 4), "softcap": 2.0},
    "half open": {"window_size": (-1, 3)},
    "causal window": {"causal": True, "window_size": (9, 4)},
    "alibi": {"alibi_slopes": (HEADS,)},
    "causal alibi": {"causal": True, "alibi_slopes": (BATCH, HEADS)},
}


@pytest.fixture(params=OPTIONS)
def options(request, device):
    given = OPTIONS[request.param]
    if "alibi_slopes" in given:
        return given | {"alibi_slopes": torch.rand(given["alibi_slopes"], device=device) * 0.3}
    return given


@pytest.mark.parametrize(("q_len", "kv_len"), [(40, 70), (70, 40)])
def test_a_batch(device, options, q_len, kv_len):
    leaves = gaussians(device, (BATCH, q_len, HEADS, DIM), *[(BATCH, kv_len, KV_HEADS, DIM)] * 2)
    with never_waiting(device):
        out, lse, weights = flash_attn.flash_attn_func(*leaves, **options, return_attn_probs=True)
    want, want_lse = map(torch.stack, each_sequence(*leaves, **options))
    assert weights is None
    assert_near(lse, want_lse)
    assert_near_with_gradients(out, want, leaves)


@pytest.mark.parametrize("paged", [False, True])
def test_packed_sequences(device, options, paged):
    rows, keys = [30, 1, 45], [50, 33, 20]
    shape = (12, PAGE) if paged else (sum(keys),)
    q, k, v = leaves = gaussians(device, (sum(rows), HEADS, DIM), *[(*shape, KV_HEADS, DIM)] * 2)
    table = torch.randperm(12).view(BATCH, 4).int().to(device) if paged else None
    given = offsets_of(rows, device), offsets_of(keys, device), max(rows), max(keys)
    with never_waiting(device):
        attend = flash_attn.flash_attn_varlen_func
        out, lse, _ = attend(*leaves, *given, **options, return_attn_probs=True, block_table=table)
        with torch.no_grad():
            inferred = attend(*leaves, *given, **options, block_table=table)

    def apart(x):
        if not paged:
            return x.split(keys)
        return [x[pages].flatten(0, 1)[:n] for pages, n in zip(table, keys, strict=True)]

    want, want_lse = each_sequence(q.split(rows), apart(k), apart(v), **options)
    assert_near(lse, torch.cat(want_lse, 1))
    assert_near(inferred, torch.cat(want))
    assert_near_with_gradients(out, torch.cat(want), leaves)


@pytest.mark.parametrize("form", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_stacked_forms_take_arguments_in_order(device, form):
    (qkv,) = gaussians(device, (BATCH, 20, 3, HEADS, DIM))
    scores = 0.3, False, (9, 4), 2.0, torch.rand(HEADS, device=device)
    offsets, flat = offsets_of([20] * BATCH, device), qkv.flatten(0, 1)
    given = {
        "qkvpacked": (qkv,),
        "kvpacked": (qkv[:, :, 0], qkv[:, :, 1:]),
        "varlen_qkvpacked": (flat, offsets, 20),
        "varlen_kvpacked": (flat[:, 0], flat[:, 1:], offsets, offsets, 20, 20),
    }
    out, _, _ = getattr(flash_attn, f"flash_attn_{form}_func")(
        *given[form], 0, *scores, False, True
    )
    names = "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"
    want, _ = each_sequence(*qkv.unbind(2), **dict(zip(names, scores, strict=True)))
    assert_near_with_gradients(out, torch.stack(want).view(out.shape), [qkv])


def test_dropout(device):
    assert_drops_a_quarter(lambda *x: flash_attn.flash_attn_func(*x, 0.25), device)
    offsets = offsets_of([64, 64], device)

    def packed(*tensors):
        flat = [x.flatten(0, 1) for x in tensors]
        out = flash_attn.flash_attn_varlen_func(*flat, offsets, offsets, 64, 64, 0.25)
        return out.view_as(tensors[0])

    assert_drops_a_quarter(packed, device)


def turned(x, angles, interleaved):
    """Each pair of channels as a complex number."""
    pairs = torch.arange(angles.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = x.to(torch.float64, copy=True)
    turn = torch.complex(angles.cos(), angles.sin())[:, None]
    product = torch.complex(result[..., first], result[..., second]) * turn
    result[..., first], result[..., second] = product.real, product.imag
    return result.to(x.dtype)


@pytest.mark.parametrize("layout", ["entries", "cache_batch_idx", "cache_leftpad", "block_table"])
@pytest.mark.parametrize(("new", "rotary"), [(0, None), (1, "halves"), (5, "interleaved")])
@torch.no_grad()
def test_a_step_with_a_cache(device, options, layout, new, rotary):
    paged, ends, starts, entries = layout == "block_table", [0, 47, 91], [0] * BATCH, range(BATCH)
    shape = (20, PAGE) if paged else (5, CAPACITY)
    shapes = (
        (BATCH, new or 3, HEADS, DIM),
        (2, *shape, KV_HEADS, DIM),
        (2, BATCH, new, KV_HEADS, DIM),
    )
    q, cache, fresh = gaussians(device, *shapes)
    given = {"cache_seqlens": ends}
    if layout in ("cache_batch_idx", "cache_leftpad"):
        entries = given["cache_batch_idx"] = [4, 0, 2]
    if layout == "cache_leftpad":
        starts = given["cache_leftpad"] = [0, 30, 7]
    slots = [torch.arange(CAPACITY) + CAPACITY * entry for entry in entries]
    if paged:
        table = torch.randperm(20)[:18].view(BATCH, 6)
        slots = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
        given["block_table"] = table.tolist()
    given = {name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in given.items()}

    rows, (new_keys, new_values) = list(q), fresh
    if new:
        angles = torch.rand(CAPACITY, 8, dtype=torch.float64, device=device) * 6
        given |= {"k": new_keys, "v": new_values, "rotary_interleaved": rotary == "interleaved"}
        given |= {"rotary_cos": angles.cos().to(q.dtype), "rotary_sin": angles.sin().to(q.dtype)}
        ordered = "causal" in options or "window_size" in options
        rows, new_keys = (
            [
                turned(x[b], angles[n : n + count], rotary == "interleaved")
                for b, n in enumerate(ends)
            ]
            for x, count in ((q, new if ordered else 1), (new_keys, new))
        )
    want_cache, seen = torch.full_like(cache, torch.nan).flatten(1, 2), []
    for own, start, end in zip(slots, starts, ends, strict=True):
        want_cache[:, own[start:end]] = cache.flatten(1, 2)[:, own[start:end]]
    cache = want_cache.view_as(cache).clone()
    for b, (own, start, end) in enumerate(zip(slots, starts, ends, strict=True)):
        want_cache[:, own[end : end + new]] = torch.stack([new_keys[b], new_values[b]])
        seen.append(want_cache[:, own[start : end + new]])

    with never_waiting(device):
        attend = flash_attn.flash_attn_with_kvcache
        out, lse = attend(q, *cache, **given, **options, return_softmax_lse=True)
    want, want_lse = map(torch.stack, each_sequence(rows, *zip(*seen, strict=True), **options))
    assert_near(out, want)
    assert_near(lse, want_lse)
    assert_near(cache.flatten(1, 2).nan_to_num(9), want_cache.nan_to_num(9))


@pytest.mark.parametrize("length", [None, 40])
def test_one_length_for_a_cache_in_another_layout(device, length):
    q, cache = gaussians(device, (BATCH, 1, HEADS, DIM), (2, BATCH, KV_HEADS, CAPACITY, DIM))
    k, v = cache.transpose(2, 3)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
    assert_near(out, torch.stack(next(each_sequence(q, k[:, :length], v[:, :length]))))


def decoding_step(device):
    shapes = [(BATCH, 1, HEADS, DIM), *[(BATCH, CAPACITY, KV_HEADS, DIM)] * 2]
    shapes += [(BATCH, 1, KV_HEADS, DIM)] * 2 + [(CAPACITY, 8)] * 2
    names = "q", "k_cache", "v_cache", "k", "v", "rotary_cos", "rotary_sin"
    given = {name: x.detach() for name, x in zip(names, gaussians(device, *shapes), strict=True)}
    return given | {"cache_seqlens": torch.tensor([3, 40, 70], dtype=torch.int32, device=device)}


def test_they_compile():
    def both(step):
        step_out = flash_attn.flash_attn_with_kvcache(**step, causal=True)
        return step_out, flash_attn.flash_attn_func(step["q"], step["k_cache"], step["v_cache"])

    step = decoding_step("cpu")
    copy = {name: x.clone() for name, x in step.items()}
    got = torch.compile(both, backend="aot_eager", fullgraph=True)(copy)
    torch.testing.assert_close((got, copy), (both(step), step))


@pytest.mark.gpu
def test_a_graph_of_a_step_serves_any_lengths():
    step, graph = decoding_step("cuda"), torch.cuda.CUDAGraph()
    flash_attn.flash_attn_with_kvcache(**step)
    with torch.cuda.graph(graph):
        out = flash_attn.flash_attn_with_kvcache(**step)
    step["cache_seqlens"] += 11
    copy = {name: x.clone() for name, x in step.items()}
    graph.replay()
    torch.testing.assert_close((out, step), (flash_attn.flash_attn_with_kvcache(**copy), copy))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, TypeError, "v must be a PyTorch tensor"),
        ({"k": None, "v": None}, ValueError, "k must be given"),
        ({"rotary_sin": torch.ones(9, 8)}, ValueError, r"rotary_sin must have shape \[96, 8\]"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must be from 0 to 95"),
        ({"cache_seqlens": int32(1, 2)}, ValueError, r"cache_seqlens must have shape \[3\]"),
        ({"cache_leftpad": torch.ones(3)}, TypeError, "cache_leftpad must be int32"),
        ({"block_table": int32([0], [1], [2]), "cache_batch_idx": 1}, ValueError, "must be None"),
        ({"q": torch.ones(BATCH, 1, 3, DIM)}, ValueError, "multiple of k_cache's 2"),
        ({"q": torch.ones(BATCH, 1, HEADS, DIM).half()}, TypeError, "k_cache must have q's dtype"),
        ({"alibi_slopes": torch.ones(5)}, ValueError, "alibi_slopes must have shape"),
        ({"window_size": 3}, TypeError, "window_size must be a pair"),
    ],
)
def test_bad_input_leaves_the_cache_alone(changes, error, message):
    step = decoding_step("cpu")
    before = step["k_cache"].clone()
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_with_kvcache(**step | changes)
    assert torch.equal(step["k_cache"], before)


@pytest.mark.parametrize("slopes", [None, torch.ones(HEADS)], ids=["in place", "copied"])
@pytest.mark.parametrize(
    "changes",
    [
        {"cache_seqlens": int32(3, CAPACITY, 5)},
        {"cache_seqlens": int32(3, -1, 5)},
        {"cache_batch_idx": int32(0, 1, BATCH)},
        {"cache_batch_idx": int32(0, 1, -1)},
        {"cache_leftpad": int32(0, -1, 0)},
        {"cache_leftpad": int32(0, 1, 0), "cache_seqlens": int32(3, CAPACITY, 5)},
    ],
    ids=str,
)
def test_values_outside_the_cache_are_refused(changes, slopes):
    with pytest.raises(ValueError, match=r"kv_lens|page_table|slots|cu_seqlens_k"):
        flash_attn.flash_attn_with_kvcache(**decoding_step("cpu") | changes, alibi_slopes=slopes)
