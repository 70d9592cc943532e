"""Trains a small byte-level transformer on packed documents, three times.

Two runs use tilesieve, and their losses must be the same bits. The third uses PyTorch's attention
with a dense mask, and its losses must stay close to theirs. The text is Python's own docstrings.
"""

from __future__ import annotations

import argparse
import collections
import inspect
import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilesieve as ts

BATCH, LENGTH = 2, 512
LAYERS, HEADS, KV_HEADS, HEAD_DIM, WIDTH = 2, 4, 2, 64, 128
BYTE_VALUES = 256
IGNORED = -100  # the target of a document's last byte
MOST_DRIFT = 0.02  # between the two implementations' losses

# Takes q, k and v as [batch, tokens, heads, channels].
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def tilesieve_attention(positions: Tensor) -> Attention:
    mask = ts.Mask.from_position_ids(positions)
    return lambda q, k, v: ts.attention(q, k, v, mask)


def pytorch_attention(positions: Tensor) -> Attention:
    document = (positions == 0).cumsum(dim=1)
    visible = (document[:, None, :, None] == document[:, None, None, :]).tril()
    return lambda q, k, v: functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible, enable_gqa=True
    ).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        )
        self.project = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        # Slices of the fused projection, which tilesieve reads where they are.
        q, k, v = self.qkv(x).unflatten(2, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        x = x + self.project(attention(q, k, v).flatten(2))
        return torch.add(x, self.feed_forward(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_byte = nn.Embedding(BYTE_VALUES, WIDTH)
        self.embed_position = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        x = self.embed_byte(tokens) + self.embed_position(positions)
        for layer in self.layers:
            x = layer(x, attention)
        logits: Tensor = self.head(x)
        return logits


def packed_batches(steps: int) -> Tensor:
    """[steps, 3, batch, length]: each byte, its position in its document, and the next byte."""
    modules = (math, itertools, statistics, collections)
    texts = {inspect.getdoc(value) for m in modules for value in vars(m).values()}
    documents = [text.encode()[:LENGTH] for text in sorted(filter(None, texts))]
    stream = (
        (byte, position, document[position + 1] if position + 1 < len(document) else IGNORED)
        for document in itertools.cycle(documents)
        for position, byte in enumerate(document)
    )
    columns = torch.tensor(list(itertools.islice(stream, steps * BATCH * LENGTH)))
    return columns.view(steps, BATCH, LENGTH, 3).permute(0, 3, 1, 2)


def train(batches: Tensor, attention_for: Callable[[Tensor], Attention]) -> list[float]:
    torch.manual_seed(0)
    model = Transformer().to(batches.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for tokens, positions, targets in batches:
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=batches.is_cuda):
            logits = model(tokens, positions, attention_for(positions))
        loss = functional.cross_entropy(
            logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="a Hopper GPU if there is one")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")
    has_gpu = "sm80" in ts.backends()
    if options.device == "cuda" and not has_gpu:
        parser.error("--device is cuda, but there is no suitable GPU here")
    device = options.device or ("cuda" if has_gpu else "cpu")

    # tilesieve is reproducible as it is. These make the rest of the model so.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)

    batches = packed_batches(options.steps).to(device)
    first = train(batches, tilesieve_attention)
    second = train(batches, tilesieve_attention)
    pytorch = train(batches, pytorch_attention)

    print(f"{'step':>4} {'tilesieve':>11} {'again':>11} {'PyTorch':>11}")
    for step in sorted({*range(0, options.steps, 10), options.steps - 1}):
        print(f"{step:4} {first[step]:11.7f} {second[step]:11.7f} {pytorch[step]:11.7f}")
    drift = (torch.tensor(first) - torch.tensor(pytorch)).abs().max().item()
    print(
        f"on {device}, tilesieve's two runs are {'identical' if first == second else 'DIFFERENT'}"
    )
    print(f"largest difference from PyTorch: {drift:.1e}")
    return 0 if first == second and drift <= MOST_DRIFT else 1


if __name__ == "__main__":
    sys.exit(main())
