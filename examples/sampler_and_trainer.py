"""Samples with a paged cache, trains on the packed results, and compares attention's bits.

On the CPU the model is SmolLM2-135M-Instruct; on a GPU, a small Llama with random weights.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

import tilesieve as ts
import tilesieve.integrations.transformers  # registers the name

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["The capital of France is", "One, two,", "A paged cache keeps keys in blocks, so that"]
NEW_TOKENS, TILE = 8, 16

Show = Callable[[list[int]], Any]


def load(device: str) -> tuple[Any, list[list[int]], Show]:
    """The model, the prompts, and a way to show tokens."""
    auto = transformers.AutoModelForCausalLM
    if device == "cpu":
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = auto.from_pretrained(
            PRETRAINED, dtype=torch.float32, attn_implementation="tilesieve"
        )
        return model, tokenizer(QUESTIONS).input_ids, tokenizer.decode
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("llama", vocab_size=256, **sizes, **heads)
    model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation="tilesieve")
    prompts = [torch.randint(256, (length,)).tolist() for length in (5, 300, 150)]
    return model.to(device), prompts, str


def in_tiles(forward: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    tokens = x.shape[1]
    tiles = functional.pad(x, (0, 0, 0, -tokens % TILE)).split(TILE, dim=1)
    return torch.cat([forward(tile) for tile in tiles], dim=1)[:, :tokens]


def make_batch_invariant(model: Any) -> None:
    """PyTorch's products and sums choose their order by shape too, so they get only one shape."""
    model.config.batch_invariant = True
    for layer in model.model.layers:
        norms = layer.input_layernorm, layer.post_attention_layernorm
        for part in (*norms, *layer.self_attn.children(), layer.mlp):
            part.forward = partial(in_tiles, part.forward)


def record_attention(model: Any) -> list[tuple[int, bytes]]:
    """A list that gains attention's output for each layer and token."""
    rows: list[tuple[int, bytes]] = []

    def keep(number: int, _: Any, inputs: tuple[torch.Tensor]) -> None:
        rows.extend((number, row.tobytes()) for row in inputs[0][0].detach().float().cpu().numpy())

    for number, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.register_forward_pre_hook(partial(keep, number))
    return rows


def sample(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    """Steps are short, so prompts are cut into chunks, and share them with decoding."""
    generation = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=True, temperature=0.7, eos_token_id=-1
    )
    batching = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=64, max_batch_tokens=sum(map(len, prompts)) // 2
    )
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def train(model: Any, sequences: list[list[int]]) -> float:
    """One pass over the packed sequences. Each one's last token is only a label."""
    packed = partial(torch.tensor, device=model.device)
    ids = packed([[token for each in sequences for token in each[:-1]]])
    positions = packed([[i for each in sequences for i in range(len(each) - 1)]])
    labels = packed([token for each in sequences for token in each[1:]])
    logits = model.train()(ids, position_ids=positions, use_cache=False).logits[0]
    loss = functional.cross_entropy(logits.float(), labels)
    loss.backward()
    return loss.item()


def compare(model: Any, prompts: list[list[int]], show: Show) -> tuple[int, int]:
    """How many of the trainer's rows of attention the sampler had too, and how many there are."""
    make_batch_invariant(model)
    rows = record_attention(model)
    answers = sample(model, prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(f"{len(prompt):3} tokens, then {show(answer)!r}")
    sampled = set(rows)
    rows.clear()
    loss = train(model, [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    print(f"loss {loss:.3f} on {model.device}")
    return sum(row in sampled for row in rows), len(rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    same, every = compare(*load("cuda" if "sm80" in ts.backends() else "cpu"))
    print(f"{same} of the trainer's {every} rows of attention have the sampler's bits")
    sys.exit(same != every)
