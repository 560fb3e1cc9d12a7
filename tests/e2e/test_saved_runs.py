"""A run that a release saved opens, whole, in every later one. Never regenerate these folders."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from profile_generation import load_run
from profile_generation.store.schema.run import FORMAT_VERSION
from tests.support.command import cli, measure

SAVED = sorted(Path(__file__).parent.glob("format-*"))


def assert_holds(now, then, where=""):
    """Everything of `then` is still there; `now` may have more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, value in enumerate(then):
            assert_holds(now[index], value, f"{where}[{index}]")
    else:
        assert now == then, where


def rows(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def saved(request):
    return request.param


def test_there_is_one_for_the_current_format():
    assert f"format-{load_run(SAVED[-1]).format_version}" == SAVED[-1].name == f"format-{FORMAT_VERSION}"


def test_every_key_loads(saved):
    assert_holds(msgspec.to_builtins(load_run(saved)), json.loads((saved / "run.json").read_text()))


@pytest.mark.slow
def test_the_recordings_give_the_saved_csv_again(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "run")
    (copy / "results.csv").unlink()
    done = cli(tmp_path, "report", "run")
    assert "damaged" not in done.output and "is missing" not in done.output
    assert_holds(rows(copy), rows(saved))
    assert (copy / "report.html").exists()


@pytest.mark.slow
def test_its_config_still_runs_and_it_still_resumes(saved, tmp_path):
    assert "4 points" in cli(tmp_path, "--config", saved / "config.yaml", "--dry-run").stdout
    shutil.copytree(saved, tmp_path / "run")
    done = measure(tmp_path, "--resume")
    assert [point["status"] for point in done.points] == [row["status"] for row in rows(saved)]
    assert done.run["resumes"] == 1


@pytest.mark.slow
def test_a_half_finished_run_measures_what_is_left_and_keeps_the_rest(tmp_path):
    saved = Path(__file__).with_name("half-finished-1")
    shutil.copytree(saved, tmp_path / "run")
    assert [row["status"] for row in rows(saved)] == ["ok", "interrupted", "pending", "pending"]

    done = measure(tmp_path, "--resume")

    assert done.status == 0, done.output
    assert [(row["status"], row["requests_ok"], row["step_ms"]) for row in done.rows] == [
        ("ok", "4", "5"),
        ("ok", "8", "5"),
        ("ok", "4", "10"),
        ("ok", "8", "10"),
    ]
    assert all(point["slo"]["met"] for point in done.points)
    assert len(list(done.folder.glob("points/*/*/tokens.npz"))) == 8
    for recording in saved.glob("points/*/*/tokens.npz"):
        assert (done.folder / recording.relative_to(saved)).read_bytes() == recording.read_bytes()


def test_the_searches_of_0_2_0_open_with_every_key_and_give_the_same_answers(tmp_path):
    saved = Path(__file__).with_name("searches-0.2.0")
    assert_holds(msgspec.to_builtins(load_run(saved)), json.loads((saved / "run.json").read_text()))
    copy = shutil.copytree(saved, tmp_path / "run")
    (copy / "results.csv").unlink()
    cli(tmp_path, "report", "run")
    assert_holds(rows(copy), rows(saved))
    assert load_run(copy).capacities == load_run(saved).capacities


@pytest.mark.slow
def test_the_killed_replay_of_0_2_0_opens_with_its_groups_metrics_pages_and_journal(tmp_path):
    """Whole requests went to a scripted server at three speeds, and the run was killed during the last."""
    saved = Path(__file__).with_name("replay-0.2.0")
    copy = shutil.copytree(saved, tmp_path / "run")
    then = json.loads((saved / "run.json").read_text())
    assert_holds(msgspec.to_builtins(load_run(copy)), then)
    assert "3 points" in cli(copy, "throughput", "--config", "config.yaml", "--dry-run").stdout

    (copy / "results.csv").unlink()
    assert "damaged" not in cli(tmp_path, "report", "run").output

    assert_holds(rows(copy)[:2], rows(saved)[:2])
    first, _, killed = load_run(copy).points
    assert_holds(msgspec.to_builtins(first.groups), then["points"][0]["groups"])
    assert (killed.status, killed.incomplete) == ("interrupted", True)
    requests = killed.requests()
    assert [list(requests[name]) for name in ("row", "id", "group")] == [
        [1, 2, 3, 4],
        ["r0", "r1", "r2", "r3"],
        ["a", "b", "a", "b"],
    ]
    assert list(requests["first_answer_ms"]) == pytest.approx([62] * 4, abs=10)


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    done = cli(tmp_path, "report", ".")
    assert done.status == 2 and "format_version 99" in done.stderr
