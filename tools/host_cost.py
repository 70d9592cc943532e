"""Prints the host's time for a masked attention call on a GPU, launch included."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

import tilesieve as ts

CALLS = 100  # too few to fill the launch queue, so the host never waits
RUNS = 30


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
    return min(times) / CALLS * 1e6


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    q = torch.zeros(1, 256, 2, 64, device="cuda", dtype=torch.bfloat16)
    leaf = q.clone().requires_grad_()
    mask = ts.Mask.documents(torch.arange(256, device="cuda")[None] // 100)
    calls: dict[str, Callable[[], object]] = {
        "without gradients": lambda: ts.attention(q, q, q, mask),
        "recorded by autograd": lambda: ts.attention(leaf, leaf, leaf, mask),
        "q + q in PyTorch": lambda: q + q,
    }
    print(f"Microseconds a call, on {torch.cuda.get_device_name()}")
    for name, call in calls.items():
        print(f"{name:21} {microseconds(call):5.1f}")


if __name__ == "__main__":
    main()
