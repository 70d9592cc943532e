"""Saving converted models, and loading the FP8 checkpoints that other libraries write."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tilesieve as ts
from fp8_support import bits, dequantized, tiny_model

IDS = torch.arange(24).view(2, 12)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def logits(model):
    return model(IDS.to(model.device)).logits


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"skip": ["*.1.self_attn.*", "lm_head"], "accumulate": "fast"}),
        ("qwen3_moe", {"scaling": "block", "skip": ["*.0.mlp.experts", "lm_head"]}),
        ("mixtral", {"scaling": "tensor", "batch_invariant": True}),
        ("deepseek_v3", {"dtype": "e5m2"}),
        ("gpt_oss", {}),
        ("phimoe", {}),  # whose loader renames any "gate"
    ],
)
def test_a_converted_model_comes_back_the_same(device, tmp_path, kind, options):
    tiny_model(kind).to(torch.bfloat16).save_pretrained(tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = ts.fp8.convert(load(tmp_path / "float", device_map=device), **options)
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder, max_shard_size="300KB")
        loaded, found = load(folder, device_map=device, output_loading_info=True)
        assert not any(found.values())
        assert bits(logits(loaded)) == bits(logits(model))
        for one, other in zip(model.modules(), loaded.modules(), strict=True):
            assert type(one) is type(other)
            for setting in ("accumulate", "batch_invariant"):
                assert getattr(one, setting, None) == getattr(other, setting, None)
        model = loaded


@pytest.mark.parametrize(("kind", "skip"), [("llama", None), ("mixtral", ["*attn*", "lm_head"])])
def test_without_tilesieve_loading_fails_rather_than_misreads(tmp_path, kind, skip):
    ts.fp8.convert(tiny_model(kind), skip=skip).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "not registered"})
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_bare_fp8_weights_beside_their_scales_load(tmp_path):
    """As `save_pretrained` wrote a converted model before it named the method."""
    model = ts.fp8.convert(tiny_model("llama"))
    tiny_model("llama").config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert bits(logits(ts.fp8.from_pretrained(tmp_path))) == bits(logits(model))


def write_blocks(tensors, names):
    """With the quantizer that Transformers itself writes such checkpoints with."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config()
    writer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    return tensors | writer.convert(
        {f"{n}.weight": tensors[f"{n}.weight"] for n in names}
    ), config.to_dict()


def write_compressed(tensors, names, strategy):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    common = {"num_bits": 8, "type": "float"}
    block = {"block_structure": [128, 128]} if strategy == "block" else {}
    weights = q.QuantizationArgs(**common, strategy=strategy, **block)
    inputs = q.QuantizationArgs(**common, strategy="tensor", dynamic=strategy != "tensor")
    scheme = q.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    layers = torch.nn.ModuleList()
    for name in names:
        layers.append(torch.nn.Linear(*reversed(tensors[f"{name}.weight"].shape), bias=False))
        layers[-1].weight.copy_(tensors[f"{name}.weight"])
    q.apply_quantization_config(layers, q.QuantizationConfig(config_groups={"group_0": scheme}))
    for layer in layers:
        down, across = (*layer.weight_scale.shape, 1)[:2]
        largest = (
            layer.weight.abs().view(down, -1, across, layer.in_features // across).amax((1, 3))
        )
        scale, _ = calculate_qparams(-largest, largest, weights)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        if strategy == "tensor":
            layer.input_scale.fill_(0.03)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    for name, layer in zip(names, layers, strict=True):
        tensors |= {f"{name}.{field}": tensor for field, tensor in layer.state_dict().items()}
    return tensors, compressor.quantization_config.model_dump(mode="json")


def write_checkpoint(folder, kind, form):
    """Returns the tensors in the file, and the model of float weights that they stand for."""
    tiny_model(kind).save_pretrained(folder)  # with a tensor for each expert, as on the Hub
    path = folder / "model.safetensors"
    floats = load_file(path)
    ends = ("proj.weight", "mqa.weight", "w1.weight", "w2.weight", "w3.weight")
    names = [key.removesuffix(".weight") for key in floats if key.endswith(ends)]
    stored, config = (
        write_blocks(floats, names)
        if form == "fp8"
        else write_compressed(dict(floats), names, form)
    )
    for name in names:
        scale = stored.get(f"{name}.weight_scale", stored.get(f"{name}.weight_scale_inv"))
        if scale is not None:
            floats[f"{name}.weight"] = dequantized(stored[f"{name}.weight"], scale).float()
    save_file(floats, path)
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder)
    path.unlink()  # which the twin may still map
    save_file(stored, path)
    edit_config(folder, quantization_config=config)
    return stored, twin


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *[("qwen3_moe", form) for form in ("fp8", "tensor", "channel", "block")],
        *[("mixtral", "tensor"), ("deepseek_v3", "fp8"), ("llama", "channel")],
    ],
)
def test_the_hubs_checkpoints_run_with_their_stored_values(device, tmp_path, kind, form):
    stored, twin = write_checkpoint(tmp_path, kind, form)
    model = ts.fp8.from_pretrained(tmp_path, device_map=device)
    in_file = sorted(bits(t) for t in stored.values() if t.dtype == torch.float8_e4m3fn)
    buffers = [t for t in model.buffers() if t.dtype == torch.float8_e4m3fn]
    assert sorted(bits(w) for t in buffers for w in t.view(-1, *t.shape[-2:])) == in_file
    assert (model.model.layers[0].self_attn.o_proj.input_scale is not None) == (form == "tensor")
    # By the median, since rounding may send a token to another expert.
    apart = (logits(model).cpu() - logits(twin)).norm(dim=-1) / logits(twin).norm(dim=-1)
    assert apart.median() < 0.07
    model.save_pretrained(tmp_path / "saved")
    again = ts.fp8.from_pretrained(tmp_path / "saved", device_map=device)
    assert bits(logits(again)) == bits(logits(model))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("self_attn.q_proj.weight_scale_inv", None, "q_proj: it has no weight_scale"),
        ("self_attn.q_proj.weight_scale_inv", torch.ones(2, 2), r"weight_scale has shape \[2, 2\]"),
        ("self_attn.q_proj.weight_zero_point", torch.ones(1), "it has a weight_zero_point"),
        ("mlp.experts.3.up_proj.weight", None, "not all 4 experts have"),
        ("mlp.gate.weight", torch.ones(4, 128).to(torch.float8_e4m3fn), "does not take it"),
    ],
)
def test_a_checkpoint_that_cannot_run_as_it_is_raises(tmp_path, key, value, message):
    stored, _ = write_checkpoint(tmp_path, "qwen3_moe", "fp8")
    stored[f"model.layers.0.{key}"] = value
    (tmp_path / "model.safetensors").unlink()
    save_file({k: t for k, t in stored.items() if t is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        ts.fp8.from_pretrained(tmp_path)


def test_other_checkpoints_are_refused_by_name(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no FP8 weights"):
        ts.fp8.from_pretrained(tmp_path)
    for config, message in [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"only \[128, 128\]"),
        ({"quant_method": "tilesieve", "version": 2}, "format version 2"),
    ]:
        edit_config(tmp_path, quantization_config=config)
        with pytest.raises(ValueError, match=message):
            ts.fp8.from_pretrained(tmp_path)


def test_convert_never_quantizes_a_checkpoint_again(tmp_path):
    write_checkpoint(tmp_path, "llama", "channel")
    with pytest.raises(ValueError, match=r"load it with tilesieve\.fp8\.from_pretrained"):
        ts.fp8.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
