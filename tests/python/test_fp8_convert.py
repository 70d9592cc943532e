"""`fp8.convert` on whole models."""

import pytest
import torch
import transformers
from torch import nn

import tilesieve as ts


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def converted(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, ts.fp8.Linear)]


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@torch.no_grad()
def test_a_language_model_stays_close(device, scaling):
    model, ids = llama().to(device, torch.bfloat16), torch.randint(64, (2, 20), device=device)
    before = model(ids).logits.float()
    assert ts.fp8.convert(model, scaling=scaling) is model
    assert len(converted(model)) == 2 * 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert 0 < (model(ids).logits - before).norm() < 0.08 * before.norm()
    assert model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (2, 22)


def test_skip_replaces_the_default():
    model = ts.fp8.convert(llama(), skip=["*.self_attn.*", "model.layers.0.*"])
    assert [name.rpartition(".")[2] for name in converted(model)] == [
        *("gate_proj", "up_proj", "down_proj", "lm_head")
    ]


def test_shared_layers_stay_shared_and_subclasses_stay():
    shared = nn.Linear(8, 8)
    model = ts.fp8.convert(nn.ModuleList([shared, shared, nn.MultiheadAttention(8, 1)]))
    assert converted(model) == ["0"]
    assert model[0] is model[1]


def test_a_failure_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(ValueError, match="'head' matches no linear layer"):
        ts.fp8.convert(model, skip="head")
    with pytest.raises(ValueError, match="scaling"):
        ts.fp8.convert(model, scaling="column")
    model[1].register_forward_hook(print)
    with pytest.raises(ValueError, match="1 has hooks"):
        ts.fp8.convert(model)
    with pytest.raises(ValueError, match="from_float"):
        ts.fp8.convert(model[0])
    assert converted(model) == []
