"""Continuous batching under attn_implementation="tilesieve"."""

import pytest
import torch
import transformers

from tilesieve.integrations.transformers import _batching
from transformers_support import GROUPED, VOCABULARY, build, pair, tokens

NEW = 6


def prompts():
    """The last shares whole pages with the first."""
    each = [tokens(1, length)[0].tolist() for length in (19, 3, 40, 1)]
    return [*each, each[0][:17] + each[1]]


def results_of(model, given, **settings):
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    settings = {"block_size": 8, "num_blocks": 64, "max_batch_tokens": 24} | settings
    batching = transformers.ContinuousBatchingConfig(**settings)
    results = model.generate_batch(given, generation, batching, progress_bar=False).values()
    assert len(results) == len(given)
    return results


def generate_batch(model, given, **settings):
    results = results_of(model, given, **settings)
    assert [result.error for result in results] == [None] * len(given)
    return [result.generated_tokens for result in results]


def generate(model, given):
    each = [torch.tensor([ids], device=model.device) for ids in given]
    return [model.generate(x, max_new_tokens=NEW)[0, -NEW:].tolist() for x in each]


@pytest.fixture
def steps(monkeypatch):
    """Of each paged call, the requests' numbers of rows."""
    counts, paged_attention = [], _batching.paged_attention

    def spy(q, k_cache, v_cache, table, lengths, offsets, **options):
        counts.append(offsets.diff().tolist())
        return paged_attention(q, k_cache, v_cache, table, lengths, offsets, **options)

    monkeypatch.setattr(_batching, "paged_attention", spy)
    return counts


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_it_gives_the_tokens_of_generate(family, steps):
    (ours, eager), given = pair(family), prompts()
    assert generate_batch(ours, given) == generate(eager, given)
    assert ours.config._attn_implementation == "tilesieve"
    if family != "mistral":  # whose layers all slide
        assert any(max(rows) == 1 for rows in steps)
        assert any(1 in rows and max(rows) > 1 for rows in steps)


@pytest.mark.parametrize(
    "settings",
    [{"max_blocks_per_request": 0}, {"max_batch_tokens": 128}, {"max_requests_per_batch": 2}],
    ids=["no page tables", "whole prompts", "shared pages"],
)
def test_settings(settings):
    (ours, eager), given = pair("llama"), prompts()
    assert generate_batch(ours, given, **settings) == generate(eager, given)


@pytest.mark.parametrize(
    ("family", "stance"),
    [("gemma2", "force_eager"), pytest.param("llama", "default", marks=pytest.mark.one_version)],
)
def test_steps_that_are_padded_for_the_compiler(family, stance):
    torch.compiler.reset()
    layers = 2 if family == "gemma2" else 1
    (ours, eager), given = pair(family, num_hidden_layers=layers), prompts()
    compiled = transformers.CompileConfig(backend="eager", mode=None, fullgraph=True, dynamic=True)
    settings = {"varlen_compile_config": compiled, "decode_compile_config": compiled}
    with torch.compiler.set_stance(stance):
        assert generate_batch(ours, given, **settings) == generate(eager, given)


# Transformers 5.27 cannot make a paged cache for them, whatever their attention.
@pytest.mark.one_version
def test_layers_that_share_their_keys():
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 7}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2, **GROUPED}
    sizes |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    (ours, eager), given = (
        pair("gemma3n_text", **sizes, activation_sparsity_pattern=[0.0] * 4),
        prompts(),
    )
    assert generate_batch(ours, given) == generate(eager, given)


def test_a_layer_that_changes_what_it_caches_is_refused():
    """Differential attention runs twice, each time on half of its values."""
    for result in results_of(build("diffllama", "tilesieve", **GROUPED), prompts()):
        assert "tilesieve cannot run DiffLlamaAttention" in result.error


def test_other_implementations_keep_their_own_way(steps):
    model, given = build("llama", "sdpa"), prompts()
    assert generate_batch(model, given) == generate(model, given)
    assert steps == []


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_on_a_gpu(family, graphs):
    """Each token is the likeliest in fp32, but for fp16's rounding."""
    (ours, eager), given = (model.cuda() for model in pair(family)), prompts()
    answers = generate_batch(ours.half(), given, use_cuda_graph=graphs)
    for prompt, answer in zip(given, answers, strict=True):
        logits = eager(torch.tensor([prompt + answer]).cuda()).logits[0, -NEW - 1 : -1]
        assert (logits.amax(1) - logits[range(NEW), answer]).max() < 0.03
