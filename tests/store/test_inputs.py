"""Each point saves the inputs of its figures, so that opening a run parses no flag."""

import csv
import dataclasses
import json
import shutil

import msgspec
import pytest

from profile_generation import UsageError, load_run, profile
from profile_generation.report.rewrite import rewrite
from profile_generation.settings.settings import OPTIONS, make_settings
from profile_generation.store.schema.inputs import inputs_of
from tests.support.command import ROOT


def refuse_every_flag(monkeypatch):
    def refuse(raw):
        raise ValueError("something stricter")

    for name, option in OPTIONS.items():
        monkeypatch.setitem(OPTIONS, name, dataclasses.replace(option, parse=refuse))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("inputs") / "run"
    config = out.with_name("variants.json")
    config.write_text(json.dumps({"variants": {"small": {}, "large": {"model": "other"}}}))
    grid = {"concurrency": 1, "prompt_tokens": 8, "completion_tokens": 4, "test_round": 1}
    profile("base", backend="simulated", slo="e2e.p50<=60s", config=config, out=str(out), **grid)
    return out


@pytest.mark.slow
def test_each_point_has_its_own_variants_inputs(folder):
    assert [point._inputs.model for point in load_run(folder).points] == ["base", "other"]
    rows = csv.DictReader((folder / "results.csv").read_text().splitlines())
    assert [row["model"] for row in rows] == ["base", "other"]


@pytest.mark.slow
def test_a_stricter_parser_does_not_stop_a_run_from_opening(folder, monkeypatch):
    refuse_every_flag(monkeypatch)
    run = load_run(folder)
    run.settings["since_removed"] = 1
    run.given.append("since_removed")
    assert rewrite(run) == []
    assert run.points == load_run(folder).points and all(point.slo.met for point in run.points)
    assert "profile-generation --config config.yaml" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_an_old_run_is_parsed_until_it_is_resumed(tmp_path, monkeypatch):
    old = shutil.copytree(ROOT / "tests/e2e/half-finished-1", tmp_path / "run")
    with monkeypatch.context() as stricter, pytest.raises(UsageError, match="something stricter"):
        refuse_every_flag(stricter)
        rewrite(load_run(old))

    profile(None, resume=True, out=str(old))

    refuse_every_flag(monkeypatch)
    run = load_run(old)
    assert rewrite(run) == [] and [point.slo.met for point in run.points] == [True] * 4
    assert "--vary step_ms=5,10" in (old / "report.html").read_text()


def test_inputs_hold_no_secret():
    flags = {
        "url": "http://user:hunter2@127.0.0.1:1/v1?key=hunter2",
        "header": "Authorization: Bearer hunter2",
        "extra_body": {"api_key": "hunter2"},
        "engine_option": {"token": "hunter2"},
    }
    inputs = inputs_of(make_settings("sweep", {"model": "m", **flags}))
    assert inputs.external_server and b"hunter2" not in msgspec.json.encode(inputs)
