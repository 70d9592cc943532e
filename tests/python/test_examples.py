"""Runs the examples as a user would."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tilesieve as ts

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments, launcher=()):
    environment = os.environ | {"PYTHONPATH": str(Path(ts.__file__).parents[1])}
    command = [sys.executable, *launcher, EXAMPLES / name, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_packed_documents_agree_with_pytorch():
    output = run_example("packed_documents.py")
    assert float(output.split()[-1]) < (0.04 if "on cuda" in output else 1e-5)


@pytest.mark.parametrize(("device", "most_drift"), [("cpu", 1e-4), ("cuda", 0.02)])
def test_training_repeats_itself_and_tracks_pytorch(device, most_drift):
    if device == "cuda" and "sm90" not in ts.backends():
        pytest.skip("needs a Hopper GPU")
    output = run_example("train_packed.py", "--steps=15", f"--device={device}")
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +([\d.]+)", output, re.MULTILINE)]
    assert losses[-1] < 0.7 * losses[0]
    assert "identical" in output
    assert float(output.split()[-1]) < most_drift


def test_shared_prefixes_give_the_loss_and_gradients_of_separate_sequences(capsys):
    results = runpy.run_path(str(EXAMPLES / "grpo_prefixes.py"))  # spares importing Transformers
    bound = 0.02 if results["device"] == "cuda" else 1e-4
    assert results["loss"] == pytest.approx(results["plain_loss"], abs=bound)
    assert float(capsys.readouterr().out.split()[-1]) < bound
    assert results["packed"].tokens.numel() < sum(map(len, results["sequences"])) / 2


def test_context_parallelism_starts_with_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", *loopback)
    output = run_example("context_parallel.py", launcher=torchrun)
    errors = re.findall(r"^(gather|all_to_all) on \w+: (\S+) from", output, re.MULTILINE)
    assert [scheme for scheme, error in errors if float(error) < 1e-2] == ["gather", "all_to_all"]


def test_a_llama_step_agrees_with_sdpa():
    toy = ("--device=cpu", "--model=toy", "--length=256", "--median=40", "--steps=1")
    name, *_, difference = run_example("llama_step.py", *toy).splitlines()[-1].split()
    assert name == "sdpa"
    assert float(difference) < 0.05


def test_the_sampler_and_the_trainer_get_the_same_bits(device):
    example = runpy.run_path(str(EXAMPLES / "sampler_and_trainer.py"))
    try:
        loaded = example["load"](device)
    except OSError as error:
        pytest.skip(f"cannot download {example['PRETRAINED']} from the Hugging Face hub: {error}")
    same, rows = example["compare"](*loaded)
    assert same == rows > 500
