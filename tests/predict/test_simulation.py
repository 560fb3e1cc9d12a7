"""The simulation, which skips over steps, against an engine that takes every one."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_generation.analysis import latency
from profile_generation.predict.cache import cache_need
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.model import Costs, Engine, Scheduler
from profile_generation.predict.outcome import measured_outcome
from profile_generation.predict.simulate import simulate
from tests.support.stepped_engine import Truth, run_steps, varied_shapes

TEN_MS = Engine(Costs(step=10, prefill=10), Scheduler(), intake_ms=0)
SHAPES = st.lists(st.tuples(st.integers(1, 300), st.integers(1, 30)), min_size=1, max_size=25)


def engine_of(truth):
    def limit(value):
        return None if math.isinf(value) else value

    costs = Costs(
        step=truth.step_ms,
        sequence=truth.sequence_ms,
        context_token=truth.context_token_ms,
        prefill=0 if truth.mixed else truth.step_ms,
        prompt_token=0 if truth.padded else truth.prompt_token_ms,
        padded_token=truth.prompt_token_ms if truth.padded else 0,
        request=truth.request_ms,
    )
    rules = Scheduler(
        mixed=truth.mixed,
        token_budget=limit(truth.token_budget),
        company_steps=truth.company_steps,
        max_sequences=limit(truth.max_sequences),
        cache_size=limit(truth.cache_tokens),
        cache_rule="growing" if truth.preempts else "reserved",
    )
    return Engine(costs, rules, intake_ms=0)


def lengths(shapes):
    return Lengths(*np.array(shapes).T)


@st.composite
def truths(draw):
    mixed = draw(st.booleans())
    return Truth(
        request_ms=2.0137,  # so that no request is queued at the very end of a step
        padded=draw(st.booleans()),
        mixed=mixed,
        token_budget=draw(st.sampled_from([math.inf, 64, 200])),
        company_steps=0 if mixed else draw(st.sampled_from([0, 1, 12])),
        max_sequences=draw(st.sampled_from([math.inf, 1, 3])),
        cache_tokens=draw(st.sampled_from([math.inf, 340, 700])),
        preempts=draw(st.booleans()),
    )


@settings(max_examples=120)
@given(truths(), SHAPES, st.integers(1, 12), st.none() | st.sampled_from([3.3, 41.7, 300.1]))
def test_every_request_ends_when_it_would_step_by_step(truth, shapes, concurrency, gap_ms):
    if gap_ms:
        starts_ms = [gap_ms * n for n in range(len(shapes))]
        real = run_steps(truth, shapes, starts_ms=starts_ms)
        load = Load(lengths(shapes), starts_s=np.array(starts_ms) / 1e3)
    else:
        real, load = run_steps(truth, shapes, concurrency), Load(lengths(shapes), concurrency, in_order=True)
    simulated, measured = simulate(engine_of(truth), load), measured_outcome([real])
    for name in ("ttft", "tpot", "e2e"):
        assert np.sort(simulated.samples_ms[name]) == pytest.approx(measured.samples_ms[name], abs=1e-4)
    assert simulated.rates == pytest.approx(measured.rates)
    assert simulated.figure("itl.mean") == pytest.approx(measured.figure("itl.mean"))


def test_figures_are_those_of_the_analysis():
    real = run_steps(Truth(jitter=0.2), varied_shapes(30), 4)
    metrics, outcome = latency.metrics([real]), measured_outcome([real])
    assert outcome.figure("ttft.p95") == pytest.approx(metrics.ttft_ms.p95)
    assert outcome.figure("tpot.mean") == pytest.approx(metrics.tpot_ms.mean)
    assert outcome.figure("chunk_gap.max") == pytest.approx(metrics.chunk_gap_ms.max)
    assert outcome.figure("output_tok_per_s") == pytest.approx(metrics.output_tok_per_s)
    assert outcome.figure("requests_per_s") == pytest.approx(metrics.requests_per_s)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 50)), min_size=1, max_size=8))
def test_a_peak_is_the_most_over_the_steps_to_come(batch):
    futures = [[held + step for left, held in batch if left >= step] for step in range(21)]
    futures = [each for each in futures if each]
    assert cache_need("peak", batch) == max(map(sum, futures))
    assert cache_need("padded", batch) == max(len(each) * max(each) for each in futures)
    assert cache_need("padded_square", batch) == max(len(each) * max(each) ** 2 for each in futures)
    assert cache_need("growing", batch) <= cache_need("peak", batch) <= cache_need("reserved", batch)


def test_a_step_that_is_planned_ahead_misses_a_request_of_the_step_before():
    load = Load(lengths([(1, 20), (1, 2)]), starts_s=np.array([0, 0.035]))
    assert simulate(TEN_MS, load).samples_ms["ttft"][1] == pytest.approx(15)
    assert simulate(TEN_MS.with_rules(plans_ahead=True), load).samples_ms["ttft"][1] == pytest.approx(25)


def test_a_small_request_overtakes_only_within_the_window():
    load = Load(lengths([(60, 20), (60, 2), (5, 2)]), starts_s=np.array([0, 0.001, 0.051]))
    full = TEN_MS.with_rules(cache_size=100, cache_rule="reserved")
    waits_ms = [simulate(full.with_rules(overtake_ms=each), load).samples_ms["ttft"][2] for each in (20, 100)]
    assert waits_ms == pytest.approx([159, 19])


def test_a_held_first_token_comes_with_the_second():
    held = Lengths(np.array([8]), np.array([5]), first_held=np.array([True]))
    outcome = simulate(TEN_MS, Load(held, 1))
    assert [outcome.figure(name) for name in ("ttft.p50", "tpot.p50", "e2e.p50")] == pytest.approx(
        [20, 10, 50]
    )


def test_a_timed_loop_stops_sending_and_staggered_sessions_start_apart():
    outcome = simulate(TEN_MS, Load(Lengths.fixed(8, 10), 1, duration_s=0.95))
    assert (len(outcome.samples_ms["e2e"]), outcome.duration_s) == (10, pytest.approx(1))
    staggered = simulate(TEN_MS, Load(Lengths.fixed(8, 2), 2, requests=4, stagger_s=2))
    assert staggered.samples_ms["ttft"] == pytest.approx([10] * 4)


@pytest.mark.parametrize(("rate", "growing"), [(5, False), (15, True)])
def test_a_queue_grows_past_the_engines_rate(rate, growing):
    outcome = simulate(
        TEN_MS.with_rules(max_sequences=1), Load(Lengths.fixed(8, 10), rate=rate, requests=300)
    )
    assert outcome.queue_growing == growing
    assert outcome.rates["requests_per_s"] == pytest.approx(min(rate, 10), rel=0.03)
