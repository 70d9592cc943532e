"""The feature suite's cases: what dropout, biases, wide heads, trees and blocks cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilesieve._lab.bench.methods import OURS

PLAIN = "plain"  # tilesieve without the feature
SEPARATE = "separate"  # tilesieve on each answer with a copy of the prompt
OUR_METHODS = (OURS, PLAIN, SEPARATE)


@dataclass(frozen=True)
class Work:
    """One attention call in bf16."""

    batch: int
    length: int
    heads: int
    head_dim: int
    causal: bool = False
    dropout: float = 0.0
    bias: bool = False  # [1, H, S, S], without a gradient
    alibi: bool = False
    max_logit: bool = False
    nodes: tuple[int, ...] = ()  # the lengths of a prompt and of its answers
    block: int = 0  # the side of blocks, of which each head sees a random tenth

    def bytes_needed(self) -> int:
        """For the inputs, the results and the bias."""
        row = 12 * self.batch * self.head_dim + self.bias * self.length
        return 2 * self.heads * self.length * row


@dataclass(frozen=True)
class Feature:
    name: str
    passes: tuple[str, ...]
    methods: Mapping[str, Work]  # ours first


def features(device: str) -> list[Feature]:
    """On a CPU, the same in miniature, beside the one back end that takes them all."""
    on_gpu = device == "cuda"
    shrink = 1 if on_gpu else 32

    def work(batch: int, length: int, heads: int, head_dim: int) -> Work:
        if on_gpu:
            return Work(batch, length, heads, head_dim)
        return Work(min(batch, 2), max(length // shrink, 128), 2, head_dim)

    def beside_peers(ours: Work, *peers: str) -> dict[str, Work]:
        return dict.fromkeys((OURS, *(peers if on_gpu else ["math"])), ours)

    short, long = work(64, 512, 12, 64), work(4, 8192, 32, 128)
    causal = replace(long, causal=True)
    video = work(1, 32768, 8, 128)
    prompt, answer, answers = 4096 // shrink, 1024 // shrink, 8
    tree = replace(causal, batch=1, length=prompt + answers * answer)
    wide = replace(work(2, 8192, 8, 512), causal=True)
    forward, step, both = ("forward",), ("step",), ("forward", "step")
    return [
        Feature("blocks-128", forward, {OURS: replace(video, block=128)}),
        Feature("blocks-64", forward, {OURS: replace(video, block=64)}),
        Feature(
            "tree",
            both,
            {
                OURS: replace(tree, nodes=(prompt, *[answer] * answers)),
                SEPARATE: replace(causal, batch=answers, length=prompt + answer),
            },
        ),
        Feature("max-logit", forward, {OURS: replace(causal, max_logit=True), PLAIN: causal}),
        Feature("alibi", both, {OURS: replace(causal, alibi=True), PLAIN: causal}),
        Feature("dropout-short", step, beside_peers(replace(short, dropout=0.1), "cudnn")),
        Feature("dropout-long", step, beside_peers(replace(long, dropout=0.1), "cudnn")),
        Feature("head-512", both, beside_peers(wide, "flash", "cudnn", "efficient", "math")),
        Feature("bias-short", step, beside_peers(replace(short, bias=True), "cudnn")),
        Feature("bias-long", step, beside_peers(replace(long, bias=True), "cudnn")),
    ]
