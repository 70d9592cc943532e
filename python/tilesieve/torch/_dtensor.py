"""Attention on DTensors. Batch entries and heads are independent, so each rank takes its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilesieve._options import Inputs, Options


def attend(
    attend_locally: Callable[..., Any], inputs: Inputs, options: Options, with_lse: bool
) -> Any:
    """The results are sharded as q is, and k and v are brought into line with it."""
    q, k, v, sinks = inputs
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
        everywhere = [Replicate()] * mesh.ndim
        if not isinstance(sinks, DTensor):
            sinks = DTensor.from_local(sinks, mesh, everywhere)
        sinks = _local(sinks, everywhere, layout)[first : first + count]

    mask: Any = options.mask
    if mask is not None:
        first_entry, entries, _ = _own_range(mesh, layout, 0, q.shape[0])
        mask = mask._shard((first_entry, entries, q.shape[0]), (first, count, heads))
    rows, keys = (
        x.full_tensor() if isinstance(x, DTensor) else x
        for x in (options.cu_seqlens_q, options.cu_seqlens_k)
    )
    own = Inputs(_local(q, layout, layout), k, v, sinks)
    out, lse = attend_locally(own, Options(mask, rows, keys, *options[3:]), True)

    out = _joined(out, mesh, layout, (*q.shape[:-1], out.shape[-1]))
    if not with_lse:
        return out
    by_head = [Shard(head_axis - 1) if p.is_shard(head_axis) else p for p in layout]
    return out, _joined(lse, mesh, by_head, (*q.shape[:-3], heads, q.shape[-3]))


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
