"""Paged caches for tests, and what attention over them should give."""

import itertools
import math
from typing import NamedTuple

import torch

import tilesieve as ts
from oracle import BF16, among_nans, assert_accurate, device_of, poisoned_allocations

E4M3 = torch.float8_e4m3fn


class Batch(NamedTuple):
    """The positional arguments of `paged_attention`, and each request's keys and values."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    page_table: torch.Tensor
    kv_lens: torch.Tensor
    cu_seqlens_q: torch.Tensor
    keys: list
    values: list

    def attend(self, backend, **options):
        with poisoned_allocations():
            return ts.paged_attention(*self[:6], return_lse=True, backend=backend, **options)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(q, keys, values, new_tokens, page_size):
    """On shuffled pages. What no request owns is NaN, and unused entries of the table are wild."""
    counts = [math.ceil(len(k) / page_size) for k in keys]
    free = iter(torch.randperm(sum(counts) + 1).tolist())
    table = [[next(free) if i < n else 10**9 for i in range(max(counts) + 1)] for n in counts]
    table = integers(table, q.device)
    caches = []
    for parts in (keys, values):
        shape = (sum(counts) + 1, page_size, *parts[0].shape[1:])
        cache = torch.full(shape, math.nan, device=q.device)
        for row, part in zip(table, parts, strict=True):
            index = torch.arange(len(part), device=q.device)
            cache[row[index // page_size], index % page_size] = part.float()
        caches.append(cache.to(parts[0].dtype))
    lengths = integers([len(k) for k in keys], q.device)
    offsets = integers([0, *itertools.accumulate(new_tokens)], q.device)
    return Batch(q, *caches, table, lengths, offsets, keys, values)


def batch_of(backend, requests, heads=(4, 2), dims=64, page_size=16, dtype=BF16, stored=None):
    """`requests` are pairs: (new tokens, all keys)."""
    device = device_of(backend)
    dims = (dims, dims) if isinstance(dims, int) else dims
    new_tokens = [new for new, _ in requests]
    q = among_nans(torch.randn(sum(new_tokens), heads[0], dims[0], device=device).to(dtype))
    keys, values = (
        [torch.randn(n, heads[1], dim, device=device).to(stored or dtype) for _, n in requests]
        for dim in dims
    )
    return paged(q, keys, values, new_tokens, page_size)


def visible_pairs(new, length, causal=True, window=None, parents=None):
    """Booleans [new, length]. Each token is judged as the last of its own path."""
    old = length - new
    parents = range(-1, new - 1) if parents is None else parents
    left, right = window or (None, None)
    right = 0 if causal else right
    visible = torch.zeros(new, length, dtype=torch.bool)
    for token in range(new):
        path = [token]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        seen = [*range(old), *(old + node for node in path)]
        seen = seen if left is None else seen[-left - 1 :]
        seen += range(old + token + 1, length)[:right]
        visible[token, [key for key in seen if key >= 0]] = True
    return visible


def check(backend, batch, **options):
    """Holds all requests together to the accuracy rule, and returns `out` and `lse`."""
    out, lse = batch.attend(backend, **options)
    offsets = batch.cu_seqlens_q.tolist()
    band = {name: options[name] for name in ("causal", "window") if name in options}
    parents = options["parents"].tolist() if "parents" in options else None
    blocks = [
        visible_pairs(end - begin, len(k), parents=parents and parents[begin:end], **band)
        for (begin, end), k in zip(itertools.pairwise(offsets), batch.keys, strict=True)
    ]
    padding = torch.zeros(len(out) - offsets[-1], 0, dtype=torch.bool)
    visible = torch.block_diag(*blocks, padding).to(out.device)

    def unscaled(parts, name):
        scale = torch.as_tensor(options.get(name, 1), device=out.device).double().reshape(-1, 1)
        return torch.cat([part.double() for part in parts])[None] * scale

    assert_accurate(
        {"out": out[None], "lse": lse[None]},
        batch.q[None].nan_to_num(),
        unscaled(batch.keys, "k_scale"),
        unscaled(batch.values, "v_scale"),
        visible.expand(1, out.shape[1], -1, -1),
        torch.zeros_like(out)[None],
        **{name: options[name] for name in ("sinks", "scale", "softcap") if name in options},
    )
    return out, lse


def assert_equal(first, second):
    for ours, theirs in zip(first, second, strict=True):
        assert torch.equal(ours, theirs)
