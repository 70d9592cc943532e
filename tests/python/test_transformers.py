"""Transformers' models under attn_implementation="tilesieve", against their eager attention."""

import copy
import itertools

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import masking_utils

import tilesieve as ts
import tilesieve.integrations.transformers as integration
from tilesieve.integrations.transformers._rules import read_rule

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
    return torch.cat([model(each).logits for each in ids.split(lengths, dim=1)], dim=1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def gradients(model, logits):
    return torch.autograd.grad(logits.logsumexp(-1).mean(), list(model.parameters()))


@every_family
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_training_with_padding(family, side):
    ids, keep = tokens(), padded(side)
    results = []
    for model in pair(family):
        logits = model.train()(ids, attention_mask=keep).logits[keep.bool()]
        results.append((logits, gradients(model, logits)))
    assert_close(*results)


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        *itertools.product(["llama", "mistral", "gemma2", "gpt_oss"], ["dynamic", "static"]),
        ("llama4_text", "dynamic"),  # whose static cache fails in Transformers 5.17 itself
    ],
)
@pytest.mark.parametrize("prompt", [6, 12])  # within the window, and past it
def test_generate(family, cache, prompt):
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padded("left", prompt), "cache_implementation": cache}
    ids = tokens(length=prompt)
    ours, eager = (model.generate(ids, **options) for model in pair(family))
    assert_close(ours.logits, eager.logits)


@every_family
@pytest.mark.parametrize("cache", [transformers.DynamicCache, transformers.StaticCache])
def test_a_prompt_in_pieces(family, cache):
    (ours, eager), ids = pair(family), tokens()
    size = {"max_cache_len": 40} if cache is transformers.StaticCache else {}
    past = cache(config=ours.config, **size)
    with torch.no_grad():
        pieces = [ours(x, past_key_values=past).logits for x in ids.split([4, 2, 1, 9, 8], dim=1)]
    assert_close(torch.cat(pieces, dim=1), eager(ids).logits)


@every_family
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
def test_packing_by_position_ids(family, cache):
    (ours, eager), ids, lengths = pair(family), tokens(), [10, 1, 13]
    options = {"use_cache": cache != "none", "position_ids": packed_positions(*lengths)}
    if cache == "static":
        options["past_key_values"] = transformers.StaticCache(ours.config, max_cache_len=40)
    assert_close(ours(ids, **options).logits, apart(eager, ids, lengths))


@every_family
def test_packing_under_gradient_checkpointing(family):
    (ours, eager), ids, lengths = pair(family), tokens(), [10, 14]
    ours.train().gradient_checkpointing_enable()
    logits = ours(ids, position_ids=packed_positions(*lengths)).logits
    assert_close(gradients(ours, logits), gradients(eager, apart(eager, ids, lengths)))


def test_packing_by_offsets():
    (ours, eager), ids, lengths = pair("llama"), tokens(1), [10, 14]
    offsets = torch.tensor([0, 10, 24], dtype=torch.int32)
    logits = ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(logits, apart(eager, ids, lengths))


def test_a_given_mask_shares_a_prompt_between_answers():
    ours, eager = pair("llama")
    prompt, chosen, rejected = tokens(1).split([10, 6, 8], dim=1)
    part = torch.tensor([0] * 10 + [1] * 6 + [2] * 8)
    mask = ts.Mask.shared_prefix(torch.zeros_like(part), part)
    positions = torch.cat([torch.arange(16), torch.arange(10, 18)])[None]
    ids = torch.cat([prompt, chosen, rejected], dim=1)
    logits = ours(ids, attention_mask=mask, position_ids=positions).logits
    assert_close(logits[:, :16], eager(torch.cat([prompt, chosen], dim=1)).logits)
    assert_close(logits[:, 16:], eager(torch.cat([prompt, rejected], dim=1)).logits[:, 10:])


@every_family
def test_a_given_mask_keeps_the_models_window(family):
    (ours, eager), ids = pair(family), tokens()
    mask = ts.Mask.documents([0] * 10 + [1] * 14)
    assert_close(ours(ids, attention_mask=mask).logits, apart(eager, ids, [10, 14]))


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_axes_may_change_in_place(additive):
    (ours, eager), ids = pair("llama"), tokens()
    given = torch.empty(2, 1, LENGTH, LENGTH, dtype=torch.float32 if additive else torch.bool)
    for _ in range(2):
        visible = (torch.rand(given.shape) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
        bias = torch.where(visible, 0, torch.finfo(torch.float32).min)
        given.copy_(bias if additive else visible)
        assert_close(ours(ids, attention_mask=given).logits, eager(ids, attention_mask=bias).logits)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("side", ["none", "right"])
def test_encoders(family, side):
    ids, keep = tokens(), padded(side)
    given = None if side == "none" else keep
    ours, eager = (m(ids, given)[0][keep.bool()] for m in pair(family, kind=transformers.AutoModel))
    assert_close(ours, eager)


@pytest.mark.parametrize("kind", ["padding", "positions", "tensor"])
def test_layers_share_one_mask_and_so_its_plan(kind, monkeypatch):
    masks, attention = [], integration._attention.attention

    def spy(q, k, v, mask, **options):
        masks.append(mask)
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(integration._attention, "attention", spy)
    options = {
        "padding": {"attention_mask": padded("left")},
        "positions": {"position_ids": packed_positions(10, 14)},
        "tensor": {"attention_mask": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).tril()},
    }
    build("llama", "tilesieve", num_hidden_layers=3)(tokens(), **options[kind])
    assert isinstance(masks[0], ts.Mask)
    assert masks == [masks[0]] * 3


def test_the_usual_mask_functions_need_no_dense_matrix():
    ids = torch.zeros(1, 4)
    packed = masking_utils.packed_sequence_mask_function(ids)
    sliding = masking_utils.sliding_window_causal_mask_function(5)
    rule = read_rule(masking_utils.and_masks(sliding, packed))
    assert (rule.left, rule.right, len(rule.documents)) == (4, 0, 1)
    rule = read_rule(masking_utils.sliding_window_bidirectional_mask_function(5))
    assert (rule.left, rule.right) == (5, 5)
    assert read_rule(masking_utils.or_masks(sliding, packed)) is None
    assert read_rule(masking_utils.blockwise_overlay(ids)) is None
    assert read_rule(lambda b, h, i, j: j <= i - 1) is None


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_compiles_once_for_any_packing(checkpointing):
    torch.compiler.reset()
    (ours, eager), ids = pair("gemma2"), tokens()
    if checkpointing:
        ours.train().gradient_checkpointing_enable()
    counter = CompileCounterWithBackend("eager")
    model = torch.compile(ours, backend=counter, fullgraph=True)
    for lengths in ([10, 14], [3, 20, 1]):
        out = model(ids, position_ids=packed_positions(*lengths), use_cache=not checkpointing)
        assert_close(out.logits, apart(eager, ids, lengths))
    assert counter.frame_count == 1


def test_compiled_decoding_on_a_static_cache():
    torch.compiler.reset()
    (ours, eager), ids = pair("llama"), tokens()
    counter = CompileCounterWithBackend("eager")
    ours.forward = torch.compile(ours.forward, backend=counter, fullgraph=True)
    options = {"max_new_tokens": 6, "attention_mask": padded("left")}
    expected = eager.generate(ids, **options)
    assert torch.equal(ours.generate(ids, cache_implementation="static", **options), expected)
    assert counter.frame_count == 2  # the prompt, and a step


def test_unsupported_features_are_named():
    ids = tokens()
    with pytest.raises(ValueError, match=r"attention dropout of 0\.1"):
        build("llama", "tilesieve", attention_dropout=0.1).train()(ids)
    with pytest.raises(ValueError, match="output_attentions"):
        build("llama", "tilesieve")(ids, output_attentions=True)
    with pytest.raises(ValueError, match="additive bias"):
        build("llama", "tilesieve")(ids, attention_mask=torch.randn(1, 1, LENGTH, LENGTH))
    images = masking_utils.blockwise_overlay(ids)
    with pytest.raises(ValueError, match="pattern of its own"):
        integration.build_mask(2, LENGTH, LENGTH, 0, 0, images, ts.Mask.documents(ids))
    with pytest.raises(ValueError, match="position bias"):
        build("t5", "tilesieve", transformers.AutoModelForTextEncoding)(ids)
    with pytest.raises(TypeError, match="works on its attention mask as a tensor"):
        build("bloom", "tilesieve")(ids)


@pytest.mark.gpu
@every_family
def test_on_a_gpu(family):
    """No further from fp32 than eager attention in bf16 is, in training and in decoding."""
    ours, eager = (model.cuda() for model in pair(family))
    exact, ids, keep = copy.deepcopy(eager), tokens(length=300).cuda(), padded("left", 300).cuda()

    def results(model):
        logits = model(ids, attention_mask=keep).logits[keep.bool()].float()
        past = transformers.StaticCache(model.config, max_cache_len=512)
        with torch.no_grad():
            steps = [
                model(ids[:, begin:end], keep[:, :end], past_key_values=past).logits[:, -1]
                for begin, end in [(0, 290), *((i, i + 1) for i in range(290, 300))]
            ]
        return logits, torch.cat([x.flatten() for x in gradients(model, logits)]), torch.cat(steps)

    every = results(ours.bfloat16()), results(eager.bfloat16()), results(exact)
    for got, plain, want in zip(*every, strict=True):
        assert (got - want).norm() < 2 * (plain - want).norm()


def test_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="tilesieve"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name} from the Hugging Face hub: {error}")
    prompts = ["The capital of France is", "Counting upwards gives one, two, three,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**batch, **options)
    model.set_attn_implementation("eager")
    eager = model.generate(**batch, **options)
    torch.testing.assert_close(ours.logits, eager.logits, rtol=0, atol=1e-3)
    assert "Paris" in tokenizer.decode(ours.sequences[0])
