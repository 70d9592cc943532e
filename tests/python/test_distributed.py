"""Context parallelism on gloo ranks over the loopback interface, against one process."""

import datetime
import functools
import json
import multiprocessing
import os
import traceback

import pytest
import torch
from torch import distributed as dist

import mask_cases
import oracle
import tilesieve as ts
from tilesieve._lab.workloads import masks
from tilesieve._lab.workloads.packings import built_in_packing
from tilesieve.distributed import ContextParallel, deal

RANKS, BATCH, HEADS, KV_HEADS = 4, 2, 8, 2
LENGTH = 651  # six blocks, the last short, and no multiple of the ranks


def of_cases(name):
    return lambda: mask_cases.MASKS[name](BATCH, LENGTH, "cpu")[0]


def by_head(heads):
    return lambda: ts.Mask.eviction(torch.randint(LENGTH, (BATCH, heads, LENGTH)))


def irregular():
    return ts.Mask.from_dense(torch.rand(1, KV_HEADS, LENGTH, LENGTH) < 0.3)


# The mask, and ContextParallel's options.
CASES = {
    "full": (lambda: None, {}),
    "causal window": (lambda: None, {"causal": True, "window": (200, None)}),
    "documents": (of_cases("documents"), {}),
    "shared prefix": (of_cases("shared_prefix"), {}),
    "padding": (of_cases("padding"), {"causal": True}),
    "two runs in a window": (of_cases("row_indices_false_4"), {"window": (300, 150)}),
    "mask for each KV head": (by_head(KV_HEADS), {}),
    "mask for each head": (by_head(HEADS), {}),
    "irregular": (irregular, {"causal": True}),
    "idle ranks": (lambda: None, {"causal": True, "length": 3}),
}


def compare_with_one_process(group, scheme, case):
    torch.manual_seed(0)
    make_mask, options = CASES[case]
    mask, band = make_mask(), dict(options)
    length = band.pop("length", LENGTH)
    q, k, v = oracle.inputs("cpu", BATCH, length, None, HEADS, KV_HEADS, (16, 8), oracle.FP32)
    sinks, d_out = torch.randn(HEADS), torch.randn(BATCH, length, HEADS, 8)
    d_lse = torch.randn(BATCH, HEADS, length)
    scores = {"scale": 0.3, "softcap": 9.0}
    whole = oracle.run(
        "cpu", q, k, v, mask, sinks=sinks, d_out=d_out, d_lse=d_lse, **band, **scores
    )

    context = ContextParallel(mask, length, scheme=scheme, group=group, **band)
    own = oracle.differentiate(
        lambda q, k, v, sinks: context.attention(q, k, v, sinks=sinks, return_lse=True, **scores),
        *map(context.shard, (q, k, v)),
        sinks,
        context.shard(d_out),
        context.shard(d_lse, dim=2),
    )
    dist.all_reduce(own["d_sinks"], group=group)
    for name in ("out", "lse", "d_q", "d_k", "d_v"):
        own[name] = context.unshard(own[name], dim=-1 if name == "lse" else 1)
    torch.testing.assert_close(own, whole, rtol=1e-4, atol=1e-4)


def refuse_bad_input(group):
    ids = torch.arange(LENGTH) // (100 if dist.get_rank(group) else 400)
    with pytest.raises(ValueError, match="different masks"):
        ContextParallel(ts.Mask.documents(ids), LENGTH, group=group)
    context = ContextParallel(None, LENGTH, scheme="all_to_all", group=group)
    q = torch.zeros(1, LENGTH, 3, 8)
    with pytest.raises(ValueError, match=r"q must have this rank's \d+ tokens"):
        context.attention(q, q, q)
    with pytest.raises(ValueError, match="multiple of the"):
        context.attention(*[context.shard(q)] * 3)


CHECKS = {
    f"{scheme}, {case}": functools.partial(compare_with_one_process, scheme=scheme, case=case)
    for scheme in ("gather", "all_to_all")
    for case in CASES
} | {"bad input": refuse_bad_input}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    patience = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    pair, _ = dist.new_subgroups(2, timeout=patience)
    outcomes = {}
    for group in (pair, None):
        for name, check in CHECKS.items():
            try:
                check(group)
                outcome = "passed"
            except (Exception, pytest.fail.Exception):
                outcome = traceback.format_exc()
            outcomes[f"{dist.get_world_size(group)}, {name}"] = outcome
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting ranks is slow, so one set of them runs every check."""
    folder = tmp_path_factory.mktemp("ranks")
    multiprocessing.set_forkserver_preload(["torch"])
    torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="forkserver")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_on_every_rank(outcomes, ranks, check):
    for rank, own in enumerate(outcomes):
        assert own[f"{ranks}, {check}"] == "passed", f"rank {rank}: {own[f'{ranks}, {check}']}"


@pytest.mark.parametrize("name", masks.NAMES)
def test_eight_ranks_share_the_suites_masks_evenly(name):
    length = 32768
    pattern = masks.pattern_of(name, built_in_packing(length))
    indices, causal = pattern.indices, pattern.causal
    mask = None if indices is None else ts.Mask.from_row_indices(indices[None, None], causal)
    dealt = deal(mask, length, 8, causal=causal)
    assert sorted(block for own in dealt.blocks for block in own) == list(range(length // 128))
    mean = sum(dealt.live_tiles) / 8
    assert all(abs(tiles - mean) <= 0.1 * mean for tiles in dealt.live_tiles)
    assert dealt.imbalance == pytest.approx(max(dealt.live_tiles) / mean - 1)
    # A plan may keep a tile that is empty, but drops none that is not.
    live = (pattern.pairs_by_tile(128) > 0).sum(axis=1)
    for own, planned in zip(dealt.blocks, dealt.live_tiles, strict=True):
        assert live[list(own)].sum() <= planned <= 1.05 * live[list(own)].sum()


def test_errors_need_no_ranks():
    mask = ts.Mask.documents([0] * 10)
    with pytest.raises(ValueError, match="whole sequence, 20 tokens"):
        deal(mask, 20, 2)
    with pytest.raises(ValueError, match="ranks must be at least 1"):
        deal(mask, 10, 0)
    with pytest.raises(ValueError, match="scheme must be"):
        ContextParallel(mask, 10, scheme="ring")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ContextParallel(mask, 10)
