"""Spreads one packed sequence over several ranks, by both schemes, and checks them against one.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Uses NCCL where every rank has a Hopper GPU, and otherwise gloo on the CPU.
"""

import os
import sys

import torch
from torch import distributed as dist

import tilesieve as ts
from tilesieve.distributed import ContextParallel

DOCUMENTS = (1500, 100, 448)
HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(__doc__)
    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpus = enough_gpus and "sm80" in ts.backends()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    device, dtype = ("cuda", torch.bfloat16) if on_gpus else ("cpu", torch.float32)

    # Every rank reads the same batch.
    torch.manual_seed(0)
    positions = torch.cat([torch.arange(size) for size in DOCUMENTS]).to(device)
    mask, length = ts.Mask.from_position_ids(positions), len(positions)
    shapes = [(1, length, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    q, k, v, d_out = (torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes)
    out = ts.attention(q, k, v, mask)
    expected = [out, *torch.autograd.grad(out, (q, k, v), d_out)]

    worst = 0.0
    for scheme in ("gather", "all_to_all"):
        context = ContextParallel(mask, length, scheme=scheme)
        # A model would shard its token ids and positions, and run every layer on its share.
        own = [context.shard(x) for x in (q, k, v)]
        out = context.attention(*own)
        results = [out, *torch.autograd.grad(out, own, context.shard(d_out))]
        error = max(
            float((context.unshard(got) - want).detach().norm() / want.detach().norm())
            for got, want in zip(results, expected, strict=True)
        )
        worst = max(worst, error)
        if dist.get_rank() == 0:
            tiles = f"; live tiles by rank {context.deal.live_tiles}" if context.deal else ""
            print(f"{scheme} on {dist.get_backend()}: {error:.1e} from one process{tiles}")
    dist.destroy_process_group()
    return 0 if worst < (1e-2 if on_gpus else 1e-5) else 1


if __name__ == "__main__":
    sys.exit(main())
