"""A pretrained model's perplexity: as it is, with tilesieve's attention, and with FP8 layers too.

The default text is the description of Python's data model that comes with Python.
"""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilesieve as ts
import tilesieve.integrations.transformers

WINDOW = 512  # tokens


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens, at most")
    options = parser.parse_args()
    on_gpu = "sm90" in ts.backends()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    try:
        text = options.text.read_text("utf-8") if options.text else topics["specialnames"]
        ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    count = min(options.windows, len(ids) // WINDOW)
    if count < 1:
        parser.error(f"--windows must be at least 1, and the text hold {WINDOW} tokens or more")
    windows = torch.tensor(ids[: count * WINDOW], device=device).view(count, WINDOW)

    print(f"{options.model} in {dtype} on {device}, {windows.numel()} tokens")
    print(f"{'as it is':32}{perplexity(model.to(device), windows):8.3f}", flush=True)
    model.set_attn_implementation("tilesieve")
    print(f"{'tilesieve attention':32}{perplexity(model, windows):8.3f}", flush=True)
    for scaling in ("row", "block"):
        result = perplexity(ts.fp8.convert(copy.deepcopy(model), scaling=scaling), windows)
        print(f"{f'and FP8 layers, {scaling} scales':32}{result:8.3f}", flush=True)


if __name__ == "__main__":
    main()
