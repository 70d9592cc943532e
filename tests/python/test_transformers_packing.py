"""Packed documents get what each would get alone, whichever way a model is told of them."""

import pytest
import torch
import transformers

import tilesieve as ts
from transformers_support import (
    LENGTH,
    apart,
    assert_close,
    build,
    every_family,
    gradients,
    packed_batch,
    packed_positions,
    pair,
    rows_apart,
    tokens,
)

ROWS = ([10, 1, 13], [19, 5])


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


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text", "opt"])
@pytest.mark.parametrize("told_by", ["positions", "offsets"])
@pytest.mark.parametrize("beside", ["nothing", "a cache", "ones", "left padding", "right padding"])
def test_a_packed_batch(family, told_by, beside, masks_used):
    (ours, eager), ids, packing = pair(family), tokens(), packed_batch(*ROWS)
    expected, keep = rows_apart(eager, ids, *ROWS), torch.ones_like(ids)
    if beside.endswith("padding"):  # at position 0, as collators leave it
        sides = (3, 0) if beside == "left padding" else (0, 3)
        ids, keep, packing["position_ids"] = (
            torch.nn.functional.pad(x, sides) for x in (ids, keep, packing["position_ids"])
        )
        offsets = [0, 13, 14, 27, 49, 54] if sides[0] else [0, 10, 11, 27, 46, 54]
        packing["cu_seq_lens_q"] = packing["cu_seq_lens_k"] = torch.tensor(offsets)
    if told_by == "positions":
        packing = {"position_ids": packing["position_ids"]}
    mask = None if beside in ("nothing", "a cache") else keep
    logits = ours(ids, attention_mask=mask, use_cache=beside == "a cache", **packing).logits
    assert_close(logits[keep.bool()], expected.flatten(0, 1))
    assert not any(mask.has_bitmaps for mask in masks_used)


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q"])
def test_packing_never_forms_a_matrix(family, told_by, masks_used, monkeypatch):
    for name in ("from_dense", "from_function", "to_dense"):
        monkeypatch.delattr(ts.Mask, name)
    model = build(family, "tilesieve", num_hidden_layers=4).train()
    model(tokens(), use_cache=False, **{told_by: packed_batch(*ROWS)[told_by]})
    assert not any(mask.has_bitmaps for mask in masks_used)
    assert masks_used[0] is masks_used[2]  # and so they share a plan


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("ones", [False, True])
def test_offsets_in_encoders(family, ones):
    (ours, eager), ids = pair(family, kind=transformers.AutoModel), tokens()
    mask = torch.ones_like(ids) if ones else None
    assert_close(ours(ids, mask, **packed_batch(*ROWS))[0], rows_apart(eager, ids, *ROWS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_offsets_hold_in_a_model_that_keeps_them_from_its_layers(reentrant):
    (ours, eager), ids = pair("llama"), tokens()
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in ours.model.layers:
        layer.self_attn.register_forward_pre_hook(forget_packing, with_kwargs=True)
    ours(ids, **packed_batch(*ROWS)).logits.logsumexp(-1).mean().backward()
    expected = gradients(eager, rows_apart(eager, ids, *ROWS))
    assert_close([weight.grad for weight in ours.parameters()], list(expected))


def forget_packing(module, args, kwargs):
    return args, {name: x for name, x in kwargs.items() if name not in packed_batch([1])}


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q"])
def test_packing_that_a_layer_cannot_see_is_refused(told_by):
    ours = build("llama", "tilesieve")
    ours.model.layers[1].self_attn.register_forward_pre_hook(
        lambda *call: ((), forget_packing(*call)[1] | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="sequences would see each other"):
        ours(tokens(), **{told_by: packed_batch(*ROWS)[told_by]})
    with pytest.raises(ValueError, match="skips the mask"):
        ours(tokens(), position_ids=packed_positions(LENGTH))


def test_packing_without_the_models_call():
    (ours, eager), ids, packing = (
        pair("gemma2", kind=transformers.AutoModel),
        tokens(),
        packed_batch(*ROWS),
    )
    for options in (packing, {"position_ids": packing["position_ids"]}):
        assert_close(ours.forward(ids, **options)[0], rows_apart(eager, ids, *ROWS))


@pytest.mark.parametrize("use_cache", [False, True])
def test_offsets_overrule_positions(use_cache):
    (ours, eager), ids, positions = pair("llama"), tokens(), packed_positions(10, 14, 24)
    offsets = torch.tensor([0, 30, 48])  # The first sequence runs on into the second row.
    options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": use_cache}
    logits = ours(ids, position_ids=positions.view(2, -1), **options).logits
    pieces = zip(ids.view(1, -1).split([30, 18], 1), positions.split([30, 18], 1), strict=True)
    expected = [eager(x, torch.ones_like(x), position_ids=p).logits for x, p in pieces]
    assert_close(logits.view(1, 48, -1), torch.cat(expected, 1))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_offsets_on_a_static_cache(family):
    (ours, eager), ids = pair(family), tokens()
    past = transformers.StaticCache(ours.config, max_cache_len=40)
    logits = ours(ids, past_key_values=past, **packed_batch(*ROWS)).logits
    assert_close(logits, rows_apart(eager, ids, *ROWS))


@pytest.mark.parametrize("keys", [[0, 14, 28], [0, 24, 48]])  # without the cache, and with it
def test_offsets_after_a_cache(keys):
    (ours, eager), ids = pair("llama"), tokens()
    past = ours(ids[:, :10]).past_key_values
    offsets = {"cu_seq_lens_q": torch.tensor([0, 14, 28]), "cu_seq_lens_k": torch.tensor(keys)}
    logits = ours(ids[:, 10:], past_key_values=past, **offsets).logits
    assert_close(logits, eager(ids).logits[:, 10:])


def test_offsets_beside_a_mask_of_four_axes():
    (ours, eager), ids = pair("llama"), tokens()
    causal = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
    assert_close(ours(ids, causal, **packed_batch(*ROWS)).logits, rows_apart(eager, ids, *ROWS))


def test_bad_or_ambiguous_offsets_are_refused():
    ours, ids = build("llama", "tilesieve"), tokens()
    for offsets in ([0, 10, 49], [10, 14, 19, 5]):
        with pytest.raises(ValueError, match="offsets into the flattened batch"):
            ours(ids, cu_seq_lens_q=torch.tensor(offsets))
    with pytest.raises(ValueError, match="without cu_seq_lens_q"):
        ours(ids, cu_seq_lens_k=torch.tensor([0, 48]))
    decoder = build("bert", "tilesieve", is_decoder=True, add_cross_attention=True)
    with pytest.raises(ValueError, match="from one sequence to another"):
        decoder(ids, encoder_hidden_states=torch.randn(2, LENGTH, 32), **packed_batch(*ROWS))


INDEX = torch.arange(LENGTH)
ONE_DOCUMENT = {
    "a gap": INDEX + 50 * (INDEX >= 9),
    "a stride": INDEX * 3,
    "repeats": INDEX // 2,
    "an image": torch.where((INDEX >= 4) & (INDEX < 12), 4, INDEX),
    "a step back": INDEX - 5 * (INDEX >= 9),
}


@pytest.mark.parametrize("positions", ONE_DOCUMENT)
@pytest.mark.parametrize("beside", ["nothing", "a cache", "ones"])
def test_odd_positions_split_only_where_sdpa_splits(positions, beside):
    ids = tokens()
    options = {"position_ids": ONE_DOCUMENT[positions][None], "use_cache": beside == "a cache"}
    options["attention_mask"] = torch.ones_like(ids) if beside == "ones" else None
    assert_close(*(build("mistral", name)(ids, **options).logits for name in ("tilesieve", "sdpa")))


def test_documents_may_start_at_any_position():
    (ours, eager), ids = pair("llama"), tokens()
    positions = packed_batch(*ROWS)["position_ids"] + torch.tensor([[2], [7]])
    assert_close(ours(ids, position_ids=positions).logits, rows_apart(eager, ids, *ROWS))


def test_a_padded_or_repeating_turn_keeps_its_cache():
    ids, keep, results = tokens(), torch.ones(2, LENGTH, dtype=torch.long), []
    keep[1, 10:13] = 0
    positions = keep.cumsum(1) - 1
    positions[0, 10:14] = 10
    for model in pair("llama"):
        past = model(ids[:, :10]).past_key_values
        results.append(model(ids[:, 10:], keep, positions[:, 10:], past).logits[:, 3:])
    assert_close(*results)


def test_trl_packs_a_batch(tmp_path, device):
    """The real trainer's first step has the loss and the gradients of the separate documents."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "2"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )
    ours, eager = (model.to(device) for model in pair("llama"))
    documents = [tokens(1, n) for n in (17, 12, 7, 9, 3, 14, 5)]
    config = trl.SFTConfig(
        str(tmp_path),
        packing=True,
        max_length=LENGTH,
        per_device_train_batch_size=4,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0.0,
        use_cpu=device == "cpu",
        bf16=device != "cpu",
        report_to=[],
        save_strategy="no",
    )
    data = datasets.Dataset.from_dict({"input_ids": [x[0].tolist() for x in documents]})
    trainer = trl.SFTTrainer(ours, config, train_dataset=data, processing_class=tokenizer)
    batch = next(iter(trainer.get_train_dataloader()))
    assert len(batch["input_ids"]) > 1
    assert batch["cu_seq_lens_q"][-1] == batch["input_ids"].numel()

    loss = trainer.train().training_loss
    losses = [eager(x.to(device), labels=x.to(device)).loss * (x.numel() - 1) for x in documents]
    expected = sum(losses) / sum(x.numel() - 1 for x in documents)
    expected.backward()
    steps = zip(eager.parameters(), ours.parameters(), strict=True)
    step = torch.cat([(before - after).flatten() for before, after in steps])
    gradient = torch.cat([weight.grad.flatten() for weight in eager.parameters()])
    bound = 1e-4 if device == "cpu" else 0.05
    assert loss == pytest.approx(expected.item(), rel=bound)
    assert (step - gradient).norm() < bound * gradient.norm()
