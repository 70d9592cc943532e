"""Prints the host's time for attention and an FP8 layer on a GPU, beside PyTorch's."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import tilesieve as ts

CALLS = 100  # too few to fill the launch queue, so the host never waits
RUNS = 40

Call = Callable[[], object]


def microseconds(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def calls_on(q: torch.Tensor) -> dict[str, Call]:
    linear = torch.nn.Linear(4096, 4096, bias=False).to(q).requires_grad_(False)
    converted = ts.fp8.Linear.from_float(linear)
    token = q.new_zeros(1, 4096, requires_grad=q.requires_grad)
    mask = ts.Mask.documents(torch.arange(q.shape[1], device="cuda")[None] // 100)
    by_head = q.transpose(1, 2).detach().requires_grad_(q.requires_grad)
    return {
        "tilesieve, causal": lambda: ts.attention(q, q, q, causal=True),
        "tilesieve, masked": lambda: ts.attention(q, q, q, mask),
        "PyTorch's SDPA, causal": lambda: scaled_dot_product_attention(
            by_head, by_head, by_head, is_causal=True
        ),
        "fp8.Linear, one token": lambda: converted(token),
        "PyTorch's bf16 Linear": lambda: linear(token),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    q = torch.zeros(1, 256, 2, 64, device="cuda", dtype=torch.bfloat16)
    plain, recorded = calls_on(q), calls_on(q.clone().requires_grad_())
    calls = [*plain.values(), *recorded.values()]
    # In turns, so that a drift of the host's speed touches all alike.
    runs = [[microseconds(call) for call in calls] for _ in range(RUNS)]
    best = [min(times) for times in zip(*runs, strict=True)]
    print(f"Microseconds a call, launch included, on {torch.cuda.get_device_name()}")
    print(f"{'':22} without gradients  recorded by autograd")
    for row, name in enumerate(plain):
        print(f"{name:22} {best[row]:17.1f} {best[row + len(plain)]:21.1f}")


if __name__ == "__main__":
    main()
