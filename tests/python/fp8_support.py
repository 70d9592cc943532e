"""Operands and a float64 reference for the FP8 tests."""

import math

import torch

from oracle import device_of
from tilesieve.fp8._calls import Call, scale_shape

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


def amid_nans(values, backend):
    """`values` at its exact size, with NaN on either side."""
    size = values.numel() * values.element_size()
    memory = torch.full((size + 512,), 255, dtype=torch.uint8, device=device_of(backend))
    return memory[256 : 256 + size].view(values.dtype).view(values.shape).copy_(values)


def operand(shape, scaling, backend, dtype=E4M3):
    """Gaussian values, and scales under which a product's elements are near 1."""
    scale = (torch.rand(scale_shape(shape, scaling)) + 0.5) / (8 * max(shape[-1], 1) ** 0.25)
    return amid_nans((8 * torch.randn(shape)).to(dtype), backend), amid_nans(scale, backend)


def dequantized(values, scale):
    values = values.cpu().double()
    scale = torch.as_tensor(scale).cpu().double()
    for axis in (-2, -1) if scale.dim() >= 2 else ():
        if scale.shape[axis] not in (1, values.shape[axis]) or values.shape[axis] == 0:
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values * scale


def product(a, b, scale_a, scale_b, bias=None, activation=None):
    y = dequantized(a, scale_a) @ dequantized(b, scale_b).mT
    return ACTIVATIONS[activation](y if bias is None else y + bias.cpu().double())


def assert_near(got, expected, tolerance=1e-3):
    """By relative L2 error, and no single element far off."""
    assert got.shape == expected.shape
    error = got.cpu().double() - expected
    assert error.norm() <= tolerance * expected.norm()
    if expected.numel():
        typical = expected.norm() / math.sqrt(expected.numel())
        assert (error.abs() <= 10 * tolerance * (typical + expected.abs())).all()


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def explain(a, b, scale_a, scale_b, out_dtype="bfloat16", **fields):
    call = Call(a, b, None, scale_a, scale_b)._replace(**fields)
    return call.explain(call.empty_output(out_dtype))


_MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_MODELS = {
    "qwen3_moe": _MIXTURE | {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64},
    "deepseek_v3": _MIXTURE
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64}
    | {"v_head_dim": 64},
}


def tiny_model(kind, **changes):
    """The same random Transformers model each time, with sides that whole blocks cover."""
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.05}
    config = transformers.AutoConfig.for_model(kind, **sizes | _MODELS.get(kind, {}) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model
