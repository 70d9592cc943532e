"""Times the cpu back end beside PyTorch's CPU attention: fp32, 8K tokens, heads of 128.

The two take turns. PyTorch gets its own layout, and a dense mask that is already additive.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts
from tilesieve._lab.workloads.packings import built_in_packing

LENGTH, HEADS, HEAD_DIM, ROUNDS = 8192, 4, 128, 7


def timed(seconds: list[tuple[float, float]], work: Callable[..., Any], *arguments: Any) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work(*arguments)
    seconds.append((time.perf_counter() - wall, time.process_time() - cpu))
    return result


def compare(name: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> None:
    ours_inputs = torch.randn(4, 1, LENGTH, HEADS, HEAD_DIM)
    contenders = [(ours, ours_inputs), (theirs, ours_inputs.transpose(2, 3).contiguous())]
    seconds: dict[str, list[list[tuple[float, float]]]] = {
        "forward": [[], []],
        "backward": [[], []],
    }
    for _ in range(ROUNDS):
        results = []
        for index, (attention, (q, k, v, d_out)) in enumerate(contenders):
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            out = timed(seconds["forward"][index], attention, *leaves)
            gradients = timed(seconds["backward"][index], torch.autograd.grad, out, leaves, d_out)
            results.append(torch.stack([out, *gradients]))
        torch.testing.assert_close(results[0], results[1].transpose(2, 3), atol=1e-4, rtol=0)

    for direction, both in seconds.items():
        for index, clock in enumerate(("wall", "CPU")):
            mine, other = (statistics.median(run[index] for run in runs) for runs in both)
            print(
                f"{name:15} {direction:8} {clock:4} time: tilesieve {mine:.3f} s, "
                f"PyTorch {other:.3f} s, {other / mine:.2f}x"
            )


def main() -> None:
    torch.manual_seed(0)
    ids = torch.repeat_interleave(torch.tensor(built_in_packing(LENGTH).lengths))
    mask = ts.Mask.documents(ids[None])
    dense = torch.where((ids[:, None] == ids).tril(), 0, -math.inf)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, median of {ROUNDS}")
    compare(
        "causal",
        lambda q, k, v: ts.attention(q, k, v, causal=True),
        lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True),
    )
    compare(
        "causal_document",
        lambda q, k, v: ts.attention(q, k, v, mask),
        lambda q, k, v: scaled_dot_product_attention(q, k, v, dense),
    )


if __name__ == "__main__":
    main()
