"""Times a training step of a Llama-shaped model on packed documents, under several attentions.

The model is Transformers' own, with random weights; only `attn_implementation` changes. A step
builds the mask from `position_ids`, runs forward and backward in bf16, and applies AdamW.
FlexAttention gets its mask ready-made, outside the timing: at 16K tokens, the one that Transformers
would build takes minutes to compile. FlashAttention-4, if installed, gets its offsets likewise, or
every layer would wait for the GPU to find them.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils.import_utils import is_flash_attn_4_available

import tilesieve as ts
import tilesieve.integrations.transformers

IMPLEMENTATIONS = ("tilesieve", "sdpa", "flex_attention", "flash_attention_4")
FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
FIELDS_OF_HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "1b": (32000, 2048, 8192, 16, 32, 8),  # Llama 3.2 1B's layers, Llama 2's vocabulary
    "toy": (256, 64, 128, 2, 4, 2),
}
MOST_DIFFERENCE = 0.1  # of a gradient from tilesieve's, relative


def packed_positions(length: int, median: int, seed: int) -> torch.Tensor:
    """Documents of log-normal lengths, the last one cut to fit."""
    sizes = np.ceil(np.random.default_rng(seed).lognormal(np.log(median), 1, length)).astype(int)
    used = sizes[: np.searchsorted(sizes.cumsum(), length) + 1]
    return torch.cat([torch.arange(size) for size in used])[None, :length]


def flex_mask(positions: torch.Tensor) -> BlockMask:
    documents = (positions[0] == 0).cumsum(0).int()
    length = len(documents)
    return create_block_mask(
        lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i),
        1,
        None,
        length,
        length,
        positions.device,
    )


def prepared_inputs(name: str, positions: torch.Tensor) -> dict[str, object]:
    if name == "flex_attention":
        return {"attention_mask": flex_mask(positions)}
    if name != "flash_attention_4":
        return {}
    offsets = torch.cat([positions[0] == 0, positions.new_ones(1)]).nonzero().flatten().int()
    values = {"cu_seq_lens": offsets, "max_length": int(offsets.diff().max())}
    return {f"{key}_{side}": value for key, value in values.items() for side in "qk"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="1b")
    parser.add_argument("--length", type=int, default=16384, help="tokens in a step")
    parser.add_argument("--median", type=int, default=1024, help="of the documents' lengths")
    parser.add_argument("--steps", type=int, default=3, help="timed, each on a new packing")
    parser.add_argument("--peers", nargs="*", choices=IMPLEMENTATIONS[1:])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    options = parser.parse_args()
    for name in ("length", "median", "steps"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} is {getattr(options, name)}; it must be at least 1")
    if options.device == "cuda" and "sm80" not in ts.backends():
        parser.error("there is no suitable GPU here; try --device cpu --model toy --length 512")
    usable = ["sdpa"]
    if options.device == "cuda":  # FlexAttention has no backward pass on the CPU
        usable += ["flex_attention", *["flash_attention_4"] * is_flash_attn_4_available()]
    options.peers = usable if options.peers is None else options.peers
    for name in set(options.peers) - set(usable):
        parser.error(f"{name} needs a GPU, and flash_attention_4 the package flash-attn-4 too")
    return options


def main() -> int:
    options = parse_options()
    on_gpu = options.device == "cuda"
    shape = dict(zip(FIELDS + FIELDS_OF_HEADS, SHAPES[options.model], strict=True))
    config = LlamaConfig.from_dict({**shape, "tie_word_embeddings": True, "use_cache": False})
    torch.manual_seed(0)
    with torch.device(options.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (1, options.length))
    # The update is computed in full, but at a rate of 0 every attention meets the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    packings = [
        packed_positions(options.length, options.median, seed).to(options.device)
        for seed in range(options.steps + 1)
    ]

    def step(name: str, positions: torch.Tensor) -> float:
        prepared = prepared_inputs(name, positions)
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, position_ids=positions, labels=tokens, **prepared).loss.backward()
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"{model.num_parameters() / 1e9:.2f}B parameters, {options.length} tokens, on {where}")
    print(f"{'attention':17} {'ms a step':>9} {'time':>6} {'peak GiB':>8} {'difference':>10}")
    ours, worst = None, 0.0
    for name in ("tilesieve", *options.peers):
        model.set_attn_implementation(name)
        step(name, packings[0])  # warms up, and compiles the peers' kernels
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = statistics.mean(step(name, positions) for positions in packings[1:])
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if on_gpu else ""
        gradient = model.model.layers[0].self_attn.v_proj.weight.grad.float()
        ours = ours or (seconds, gradient)
        difference = float((gradient - ours[1]).norm() / ours[1].norm())
        worst = max(difference, worst)
        times = f"{seconds * 1e3:9.1f} {seconds / ours[0]:5.2f}x"
        print(f"{name:17} {times} {peak:>8} {difference:10.3f}", flush=True)
    return 0 if worst <= MOST_DIFFERENCE else 1


if __name__ == "__main__":
    sys.exit(main())
