"""Gradients pass through FP8 layers to their inputs, and any other raises."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tilesieve as ts
from fp8_support import assert_near, dequantized, operand, tiny_model


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return torch.compile(fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_a_layer_passes_the_gradient_of_its_stored_weight(device, prepare, scaling):
    linear = nn.Linear(272, 136, device=device)
    linear.weight.data *= torch.rand(136, 1, device=device) * torch.linspace(1, 9, 272).to(device)
    layer = ts.fp8.Linear.from_float(linear, scaling=scaling)
    x, of_y = torch.randn(2, 3, 272, device=device, requires_grad=True), torch.randn(2, 3, 136)
    prepare(lambda x: x[..., :136] + layer(x))(x).backward(of_y.to(device))
    through = of_y.double() @ dequantized(layer.weight, layer.weight_scale)
    assert_near(x.grad, through + nn.functional.pad(of_y, (0, 136)), 1e-5)


def test_selective_checkpointing_sees_a_layer_as_an_operator():
    layer, seen = ts.fp8.Linear.from_float(nn.Linear(32, 16)), []
    x = torch.randn(3, 32, requires_grad=True)

    def keeps(_, operator, *__, **___):
        seen.append(operator)
        return True

    contexts = lambda: create_selective_checkpoint_contexts(keeps)  # noqa: E731
    y = checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
    assert torch.ops.tilesieve.fp8_project.default in seen
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, layer(x))))


@pytest.mark.parametrize("wanted", ["x", "scale", "bias", "the layer's bias"])
def test_any_other_gradient_raises(prepare, wanted):
    b, scale = operand((8, 16), "row", "cpu")
    layer = ts.fp8.Linear.from_quantized(b, scale, bias=torch.randn(8))
    given = {"x": torch.randn(4, 16), "scale": scale, "bias": torch.randn(8)}
    (given | {"the layer's bias": layer.bias})[wanted].requires_grad_()

    def block(x, scale, bias):
        a, scale_a = ts.fp8.quantize(x)
        return x[:, :8] + layer(x) + ts.fp8.matmul(a, b, scale_a, scale, bias=bias)

    y = prepare(block)(**given)
    with pytest.raises(RuntimeError, match=r"forward only|frozen"):
        y.sum().backward()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_pass_gradients_to_tokens_and_routing_weights(device, prepare, kind):
    original = tiny_model(kind).model.layers[0].mlp.experts.to(device, torch.bfloat16)
    converted = prepare(ts.fp8.Experts.from_float(original))
    x, weights = torch.randn(9, 128).to(original.down_proj), torch.rand(9, 2).to(original.down_proj)
    chosen, of_y = torch.rand(9, 4, device=device).topk(2).indices, torch.randn_like(x)
    inputs = x.requires_grad_(), weights.requires_grad_()
    got, wanted = (
        torch.autograd.grad(experts(x, chosen, weights), inputs, of_y)
        for experts in (converted, original)
    )
    for one, other in zip(got, wanted, strict=True):
        assert_near(one, other.cpu().double(), 0.1)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_lora_trains_on_an_fp8_base(device, kind):
    import peft

    ids = torch.randint(64, (2, 16), device=device)
    targets = ["q_proj", "v_proj", *(["gate_proj", "down_proj"] if kind == "llama" else [])]
    gradients = []
    for base in (tiny_model(kind), ts.fp8.convert(tiny_model(kind))):
        torch.manual_seed(0)
        model = peft.get_peft_model(base.to(device), peft.LoraConfig(target_modules=targets))
        trained = [p for p in model.parameters() if p.requires_grad]
        first = model(ids, labels=ids).loss
        first.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in trained]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.9
    optimizer = torch.optim.Adam(trained, 1e-2)
    for _ in range(5):
        optimizer.step()
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
    with torch.no_grad():
        assert model(ids, labels=ids).loss < 0.8 * first
    # Adding to FP8 values without their scales would be wrong.
    with pytest.raises(RuntimeError, match="Float8"):
        model.merge_and_unload()
