"""Prints the errors of the 8-bit modes on Gaussian inputs and, given a model, on its Q, K and V.

    python tools/eight_bit_accuracy.py [--backend cpu] [--model NAME]
        [--vision-model NAME --image FILE]

Models need `transformers`. A language model must be causal, and take no other mask.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable, Sequence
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


def load(
    kind: str, name: str, attend: Callable[[list[Tensor], float | None], Tensor]
) -> torch.nn.Module:
    """The model runs in fp32 but for its attention, which gets bf16."""
    transformers = importlib.import_module("transformers")

    def attention(
        _: object, *tensors: Tensor, scaling: float | None = None, **__: object
    ) -> tuple[Tensor, None]:
        return attend([x.bfloat16() for x in tensors[:3]], scaling).float(), None

    transformers.AttentionInterface.register("measured", attention)
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="measured")
    in_fp32: torch.nn.Module = model.float().requires_grad_(False)
    return in_fp32


def on_language_model(backend: str, name: str, text: str, tokens: int) -> None:
    errors = Errors(backend)
    precision = "native"

    def attend(qkv: list[Tensor], scale: float | None) -> Tensor:
        if precision == "native":
            errors.add(qkv, causal=True, scale=scale)
        return errors.attend(qkv, precision, causal=True, scale=scale)

    model = load("AutoModelForCausalLM", name, attend)
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :tokens]
    for precision in precisions.NAMES:
        loss = model(ids, labels=ids).loss
        print(f"{name}, {ids.numel()} tokens, {precision}: perplexity {loss.exp():.4f}")
    errors.print(name)


def on_vision_model(backend: str, name: str, image: Path) -> None:
    errors = Errors(backend)

    def attend(qkv: list[Tensor], scale: float | None) -> Tensor:
        errors.add(qkv, causal=False, scale=scale)
        return errors.attend(qkv, "native", scale=scale)

    processor = importlib.import_module("transformers").ViTImageProcessorPil.from_pretrained(name)
    load("AutoModelForImageClassification", name, attend)(
        **processor(str(image), return_tensors="pt")
    )
    errors.print(name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the errors of the 8-bit modes.")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--vision-model", help="likewise, of a ViT")
    parser.add_argument("--image", type=Path)
    arguments = parser.parse_args()
    if arguments.vision_model and not arguments.image:
        parser.error("--vision-model needs --image")
    backend = machine.require_backend(arguments.backend)
    on_gaussians(backend, arguments.tokens)
    if arguments.model:
        text = " ".join(arguments.text.read_text(encoding="utf-8", errors="replace").split())
        on_language_model(backend, arguments.model, text, arguments.tokens)
    if arguments.vision_model:
        on_vision_model(backend, arguments.vision_model, arguments.image)


if __name__ == "__main__":
    main()
