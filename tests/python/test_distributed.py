"""Context parallelism and DTensors on ranks that talk over the loopback, against one process."""

import datetime
import functools
import json
import multiprocessing
import os
import traceback

import pytest
import torch
from torch import distributed as dist
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel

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


def compare_with_one_process(group, scheme, case, backend="cpu"):
    torch.manual_seed(0)
    make_mask, options = CASES[case]
    mask, band = make_mask(), dict(options)
    length = band.pop("length", LENGTH)
    dtype, tolerance = (oracle.FP32, 1e-4) if backend == "cpu" else (oracle.FP16, 1e-2)
    q, k, v = oracle.inputs(backend, BATCH, length, None, HEADS, KV_HEADS, (16, 8), dtype)
    sinks, d_out = torch.randn(HEADS).to(q.device), torch.randn(BATCH, length, HEADS, 8).to(q)
    d_lse = torch.randn(BATCH, HEADS, length).to(q.device)
    mask = mask and mask.to(q.device)
    scores = {"scale": 0.3, "softcap": 9.0}
    whole = oracle.run(
        backend, q, k, v, mask, sinks=sinks, d_out=d_out, d_lse=d_lse, **band, **scores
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
    torch.testing.assert_close(own, whole, rtol=tolerance, atol=tolerance)


def modifiers(batch, heads, length, bias_shape):
    """The bias, and the other options."""
    options = {"alibi_slopes": torch.rand(batch, heads) / 8, "dropout": 0.3, "seed": -5}
    return torch.randn(*bias_shape, length), options | {"return_max_logit": True}


def compare_modifiers(group):
    torch.manual_seed(0)
    q, k, v = oracle.inputs("cpu", BATCH, 50, None, HEADS, KV_HEADS, 8, oracle.FP32)
    bias, options = modifiers(BATCH, HEADS, 50, (HEADS, 50))
    whole = oracle.run("cpu", q, k, v, bias=bias, d_out=q, **options)
    context = ContextParallel(None, 50, scheme="all_to_all", group=group)
    own = oracle.differentiate(
        lambda q, k, v, _, bias: context.attention(q, k, v, bias=bias, return_lse=True, **options),
        *map(context.shard, (q, k, v)),
        d_out=context.shard(q),
        bias=bias,
    )
    dist.all_reduce(own["d_bias"], group=group)
    for name in ("out", "lse", "d_q", "d_k", "d_v"):
        own[name] = context.unshard(own[name], dim=-1 if name == "lse" else 1)
    torch.testing.assert_close(own, whole, rtol=1e-4, atol=1e-4)

    context = ContextParallel(None, LENGTH, group=group)
    q = torch.randn(1, LENGTH, 2, 8)
    _, max_logit = context.attention(*[context.shard(q)] * 3, return_max_logit=True)
    assert torch.equal(max_logit, ts.attention(q, q, q, return_max_logit=True)[1])
    for name, value in {
        "bias": q[0, :, 0, 0],
        "alibi_slopes": q[0, 0, :, 0],
        "dropout": 0.1,
    }.items():
        with pytest.raises(ValueError, match=f"{name} needs the scheme 'all_to_all'"):
            context.attention(*[context.shard(q)] * 3, **{name: value})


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


@functools.cache
def mesh_of(*shape):
    return DeviceMesh("cpu", torch.arange(RANKS).view(shape))


# The mesh, q's placements, and the batch, heads and KV heads.
SHARDINGS = {
    "batch": ((4,), [Shard(0)], (4, 2, 1)),
    "uneven batch": ((4,), [Shard(0)], (3, 2, 2)),
    "heads": ((4,), [Shard(2)], (2, 8, 4)),
    "fewer KV heads than ranks": ((4,), [Shard(2)], (2, 8, 2)),
    "uneven heads": ((4,), [Shard(2)], (2, 6, 2)),
    "batch and heads": ((2, 2), [Shard(0), Shard(2)], (4, 4, 2)),
    "heads twice": ((2, 2), [Shard(2), Shard(2)], (1, 8, 4)),
    "replicas": ((2, 2), [Replicate(), Shard(0)], (2, 2, 2)),
}


def compare_dtensors(case, compile_it=False):
    torch.manual_seed(0)
    shape, placements, (batch, heads, kv_heads) = SHARDINGS[case]
    mesh = mesh_of(*shape)
    q, k, v = oracle.inputs("cpu", batch, 40, None, heads, kv_heads, (16, 8), oracle.FP32)
    sinks, d_out = torch.randn(heads, requires_grad=True), torch.randn(batch, 40, heads, 8)
    mask = ts.Mask.eviction(torch.randint(40, (batch, kv_heads, 40)))

    def attend(q, k, v, sinks):
        return ts.attention(q, k, v, mask, sinks=sinks, return_lse=True)

    d_lse = torch.randn(batch, heads, 40)
    whole = oracle.differentiate(attend, q, k, v, sinks, d_out, d_lse)
    d_lse = distribute_tensor(d_lse, mesh, [Shard(1) if p.is_shard(2) else p for p in placements])
    q, k, v, d_out = (distribute_tensor(x, mesh, placements) for x in (q, k, v, d_out))
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compile_it else attend
    own = oracle.differentiate(function, q, k, v, sinks, d_out, d_lse)
    assert own["out"].placements == tuple(placements)
    joined = {name: x if name == "d_sinks" else x.full_tensor() for name, x in own.items()}
    torch.testing.assert_close(joined, whole, rtol=1e-4, atol=1e-4)


def compare_modifiers_on_dtensors(case, compile_it=False):
    torch.manual_seed(0)
    shape, placements, (batch, heads, kv_heads) = SHARDINGS[case]
    q, k, v = oracle.inputs("cpu", batch, 40, None, heads, kv_heads, 8, oracle.FP32)
    spread = [distribute_tensor(x, mesh_of(*shape), placements) for x in (q, k, v)]
    d_lse = q[..., 0].mT.contiguous()
    by_head = [Shard(1) if p.is_shard(2) else p for p in placements]
    own_d_lse = distribute_tensor(d_lse, mesh_of(*shape), by_head)
    for bias_shape in [(heads, 40), (batch, 1, 1)][: 1 if compile_it else 2]:
        bias, options = modifiers(batch, heads, 40, bias_shape)

        def attend(q, k, v, _, bias, options=options):
            return ts.attention(q, k, v, bias=bias, return_lse=True, **options)

        whole = oracle.differentiate(attend, q, k, v, d_out=q, d_lse=d_lse, bias=bias)
        if compile_it:
            attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
        own = oracle.differentiate(attend, *spread, d_out=spread[0], d_lse=own_d_lse, bias=bias)
        joined = {name: x if name == "d_bias" else x.full_tensor() for name, x in own.items()}
        torch.testing.assert_close(joined, whole, rtol=1e-4, atol=1e-4)


def replicas_drop_alike():
    q = distribute_tensor(torch.randn(1, 20, 2, 8), mesh_of(4), [Replicate()])
    torch.manual_seed(dist.get_rank())
    own = ts.attention(q, q, q, dropout=0.5).to_local()
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


def compare_sdpa_on_dtensors():
    torch.manual_seed(0)
    q, visible = torch.randn(4, 4, 20, 8), torch.rand(4, 1, 20, 20) < 0.7
    for axis in (0, 1):
        own = distribute_tensor(q, mesh_of(4), [Shard(axis)])
        mask = distribute_tensor(visible, mesh_of(4), [Shard(0)])
        out = ts.scaled_dot_product_attention(own, own, own, mask, is_causal=True)
        expected = ts.scaled_dot_product_attention(q, q, q, visible.tril())
        torch.testing.assert_close(out.full_tensor(), expected)


def refuse_sharded_sequences():
    q = torch.zeros(1, 16, 2, 8)
    by_token, by_head = (distribute_tensor(q, mesh_of(4), [Shard(axis)]) for axis in (1, 2))
    with pytest.raises(ValueError, match="q may be sharded by batch or by heads only"):
        ts.attention(by_token, by_token, by_token)
    with pytest.raises(TypeError, match="k must be a DTensor"):
        ts.attention(by_head, q, q)
    for function in (ts.attention, ts.scaled_dot_product_attention):
        sharded = context_parallel(mesh_of(4), buffers=[q.clone()], buffer_seq_dims=[1])
        with sharded, pytest.raises(RuntimeError, match="context_parallel"):
            function(q, q, q)
        function(q, q, q)


SCHEMES = ("gather", "all_to_all")
CHECKS = {
    f"{scheme}, {case}": functools.partial(compare_with_one_process, scheme=scheme, case=case)
    for scheme in SCHEMES
    for case in CASES
} | {"bad input": refuse_bad_input, "modifiers": compare_modifiers}
DTENSOR_CHECKS = {case: functools.partial(compare_dtensors, case) for case in SHARDINGS} | {
    "compiled": functools.partial(compare_dtensors, "batch and heads", compile_it=True),
    **{f"modifiers, {x}": functools.partial(compare_modifiers_on_dtensors, x) for x in SHARDINGS},
    "modifiers, compiled": functools.partial(compare_modifiers_on_dtensors, "heads", True),
    "replicas drop alike": replicas_drop_alike,
    "sdpa": compare_sdpa_on_dtensors,
    "sharded sequences": refuse_sharded_sequences,
}
PATIENCE = datetime.timedelta(seconds=120)


def join(rank, ranks, folder, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)


def outcome_of(check, *arguments):
    try:
        check(*arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


def run_rank(rank, folder):
    join(rank, RANKS, folder, "gloo")
    pair, _ = dist.new_subgroups(2, timeout=PATIENCE)
    outcomes = {
        f"{dist.get_world_size(group)}, {name}": outcome_of(check, group)
        for group in (pair, None)
        for name, check in CHECKS.items()
    }
    outcomes |= {name: outcome_of(check) for name, check in DTENSOR_CHECKS.items()}
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


def start(function, arguments, ranks):
    multiprocessing.set_forkserver_preload(["torch", "torch.distributed.tensor.experimental"])
    torch.multiprocessing.start_processes(function, arguments, ranks, start_method="forkserver")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting ranks is slow, so one set of them runs every check."""
    folder = tmp_path_factory.mktemp("ranks")
    start(run_rank, (folder,), RANKS)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize(
    "check", [*(f"{ranks}, {name}" for ranks in (2, 4) for name in CHECKS), *DTENSOR_CHECKS]
)
def test_on_every_rank(outcomes, check):
    for rank, own in enumerate(outcomes):
        assert own[check] == "passed", f"rank {rank}: {own[check]}"


def run_rank_on_the_gpu(rank, ranks, folder, backend):
    join(rank, ranks, folder, backend)
    for scheme in SCHEMES:
        for case in ("full", "causal window", "documents", "mask for each KV head", "irregular"):
            compare_with_one_process(None, scheme, case, "sm90")
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [(None, 1), ("gloo", 2)], ids=["nccl", "gloo"])
def test_ranks_on_one_gpu(backend, ranks, tmp_path):
    """With no backend named, PyTorch takes NCCL."""
    start(run_rank_on_the_gpu, (ranks, tmp_path, backend), ranks)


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
