"""The split of first-token time, on times that the tests choose and on a recording of real vLLM."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_generation.analysis import worker_lag
from profile_generation.analysis.explain import first_token
from profile_generation.analysis.latency import metrics
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.report.findings import findings
from profile_generation.report.sections.first_token import tables, verdict
from profile_generation.store.recording import load_recording
from profile_generation.store.schema.engine import EngineFacts, EngineInfo
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.latency import Distribution
from profile_generation.store.schema.run import Point, Repeat, Run
from tests.support.blocking import BLOCKING
from tests.support.command import measure
from tests.support.recordings import ns, recording, request


def explained(recorded, backend="vllm", name="vLLM", concurrency=None, facts=None, **inputs):
    repeat = Repeat(index=0, engine=EngineInfo(name=name))
    point = Point(
        id="p", backend=backend, concurrency=concurrency, metrics=metrics([recorded]), repeats=[repeat]
    )
    point.engine_facts = facts
    for topic in (first_token, worker_lag):
        topic.annotate(point, PointData(Inputs(**inputs), [Measured(repeat, recorded, None)]))
    return point


def stream(start_ms, first_ms, tokens=100, chunks=5, sent_ms=None, session=0, **facts):
    """A request whose later tokens come every 10 ms."""
    times_ms, sent_ns = [first_ms + 10 * n for n in range(chunks)], ns(sent_ms or start_ms)
    fields = {"conversation": ns(first_ms), "sent_ns": sent_ns, "session": session, "facts": facts}
    return request(start_ms, times_ms, prompt_tokens=tokens, **fields)


def slowest(requests, series=None, **options):
    return explained(recording(*requests, series=series), **options).explanation.first_token.slowest


def parts(split):
    """Those that are known and took time."""
    return {part: round(ms) for part, ms in split.ms_by_part.items() if ms and round(ms)}


def lags(*blocks_ms):
    return {"loop_lag_ms": [(0, 0.0), *((ns(begin_ms), lag_ms) for begin_ms, lag_ms in blocks_ms)]}


def test_real_vllm_agrees_with_its_log_of_steps():
    """The run `default/mixed` of benchmarks/first_token.py, which prints these figures of the log."""
    point = explained(load_recording(Path(__file__).with_name("vllm-mixed")), "openai")
    splits = point.explanation.first_token
    for split, others_ms, own_ms in ((splits.median, 917, 72), (splits.slowest, 295, 1120)):
        assert split.ms_by_part["others_prefill"] == pytest.approx(others_ms, abs=40)
        assert split.ms_by_part["own_prefill"] == pytest.approx(own_ms, abs=40)
    sentence = verdict(Run(points=[point])).median
    assert "behind the prefill of 3," in sentence and "--long-prefill-token-threshold" in sentence


def test_a_burst_waits_behind_the_prompts_before_it():
    burst = [stream(0, 110 + 100 * n, 1000, session=n) for n in range(8)]
    split = slowest(burst)
    assert parts(split) == {"others_prefill": 700, "own_prefill": 110}
    assert split.behind_prompt_tokens == 1000 and "--stagger" in split.remedy
    assert "lower the load" in slowest(burst, staggered=True).remedy


def test_a_length_that_was_never_served_alone_is_not_charged_for_the_others():
    lengths = (100, 200, 300, 400, 500)
    burst = [stream(0, 10 + sum(lengths[: n + 1]), tokens) for n, tokens in enumerate(lengths)]
    assert parts(slowest(burst)) == {"others_prefill": 1000, "own_prefill": 510}


def test_a_prompt_that_was_served_alone_keeps_its_time_where_others_overlap():
    together = [stream(1000, 1040 + n, session=n) for n in range(4)]
    point = explained(recording(stream(0, 40), *together, stream(2000, 2500)))
    assert parts(point.explanation.first_token.slowest) == {"own_prefill": 40, "unknown": 460}


def test_a_lone_session_waits_for_no_step_of_another():
    assert slowest([stream(0, 5), stream(1000, 1025)]).cause == "unknown"


def test_a_sliver_of_the_time_is_not_named_as_its_cause():
    split = slowest([stream(0, 1), stream(21, 40, session=1)])
    assert (parts(split), split.cause) == ({"own_prefill": 1, "unknown": 18}, "unknown")


def test_a_cached_prefix_is_not_the_fastest_prefill_of_its_length():
    pair = [stream(0, 20, 1000, cached_tokens=990), stream(100, 600, 1000, cached_tokens=0)]
    assert parts(slowest(pair)) == {"own_prefill": 500}


def test_a_queue_is_named_only_on_the_engines_word():
    def behind_a_long_reply(**facts):
        return [stream(0, 10, chunks=100), stream(20, 1010, **facts)]

    assert parts(slowest(behind_a_long_reply(queue_ms=980))) == {"queue": 980, "own_prefill": 10}
    assert "--max-batch-size" in slowest(behind_a_long_reply(queue_ms=980)).remedy
    silent = slowest(behind_a_long_reply(), backend="openai")
    assert silent.ms_by_part["queue"] is None and silent.cause == "unknown"
    assert "--enable-per-request-metrics" in silent.remedy


def test_a_servers_mean_queue_time_chooses_the_remedy_but_fills_no_part():
    facts = EngineFacts(queue_ms=Distribution(count=2, mean=490))
    split = slowest([stream(0, 10), stream(20, 1010)], backend="openai", name="SGLang", facts=facts)
    assert split.ms_by_part["queue"] is None and "--max-running-requests" in split.remedy


def test_a_gateways_delay_is_not_called_prefill():
    def one_at_a_time(lengths, **facts):
        return [stream(1e4 * n, 1e4 * n + 510 + k / 10, k, **facts) for n, k in enumerate(lengths)]

    point = explained(recording(*one_at_a_time([1000] * 3)), "openai")
    assert parts(point.explanation.first_token.slowest) == {"unknown": 610}
    assert point.explanation.first_token.slowest.ms_by_part["own_prefill"] is None
    assert point.sources["explanation.first_token.own_prefill"].startswith("absent: ")
    for requests in (one_at_a_time([100, 500, 1000]), one_at_a_time([1000], prefill_time_ms=110)):
        assert parts(slowest(requests, backend="openai")) == {"own_prefill": 110, "unknown": 500}


def test_the_time_before_the_engine_is_split_over_http():
    facts = {"send_delay_ms": 70, "connect_ms": 30, "upload_ms": 25, "upload_wait_ms": 5}
    split = slowest([stream(0, 205, sent_ms=170, prefill_time_ms=10, **facts)], backend="openai")
    assert parts(split) == {"session_wait": 100, "late_send": 45, "connection": 50, "own_prefill": 10}


@pytest.mark.parametrize(("cap", "part"), [(1, "session_wait"), (2, "late_send"), (None, "late_send")])
def test_a_wait_for_a_session_is_no_late_send(cap, part):
    point = explained(recording(stream(0, 10, chunks=100), stream(100, 1010, sent_ms=1000)), concurrency=cap)
    assert parts(point.explanation.first_token.slowest) == {part: 900, "own_prefill": 10}
    assert [each.code for each in point.warnings] == (["client_bound"] if part == "late_send" else [])


@pytest.mark.parametrize(("late_ms", "every", "warned"), [(5, 20, False), (20, 20, True), (5, 1, True)])
def test_late_sends_warn_if_they_are_long_or_constant(late_ms, every, warned):
    sent = [(100 * n, 100 * n + (0 if n % every else late_ms)) for n in range(100)]
    requests = [stream(due_ms, sent_ms + 40, sent_ms=sent_ms) for due_ms, sent_ms in sent]
    assert bool(explained(recording(*requests)).warnings) == warned


def test_a_blocked_loop_is_charged_only_for_the_stamps_that_it_held():
    requests = [stream(0, 20), stream(1000, 1500), stream(4000, 4020)]
    point = explained(recording(*requests, series=lags((1010, 489))))
    assert parts(point.explanation.first_token.slowest) == {"own_prefill": 20, "loop_lag": 480}
    assert "first tokens may have been stamped late" in point.warnings[0].message
    assert parts(slowest(requests, lags((1010, 300)))) == {"own_prefill": 20, "unknown": 480}


def test_a_block_that_ended_earlier_is_charged_where_it_covers_the_wait():
    split = slowest([stream(0, 40), stream(1000, 2140), stream(4000, 4040)], lags((1005, 1095)))
    assert (split.cause, split.ms_by_part["loop_lag"]) == ("loop_lag", 1095)


@pytest.mark.parametrize(("blocks", "warned"), [(1, False), (20, True)])
def test_blocks_between_tokens_warn_once_they_move_a_tail(blocks, warned):
    times_ms = [10 * n + 20 * min(n // 40, blocks) for n in range(1, 1001)]
    series = lags(*((times_ms[40 * n - 2] + 5, 25) for n in range(1, blocks + 1)))
    assert bool(explained(recording(request(0, times_ms), series=series)).warnings) == warned


@pytest.mark.parametrize(("streams", "warned"), [(1, False), (2, True)])
def test_an_engine_that_computes_on_the_loop_holds_up_only_other_requests(streams, warned):
    recorded = recording(*(stream(0, 100) for _ in range(streams)), series=lags((1, 135)))
    assert bool(explained(recorded).warnings) == warned


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.integers(0, 300)] * 5, st.integers(1, 3)), min_size=1, max_size=12),
    st.sampled_from(["vllm", "openai"]),
)
def test_the_parts_are_never_negative_and_add_up(rows, backend):
    requests = [
        stream(start, start + late + wait, tokens, chunks, start + late, queue_ms=queue, upload_ms=queue / 3)
        for start, late, wait, tokens, queue, chunks in rows
    ]
    point = explained(recording(*requests, series=lags((100, 150))), backend, concurrency=2)
    for split in (point.explanation.first_token.median, point.explanation.first_token.slowest):
        known = [ms for ms in split.ms_by_part.values() if ms is not None]
        assert min(known) >= 0 and sum(known) == pytest.approx(split.ttft_ms)
    assert split.ttft_ms == point.metrics.ttft_ms.max


def test_the_terminal_shows_the_slowest_point_and_the_report_all():
    run = Run(points=[explained(recording(stream(0, ms)), concurrency=ms) for ms in (20, 2000, 30)])
    shown, everyone = tables(run)
    assert (len(shown.rows), shown.detail, len(everyone.rows), everyone.detail) == (2, False, 6, True)
    assert shown.notes[-1].startswith("The request at c2000 took 2.00 s to a first token")
    assert shown.notes[-1] in [finding.text for finding in findings(run)]


@pytest.mark.slow
def test_a_really_blocked_loop_is_measured_and_named(tmp_path):
    flags = "--engine-option block_ms=1000 --engine-option every=4 --rate 40 -n 30 -pt 8 -ct 2 -w 0"
    (point,) = measure(tmp_path, "m", "--backend", BLOCKING, *flags.split()).points
    assert point["explanation"]["loop_lag"]["max_ms"] > 980
    assert point["explanation"]["first_token"]["median"]["cause"] == "late_send"
    assert "went out late" in {each["code"]: each["message"] for each in point["warnings"]}["client_bound"]
