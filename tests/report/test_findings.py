import itertools

import pytest

from profile_generation.analysis.advice import stall_remedy
from profile_generation.report.findings import findings
from profile_generation.report.headline import headline
from profile_generation.report.sections import explain
from profile_generation.report.table import ABSENT
from profile_generation.store.schema.run import Notice
from tests.support.recordings import recording, request
from tests.support.saved_runs import add_point, new_run


def rounds(sessions, steps_ms, failed=0):
    """A round for each step, of ten tokens a request."""
    starts_ms = [0, *itertools.accumulate(10 * step_ms for step_ms in steps_ms)]
    requests = [
        request(start_ms, [start_ms + step_ms * n for n in range(1, 11)], session=session)
        for start_ms, step_ms in zip(starts_ms, steps_ms)
        for session in range(sessions)
    ]
    return recording(*requests, *(request(0, [], cause="http_503") for _ in range(failed)))


def add(run, sessions, step_ms, *, noise=0.0, failed=0):
    made = rounds(sessions, [step_ms * (1 + noise * n) for n in (0, 1, -1)], failed)
    return add_point(run, [(made, None)], concurrency=sessions, status="partial" if failed else "ok")


def of_kind(run, kind):
    return [each for each in findings(run) if each.kind == kind]


def sentences(run):
    found = [" ".join([each.lead, each.text, *each.lines, *each.details]) for each in findings(run)]
    return [str(headline(run)), *found]


def test_best_throughput_and_where_latency_turns_up(tmp_path):
    run = new_run(tmp_path)
    for sessions, step_ms in ((1, 10), (4, 10), (16, 12.5), (32, 24)):
        add(run, sessions, step_ms)
    best, knee = sentences(run)[:2]
    assert best.startswith("Best throughput (simulated): 1,333 output tokens/s, at c32 128→128.")
    assert "Past concurrency 16. Going to 32 gives 1.04× the throughput" in knee
    assert "1.92× as long" in knee


def test_no_knee_is_claimed_while_throughput_still_scales_or_for_one_point(tmp_path):
    run = new_run(tmp_path)
    add(run, 1, 10)
    assert not of_kind(run, "turn")
    add(run, 8, 11)
    assert sentences(run)[1].startswith("Latency has not turned up yet.")


@pytest.mark.parametrize(
    ("loads", "noise"),
    [
        (((1, 10), (4, 10), (16, 20.1)), 0),  # twice the throughput for twice the latency
        (((1, 10), (64, 200)), 0),  # the turn may be anywhere between two loads
        (((1, 10), (4, 10), (16, 24)), 0.15),
    ],
)
def test_no_turn_is_claimed_that_the_loads_do_not_show(tmp_path, loads, noise):
    run = new_run(tmp_path)
    for sessions, step_ms in loads:
        add(run, sessions, step_ms, noise=noise)
    assert not of_kind(run, "turn")


@pytest.mark.parametrize(("noise", "named"), [(0.01, ["001"]), (0.1, ["001", "000"])])
def test_a_winner_must_lead_by_more_than_the_noise_of_its_rounds(tmp_path, noise, named):
    run = new_run(tmp_path)
    add(run, 8, 10, noise=noise)
    add(run, 9, 10, noise=noise)
    best = headline(run)
    assert [point.id for point in best.points] == named
    assert ("no winner: c9 128→128 is within the noise of c8" in best.text) == (len(named) > 1)


def test_repeats_that_disagree_name_no_winner(tmp_path):
    run = new_run(tmp_path)
    for steps_ms in ((14.4, 16.4), (20, 21)):
        add_point(run, [(rounds(1, [step_ms] * 3), None) for step_ms in steps_ms])
    assert run.points[0].intervals["output_tok_per_s"].high == pytest.approx(119, abs=1)
    assert "no winner" in headline(run).text


def test_a_rare_failure_keeps_a_point_in_and_many_leave_it_out_and_both_are_said(tmp_path):
    run = new_run(tmp_path)
    for sessions, failed in ((1, 0), (40, 1), (50, 10)):
        add(run, sessions, 10, failed=failed)
    best = headline(run)
    assert best.text.startswith("4,000 output tokens/s, at c40")
    assert best.doubts == [
        "At c40 128→128, 1 of 121 requests failed.",
        "Left out: c50 128→128 read 5,000 tokens/s, but 10 of 160 requests failed.",
    ]
    assert of_kind(run, "turn")[0].text.endswith("Left out for failures or an early end: c50 128→128.")


def test_a_point_that_half_failed_is_not_the_best_and_stands_beside_its_failures(tmp_path):
    run = new_run(tmp_path)
    add(run, 1, 10)
    made = recording(request(0, [1, 2]), request(0, [], cause="http_503", session=1))
    add_point(run, [(made, None)], status="partial", error="busy", concurrency=2)
    add_point(run, [(None, None)], status="pending", concurrency=4)
    text = "\n".join(sentences(run))
    assert "100 output tokens/s, at c1 " in text
    assert "c2 128→128: partial, requests: 1 succeeded, 1 failed (1 http_503) – busy" in text
    assert "1 of 3 points were not measured" in text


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


def test_a_stall_s_cause_has_its_remedy_and_one_that_was_not_observed_is_never_zero(tmp_path):
    stream = request(0, [*range(10, 1001, 10), *range(1510, 2000, 10)])
    run = new_run(tmp_path)
    point = add_point(run, [(recording(stream, request(995, [1510])), None)])
    cells = {column.name: column.value(point) for column in explain.COLUMNS}
    assert (cells["stall_prefill_share"], cells["stall_unexplained_share"]) == (1, 0)
    assert cells["stall_kv_cache_share"] is cells["stall_client_lag_share"] is None
    table = explain.tables(run)[0]
    assert table.rows[0][-6:] == ["100%", *[ABSENT] * 4, "0%"]
    assert any("KV cache: the engine reports neither" in note for note in table.notes)
    assert any(stall_remedy(point, "prefill")[1:] in each for each in sentences(run))


@pytest.mark.parametrize("flags", [{}, {"slo": ["tpot.p50<=15ms"]}])
@pytest.mark.parametrize("code", ["host_busy", "gpu_shared"])
def test_a_lead_that_other_programs_put_in_doubt_is_not_called_noise(tmp_path, flags, code):
    run = new_run(tmp_path, **flags)
    add(run, 8, 10).warnings.append(Notice(code, "…"))
    add_point(run, [(rounds(10, [10] * 3), None)], concurrency=10, prompt_tokens=64)
    words = "no winner: other programs disturbed c8 128→128, so c10 64→128 cannot be told from c8 128→128."
    assert words in headline(run).text and "noise" not in headline(run).text


def test_a_course_that_other_programs_hide_is_not_called_noise(tmp_path):
    run = new_run(tmp_path)
    for sessions in (1, 2):
        add(run, sessions, 10).warnings.append(Notice("host_busy", "…"))
        add_point(run, [(rounds(sessions, [10] * 3), None)], concurrency=sessions, prompt_tokens=64)
    assert "other programs disturbed c1 128→128, c2 128→128" in of_kind(run, "turn")[0].lines[1]


def test_a_point_that_was_stopped_has_not_failed(tmp_path):
    run = new_run(tmp_path)
    add_point(run, [(None, None)], status="interrupted", error="the sweep was stopped")
    (found,) = of_kind(run, "failures")
    assert (found.tone, found.lead) == ("warning", "1 of 1 points were not measured to their end:")
