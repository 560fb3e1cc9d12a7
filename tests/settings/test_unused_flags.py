"""Flags that reach nothing in some runs, and work in others."""

import sys

import pytest

from profile_generation.cli.main import main
from profile_generation.errors import UsageError
from profile_generation.settings.settings import make_settings
from profile_generation.settings.variants import expand
from tests.support.command import measure
from tests.support.engines import grid
from tests.support.nvml import Driver
from tests.support.placed_engines import placed
from tests.support.scripted_server import MODEL

PLUG_IN = "tests.support.engines:Faulty"


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["./m", *words, "--dry-run"]), capsys.readouterr().err)


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("--backend simulated --top-k 5 --tokenizer t", ["--tokenizer", "--top-k"]),
        ("--backend pytorch -temp 0.7 --top-p 0.9", ["--top-p", "--temperature"]),
        ("--backend pytorch -temp 0 --top-k 1", []),
        ("--backend pytorch -temp 0.7 --top-k 50", []),
        ("--backend pytorch -temp 0.7 --vary top-k=1,50", []),
        (f"--backend {PLUG_IN} -temp 0.7", []),
        ("--url http://127.0.0.1:1 -temp 0.7 --tokenizer ./t", []),
    ],
)
def test_a_harmless_flag_without_effect_gets_a_warning(dry_run, words, unused):
    status, said = dry_run(*words.split())

    assert status == 0, said
    assert [line.split()[2] for line in said.splitlines() if "has no effect" in line] == unused


def test_a_flag_that_every_variant_replaces_is_refused(dry_run, tmp_path):
    (tmp_path / "all.yaml").write_text("variants: {a: {max-batch-size: 1}, b: {max-batch-size: 2}}")
    (tmp_path / "one.yaml").write_text("variants: {a: {max-batch-size: 1}, b: {}}")
    words = ["--backend", "simulated", "--max-batch-size", "3", "--config"]

    status, said = dry_run(*words, "all.yaml")
    assert status == 2 and "--max-batch-size has no effect, since every variant" in said
    assert dry_run(*words, "one.yaml")[0] == 0


def test_an_axis_must_reach_the_servers_command(dry_run):
    status, said = dry_run("--server-cmd", "serve {port}", "--vary", "seqs=1,2")

    assert status == 2 and "--vary seqs has no effect on a server. Put {seqs} in" in said
    assert dry_run("--server-cmd", "serve {port} {seqs}", "--vary", "seqs=1,2")[0] == 0


def test_servers_on_the_cpu_can_run_side_by_side(dry_run):
    words = ["--server-cmd", "serve {port}", "--device", "cpu"]

    assert (dry_run(*words)[0], dry_run(*words, "--parallel", "2")[0]) == (2, 0)


@pytest.mark.slow
def test_python_is_the_servers_and_not_the_clients(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$1" >> started\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    serve = "{python} -m tests.support.scripted_server {port}"
    done = measure(tmp_path, MODEL, "--server-cmd", serve, "--python", python, *grid((1,)))

    assert done.status == 0, done.output
    assert (tmp_path / "started").read_text().split() == ["-m"]


@pytest.mark.slow
def test_a_point_on_the_cpu_waits_for_no_card(tmp_path):
    words = [*placed(), *grid((1,)), "--vary", "device=cpu,cuda", "--parallel", 2, "--wait-for-idle"]
    done = measure(tmp_path, *words, env=Driver.create(tmp_path, 1).env)

    assert done.status == 0, done.output
    assert [row["assigned_gpus"] for row in done.rows] == ["", "0"]


@pytest.mark.parametrize(("key", "advice"), [("seed", "directly."), ("tokenizer", "in a config file.")])
def test_what_cannot_vary_is_sent_to_variants_only_if_they_take_it(key, advice):
    with pytest.raises(UsageError) as caught:
        expand(make_settings("sweep", {"model": "m", "vary": {key: "1,2"}}))
    assert str(caught.value).endswith(advice)
