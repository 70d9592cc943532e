"""Decoding speed and memory of a Transformers model in bf16, and after `fp8.convert`.

The models have real sizes and random weights. A step is timed as Python runs it, and from a CUDA
graph, which leaves the host out. In bf16, the faster of Transformers' ways to run experts counts.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import tilesieve as ts

FIELDS = ("num_hidden_layers", "hidden_size", "num_key_value_heads", "vocab_size")
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "llama3-8b": ("llama", (32, 4096, 8, 128256), {"intermediate_size": 14336}),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        (48, 2048, 4, 151936),
        {"num_experts": 128, "moe_intermediate_size": 768},
    ),
}
CACHED = 256  # tokens that each request has room for
STEPS = 10


def build(name: str) -> Any:
    kind, sizes, more = MODELS[name]
    fields = dict(zip(FIELDS, sizes, strict=True)) | more
    config = AutoConfig.for_model(kind, num_attention_heads=32, head_dim=128, **fields)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def milliseconds(step: Callable[[], Any], steps: int) -> float:
    step()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3 / steps


@torch.no_grad()
def step_times(model: Any, batch: int) -> tuple[float, float]:
    """Eager, and from a graph."""
    cache = StaticCache(model.config, max_cache_len=CACHED)
    ids = torch.randint(model.config.vocab_size, (batch, 1), device="cuda")

    def step() -> Any:
        return model(ids, past_key_values=cache)

    eager = milliseconds(step, STEPS // 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return eager, milliseconds(graph.replay, STEPS)


def print_row(label: str, model: Any, batches: list[int], ways: list[str | None]) -> None:
    gib = sum(t.nbytes for t in model.state_dict().values()) / 2**30
    for batch in batches:
        times = []
        for way in ways:
            if way is not None:
                model.set_experts_implementation(way)
            times.append(step_times(model, batch))
        eager, replayed = map(min, zip(*times, strict=True))
        print(f"{label:24}{gib:8.1f}{batch:7}{eager:10.1f}{replayed:10.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama3-8b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    model = build(options.model)
    has_experts = "num_experts" in MODELS[options.model][2]
    print(
        f"{torch.cuda.get_device_name():24}{'GiB':>8}{'batch':>7}{'eager ms':>10}{'graph ms':>10}"
    )
    ways: list[str | None] = ["grouped_mm", "batched_mm"] if has_experts else [None]
    print_row(f"{options.model}, bf16", model, options.batch, ways)
    print_row(f"{options.model}, FP8", ts.fp8.convert(model), options.batch, [None])


if __name__ == "__main__":
    main()
