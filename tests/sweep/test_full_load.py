"""A load passes only on figures from when it was fully on."""

import heapq

import pytest

from profile_generation.protocol.messages import Result
from profile_generation.protocol.recorder import RequestRecord
from profile_generation.report.sections.capacity import tables
from profile_generation.store.recording import from_result
from profile_generation.store.schema.run import Notice, Run
from tests.support.command import measure
from tests.support.simulated_queue import Queue, search


class Knee(Queue):
    """In virtual time: a token takes 10 ms up to `slots` requests at once, and 40 ms above."""

    def run(self, plan):
        tokens, until_ns = plan.conversations[0].turns[0].max_new_tokens, (plan.duration_s or 1e9) * 1e9
        due = [(round(plan.stagger_s * 1e9 * slot / plan.sessions), slot) for slot in range(plan.sessions)]
        running, records, unstarted = {}, [], plan.sessions
        while due:
            now_ns, slot = heapq.heappop(due)
            if record := running.get(slot):
                record.add_chunk(now_ns, 1)
                record.end_ns = now_ns
            unstarted -= not record
            if not record or record.tokens == tokens:
                if len(records) + unstarted >= plan.total or now_ns >= until_ns:
                    running.pop(slot, None)
                    continue
                running[slot] = RequestRecord(len(records), 0, 1, tokens, slot, now_ns, now_ns)
                records.append(running[slot])
            heapq.heappush(due, (now_ns + (10 if len(running) <= self.slots else 40) * 10**6, slot))
        return from_result(Result(0, records, {}))


def searched(engine, **flags):
    points = []
    capacity = search(lambda spec: points.append(engine.measure(spec)) or points[-1], **flags)
    return capacity, points, tables(Run(points=points, capacity=capacity))[0]


SIZES = [{}, {"num_prompts": 4}, {"duration": 0.05}, {"test_round": 1}, {"stagger": 3}]


@pytest.mark.parametrize(
    ("slo", "size"),
    [
        *(("itl.p50<=39ms", size) for size in SIZES),
        *zip(
            ["itl.mean<=39ms", "ttft.p50<=39ms", "tpot.mean<=39ms", "e2e.p75<=470ms", "chunk_gap.p90<=39ms"],
            SIZES,
        ),
        ("e2e.p95<=470ms", {"duration": 0.05}),
    ],
)
def test_a_sharp_limit_is_found_just_under_the_slow_figure(slo, size):
    capacity, points, table = searched(Knee(11), slo=slo, completion_tokens=12, max_concurrency=16, **size)
    assert (capacity.concurrency, capacity.binding) == (11, slo)
    assert points[-1].traffic.steady.window_s >= 0.12 and not any(
        "missed when" in note for note in table.notes
    )


def test_a_rate_probe_that_ends_before_the_engine_has_filled_is_lengthened():
    # 24 slots serve 24 / 0.33 requests a second. Twelve requests fit at any rate.
    capacity, *_ = searched(
        Queue(24), slo="ttft.p50<=60ms", search="rate", num_prompts=12, arrival="constant"
    )
    assert capacity.rate == pytest.approx(24 / 0.33, rel=0.05)


def test_a_load_that_never_comes_fully_on_does_not_pass():
    capacity, points, table = searched(Knee(11), slo="itl.p50<=1s", stagger=3600, max_concurrency=2)
    assert (capacity.concurrency, capacity.binding) == (1, "steady_window_short")
    assert points[3].metrics.requests_ok == 64 * points[0].metrics.requests_ok
    assert dict(table.rows)["limited by"].startswith("too few requests ran under the full load")


class Disturbed(Queue):
    """A neighbour slows the probes for which `is_busy` holds, given their number."""

    def __init__(self, is_busy, code):
        super().__init__(24)
        self.is_busy, self.code = is_busy, code

    def measure(self, spec):
        busy = self.is_busy(len(self.specs))
        self.slots = 12 if busy else 24
        point = super().measure(spec)
        point.warnings += [Notice(self.code, f"--redo {self.code}")] if busy else []
        return point


@pytest.mark.parametrize(
    ("is_busy", "answer", "doubted"), [(lambda n: n in (1, 8), 24, False), (lambda n: True, 12, True)]
)
@pytest.mark.parametrize("code", ["host_busy", "gpu_shared"])
def test_a_miss_beside_other_programs_is_measured_again_or_said_with_the_answer(
    is_busy, answer, doubted, code
):
    capacity, _, table = searched(Disturbed(is_busy, code), slo="ttft.p50<=60ms")
    assert (capacity.concurrency, capacity.disturbed_by) == (answer, [code] * doubted)
    assert [f"--redo {code}" in note for note in table.notes] == [True] * doubted


@pytest.mark.slow
def test_in_real_time_requests_that_outlast_the_duration_do_not_pass_on_their_ramp(tmp_path):
    engine = "--backend tests.support.traffic_engines:Knee --engine-option limit=2 --engine-option step_ms=25"
    flags = f"capacity m {engine} -pt 4 -ct 3 --duration 0.05 --max-concurrency 3 --slo itl.p50<=99ms"
    done = measure(tmp_path, *flags.split())
    assert done.run["capacity"]["concurrency"] == 2 and "c3 4→3 is too short" in done.stdout
