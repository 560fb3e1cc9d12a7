import itertools

import pytest

from profile_generation.report.findings import findings
from profile_generation.report.sections import explain
from profile_generation.store.schema.run import Notice
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run


def add(run, sessions, step_ms, **more):
    chunks = [step_ms * n for n in range(1, 11)]
    made = recording(*(request(0, chunks, session=n) for n in range(sessions)))
    return add_point(run, [(made, None)], concurrency=sessions, **more)


def sentences(run):
    return [" ".join([each.lead, each.text, *each.lines, *each.details]) for each in findings(run)]


def test_best_throughput_and_where_latency_turns_up(tmp_path):
    run = new_run(tmp_path)
    for sessions, step_ms in ((1, 10), (4, 10), (16, 12.5), (32, 24)):
        add(run, sessions, step_ms)
    best, knee = sentences(run)[:2]
    assert best.startswith("Best throughput: 1,333 output tokens/s, at c32 128→128.")
    assert "Past concurrency 16. Going to 32 gives 1.04× the throughput" in knee
    assert "1.92× as long" in knee


def test_no_knee_is_claimed_while_throughput_still_scales_or_for_one_point(tmp_path):
    run = new_run(tmp_path)
    add(run, 1, 10)
    assert not any("turn" in sentence for sentence in sentences(run))
    add(run, 8, 11)
    assert sentences(run)[1].startswith("Latency has not turned up yet.")


def test_a_partial_point_is_never_the_best_and_stands_beside_its_failures(tmp_path):
    run = new_run(tmp_path)
    add(run, 1, 10)
    made = recording(request(0, [1, 2]), request(0, [], cause="http_503", session=1))
    add_point(run, [(made, None)], status="partial", error="busy", concurrency=2)
    add_point(run, [(None, None)], status="pending", concurrency=4)
    text = "\n".join(sentences(run))
    assert "100 output tokens/s, at c1 " in text
    assert "c2 128→128: partial, requests: 1 succeeded, 1 failed (1 http_503) – busy" in text
    assert "1 of 3 points were not measured" in text


def test_objectives_name_the_fastest_point_that_meets_them(tmp_path):
    run = new_run(tmp_path, slo=["tpot.p50<=15ms"])
    for sessions, step_ms in ((1, 10), (4, 12), (16, 20)):
        add(run, sessions, step_ms)
    assert "2 of 3 points met them. The fastest of those is c4 128→128" in sentences(run)[1]


def test_a_warning_that_all_points_share_is_said_once(tmp_path):
    run = new_run(tmp_path)
    for sessions in (1, 2, 3):
        add(run, sessions, 10).warnings = [Notice("noisy", "Close your browser.")]
    assert sentences(run)[-1] == "Warning (noisy). Close your browser."


@pytest.mark.parametrize(("every", "shown"), [(60, True), (200, False)])
def test_stalls_that_cost_little_time_are_shown_if_they_set_the_p99(tmp_path, every, shown):
    run = new_run(tmp_path)
    chunks = list(itertools.accumulate(10 if n % every else 30 for n in range(1, 601)))
    point = add_point(run, [(recording(request(0, chunks)), None)])
    assert 0 < point.explanation.stalls.share_of_decode < 0.05
    assert (point.metrics.itl_ms.p99 == 30) == shown
    assert any(each.startswith("Stalls") for each in sentences(run)) == shown
    assert explain.tables(run)[0].detail != shown
