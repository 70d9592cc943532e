"""Masks that a caller gives to a model, and masks that a model changes."""

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask

import tilesieve as ts
from transformers_support import (
    LENGTH,
    apart,
    assert_close,
    build,
    every_family,
    packed_positions,
    padded,
    pair,
    tokens,
)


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


@pytest.mark.parametrize("window", [4, 7, 13, 30])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_window_counts_positions_under_a_shared_prefix(window, use_cache, masks_used):
    ours, eager = pair("mistral", sliding_window=window)
    prompt, *answers = tokens(1).split([8, 6, 1, 9], dim=1)
    part = torch.tensor([0] * 8 + [1] * 6 + [2] + [3] * 9)
    positions = torch.cat([torch.arange(8), packed_positions(6, 1, 9)[0] + 8])[None]
    mask = ts.Mask.shared_prefix(torch.zeros_like(part), part)
    ids = torch.cat([prompt, *answers], dim=1)
    logits = ours(ids, mask, position_ids=positions, use_cache=use_cache).logits
    alone = [eager(torch.cat([prompt, answer], dim=1)).logits[:, 8:] for answer in answers]
    assert_close(logits[:, 8:], torch.cat(alone, dim=1))
    assert (masks_used[0] is mask) == (window == 30)


@every_family
def test_a_prefix_tree_of_any_depth(family):
    (ours, eager), (a, b, c, d) = pair(family), tokens(4, 6)
    sequences = [torch.cat(x) for x in ([a, b, c], [a, b, d], [a, c], [a, b], [d, a], [a, c])]
    packed = ts.pack_prefixes(sequences)
    logits = ours(packed.tokens, packed.mask, position_ids=packed.position_ids).logits
    for sequence, indices in zip(sequences, packed.indices, strict=True):
        assert_close(logits[:, indices], eager(sequence[None]).logits)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_given_mask_in_an_encoder(family):
    (ours, eager), ids = pair(family, kind=transformers.AutoModel), tokens()
    mask = ts.Mask.documents([0] * 10 + [1] * 14, causal=False)
    out = ours(ids, attention_mask=mask, position_ids=packed_positions(10, 14))[0]
    assert_close(out, apart(eager, ids, [10, 14]))


def test_a_block_mask_of_flex_attention(masks_used):
    (ours, eager), ids = pair("llama"), tokens()
    mask = create_block_mask(
        lambda b, h, i, j: (j <= i) & (i // 10 == j // 10), None, None, LENGTH, LENGTH, "cpu"
    )
    assert_close(ours(ids, mask).logits, apart(eager, ids, 10))
    assert masks_used[0] is masks_used[1]


@pytest.mark.parametrize("refill", ["copy_", "numpy", "inference"])
def test_a_mask_refilled_between_two_models(refill):
    (policy, eager), reference, ids = pair("llama"), build("llama", "tilesieve"), tokens()
    first, second = (ts.Mask.documents(torch.arange(LENGTH) // n).to_dense() for n in (8, 3))
    with torch.inference_mode(refill == "inference"):
        buffer = first.clone()
        policy(ids, buffer)
        if refill == "numpy":  # which PyTorch's count of edits misses
            buffer.numpy()[...] = second.numpy()
        else:
            buffer.copy_(second)
        assert_close(reference(ids, buffer).logits, apart(eager, ids, 3))


@pytest.mark.parametrize("kind", ["padding", "tensor"])
def test_layers_share_one_mask_and_so_its_plan(kind, masks_used):
    causal = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
    model = build("llama", "tilesieve", num_hidden_layers=3)
    model(tokens(), padded("left") if kind == "padding" else causal)
    assert isinstance(masks_used[0], ts.Mask)
    assert masks_used == [masks_used[0]] * 3


HIDDEN = torch.finfo(torch.float32).min
KEY_3 = (torch.arange(LENGTH) == 3) & (torch.arange(LENGTH)[:, None] > 3)


def assign(mask):
    mask[:, :, 4:, 3] = HIDDEN
    return mask


def edit_a_view(mask):
    mask[..., 4:, :].select(-1, 3).fill_(HIDDEN)
    return mask


EDITS = {
    "if a tensor": lambda m: m.masked_fill(KEY_3, HIDDEN) if isinstance(m, torch.Tensor) else m,
    "add": lambda m: KEY_3 * HIDDEN + m,
    "assign": assign,
    "view": edit_a_view,
    "open": lambda m: m.clone().index_fill_(-1, torch.tensor([20]), 0),
    "boolean": lambda m: torch.where(m.to(torch.bool), HIDDEN, 0.0),
    "a copy": lambda m: assign(m.to(torch.float32, copy=True)),
    "hand over": lambda m: m.to("cpu", torch.float32).detach(),
}


def edit_mask_of_layer(model, edit):
    def hook(module, args, kwargs):
        return args, kwargs | {"attention_mask": edit(kwargs["attention_mask"])}

    model.model.layers[len(model.model.layers) // 2].self_attn.register_forward_pre_hook(
        hook, with_kwargs=True
    )


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("given", ["padding", "positions", "tensor"])
def test_a_model_may_edit_its_mask(edit, given):
    ids, results = tokens(), []
    for model in pair("mistral", num_hidden_layers=3):
        options = {
            "padding": {"attention_mask": padded("right")},
            "positions": {"position_ids": packed_positions(10, 14)},
            "tensor": {"attention_mask": torch.full((1, 1, LENGTH, LENGTH), HIDDEN).triu(1)},
        }
        edit_mask_of_layer(model, EDITS[edit])
        results.append(model(ids, use_cache=False, **options[given]).logits)
    assert_close(*results)


@pytest.mark.one_version
def test_an_edit_is_compiled_too():
    torch.compiler.reset()
    (ours, eager), ids = pair("llama", num_hidden_layers=1), tokens()
    for model in (ours, eager):
        edit_mask_of_layer(model, EDITS["if a tensor"])
    assert_close(torch.compile(ours, backend="eager")(ids).logits, eager(ids).logits)


def test_handing_a_mask_over_forms_no_matrix(masks_used):
    model = build("llama", "tilesieve")
    edit_mask_of_layer(model, EDITS["hand over"])
    model(tokens(), padded("left"))
    assert masks_used[0] is masks_used[1]


def test_keys_that_a_mask_does_not_cover_are_refused():
    model, ids = build("llama", "tilesieve"), tokens()
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.empty(2, LENGTH, 0), None, None
    )
    q, kv = torch.randn(2, 4, LENGTH, 8), torch.randn(2, 4, LENGTH + 2, 8)
    assert model(ids, mask).logits.isfinite().all()
    with pytest.raises(ValueError, match="26 keys, but a mask for 24 and 24"):
        transformers.AttentionInterface()["tilesieve"](model, q, kv, kv, mask)


@pytest.mark.parametrize("side", ["none", "left"])
def test_a_mask_of_the_wrong_size_serves_only_if_it_hides_nothing(side):
    """MiniMax sizes a step's mask by its first layer, which caches no keys."""
    sizes = {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 2}
    (ours, eager), ids = pair("minimax", **sizes, num_key_value_heads=2, head_dim=8), tokens()
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": padded(side)}
    if side == "none":
        assert_close(*(model.generate(ids, **options).logits for model in (ours, eager)))
    else:
        with pytest.raises(ValueError, match="25 keys, but a mask for 1 and 1"):
            ours.generate(ids, **options)


def test_a_layer_without_a_mask_is_causal_only_if_it_says_so():
    attend, layer = transformers.AttentionInterface()["tilesieve"], torch.nn.Module()
    q, k, v = torch.randn(3, 2, 4, LENGTH, 8)
    for causal in (False, True):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        assert_close(attend(layer, q, k, v, None)[0], expected.transpose(1, 2))
        layer.is_causal = True
