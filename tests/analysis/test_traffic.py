import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.slo import meets_limits
from profile_generation.protocol.recorder import CANCELLED
from profile_generation.report.sections.traffic import tables
from profile_generation.report.table import label
from profile_generation.settings.objectives import Limit
from profile_generation.store.schema.engine import EngineInfo
from profile_generation.store.schema.run import Point, Repeat, Run
from tests.support.recordings import ns, recording, request
from tests.support.simulated_queue import Batch, Queue, analysed
from tests.support.traffic import settings_for, specs_for


def codes(point):
    return [notice.code for notice in point.warnings]


def test_objectives_give_a_verdict_a_share_and_goodput():
    requests = [request(0, [100, 110]), request(0, [100, 190]), request(0, [600, 610]), request(0, [200])]
    requests += [request(0, [1990, 2000], outcome=CANCELLED), request(900, [990, 1000])]
    point = analysed(settings_for(slo=["ttft.p50<=500ms", "tpot.mean<=0.05s"]), recording(*requests))
    assert [(each.value_ms, each.met) for each in point.slo.objectives] == [(100, True), (30, True)]
    assert (point.slo.met, point.slo.attainment) == (True, 3 / 5)
    assert (point.slo.goodput_requests_per_s, point.slo.goodput_tok_per_s) == (3, 5)


def test_failed_requests_are_misses():
    requests = [request(0, [1000])] * 8 + [request(0, [], cause="http_503")] * 2
    point = analysed(settings_for(slo="e2e.p99<=2s"), recording(*requests))
    assert (point.slo.objectives[0].met, point.slo.met, point.slo.attainment) == (True, False, 0.8)
    assert codes(point) == ["slo_few_samples"]


def test_an_objective_that_could_not_be_measured_is_not_met():
    point = analysed(
        settings_for(slo="ttft.mean<=9s"), recording(request(0, [(5, 9)], facts={"buffered": 1}))
    )
    assert (point.slo.met, point.slo.attainment, codes(point)) == (False, 0, ["slo_unmeasured"])


CHUNKS = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 4)), min_size=2, max_size=8)


@given(
    st.lists(CHUNKS, min_size=1, max_size=6), st.sampled_from(["mean", "max", "p50", "p95"]), st.booleans()
)
def test_each_request_is_judged_by_its_own_gaps(requests, statistic, per_token):
    limit = Limit("itl" if per_token else "chunk_gap", statistic, 15.0001)
    records, expected = [], []
    for chunks in requests:
        gaps, tokens = np.array(chunks).T
        records.append(request(0, list(zip(np.cumsum(gaps).tolist(), tokens.tolist()))))
        values = np.repeat(gaps[1:] / tokens[1:], tokens[1:]) if per_token else gaps[1:]
        value = values.mean() if statistic == "mean" else np.percentile(values, limit.percentile)
        expected.append(value <= limit.limit_ms)
    assert meets_limits(recording(*records), [limit]).tolist() == expected


def test_a_capped_open_loop_shows_its_queue():
    requests = [request(100 * n, [500 * n + 500], sent_ns=ns(500 * n)) for n in range(20)]
    point = analysed(settings_for(rate=10, num_prompts=20), recording(*requests), rate=10)
    assert (point.traffic.offered_rate, point.traffic.achieved_rate) == pytest.approx((10, 2))
    assert point.traffic.send_delay_ms.max == 7600
    assert point.traffic.queue_growing and codes(point) == ["queue_growing"]


@pytest.mark.parametrize(("rate", "grows"), [(5, False), (9, False), (15, True)])
def test_only_an_overloaded_queue_is_said_to_grow(rate, grows):
    for seed in range(10):
        (spec,) = specs_for(prompt_tokens=1, completion_tokens=8, rate=rate, num_prompts=300, seed=seed)
        assert Queue(4, noise=0.2, seed=seed).measure(spec).traffic.queue_growing is grows  # it serves 12/s


def test_a_run_that_ends_while_the_batch_fills_claims_no_rate_and_no_stable_queue():
    # The engine serves 449 a second at best. These 40 end at 1,500 a second, and none has waited.
    (spec,) = specs_for(prompt_tokens=1, completion_tokens=16, rate=2000, num_prompts=40)
    point = Batch(256, per_request_s=0.0001).measure(spec)
    assert (point.traffic.achieved_rate, point.traffic.queue_growing) == (None, None)
    assert all("too short" in point.sources[f"traffic.{name}"] for name in ("achieved_rate", "queue_growing"))


def test_the_steady_window_counts_only_its_own_tokens():
    first = [request(start, [start + 100, start + 200], session=0) for start in (0, 200, 400)]
    second = [request(150, [300, 350], session=1), request(350, [450, 1000], session=1)]
    point = analysed(settings_for(stagger=0.3), recording(*first, *second))
    steady = point.traffic.steady
    assert (steady.ramp_s, steady.window_s, steady.drain_s) == (0.3, 0.3, 0.4)
    assert (steady.output_tok_per_s, steady.requests_per_s) == pytest.approx((5 / 0.3, 3 / 0.3))
    assert (steady.ttft_ms.count, steady.itl_ms.max, point.traffic.opening_burst) == (2, 100, False)
    assert point.metrics.output_tok_per_s == 10


def test_a_timed_trace_is_shown_by_what_it_is_and_not_by_its_folder():
    assert label(Point(id="000-replay")) == "trace replay"


def test_a_load_that_was_not_reached_is_said():
    requests = [request(0, [10], session=0), request(0, [20], session=1)]
    point = analysed(settings_for(duration=5), recording(*requests), concurrency=8)
    assert (point.metrics.peak_concurrency, point.traffic.opening_burst) == (2, True)
    assert codes(point) == ["concurrency_not_reached", "requests_ran_out"]
    assert label(point) == "c8 (only 2 in flight)"
    assert point.traffic.steady is None and point.sources["traffic.steady"].startswith("absent")


@pytest.mark.parametrize(("facts", "observed"), [({"cached_tokens": 0}, 0), ({}, None)])
def test_a_prefix_that_missed_the_cache_differs_from_one_unreported(facts, observed):
    settings = settings_for(prompt_tokens=1000, shared_prefix=750)
    point = analysed(settings, recording(request(0, [5], prompt_tokens=1000, facts=facts)))
    assert (point.traffic.intended_hit_rate, point.traffic.observed_hit_rate) == (0.75, observed)
    assert codes(point) == ["prefix_not_cached"] * bool(facts)


def test_reported_drafts_on_synthetic_prompts_are_warned_of():
    point = analysed(settings_for(), recording(request(0, [5], facts={"draft_tokens": 3})))
    assert (codes(point), point.traffic) == (["synthetic_prompts"], None)


def test_a_shared_prefix_on_an_engine_whose_cache_is_off_is_warned_of():
    repeat = Repeat(index=0, engine=EngineInfo(name="e", settings={"enable_prefix_caching": False}))
    settings = settings_for(prompt_tokens=10, shared_prefix=5)
    point = analysed(settings, recording(request(0, [5])), repeats=[repeat])
    assert codes(point) == ["prefix_not_cached"] and "is off" in point.sources["traffic.observed_hit_rate"]


def test_a_point_of_cancelled_requests_says_why_it_misses():
    point = analysed(settings_for(slo="e2e.mean<=9s"), recording(request(0, [5], outcome=CANCELLED)))
    assert (point.slo.met, codes(point)) == (False, ["slo_unmeasured"])
    requests, _ = tables(Run(command="capacity", points=[point]))
    assert dict(zip(requests.headers, requests.rows[0]))["cancelled"] == "1"


@pytest.mark.parametrize(
    ("rows", "cached", "sent_ms", "warned"),
    [(3, 99, 0, True), (1, 99, 0, False), (3, 60, 0, False), (3, 99, 1, False)],
)
def test_rows_that_a_server_had_cached_are_warned_of_except_in_a_trace(rows, cached, sent_ms, warned):
    seen = request(0, [5], prompt_tokens=100, facts={"cached_tokens": cached}, sent_ns=ns(sent_ms))
    point = analysed(settings_for("throughput", dataset="data.json"), recording(*[seen] * rows))
    assert codes(point) == ["prompts_cached"] * warned
