import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.spans import union
from profile_generation.analysis.explain.stalls import attribute, total
from profile_generation.store.recording import load_recording
from tests.support.planted import PLANTED, Script, credited_share, every, simulate
from tests.support.recordings import ns, recording, request
from tests.support.shuffled import SHUFFLES
from tests.support.step_truth import share_error

#: Points of `benchmarks.stall_steps` on the real engines, each with the truth from the engine's log of steps.
REAL = sorted(Path(__file__).with_name("real-stalls").iterdir())


def stalls_of(script):
    made = simulate(script)
    return total([attribute(split_gaps(made.recording), made.samples)])


def by_cause_of(*requests, **series):
    return total([attribute(split_gaps(recording(*requests, series=series)), None)]).lost_ms_by_cause


def ticks(begin_ms, end_ms, *pauses):
    """A token every 10 ms, but none inside the pauses."""
    return [t for t in range(begin_ms, end_ms + 1, 10) if not any(a < t < b for a, b in pauses)]


def share(stalls, cause):
    return (stalls.lost_ms_by_cause[cause] or 0) / stalls.lost_ms


@pytest.mark.parametrize("name", PLANTED)
def test_nine_tenths_of_the_stall_time_go_to_the_planted_cause(name):
    assert credited_share(simulate(PLANTED[name])) >= 0.9


@pytest.mark.parametrize("folder", REAL, ids=lambda folder: folder.name)
def test_each_share_on_a_real_engine_is_within_ten_points_with_or_without_its_metrics(folder):
    made, truth_ms = load_recording(folder), json.loads((folder / "true_lost_ms.json").read_text())
    for seen in (made, dataclasses.replace(made, series={}, facts={})):
        assert share_error(attribute(split_gaps(seen), None), truth_ms) < 0.1


@pytest.mark.parametrize("shuffle", SHUFFLES.values())
def test_a_crowd_that_always_waits_stalls_for_prefill_and_shuffled_first_tokens_do_not(shuffle):
    made = simulate(
        Script(sessions=48, max_batch=16, rounds=8, tokens=40, prefill_ms=30, spread=0.9)
    ).recording
    assert share(total([attribute(split_gaps(made), None)]), "prefill") > 0.95
    shuffled = total(
        [attribute(split_gaps(shuffle(dataclasses.replace(made, series={}), np.random.default_rng(0))), None)]
    )
    assert share(shuffled, "prefill") < 0.1 and shuffled.lost_ms_by_cause["kv_cache"] is None


def test_a_freeze_in_a_prefill_is_not_prefill_but_one_costly_prompt_is():
    def by_cause(*other_pauses):
        reads = [(at, at + (360 if at == 5000 else 60)) for at in range(1000, 10_000, 1000)]
        prompts = [request(begin - 5, [end], prompt_tokens=100) for begin, end in reads]
        return by_cause_of(request(0, ticks(10, 11_000, *reads, *other_pauses)), *prompts)

    assert by_cause((1400, 1710), (2400, 2710), (3400, 3710), (7400, 7710))["prefill"] < 9 * 50 + 50
    assert by_cause()["prefill"] > 9 * 50 + 200


def test_a_prompt_that_is_read_in_pieces_between_ordinary_steps_is_prefill():
    pieces = [(at + piece, at + piece + 50) for at in range(1000, 9000, 2000) for piece in range(0, 400, 100)]
    prompts = [request(at - 5, [at + 350]) for at in range(1000, 9000, 2000)]
    assert by_cause_of(request(0, ticks(10, 9000, *pieces)), *prompts)["prefill"] == 16 * 40


@pytest.mark.parametrize(("counts", "lost_ms"), [(None, 500), ((0, 1), 500), ((0, 0), 0)])
def test_a_request_that_is_silent_until_another_ends_was_evicted_unless_the_counter_stood_still(
    counts, lost_ms
):
    series = {"preemptions_total": list(zip((0, ns(3000)), counts))} if counts else {}
    streams = ticks(10, 1500), ticks(10, 3000), ticks(10, 3000, (1000, 1510))
    assert by_cause_of(*(request(0, chunks) for chunks in streams), **series)["kv_cache"] == lost_ms


def test_an_eviction_that_resumes_at_once_is_found_by_the_counter_and_its_prefill_stalls_the_others():
    requests = [request(0, ticks(10, 3000, (1000, 1110))) for _ in range(4)]
    by_cause = by_cause_of(*requests, preemptions_total=[(0, 0), (ns(900), 0), (ns(1400), 1)])
    assert (by_cause["kv_cache"], by_cause["prefill"]) == (100, 300)


def test_a_frozen_replica_and_tokens_that_were_held_back_are_no_evictions():
    others = [request(begin, ticks(begin, begin + 700)) for begin in range(105, 5000, 100)]
    frozen = request(0, ticks(10, 6000, (1000, 1510), (3000, 3510)))
    assert by_cause_of(frozen, *others)["kv_cache"] is None
    held_back = request(0, [*ticks(10, 1000), (1510, 51), *ticks(1520, 3000)])
    assert (
        by_cause_of(held_back, request(0, ticks(10, 1500)), request(0, ticks(10, 3000)))["kv_cache"] is None
    )


def test_a_cause_that_was_not_wholly_seen_is_null_with_a_reason_until_it_takes_a_real_share():
    def stalls(pause_ms):
        made = recording(
            request(0, ticks(10, 3000, (1000, 1510))), series={"gc_pause_ms": [(ns(1100), pause_ms)]}
        )
        return total([attribute(split_gaps(made), None)])

    assert (stalls(1).lost_ms_by_cause["host"], stalls(1).lost_ms_by_cause["unexplained"]) == (None, 500)
    assert set(stalls(1).unobserved) == {"kv_cache", "gpu_throttling", "host", "client_lag"}
    assert stalls(100).lost_ms_by_cause["host"] == 100 and "host" not in stalls(100).unobserved


@pytest.mark.parametrize(("waiting_share", "cause"), [(0.2, "unexplained"), (1, "host")])
def test_waits_for_a_cpu_explain_only_a_stall_that_they_cover(waiting_share, cause):
    made = simulate(Script(sessions=2, rounds=1, freezes=every(900, 400)))
    held_ms = made.samples.host_ns / 1e6 * waiting_share
    samples = dataclasses.replace(
        made.samples, engine_held_ms=held_ms, client_held_ms=0 * held_ms, cpu_steal_ms=0 * held_ms
    )
    assert share(total([attribute(split_gaps(made.recording), samples)]), cause) == 1


@pytest.mark.parametrize(("in_stall_ms", "cause"), [(0, "unexplained"), (150, "host")])
def test_waits_that_go_on_while_tokens_flow_do_not_add_up_to_a_stall(in_stall_ms, cause):
    made = simulate(Script(sessions=1, rounds=1))
    times_ms = np.arange(0, 3001, 500)
    held_ms = 0.3 * times_ms + in_stall_ms * (times_ms > 1200)
    waits = dict.fromkeys(("client_held_ms", "cpu_steal_ms", "cpu_throttled_ms"), 0 * held_ms)
    samples = dataclasses.replace(made.samples, host_ns=times_ms * ns(1), engine_held_ms=held_ms, **waits)
    gaps = split_gaps(recording(request(0, ticks(10, 3000, (1100, 1260)))))
    assert share(total([attribute(gaps, samples)]), cause) == 1


def test_a_blocked_loop_is_our_own_lag_unless_the_engine_read_a_prompt_on_it():
    stream = request(0, ticks(10, 3000, (1000, 1510), (2000, 2210)))
    by_cause = by_cause_of(stream, request(995, [1510]), loop_lag_ms=[(ns(1005), 500.0), (ns(2005), 200.0)])
    assert (by_cause["prefill"], by_cause["client_lag"]) == (500, 200)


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
    assert stalls.lost_ms_by_cause["gpu_throttling"] is stalls.lost_ms_by_cause["kv_cache"] is None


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
            for name in ("gc_pause_ms", "client_lag_ms", "kv_used_fraction", "preemptions_total")
        },
    )
    if gaps := split_gaps(made):
        parts = np.array(list(attribute(gaps, None).lost_ns.values()))
        assert (parts >= 0).all()
        assert parts.sum(axis=0) == pytest.approx(gaps.lost_ns)
