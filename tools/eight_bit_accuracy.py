"""Prints the errors of the 8-bit modes on Gaussian inputs and, given a model, on its Q, K and V.

    python tools/eight_bit_accuracy.py [--backend cpu] [--model NAME]

A model needs `transformers`, and must be a causal one whose attention takes no other mask.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

import tilesieve as ts
from tilesieve._lab import machine, precisions


class Errors:
    """Each precision's distance from the float64 result, over the calls seen so far."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._calls: dict[str, list[tuple[float, ...]]] = {name: [] for name in precisions.NAMES}

    def attend(self, qkv: Sequence[Tensor], precision: str, **options: Any) -> Tensor:
        """Takes [batch, heads, tokens, channels] and returns [batch, tokens, heads, channels]."""
        q, k, v = (x.transpose(1, 2).to(machine.device_of(self._backend)) for x in qkv)
        out: Tensor = ts.attention(q, k, v, precision=precision, backend=self._backend, **options)
        return out.cpu()

    def add(self, qkv: Sequence[Tensor], *, causal: bool, scale: float | None = None) -> None:
        q, k, v = (x.double() for x in qkv)
        exact = scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale, enable_gqa=True
        ).transpose(1, 2)
        for precision, calls in self._calls.items():
            out = self.attend(qkv, precision, causal=causal, scale=scale).double()
            by_row = (out - exact).norm(dim=-1) / exact.norm(dim=-1)
            cosine = cosine_similarity(out.flatten(), exact.flatten(), dim=0)
            whole = (out - exact).norm() / exact.norm()
            calls.append((float(whole), float(cosine), float(by_row.max())))

    def print(self, title: str) -> None:
        for precision, calls in self._calls.items():
            distances, cosines, rows = torch.tensor(calls, dtype=torch.float64).T
            print(
                f"{title}, {precision}: relative L2 {distances.mean():.4f} "
                f"(worst call {distances.max():.4f}), cosine {cosines.mean():.5f}, "
                f"worst row {rows.max():.3f}"
            )


def on_gaussians(backend: str, tokens: int) -> None:
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 4, tokens, 128).bfloat16().unbind()
    for causal in (False, True):
        errors = Errors(backend)
        errors.add(qkv, causal=causal)
        errors.print(f"Gaussian, {'causal' if causal else 'full'}")


def on_model(backend: str, name: str, text: str, tokens: int) -> None:
    """The model runs in fp32 but for its attention, which gets bf16."""
    transformers = importlib.import_module("transformers")
    errors = Errors(backend)
    precision = "native"

    def attention(_: object, *tensors: Tensor, scaling: float, **__: object) -> tuple[Tensor, None]:
        qkv = [x.bfloat16() for x in tensors[:3]]
        if precision == "native":
            errors.add(qkv, causal=True, scale=scaling)
        return errors.attend(qkv, precision, causal=True, scale=scaling).float(), None

    transformers.AttentionInterface.register("measured", attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="measured")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :tokens]
    for precision in precisions.NAMES:
        with torch.no_grad():
            loss = model.float()(ids, labels=ids).loss
        print(f"{name}, {ids.numel()} tokens, {precision}: perplexity {loss.exp():.4f}")
    errors.print(name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the errors of the 8-bit modes.")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    arguments = parser.parse_args()
    backend = machine.require_backend(arguments.backend)
    on_gaussians(backend, arguments.tokens)
    if arguments.model:
        text = " ".join(arguments.text.read_text(encoding="utf-8", errors="replace").split())
        on_model(backend, arguments.model, text, arguments.tokens)


if __name__ == "__main__":
    main()
