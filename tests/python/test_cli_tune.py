import csv
import json

import pytest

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
    config = {"text_config": text | {"hidden_activation": "gelu_pytorch_tanh"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = listed("--config", tmp_path, "--max-m", 20)
    assert sizes(report, "m", "n", "k")[:4] == [
        (16, 384, 64),
        (32, 384, 64),
        (16, 64, 128),
        (32, 64, 128),
    ]
    assert (96, "gelu_tanh") in sizes(report, "n", "activation")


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
        ("--config FILE", '{"hidden_size": 64}', "has no num_attention_heads"),
        ("--config FILE", '{"hidden_size": "big"}', "hidden_size is 'big'"),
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
    suites = ["--suite", "gemm,gated,quantize"]
    assert main(["bench", *suites, "--backend", "cpu", "--rounds", "1", "-o", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("geometric means", "the time of tuned", "workspace"))
    ours = [r for r in csv.DictReader(path.read_text().splitlines()) if r["method"] == "tilesieve"]
    assert {row["suite"] for row in ours} == {"gemm", "gated", "quantize"}
    assert all(row["status"] == "ok" and float(row["microseconds"]) > 0 for row in ours)
