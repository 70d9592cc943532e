"""Attention on DTensors. Batch entries and heads are independent, so each rank takes its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilesieve import _seeds
from tilesieve._options import Inputs, Options, Wanted


def attend(
    attend_locally: Callable[..., Any], inputs: Inputs, options: Options, wanted: Wanted
) -> Any:
    """The results are sharded as q is, and k and v are brought into line with it."""
    q, k, v, sinks, bias = inputs
    packed = options.cu_seqlens_q is not None
    for name, x in (("q", q), ("k", k), ("v", v)):
        _require_independent_shards(x, name, q, packed)
    head_axis, mesh = q.ndim - 2, q.device_mesh
    heads, kv_heads = q.shape[head_axis], k.shape[head_axis]
    if kv_heads == 0 or heads % kv_heads or v.shape[head_axis] != kv_heads:
        raise ValueError(
            f"q's {heads} heads must be a multiple of k's {kv_heads}, and v must have as many as "
            f"k, got {v.shape[head_axis]}"
        )
    layout = [p if p.is_shard() else Replicate() for p in q.placements]
    first, count, parts = _own_range(mesh, layout, head_axis, heads)
    first_entry, entries, _ = _own_range(mesh, layout, 0, q.shape[0])

    if kv_heads % parts == 0:
        k, v = (_local(x, layout, layout) for x in (k, v))
    else:  # some KV head serves several ranks
        whole_heads = [Replicate() if p.is_shard(head_axis) else p for p in layout]
        served = [head // (heads // kv_heads) for head in range(first, first + count)]
        served = served[:1] if served[:1] == served[-1:] else served
        k, v = (_local(x, whole_heads, layout)[..., served, :] for x in (k, v))
    if sinks is not None:
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape [{heads}], got {list(sinks.shape)}")
        sinks = _own_part(sinks[None], "sinks", q, layout)[0]
    if bias is not None:
        bias = _own_part(bias[(None,) * (4 - bias.ndim)], "bias", q, layout)
    if (slopes := options.alibi_slopes) is not None:
        if slopes.ndim not in (1, 2) or slopes.shape[-1] != heads:
            raise ValueError(
                f"alibi_slopes must have shape [{heads}] or [batch, {heads}], got "
                f"{list(slopes.shape)}"
            )
        slopes = _own_part(slopes[(None,) * (2 - slopes.ndim)], "alibi_slopes", q, layout)
    seed = _seeds.of_shard(_common_seed(options, q, layout), first_entry, first)

    mask: Any = options.mask
    if mask is not None:
        mask = mask._shard((first_entry, entries, q.shape[0]), (first, count, heads))
    rows, keys = (
        x.full_tensor() if isinstance(x, DTensor) else x
        for x in (options.cu_seqlens_q, options.cu_seqlens_k)
    )
    own = Inputs(_local(q, layout, layout), k, v, sinks, bias)
    options = Options(mask, rows, keys, slopes, seed, *options[5:])
    out, lse, *more = attend_locally(own, options, Wanted(True, wanted.max_logit))

    out = _joined(out, mesh, layout, (*q.shape[:-1], out.shape[-1]))
    max_logit = None
    if wanted.lse:
        by_head = [Shard(head_axis - 1) if p.is_shard(head_axis) else p for p in layout]
        lse = _joined(lse, mesh, by_head, (*q.shape[:-3], heads, q.shape[-3]))
    if wanted.max_logit:
        by_head = [Shard(0) if p.is_shard(head_axis) else Replicate() for p in layout]
        of_ranks = [
            Partial("max") if p.is_shard(0) else each
            for p, each in zip(layout, by_head, strict=True)
        ]
        max_logit = _joined(more[0], mesh, of_ranks, (heads,)).redistribute(placements=by_head)
    return wanted.of(out, lse, max_logit)


def _own_part(x: Any, name: str, q: Any, layout: Sequence[Any]) -> Any:
    """This rank's share of `x`: [batch or 1, heads or 1, ...], a DTensor or whole on each rank."""
    wanted: list[Any] = []
    for p in layout:
        axis = 0 if p.is_shard(0) else 1
        if not p.is_shard() or x.shape[axis] == 1:
            wanted.append(Replicate())
        elif x.shape[axis] == q.shape[p.dim]:
            wanted.append(Shard(axis))
        else:
            raise ValueError(
                f"{name} must have 1 or all {q.shape[p.dim]} of q's "
                f"{('batch entries', 'heads')[axis]}, got {x.shape[axis]}"
            )
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, q.device_mesh, [Replicate()] * len(layout))
    return _local(x, wanted, layout)


def _common_seed(options: Options, q: Any, layout: Sequence[Any]) -> Any:
    """Ranks that do the same work must drop the same pairs, even if their generators differ."""
    given = options.seed.full_tensor() if isinstance(options.seed, DTensor) else options.seed
    seed = _seeds.for_tensors(given, options.dropout, q.device)
    if seed is None or given is not None:
        return seed
    drawn = [Replicate() if p.is_shard() else Partial("max") for p in layout]
    return DTensor.from_local(seed, q.device_mesh, drawn).full_tensor()


def _require_independent_shards(x: Any, name: str, q: Any, packed: bool) -> None:
    if not isinstance(x, DTensor):
        raise TypeError(f"{name} must be a DTensor, since another input is one")
    if x.device_mesh != q.device_mesh:
        raise ValueError(f"{name} must be on q's mesh, {q.device_mesh}, got {x.device_mesh}")
    if x.ndim != (3 if packed else 4):
        raise ValueError(f"{name} must have {3 if packed else 4} axes, got shape {list(x.shape)}")
    accepted = (1,) if packed else (0, 2)
    for p in x.placements:
        if not (p.is_replicate() or p.is_partial() or (type(p) is Shard and p.dim in accepted)):
            raise ValueError(
                f"{name} may be sharded by batch or by heads only, got {x.placements}; to spread a "
                "sequence over ranks, use tilesieve.distributed.ContextParallel"
            )


def _own_range(mesh: Any, layout: Sequence[Any], axis: int, size: int) -> tuple[int, int, int]:
    """This rank's first index and count along `axis`, and the number of shards of that axis."""
    first, parts = 0, 1
    for mesh_axis, p in enumerate(layout):
        if p.is_shard(axis):
            ranks = mesh.size(mesh_axis)
            chunk = (size + ranks - 1) // ranks
            skipped = min(chunk * mesh.get_local_rank(mesh_axis), size)
            first, size, parts = first + skipped, min(chunk, size - skipped), parts * ranks
    return first, size, parts


def _local(x: Any, wanted: Sequence[Any], work: Sequence[Any]) -> Any:
    """Ranks that hold the same values but do different `work` each get a part of the gradient."""
    gradient = [
        Partial() if p.is_replicate() and split.is_shard() else p
        for p, split in zip(wanted, work, strict=True)
    ]
    return x.redistribute(placements=wanted).to_local(grad_placements=gradient)


def _joined(local: Any, mesh: Any, layout: Sequence[Any], shape: tuple[int, ...]) -> Any:
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(local, mesh, layout, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]
