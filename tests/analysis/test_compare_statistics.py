import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis import repeats
from profile_generation.analysis.compare.compared_run import ComparedRun, round_metrics
from profile_generation.analysis.compare.gates import parse_gates
from profile_generation.analysis.compare.statistics import (
    difference_of_means,
    holm,
    ratio_of_means,
    steady_trend,
)
from profile_generation.analysis.latency import too_few
from profile_generation.analysis.named import METRICS
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.errors import UsageError
from profile_generation.report.sections.repeats import COLUMNS, tables
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.latency import Distribution
from profile_generation.store.schema.run import Notice
from tests.support.compared import compared, point, run_of, scaled, simulate
from tests.support.recordings import recording, request

samples = st.lists(st.floats(1e-3, 1e6), min_size=2, max_size=12)


def annotated(found):
    repeats.annotate(found, PointData(Inputs(), [Measured(each, None, None) for each in found.repeats]))
    return found


def test_noise_is_not_read_as_change():
    three = annotated(point(rate=[100, 102, 98]))
    interval = three.intervals["output_tok_per_s"]
    assert (interval.mean, interval.stdev, interval.high) == pytest.approx((100, 2, 104.968), abs=1e-3)
    assert tables(run_of(three))[0].rows[0][:3] == ["c1 128→128", "3", "100 ± 4.97"]
    assert COLUMNS[0].value(three) == pytest.approx(4.968, abs=1e-3)
    for other, verdict in (([101, 101, 101], "no detectable change"), ([101], "too little data")):
        assert compared(run_of(three), run_of(point(rate=other))).points[0].changes[0].verdict == verdict


def test_a_single_run_shows_no_interval_and_a_failed_repeat_enters_none():
    single = annotated(point(rate=[100]))
    assert (single.intervals, tables(run_of(single)), COLUMNS[0].value(single)) == ({}, [], None)
    mixed = point(rate=[100, 102, 5])
    mixed.repeats[2].status = "partial"
    assert tables(run_of(annotated(mixed)))[0].rows[0][1:3] == ["2 of 3", "101 ± 12.7"]


@pytest.mark.parametrize(("percent", "needed"), [(50, 2), (90, 10), (95, 20), (99, 100)])
def test_a_percentile_needs_a_sample_beyond_it(percent, needed):
    marked = [too_few(Distribution(count=count), percent) for count in (0, needed - 1, needed)]
    assert marked == [False, True, False]


@pytest.mark.slow
def test_the_test_is_welchs():
    from scipy.stats import ttest_ind

    a, b = np.array([100, 102, 98, 101]), np.array([104, 109, 103])
    expected = ttest_ind(np.log(a), np.log(b), equal_var=False).pvalue
    assert ratio_of_means(a, b).p_value == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
def test_the_interval_covers_the_true_ratio_19_times_in_20():
    rng = np.random.default_rng(0)
    found = [ratio_of_means(rng.normal(10, 0.2, 5), rng.normal(12, 0.7, 4)) for _ in range(3000)]
    assert np.mean([each.low < 1.2 < each.high for each in found]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
def test_a_difference_and_its_interval_are_scipys(paired):
    from scipy.stats import ttest_ind, ttest_rel

    a, b = [100, 112, 98, 121], [104, 119, 103, 123]
    expected = ttest_rel(b, a) if paired else ttest_ind(b, a, equal_var=False)
    found = difference_of_means(a, b, paired)
    assert (found.low, found.high, found.p_value) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


@given(samples, st.floats(0.5, 2))
def test_pairs_cancel_any_drift_that_both_sides_share(a, factor):
    ratio = ratio_of_means(a, [value * factor for value in a], paired=True)
    difference = difference_of_means(a, [value + factor for value in a], paired=True)
    assert (ratio.low, ratio.high, difference.low, difference.high) == pytest.approx([factor] * 4, rel=1e-6)


def test_only_a_steady_change_is_a_trend():
    assert steady_trend([96, 98, 100, 102, 104]) == pytest.approx(0.02)
    assert [steady_trend(each) for each in ([96, 104, 100, 98, 102], [1, 1, 1], [1, 2])] == [None] * 3


@given(samples, samples)
def test_swapping_the_runs_inverts_the_ratio(a, b):
    forth, back = ratio_of_means(a, b), ratio_of_means(b, a)
    assert 0 < forth.low <= forth.value <= forth.high < math.inf
    assert (forth.low * back.high, forth.p_value) == pytest.approx((1, back.p_value), rel=1e-3, abs=1e-9)
    assert ratio_of_means(a, a).p_value == 1


@given(st.lists(st.floats(0, 1), max_size=20))
def test_holm_lies_between_no_correction_and_bonferroni_and_keeps_the_order(raw):
    adjusted = holm(raw)
    assert all(p <= q <= min(1, p * len(raw)) for p, q in zip(raw, adjusted))
    assert [q for _, q in sorted(zip(raw, adjusted))] == sorted(adjusted)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@pytest.mark.slow
def test_false_alarms_over_a_whole_table_stay_under_five_percent():
    assert simulate(60).any_verdict <= 0.05
    assert simulate(60, ["0%"]).gate_failed <= 0.05
    assert simulate(60, ["0%"], by=True, drift=0.05).gate_failed <= 0.05


@pytest.mark.slow
def test_a_five_percent_slowdown_of_one_point_is_caught_nine_times_in_ten():
    assert simulate(10, ["2%"], slow_points=1).gate_failed >= 0.9
    assert simulate(60, ["2%"], slow_points=1, slow_metrics=1).gate_failed >= 0.9
    drifting = simulate(20, ["2%"], slow_points=1, by=True, drift=0.05)
    assert drifting.gate_failed >= 0.5 and drifting.gate_failed + drifting.gate_undecided >= 0.9


def test_rounds_share_out_the_time_when_sessions_overlap():
    starts_ms = [0, 50, 100, 150, 200, 250]
    staggered = recording(*(request(start, [start + 10, start + 100]) for start in starts_ms))
    rounds = round_metrics(staggered, 2)
    assert [each.output_tok_per_s for each in rounds] == pytest.approx([4 / 0.15, 40, 40])
    assert [(each.ttft_ms.p50, each.tpot_ms.p50, each.requests_ok) for each in rounds] == [(10, 90, 2)] * 3
    assert round_metrics(staggered, 4) == []
    many = round_metrics(recording(*(request(10 * n, [10 * n + 5]) for n in range(100))), 1)
    assert (len(many), sum(each.requests_ok for each in many)) == (30, 100)


@given(st.sampled_from(sorted(METRICS)), st.integers(0, 999), st.sampled_from([str.upper, str.lower]))
def test_any_metric_can_be_gated(name, tenths, spelling):
    assert parse_gates([f"{spelling(name)}:{tenths / 10}%"]) == {name: pytest.approx(tenths / 1000)}


@given(st.text("0123456789.%:, -epst_", max_size=12))
def test_any_gate_parses_or_is_refused(text):
    try:
        assert all(0 <= share < math.inf for share in parse_gates([text]).values())
    except UsageError as error:
        assert "--fail-if-worse" in str(error) or "unknown metric" in str(error)


def test_a_named_gate_overrides_the_bare_one():
    expected = {"output_tok_per_s": 0.05, "ttft.p50": 0.2, "tpot.p50": 0.05, "memory.host_peak_bytes": 0.01}
    assert parse_gates(["ttft_ms.median:20%", "5%, host_peak_bytes:1%"]) == expected


@pytest.mark.parametrize(
    ("lost", "factor", "gate", "verdict"),
    [
        ({"b": 0.8}, 0.2, "undecided", "too little data"),
        ({"b": 0.06}, 0.5, "failed", "worse"),
        ({"b": 0.2}, 1, "passed", "no detectable change"),
        ({"a": 0.2}, 1, "undecided", "too little data"),
        ({"a": 0.2}, 1.25, "passed", "too little data"),
        ({"a": 0.2}, 2, "passed", "better"),
        ({"a": 0.2}, 0.8, "failed", "worse"),
        ({"a": 0.1, "b": 0.1}, 1, "passed", "no detectable change"),
    ],
)
def test_a_busy_host_decides_neither_a_gate_nor_a_verdict(monkeypatch, lost, factor, gate, verdict):
    monkeypatch.setattr(ComparedRun, "lost_to_host", lambda run, _: lost.get(run.name, 0))
    found = compared(run_of(point()), run_of(point(rate=scaled(factor))), "throughput:5%")
    change = found.points[0].changes[0]
    assert (found.gate, change.verdict) == (gate, verdict)
    assert ("host_busy" in (change.reason or "")) == (verdict == "too little data")


@pytest.mark.parametrize("code", ["unexpected_cache_hits", "prompts_cached"])
@pytest.mark.parametrize(
    ("cached", "factor", "gate", "verdict"),
    [
        ("b", 1, "undecided", "too little data"),
        ("b", 2, "undecided", "too little data"),
        ("b", 0.97, "undecided", "too little data"),
        ("b", 0.8, "failed", "worse"),
        ("ab", 1, "passed", "no detectable change"),
    ],
)
def test_prompts_that_the_server_had_cached_pass_no_gate(code, cached, factor, gate, verdict):
    a, b = point(), point(rate=scaled(factor))
    a.warnings, b.warnings = ([Notice(code, "")] if name in cached else [] for name in "ab")
    found = compared(run_of(a), run_of(b), "throughput:5%")
    change = found.points[0].changes[0]
    assert (found.gate, change.verdict) == (gate, verdict)
    assert ("--seed" in (change.reason or "")) == (gate == "undecided")
