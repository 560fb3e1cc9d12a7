import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.capacity import is_lost
from profile_generation.analysis.search import RATE_RESOLUTION, highest_concurrency, highest_rate
from profile_generation.report.sections.capacity import tables
from profile_generation.settings.variants import Variant
from profile_generation.store.schema.engine import EngineInfo
from profile_generation.store.schema.run import Notice, Point, Repeat, Run
from profile_generation.sweep.capacity import failure_stands
from profile_generation.workload.probes import Probes
from profile_generation.workload.spec import rows_of
from tests.support.simulated_queue import Batch, Queue, search
from tests.support.traffic import settings_for, sharegpt

SLO = "ttft.p99<=60ms"


@pytest.mark.parametrize("most", [64, 256, 65_536])
def test_a_sharp_limit_under_64_is_found_and_confirmed_in_14_probes(most):
    for limit in range(1, 64):
        probes = []
        assert (
            highest_concurrency(lambda c, seen=probes, top=limit: seen.append(c) or c <= top, most) == limit
        )
        assert len(probes) <= 14 and probes[-1] == limit and probes.count(limit) == 2


@given(st.integers(1, 300), st.randoms())
def test_whatever_the_noise_an_answer_passed_twice_and_lies_below_every_miss(most, noise):
    log = []
    answer = highest_concurrency(lambda c: log.append((c, noise.random() < 0.7)) or log[-1][1], most)
    assert all(1 <= load <= most for load, _ in log)
    if answer is None:
        assert log[-1] == (1, False)
    else:
        assert log.count((answer, True)) == 2
        assert min((load for load, passed in log if not passed), default=most + 1) == answer + 1


@given(st.floats(0.5, 900), st.floats(0.1, 10))
def test_a_rate_is_found_to_its_resolution(limit, first):
    assert limit / RATE_RESOLUTION <= highest_rate(lambda rate: rate <= limit, first, 1000) <= limit


def answer_of(queue, **flags):
    points = []
    capacity = search(lambda spec: points.append(queue.measure(spec)) or points[-1], **flags)
    (table,) = tables(Run(points=points, capacity=capacity))
    return capacity, {point.id: point for point in points}, dict(table.rows), table.notes


def test_the_answer_is_where_the_objective_holds_and_carries_its_own_figures():
    queue = Queue(24)
    capacity, points, rows, _ = answer_of(queue, slo=["itl.p95<=50ms", SLO], gpu_hour_price=3.6, tp=2)
    best = points[capacity.point]
    assert (capacity.concurrency, capacity.outcome, capacity.binding) == (24, "found", SLO)
    assert (best.concurrency, points[capacity.missed_point].concurrency) == (24, 25)
    # Two GPUs cost 0.002 a second, in which 24 slots make 8 tokens of each 9 every 0.33 s.
    assert capacity.cost_per_million_output_tokens == pytest.approx(2000 / (24 * 8 / 0.33), rel=0.01)
    assert capacity.cost_per_million_tokens == pytest.approx(2000 / (24 * 9 / 0.33), rel=0.01)
    assert rows["throughput"].endswith("in the steady state")
    assert rows["answer"] == "concurrency 24" and rows["limited by"].startswith(SLO)
    assert min(spec.conversations for spec in queue.specs) == 200
    assert (
        len({spec.id for spec in queue.specs})
        == len({spec.prompt_range.first_serial for spec in queue.specs})
        == 8
    )


@pytest.mark.parametrize("load", ["concurrency", "rate"])
def test_no_load_passing_and_every_load_passing_are_different_answers(load):
    capacity, _, rows, _ = answer_of(Queue(24), slo="ttft.p50<=1ms", search=load)
    assert (capacity.outcome, getattr(capacity, load), rows["answer"]) == (
        "none",
        None,
        "none: even one session fails",
    )
    capacity, _, rows, _ = answer_of(Queue(99), slo=SLO, search=load, **{f"max_{load}": 20})
    assert (capacity.outcome, getattr(capacity, load), capacity.binding) == ("upper_bound", 20, None)
    assert f"Raise --max-{load}" in rows["answer"]


def test_too_few_requests_for_the_percentile_are_said_with_the_answer():
    capacity, _, _, notes = answer_of(Queue(4), slo=SLO, num_prompts=30)
    assert capacity.concurrency == 4 and "rests on 30 samples" in notes[0]


def test_a_rate_whose_queue_only_grows_is_a_miss_under_any_limit():
    capacity, *_ = answer_of(Queue(4), slo="e2e.p50<=1000s", search="rate", arrival="constant")
    assert capacity.rate == pytest.approx(4 / 0.33, rel=0.05)
    assert (capacity.concurrency, capacity.binding) == (None, "queue_growing")


def test_noise_moves_the_answer_by_less_than_a_tenth():
    # benchmarks/capacity_search.py finds 42 in long runs, and tries 100 seeds.
    for seed in range(5):
        queue = Queue(24, noise=0.25, drift=0.02, seed=seed)
        assert search(queue.measure, slo="ttft.p99<=400ms", seed=seed).concurrency == pytest.approx(
            42, rel=0.1
        )


def test_a_search_reads_on_in_its_data_set_before_it_sends_a_prompt_again(tmp_path):
    path = sharegpt(tmp_path, [(f"{n:04}", "7" * (4 + (n == 7))) for n in range(150)])
    probes = Probes(
        Variant(settings_for("capacity", dataset=path, slo=SLO, num_prompts=2, max_concurrency=2))
    )
    sized_for = probes.bounds()[-1].longest_request_tokens
    specs = [probes.at_rate(rate, 1) for rate in range(1, 80)]
    fresh = [spec for spec in specs if not spec.warnings]
    texts = [row[0].text for spec in fresh for row in rows_of(spec, 0)]
    assert len(set(texts)) == len(texts) >= 148
    assert "prompts_reused" in dict(specs[-1].warnings)
    assert {spec.longest_request_tokens for spec in specs} == {sized_for}


@pytest.mark.parametrize("objective", ["tpot.mean<=74ms", "itl.mean<=74ms", "e2e.p50<=592ms"])
def test_ramp_and_drain_do_not_flatter_a_mean_or_a_median(objective):
    # A step takes 10 ms and 1 ms for each request, and there are 8.
    assert search(Batch(256).measure, slo=objective).concurrency == 64


def test_a_load_that_passed_and_then_missed_is_named_with_the_answer():
    class Shrinking(Queue):
        def measure(self, spec):
            self.slots -= any(earlier.concurrency == spec.concurrency == 24 for earlier in self.specs)
            return super().measure(spec)

    capacity, _, _, notes = answer_of(Shrinking(24), slo=SLO)
    assert capacity.concurrency == 23 and "missed when measured again: c24." in notes[0]
    assert answer_of(Queue(24), slo=SLO)[3] == []


class Failing(Queue):
    """One request fails in each of the first `times` probes at `load` sessions."""

    def __init__(self, slots, load, cause, times):
        super().__init__(slots)
        self.load, self.cause, self.times = load, cause, times

    def measure(self, spec):
        point = super().measure(spec)
        if spec.concurrency == self.load and self.times:
            self.times -= 1
            point.status, point.metrics.requests_failed, point.metrics.failures = (
                "partial",
                1,
                {self.cause: 1},
            )
        return point


@pytest.mark.parametrize("cause", ["node_lost", "client_limit", "client_lost", "client_file"])
def test_a_probe_that_the_client_lost_is_measured_again(cause):
    assert search(Failing(24, 16, cause, times=1).measure, slo=SLO).concurrency == 24


def test_a_second_loss_leaves_no_answer_and_a_resume_repeats_only_that_probe():
    capacity, points, *_ = answer_of(Failing(24, 16, "client_limit", times=2), slo=SLO)
    assert (capacity.outcome, capacity.concurrency) == ("unfinished", None)
    passed, first, second = points.values()
    assert failure_stands(first, passed) and not failure_stands(second, first)


def test_a_servers_failure_is_a_miss_and_so_is_a_late_load_that_the_client_lightened():
    assert search(Failing(24, 16, "http_503", times=1).measure, slo=SLO).concurrency == 15
    assert search(Failing(24, 32, "client_limit", times=9).measure, slo=SLO).concurrency == 24


def test_a_crash_is_lost_only_with_its_node():
    point = Point(id="", status="crashed", repeats=[Repeat(index=0, engine=EngineInfo(name="toy"))])
    assert not is_lost(point)
    point.warnings.append(Notice("node_lost", ""))
    assert is_lost(point)
