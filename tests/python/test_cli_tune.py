import csv
import json
import sys

import pytest

from tilesieve._lab.gemm import known_models
from tilesieve._lab.gemm.models import MODELS
from tilesieve.cli import main


@pytest.fixture
def listed(capsys):
    def run(*arguments):
        assert main(["tune", "--backend", "cpu", "--dry-run", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def sizes(report, *fields):
    return [tuple(shape[field] for field in fields) for shape in report["shapes"]]


def test_tunes_prints_a_table_and_resumes(cache, capsys):
    arguments = ["tune", "--backend", "cpu", "--shape", "100,64,256", "--shape", "1x32x128"]
    assert main(arguments) == 0
    printed = capsys.readouterr()
    assert "default us" in printed.out
    assert "[2/2]" in printed.err
    assert len(json.loads(cache.read_text())["entries"]) == 2
    assert main([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sizes(report, "m", "bucket", "was_cached") == [(100, 128, True), (1, 16, True)]


@pytest.mark.parametrize(
    ("model", "tp", "expected"),
    [
        ("llama3-8b", 1, [(6144, 4096), (4096, 4096), (28672, 4096), (14336, 4096), (4096, 14336)]),
        ("Llama-3-70B", 16, [(768, 8192), (8192, 512), (3584, 8192), (1792, 8192), (8192, 1792)]),
        ("qwen2.5-7b", 4, [(1152, 3584), (3584, 896), (9472, 3584), (4736, 3584), (3584, 4736)]),
        (
            "deepseek-v3",
            1,
            [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (36864, 7168)],
        ),
    ],
)
def test_built_in_models(listed, model, tp, expected):
    report = listed("--model", model, "--tp", tp, "--m", 1)
    assert sizes(report, "n", "k")[:5] == expected
    assert report["scaling"] == ("block" if model == "deepseek-v3" else "row")
    assert report["shapes"][0]["bias"] == (model == "qwen2.5-7b")


def test_a_nested_config_in_its_folder(listed, tmp_path):
    text = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 32}
    text |= {"model_type": "llama", "hidden_act": "gelu_pytorch_tanh"}
    config = {"model_type": "with code of its own", "llm_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = listed("--config", tmp_path, "--max-m", 20)
    assert sizes(report, "m", "n", "k")[:4] == [
        (16, 384, 64),
        (32, 384, 64),
        (16, 64, 128),
        (32, 64, 128),
    ]
    assert (96, "gelu_tanh") in sizes(report, "n", "activation")


@pytest.fixture
def of_config(listed, tmp_path):
    def run(config, *arguments):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return listed("--config", tmp_path, "--m", 2, *arguments)

    return run


SMALL = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 2, "num_hidden_layers": 4}
MIXTURE = {"moe_intermediate_size": 96, "num_experts_per_tok": 3}


@pytest.mark.parametrize(
    ("config", "present", "absent"),
    [
        (
            {"model_type": "gemma3", "text_config": SMALL},  # whose heads are 256 by default
            [("qkv", 2, 3072, 256), ("o", 2, 256, 2048), ("gate_up", 2, 384, 256, "gelu_tanh")],
            [],
        ),
        (
            {
                "model_type": "llama4",
                "text_config": SMALL
                | {"intermediate_size_mlp": 512, "interleave_moe_layer_step": 2},
            },
            [("down", 2, 256, 512), ("expert down", 2, 256, 384, 16), ("shared down", 2, 256, 384)],
            ["router"],
        ),
        (
            SMALL | {"model_type": "qwen3_5_text", "head_dim": 64},  # q has a gate beside it
            [("q", 2, 1024, 256), ("in_proj_qkv", 2, 8192, 256)],
            [],
        ),
        (
            SMALL | MIXTURE | {"model_type": "qwen3_moe", "num_experts": 8},
            [("expert gate_up", 6, 96, 256, "silu", 8), ("expert down", 6, 256, 96, 8)],
            ["gate_up", "down"],
        ),
        (
            SMALL | {"model_type": "nemotron", "intermediate_size": 512},
            [("up", 2, 512, 256)],
            ["gate_up"],
        ),
        (
            SMALL | {"model_type": "gpt_oss", "num_local_experts": 8},
            [("expert gate_up", 8, 768, 256, 8, True), ("qkv", 2, 768, 256, True)],
            ["gate_up", "down"],
        ),
    ],
    ids=["gemma3", "llama4", "qwen3_5", "qwen3_moe", "nemotron", "gpt_oss"],
)
def test_shapes_come_from_the_model_itself(of_config, config, present, absent):
    rows = sizes(of_config(config), "name", "m", "n", "k", "activation", "experts", "bias")
    assert set(present) <= {tuple(filter(None, row)) for row in rows}
    assert not {row[0] for row in rows} & set(absent)


@pytest.mark.parametrize("model_type", known_models.MODEL_TYPES)
def test_without_transformers_the_known_types_give_the_same(of_config, monkeypatch, model_type):
    config = SMALL | {"model_type": model_type, "attention_bias": True, "mlp_bias": True}
    if model_type == "deepseek_v3":
        config = MODELS["deepseek-v3"] | {"num_hidden_layers": 4, "n_shared_experts": 2}
    built = of_config(config, "--tp", 4)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert of_config(config, "--tp", 4) == built


def test_without_transformers_other_types_are_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "nemotron"}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["tune", "--config", str(tmp_path)]) == 2
    assert "model_type is 'nemotron', and without Transformers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("strategy", "scaling"), [("tensor", "tensor"), ("channel", "row"), ("block", "block")]
)
def test_the_scaling_of_compressed_tensors(of_config, strategy, scaling):
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "block_structure": [128, 128]}
    stated = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    config = SMALL | {"model_type": "llama", "quantization_config": stated}
    assert of_config(config)["scaling"] == scaling


def test_a_table_from_a_spreadsheet(listed, tmp_path):
    path = tmp_path / "shapes.txt"
    path.write_text("My shapes\r\n\r\nk;Name;n;m\r\n4.096;qkv;6.144;16\r\n", encoding="utf-16")
    assert sizes(listed("--shapes", path), "name", "m", "n", "k") == [("qkv", 16, 6144, 4096)]


def test_a_paddle_tuning_file(listed, tmp_path):
    keys = ["<32, 64, 128>", "<32, 64, 128>, split_k", "gemm<1, 2, 3>", "dual_gemm<4, 5, 6>"]
    path = tmp_path / "config.json"
    path.write_text(json.dumps(dict.fromkeys(keys, "<32, 128, 64>, 4")))
    expected = [(32, 64, 128, False), (1, 2, 3, False), (4, 5, 6, True)]
    assert sizes(listed("--shapes", path), "m", "n", "k", "gated") == expected


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("", "", "name what to tune"),
        ("--model gpt", "", "expected one of llama3-8b"),
        ("--model llama3-8b --tp 3", "", "--tp 3 does not divide num_attention_heads"),
        ("--shape 1,2", "", "expected three sizes"),
        ("--shape 1,0,2", "", "N is '0'"),
        ("--shape 1,2,3 --tp 2", "", "go with --model"),
        ("--shape 1,2,3 --scaling group", "", "--scaling must be one of"),
        ("--shapes FILE", "M,N,K\n1,2,x\n", "line 2: K is 'x'"),
        ("--shapes FILE", "M,N,K\n#REF!,2,3\n4,5,6\n", "line 2: M is '#REF!'"),
        ("--shapes FILE", "M,N,K\n", "holds no shapes"),
        ("--shapes FILE", '{"hidden_size": 64}', "goes to --config"),
        ("--config FILE", '{"hidden_size": 64}', "has no model_type"),
        ("--config FILE", '{"model_type": "llama9"}', "model_type is 'llama9'"),
        ("--config FILE", '{"model_type": "llama", "hidden_size": "big"}', "hidden_size"),
        ("--config FILE --tp 2", '{"model_type": "gpt2"}', "does not say how --tp splits c_attn"),
        (
            "--config FILE",
            '{"model_type": "llama", "quantization_config": {"quant_method": "awq"}}',
            "quant_method is 'awq'",
        ),
        ("--config FILE", "[1]", "expected a JSON object"),
    ],
)
def test_bad_input_is_named_before_anything_is_tuned(
    cache, tmp_path, capsys, arguments, content, message
):
    path = tmp_path / "input"
    path.write_text(content)
    assert (
        main(["tune", *(str(path) if word == "FILE" else word for word in arguments.split())]) == 2
    )
    assert message in capsys.readouterr().err
    assert not cache.exists()


def test_the_fp8_suites_of_bench(tmp_path, capsys):
    path = tmp_path / "gemm.csv"
    suites = ["--suite", "gemm,gated,experts,layer,quantize"]
    assert main(["bench", *suites, "--backend", "cpu", "--rounds", "1", "-o", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("geometric means", "the time of tuned", "workspace"))
    ours = [r for r in csv.DictReader(path.read_text().splitlines()) if r["method"] == "tilesieve"]
    assert {row["suite"] for row in ours} == {"gemm", "gated", "experts", "layer", "quantize"}
    assert all(row["status"] == "ok" and float(row["microseconds"]) > 0 for row in ours)
