"""`fp8.convert` on whole models."""

import pytest
import torch
import transformers
from torch import nn

import tilesieve as ts
from fp8_support import assert_near, tiny_model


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
    with pytest.warns(UserWarning, match="out_proj"):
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


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_fused_experts_stay_close(device, kind, scaling):
    model = tiny_model(kind, intermediate_size=144).to(device)
    original = model.model.layers[1].mlp.experts
    experts = ts.fp8.convert(model, scaling=scaling).model.layers[1].mlp.experts
    assert isinstance(experts, ts.fp8.Experts)
    assert experts.activation == (None if kind == "gpt_oss" else "silu")
    x, (weights, chosen) = 3 * torch.randn(30, 128), torch.rand(30, 4).topk(2)
    inputs = x.to(device), chosen.to(device), weights.to(device)
    assert_near(experts(*inputs), original(*inputs).cpu().double(), 0.09)
    report = ts.fp8.report(model)
    assert report.share > 0.95
    assert {left.reason for left in report.left} == {
        *("an embedding or a convolution", "a router", "the output embedding")
    }
    ids = torch.randint(64, (2, 5), device=device)
    assert model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (2, 7)


def test_what_cannot_be_converted_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Bilinear(8, 8, 6))
    with pytest.warns(UserWarning, match=r"(?s)12.5% .* \*.weight: 384 \(not a kind.*64 \(skipped"):
        ts.fp8.convert(model, skip="1")


@torch.no_grad()
def test_gate_and_up_are_one_kernel_unless_someone_watches(device, tmp_path):
    mlp = ts.fp8.convert(tiny_model("gemma2").to(device)).model.layers[0].mlp
    x, seen = torch.randn(3, 128, device=device), []
    gate, up, (a, scale) = mlp.gate_proj, mlp.up_proj, ts.fp8.quantize(x)
    scales = scale, gate.weight_scale, up.weight_scale
    options = {"activation": "gelu_tanh", "out_dtype": "fp32"}
    fused = mlp.down_proj(ts.fp8.gated_matmul(a, gate.weight, up.weight, *scales, **options))
    assert torch.equal(mlp(x), fused)
    torch.save(mlp, tmp_path / "mlp.pt")
    assert torch.equal(torch.load(tmp_path / "mlp.pt", weights_only=False)(x), fused)
    assert torch.equal(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), fused)
    up.register_forward_hook(lambda *arguments: seen.append(1))
    assert_near(mlp(x), fused.cpu().double(), 0.02)
    assert seen


def test_an_mlp_that_does_more_keeps_its_own_forward():
    class Clamped(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(0, 0))

    mlp = ts.fp8.convert(Clamped(llama().config))
    assert not mlp(torch.randn(3, 64)).any()
