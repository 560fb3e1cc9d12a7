import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.spans import union
from profile_generation.analysis.explain.stalls import attribute, total
from tests.support.planted import PLANTED, Script, credited_share, every, simulate
from tests.support.recordings import ns, recording, request


def stalls_of(script):
    made = simulate(script)
    return total([attribute(split_gaps(made.recording), made.samples)])


def share(stalls, cause):
    return (stalls.lost_ms_by_cause[cause] or 0) / stalls.lost_ms


@pytest.mark.parametrize("name", PLANTED)
def test_nine_tenths_of_the_stall_time_go_to_the_planted_cause(name):
    assert credited_share(simulate(PLANTED[name])) >= 0.9


def test_lost_time_is_the_excess_over_the_median_summed_over_sessions():
    chunks = [10, 20, 30, 130, 140, 159]
    stalls = total(
        [attribute(split_gaps(recording(request(0, chunks), request(0, chunks, session=1))), None)]
    )
    assert (stalls.count, stalls.typical_gap_ms, stalls.lost_ms) == (2, 10, 180)
    assert stalls.share_of_decode == pytest.approx(90 / 149)
    assert stalls.lost_ms_by_cause == {
        "prefill": 0,
        "kv_cache": None,
        "gpu_throttling": None,
        "host": None,
        "client_lag": None,
        "unexplained": 180,
    }


def test_jitter_failed_requests_and_pauses_between_requests_are_no_stalls():
    steady = [1 + 0.1 * n for n in range(9)] + [2.5]
    gaps = split_gaps(recording(request(0, steady), request(1, [2, 900], cause="boom"), request(999, [1000])))
    assert len(gaps.chunk) == 0
    assert split_gaps(recording(request(0, [5]), request(0, [1, 2], cause="boom"))) is None


def test_a_state_that_always_holds_explains_nothing():
    always = ((0, 1e9),)
    stalls = stalls_of(Script(freezes=every(700, 120), harmless_throttles=always, harmless_full_cache=always))
    assert share(stalls, "unexplained") == 1


@pytest.mark.parametrize("burst", [False, True])
def test_overlap_that_chance_gives_is_seldom_credited(burst):
    """The flag is up half of the time, so plain overlap would hand it half of the stalls."""
    credited = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        begin = rng.uniform(300, 3000)
        starts = rng.uniform(begin, begin + 300, 12) if burst else rng.uniform(300, 4000, 12)
        script = Script(
            sessions=3,
            rounds=2,
            freezes=tuple((start, 60) for start in starts),
            harmless_throttles=tuple((t, 800) for t in np.arange(-rng.uniform(0, 1600), 9000, 1600)),
            seed=seed,
        )
        credited.append(share(stalls_of(script), "gpu_throttling"))
    assert np.count_nonzero(credited) <= 4
    assert np.mean(credited) < 0.08


def test_requests_that_arrive_during_a_freeze_are_not_its_cause():
    arrivals = np.random.default_rng(1).exponential(60, 200).cumsum()
    stalls = stalls_of(Script(arrivals_ms=tuple(arrivals), tokens=60, freezes=every(900, 400)))
    assert share(stalls, "unexplained") > 0.9


def test_a_short_collection_inside_a_long_stall_gets_only_its_own_time():
    chunks = [*range(10, 1000, 10), *range(1500, 2500, 10)]
    made = recording(request(0, chunks), series={"gc_pause_ms": [(ns(1100), 50.0)]})
    by_cause = total([attribute(split_gaps(made), None)]).lost_ms_by_cause
    assert (by_cause["host"], by_cause["unexplained"]) == (50, 450)


def test_a_preemption_does_not_claim_a_longer_stall_that_has_another_cause():
    chunks = [*range(10, 1000, 10), *range(1500, 2500, 10), *range(2700, 3000, 10)]
    made = recording(request(0, chunks, facts={"preemptions": 1}), series={"gc_pause_ms": [(ns(995), 500.0)]})
    by_cause = total([attribute(split_gaps(made), None)]).lost_ms_by_cause
    assert (by_cause["host"], by_cause["kv_cache"]) == (500, 200)


_INTERVALS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 15)), max_size=12)


@given(_INTERVALS)
def test_spans_agree_with_a_set_of_moments(intervals):
    begins = np.array([begin for begin, _ in intervals], np.int64)
    spans = union(begins, begins + np.array([length for _, length in intervals], np.int64))
    moments = sorted({t for begin, length in intervals for t in range(begin, begin + length)})
    times = np.arange(-2, 80)
    assert times[spans.holds(times)].tolist() == moments
    assert spans.covered_until(times).tolist() == [sum(m < t for m in moments) for t in times]
    assert spans.time_at(np.arange(spans.total_ns)).tolist() == moments


@given(
    st.lists(
        st.tuples(st.integers(0, 300), st.lists(st.sampled_from([0, 5, 5, 6, 40, 200]), max_size=25)),
        max_size=6,
    ),
    _INTERVALS,
)
def test_the_parts_are_never_negative_and_add_up_to_the_lost_time(requests, pauses):
    made = recording(
        *(
            request(at, (at + np.cumsum(gaps)).tolist(), session=n)
            for n, (at, gaps) in enumerate(requests)
            if gaps
        ),
        series={
            name: sorted((ns(10 * at), float(length)) for at, length in pauses)
            for name in ("gc_pause_ms", "client_lag_ms", "kv_used_fraction")
        },
    )
    if gaps := split_gaps(made):
        parts = np.array(list(attribute(gaps, None).lost_ns.values()))
        assert (parts >= 0).all()
        assert parts.sum(axis=0) == pytest.approx(gaps.lost_ns)
