"""Transformers' models under attn_implementation="tilesieve", against their eager attention."""

import copy
import itertools

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import masking_utils

import sweep_transformers
import tilesieve as ts
import tilesieve.integrations.transformers as integration
from tilesieve.integrations.transformers._rules import read_rule
from transformers_support import (
    CONFIGS,
    LENGTH,
    TINY,
    apart,
    assert_close,
    build,
    every_family,
    gradients,
    packed_batch,
    packed_positions,
    padded,
    pair,
    rows_apart,
    tokens,
)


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


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("side", ["none", "right"])
def test_encoders(family, side):
    ids, keep = tokens(), padded(side)
    given = None if side == "none" else keep
    ours, eager = (m(ids, given)[0][keep.bool()] for m in pair(family, kind=transformers.AutoModel))
    assert_close(ours, eager)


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


# Transformers 5.27 cannot compile a checkpointed layer whole, whatever its attention.
@pytest.mark.parametrize(
    "checkpointing", [False, pytest.param(True, marks=pytest.mark.one_version)]
)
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


@pytest.mark.parametrize("kind", ["offsets", "given mask"])
@pytest.mark.one_version
def test_offsets_and_masks_compile_whole(kind):
    torch.compiler.reset()
    ours, ids = build("mistral", "tilesieve", num_hidden_layers=1), tokens()
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.compile(ours, backend=counter, fullgraph=True)
    for cut in (10, 15):
        options = packed_batch([cut, LENGTH - cut], [LENGTH])
        if kind == "given mask":
            part = torch.tensor([0] * 4 + [1] * (cut - 4) + [2] * (LENGTH - cut))
            positions = torch.cat([torch.arange(cut), torch.arange(LENGTH - cut) + 4])[None]
            mask = ts.Mask.shared_prefix(torch.zeros_like(part), part)
            options = {"attention_mask": mask, "position_ids": positions}
        assert_close(*(m(ids, use_cache=False, **options).logits for m in (model, ours)))
    assert counter.frame_count == 1


@pytest.mark.one_version
def test_layers_compiled_one_by_one(monkeypatch):
    monkeypatch.delattr(ts.Mask, "to_dense")
    torch.compiler.reset()
    (ours, eager), ids = pair("qwen2"), tokens()
    counter = CompileCounterWithBackend("aot_eager")
    for layer in ours.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    for rows in (([10, 14], [24]), ([24], [3, 21])):
        logits = ours(ids, use_cache=False, **packed_batch(*rows)).logits
        assert_close(logits, rows_apart(eager, ids, *rows))
    assert counter.frame_count <= 2


@pytest.mark.one_version
def test_an_exported_model_takes_any_packing():
    (ours, eager), ids = pair("llama", num_hidden_layers=1, use_cache=False), tokens()
    program = torch.export.export(ours, (ids,), {"position_ids": packed_positions(10, 14)}).module()
    assert_close(program(ids, position_ids=packed_positions(3, 21))[0], apart(eager, ids, [3, 21]))


def test_compiled_decoding_on_a_static_cache(monkeypatch):
    monkeypatch.delattr(ts.Mask, "to_dense")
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
    with pytest.raises(ValueError, match="output_attentions"):
        build("llama", "tilesieve")(ids, output_attentions=True)
    with pytest.raises(ValueError, match="chosen by an indexer"):
        build("llama", "tilesieve")(ids, indices=ids)
    images = masking_utils.blockwise_overlay(ids)
    with pytest.raises(ValueError, match="pattern of its own"):
        integration.build_mask(2, LENGTH, LENGTH, 0, 0, images, ts.Mask.documents(ids))


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_never_calls_tilesieve_says_so(family):
    with pytest.raises(ValueError, match="never calls tilesieve"):
        build(family, "tilesieve")(tokens())


def test_a_tower_may_do_without_tilesieve():
    text = transformers.AutoConfig.for_model("llama", **TINY)
    vision = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    config.vision_config.hidden_size = 8
    model = transformers.AutoModel.from_config(config, attn_implementation="tilesieve")
    assert model.vision_tower(torch.randn(2, 3, 16, 16)).last_hidden_state.shape == (2, 8, 4, 4)


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q"])
def test_packed_documents_with_images(told_by):
    """An image's tokens see each other both ways, and its tower is not packed as the text is."""
    text = TINY | CONFIGS["mistral"]
    vision = TINY | {"image_size": 8, "patch_size": 2, "num_hidden_layers": 1}
    models = []
    for name in ("tilesieve", "eager"):
        torch.manual_seed(0)
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=2
        )
        models.append(transformers.AutoModel.from_config(config, attn_implementation=name).eval())
        models[-1].multi_modal_projector.mm_input_projection_weight.data.normal_()
    ids, images, packing = tokens(1), torch.randn(2, 3, 8, 8), packed_batch([10, 14])
    ids[0, 2:6] = ids[0, 15:19] = 2
    packing = packing if told_by == "cu_seq_lens_q" else {told_by: packing[told_by]}
    # The ones turn the library's own packing off, which in 5.27 misplaces the later images' blocks.
    ours = models[0](
        ids, images, torch.ones_like(ids), token_type_ids=(ids == 2).long(), **packing
    )[0]
    pieces = zip(ids.split([10, 14], 1), images.split(1), strict=True)
    alone = [models[1](x, image, token_type_ids=(x == 2).long())[0] for x, image in pieces]
    assert_close(ours, torch.cat(alone, 1))


def test_switching_a_loaded_model():
    (_, model), ids, rows = pair("llama"), tokens(), ([10, 14], [24])
    expected = rows_apart(model, ids, *rows)
    model.set_attn_implementation("tilesieve")
    assert_close(copy.deepcopy(model)(ids, **packed_batch(*rows)).logits, expected)


SERVED = ["gpt2", "bart", "whisper", "vit", "clip", "gemma3", "deepseek_v3", "lfm2"]
SERVED += ["deepseek_v4", "doge", "inkling_text"]
PERHAPS_REFUSED = ["moshi", "falcon", "gptj"]


@pytest.mark.parametrize("name", SERVED + PERHAPS_REFUSED)
def test_a_sample_of_the_sweep(name):
    result = sweep_transformers.sweep(name)
    verdicts = {verdict for verdict, _ in result["cases"].values()}
    assert verdicts, result
    assert verdicts <= {"same", "refused"}, result
    if name in SERVED:
        assert result["cases"]["plain"][0] == "same"


def test_the_sweep_notices_a_lost_mask(monkeypatch):
    attention = integration._attention.attention
    monkeypatch.setattr(integration._attention, "attention", lambda *x, **y: attention(*x[:3], **y))
    cases = sweep_transformers.sweep("llama")["cases"]
    assert [name for name, (verdict, _) in cases.items() if verdict == "same"] == [
        "plain",
        "padded",
    ]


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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "llama4_text", "modernbert"])
def test_a_packed_batch_on_a_gpu(family):
    """Without a wait for the GPU in attention, and as near to fp32 as eager attention in bf16."""
    ours, eager = (model.cuda() for model in pair(family, kind=transformers.AutoModel))
    exact, ids, rows = copy.deepcopy(eager), tokens(length=300).cuda(), ([70, 1, 229], [200, 100])
    packing = {name: x.cuda() for name, x in packed_batch(*rows).items()}
    plain, want = rows_apart(eager.bfloat16(), ids, *rows), rows_apart(exact, ids, *rows)
    # Transformers itself waits to look for packing, unless it has a mask, and to set up a cache.
    packing |= {"attention_mask": torch.ones_like(ids), "use_cache": False}
    ours.bfloat16()(ids, **packing)
    torch.cuda.set_sync_debug_mode("error" if family in ("llama", "gemma2") else "default")
    try:
        got = ours(ids, **packing)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (got - want).norm() < 2 * (plain - want).norm()


@pytest.mark.gpu
def test_inductor_trains_and_generates_on_a_gpu():
    torch.compiler.reset()
    ours, ids = (
        build("mistral", "tilesieve", num_hidden_layers=1).cuda().bfloat16(),
        tokens().cuda(),
    )
    packing = {name: x.cuda() for name, x in packed_batch([10, 14], [3, 21]).items()}
    results = []
    for model in (torch.compile(ours, fullgraph=True), ours):
        logits = model(ids, use_cache=False, **packing).logits.float()
        results.append(torch.cat([x.flatten() for x in gradients(ours, logits)]).float())
    assert (results[0] - results[1]).norm() < 0.05 * results[1].norm()

    # On a GPU, a static cache makes `generate` compile its steps and replay them as CUDA graphs.
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padded("left").cuda()}
    out = ours.generate(ids, cache_implementation="static", **options)
    keep = padded("left", LENGTH + 3).cuda()
    positions = (keep.cumsum(1) - 1).clamp(min=0)
    want = ours(out.sequences[:, :-1], keep, position_ids=positions).logits[:, -4:].float()
    assert (torch.stack(out.logits, 1) - want).norm() < 0.05 * want.norm()


@pytest.mark.one_version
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
