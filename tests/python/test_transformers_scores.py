"""Models with attention dropout, biases and wide heads."""

import copy

import pytest
import torch
import transformers

from drop_in_support import assert_drops_a_quarter
from transformers_support import (
    LENGTH,
    TINY,
    assert_close,
    build,
    gradients,
    packed_batch,
    padded,
    pair,
    rows_apart,
    tokens,
)

T5 = {
    "d_kv": 8,
    "d_ff": 32,
    "num_decoder_layers": 2,
    "decoder_start_token_id": 0,
    "dropout_rate": 0.0,
}
WITH_DROPOUT = {
    "bert": transformers.AutoModelForMaskedLM,
    "roberta": transformers.AutoModelForMaskedLM,
    "gpt2": transformers.AutoModelForCausalLM,
}


def test_dropout_reaches_the_kernel(device):
    def attend(*tensors):
        arguments = torch.nn.Module(), *(x.transpose(1, 2) for x in tensors), None
        return transformers.AttentionInterface()["tilesieve"](*arguments, dropout=0.25)[0]

    assert_drops_a_quarter(attend, device)


@pytest.mark.parametrize("family", WITH_DROPOUT)
def test_training_with_the_default_dropout(family, device):
    model = build(family, "tilesieve", WITH_DROPOUT[family]).to(device).train()
    ids, keep = tokens().to(device), padded("right").to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(ids, attention_mask=keep, labels=ids.masked_fill(keep == 0, -100)).loss
        loss.backward()
        return loss.item(), [x.grad.clone() for x in model.parameters()]

    first, _ = step()
    for _ in range(15):
        optimizer.step()
        last, _ = step()
    assert last < first / 2

    results = []
    for switch in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        switch()
        torch.manual_seed(1)
        results.append(step())
    torch.testing.assert_close(*results, rtol=1e-2 if device == "cuda" else 1e-4, atol=1e-4)


@pytest.mark.parametrize("side", ["none", "right"])
def test_t5_learns_its_position_bias(side):
    ids, labels, results = tokens(), tokens(length=9), []
    for model in pair("t5", kind=transformers.AutoModelForSeq2SeqLM, **T5):
        logits = model.train()(ids, padded(side), labels=labels).logits
        results.append((logits, gradients(model, logits)))
    assert_close(*results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_generates(cache):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padded("right"), "cache_implementation": cache}
    ids, models = tokens(), pair("t5", kind=transformers.AutoModelForSeq2SeqLM, **T5)
    assert_close(*(model.generate(ids, **options).logits for model in models))


def test_a_position_bias_in_a_packed_batch():
    ours, eager = pair("t5", kind=transformers.AutoModelForTextEncoding, **T5)
    ids, rows = tokens(), ([10, 14], [3, 21])
    offsets = {name: x for name, x in packed_batch(*rows).items() if name != "position_ids"}
    assert_close(ours(ids, **offsets)[0], rows_apart(eager, ids, *rows))


@pytest.mark.parametrize("kind", ["-10000", "alibi", "learned"])
def test_an_additive_mask(kind):
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    given = {
        "-10000": (behind < 0)[None, None] * -10000.0,
        "alibi": (torch.rand(1, 4, 1, 1) * -behind).masked_fill(behind < 0, -torch.inf),
        "learned": torch.randn(2, 1, LENGTH, LENGTH, requires_grad=True),
    }[kind]
    ids, results = tokens(), []
    for model in pair("llama"):
        logits = model(ids, attention_mask=given).logits
        leaves = [*model.parameters(), *[given] * given.requires_grad]
        results.append((logits, torch.autograd.grad(logits.logsumexp(-1).mean(), leaves)))
    assert_close(*results)


def test_a_sink_for_each_row():
    leaves = [torch.randn(2, 4, LENGTH, dim, requires_grad=True) for dim in (8, 8, 8, 1)]
    q, k, v, sinks = leaves
    attend = transformers.AttentionInterface()["tilesieve"]
    out = attend(torch.nn.Module(), q, k, v, None, scaling=1.0, sinks=sinks)[0].transpose(1, 2)
    want = torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v
    assert_close(*((y, torch.autograd.grad(y.square().sum(), leaves)) for y in (out, want)))


def gemma4(implementation):
    """With its default head dims: 256 in sliding layers, and 512 in the others."""
    torch.manual_seed(0)
    sizes = TINY | {"num_key_value_heads": 2, "sliding_window": 7, "initializer_range": 0.05}
    sizes |= {"vocab_size_per_layer_input": TINY["vocab_size"], "hidden_size_per_layer_input": 8}
    config = transformers.Gemma4TextConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    assert [layer.self_attn.head_dim for layer in model.model.layers] == [256, 512]
    for layer in model.model.layers:  # It does not scale its scores.
        layer.self_attn.q_norm.weight.data.fill_(0.1)
    return model


def trained_and_generated(model, ids, keep):
    logits = model.train()(ids, attention_mask=keep).logits[keep.bool()].float()
    results = [logits, torch.cat([x.flatten() for x in gradients(model, logits)])]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    forced = {"prefix_allowed_tokens_fn": lambda *_: [5], "attention_mask": keep}
    return *results, torch.cat(model.eval().generate(ids, **options, **forced).logits)


def test_gemma_4_trains_and_generates():
    given = tokens(), padded("left")
    ours, eager = (trained_and_generated(gemma4(name), *given) for name in ("tilesieve", "eager"))
    assert_close(ours, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma4", "t5"])
def test_on_a_gpu(family):
    """No further from fp32 than eager attention in bf16 is."""
    ids, keep = tokens(length=300).cuda(), padded("left", 300).cuda()
    if family == "gemma4":
        ours, eager = gemma4("tilesieve").cuda(), gemma4("eager").cuda()
    else:
        ours, eager = (m.cuda() for m in pair("t5", kind=transformers.AutoModelForSeq2SeqLM, **T5))

    def results(model):
        if family == "gemma4":
            return trained_and_generated(model, ids, keep)
        logits = model(ids, keep, labels=ids).logits.float()
        return logits, torch.cat([x.flatten() for x in gradients(model, logits)])

    exact = results(copy.deepcopy(eager))
    for got, plain, want in zip(
        results(ours.bfloat16()), results(eager.bfloat16()), exact, strict=True
    ):
        assert (got - want).norm() < 2 * (plain - want).norm()


def test_alibi_in_falcon():
    try:
        models = pair("falcon", alibi=True)
    except ValueError as error:
        assert "computes attention itself" in str(error)  # noqa: PT017
        pytest.skip("this Transformers' Falcon takes no attention function")
    given = tokens(), padded("left")
    assert_close(*(trained_and_generated(model, *given) for model in models))


def test_deepseek_v4_with_compressed_keys():
    """Its heads have 512 channels, and its indexer's choice of keys arrives in the mask."""
    sizes = {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "moe_intermediate_size": 16}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "index_n_heads": 2, "index_topk": 3}
    sizes |= {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
    sizes |= {"mlp_layer_types": ["moe"] * 2, "sliding_window": 8, "initializer_range": 0.05}
    ids, results = tokens(1, 140), []
    for model in pair("deepseek_v4", **sizes):
        logits, weights = model(ids).logits, model.get_input_embeddings().weight
        results.append((logits, torch.autograd.grad(logits.square().sum(), weights)))
    assert_close(*results)
