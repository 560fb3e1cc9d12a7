import json
import subprocess
import sys

import pytest

from profile_generation.cli.main import main
from tests.support.command import environment


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("-pt 1 2 -ct 1 2 3", "pair by position"),
        ("-pt 128", "by default"),
        ("-c 0", "--concurrency: expected a whole number of at least 1"),
        ("-pt -1 -ct 1", "--prompt-tokens"),
        ("-c 1.5", "whole number"),
        ("-c 70000", "65,536"),
        ("-pt 99999999 -ct 1", "16,777,216"),
        ("-pt 2,048 -ct 1 1", "thousands"),
        ("-tr 0", "--test-round"),
        ("--top-p nan", "--top-p"),
        ("--concurency 1", "Did you mean '--concurrency'"),
        ("--csv missing/x.csv", "no folder"),
        ("--csv .", "it is a folder"),
        ("--out file/run", "cannot write the run folder"),
        ("--backend turbomind", "pip install"),
        ("--backend nowhere:Engine", "PYTHONPATH"),
        ("--config none.yaml", "No such file"),
        ("--resume", "needs --out"),
        ("--redo gpu_shared", "Add --resume"),
        ("--gpu-memory 80GiB", "--dry-run"),
        ("--engine-option novalue", "KEY=VALUE"),
        ("--vary concurrency=1,2", "Give --concurrency directly"),
        ("--vary tp=1,1", "--repeat"),
        ("--vary tp=1,2 --tp 2", "both set and varied"),
        ("--vary tp=1,x", "whole number"),
        ("--worker-prefix no-such-profiler", "not a program"),
        ("--cancel-rate 0.5", "a setting of throughput and capacity, not of sweep"),
        ("--wait-for-idle", "--wait-for-idle"),
        ("--torch-trace --reuse-engine", "would keep none"),
        ("--vary model=a,b", "MODEL 'model' would not be measured"),
        ("--vary temperature=0.5,1", "samples nothing"),
        ("--backend transformers --vary top-p=0.5,0.9 --dry-run", "is greedy"),
        ("--backend transformers --device cpu --gpus 0", "--gpus has no use"),
        ("--backend transformers --device cpu --wait-for-idle", "--wait-for-idle has no use"),
        (
            "--backend transformers --cache-max-entry-count 0.5 --engine-option num_blocks=9 --dry-run",
            "set one thing",
        ),
        ("--backend json:JSONDecoder --tp 2 --engine-option tp=4", "set one thing"),
        ("--backend openai --url http://127.0.0.1:1 --wait-for-idle", "already holds its GPUs"),
        ("--backend openai --url http://127.0.0.1:1 -temp 1 --extra-body temperature=0", "would replace"),
    ],
)
def test_bad_input_exits_2_before_anything_is_made(tmp_path, monkeypatch, capsys, words, told):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "file").touch()
    assert main(["model", "--backend", "simulated", *words.split()]) == 2
    assert told in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("words", ["-c 64", "--rate=2"])
def test_capacity_refuses_the_flags_of_a_grid(capsys, words):
    assert main(["capacity", "m", *words.split()]) == 2
    assert "is a setting of sweep and throughput, not of capacity" in capsys.readouterr().err


def test_an_unquoted_header_is_not_echoed(capsys):
    assert main(["m", "--header", "Authorization:", "Bearer", "sk-secret"]) == 2
    assert "sk-secret" not in capsys.readouterr().err


def test_resume_alone_asks_for_the_folder_and_not_for_a_model(capsys):
    assert main(["--resume"]) == 2
    assert "--resume needs --out" in capsys.readouterr().err


def test_a_model_swallowed_by_a_list_flag_gets_a_hint(capsys):
    assert main(["-c", "1", "2", "model"]) == 2
    assert "Name it first" in capsys.readouterr().err


@pytest.mark.extras
def test_a_missing_model_ends_the_sweep_and_costs_no_earlier_csv(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "profile_generation.csv").write_text("earlier")
    assert main(["./no-such-model", "--backend", "transformers", "--out", "run"]) == 2
    assert "no-such-model" in capsys.readouterr().err
    statuses = [point["status"] for point in json.loads((tmp_path / "run/run.json").read_text())["points"]]
    assert statuses == ["failed"] + ["pending"] * 19
    assert (tmp_path / "profile_generation.csv").read_text() == "earlier"
    # The folder holds nothing to lose, so the mended command may use it.
    assert main(["m", "--backend", "simulated", "--out", "run", "-c", "1", "-pt", "1", "-ct", "1"]) == 0


@pytest.mark.parametrize(
    "command", ["", "throughput", "capacity", "report", "compare", "doctor", "calibrate"]
)
def test_help_imports_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", "-m", "profile_generation", *command.split(), "--help"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment(), check=True)
    imported = {line.rsplit("|", 1)[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "lmdeploy", "transformers", "scipy", "plotly", "rich", "ray"}
    assert done.stdout.startswith("usage: profile-generation")
