"""Tiny models of Transformers, and inputs for them."""

import pytest
import torch
import transformers

import tilesieve.integrations.transformers  # noqa: F401

VOCABULARY, LENGTH, WINDOW = 64, 24, 7
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform, and sinks count
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPED
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED
    | {"attention_chunk_size": 8, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "qwen2": GROUPED,
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bert": {},
    "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
every_family = pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])


def build(family, implementation, kind=transformers.AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | CONFIGS.get(family, {}) | changes)
    return kind.from_config(config, attn_implementation=implementation).eval()


def pair(family, **options):
    return build(family, "tilesieve", **options), build(family, "eager", **options)


def tokens(batch=2, length=LENGTH):
    return torch.randint(3, VOCABULARY, (batch, length))


def padded(side, length=LENGTH):
    keep = torch.ones(2, length, dtype=torch.long)
    keep[1, {"left": slice(5), "right": slice(-5, None), "none": slice(0)}[side]] = 0
    return keep


def packed_positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def apart(model, ids, lengths):
    return torch.cat([model(each)[0] for each in ids.split(lengths, dim=1)], dim=1)


def packed_batch(*rows):
    """As TRL packs: positions by row, and offsets into the flattened batch."""
    offsets = torch.tensor([0, *(n for row in rows for n in row)]).cumsum(0).int()
    offsets = torch.cat([offsets, offsets[-1:].repeat(3)])
    positions = torch.cat([packed_positions(*row) for row in rows])
    return {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def rows_apart(model, ids, *rows):
    return torch.cat([apart(model, x[None], row) for x, row in zip(ids, rows, strict=True)])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def gradients(model, logits):
    return torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))
