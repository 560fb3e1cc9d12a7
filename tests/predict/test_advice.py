"""What `predict` warns of and tells its user to measure, from points that were recorded on vLLM's scheduler."""

import dataclasses
import json
import shlex

import pytest

from profile_generation.cli.measure import given_on
from profile_generation.predict import variants
from profile_generation.predict.answer import answer
from profile_generation.predict.question import question_of
from profile_generation.settings.checks import check_settings
from profile_generation.settings.settings import make_settings
from profile_generation.store.folder import load_run
from profile_generation.store.schema.run import Notice
from tests.support.vllm_points import FITTED, vllm_run


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    run = load_run(vllm_run(tmp_path_factory.mktemp("run"), [name for name in FITTED if "p64-" in name]))
    return run, variants.fit(run, run.points)


@pytest.fixture
def ask(fitted, monkeypatch):
    def ask(model=fitted[1], run=fitted[0], **flags):
        monkeypatch.setattr(variants, "fit", lambda *_: model)
        return answer(run, question_of(run, flags))

    return ask


def advised(found):
    words = shlex.split(found.advice[0].command)[1:]
    command = words.pop(0) if words[0] == "throughput" else "sweep"
    settings = make_settings(command, given_on(command, words)[0])
    check_settings(settings)
    return settings


def test_a_load_beside_a_measured_one_is_not_worth_measuring(ask):
    assert ask(concurrency=[17]).advice == []
    assert advised(ask(concurrency=[8, 17])).concurrency == (1, 4, 8, 16)


def test_a_trace_is_replayed_at_the_highest_speed_that_is_kept_up(ask, tmp_path):
    rows = [{"timestamp_ms": 500 * n, "input_length": 64, "output_length": 48} for n in range(300)]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = advised(ask(dataset=str(path), replay_speed="1,3,40", window="0:140"))
    assert (settings.command, settings.dataset, settings.url) == (
        "throughput",
        str(path),
        "http://127.0.0.1:8000",
    )
    assert (settings.replay_speeds, settings.window) == ((3,), "0:140")


def test_a_run_in_lockstep_is_to_be_staggered_before_it_tells_of_arrivals(ask, fitted):
    points = [
        dataclasses.replace(each, measured=dataclasses.replace(each.measured, overlapping=0))
        for each in fitted[1].points
    ]
    found = ask(dataclasses.replace(fitted[1], points=points), rate=[3], num_prompts=30)
    (warning,) = found.variants[0].points[0].warnings
    assert warning.code == "extrapolated" and advised(found).stagger == "auto"


def test_a_disturbed_points_warning_passes_to_the_prediction(ask, fitted):
    run = load_run(fitted[0].path)
    run.points[1].warnings.append(Notice("host_busy", ""))
    (warning,) = ask(run=run, concurrency=[2]).variants[0].points[0].warnings
    assert warning.code == "host_busy" and warning.message.startswith("1 of the 3 fitted")
