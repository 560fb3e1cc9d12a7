"""What the HTTP client's facts are warned of."""

import pytest

from profile_generation.analysis.client import annotate
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Point, Repeat
from tests.support.recordings import ns, recording, request


def annotated(*, late_ms=0, series=None, processes=1, streams=None, **facts):
    """Ten requests of 11 tokens, 10 ms apart after 50 ms."""
    usual = {"send_delay_ms": late_ms, "client_lag_ms": 0.1, "reads": 11, "events": 11, "merged_events": 0}
    usual |= {"prompt_from_usage": 1, "output_from_usage": 1, "target_prompt_tokens": 10}
    requests = [request(0, range(50, 151, 10), facts=usual | facts, sent_ns=ns(late_ms)) for _ in range(10)]
    point, measured = Point(id="p"), Measured(Repeat(index=0), recording(*requests, series=series), None)
    point.metrics.peak_concurrency = streams
    annotate(point, PointData(Inputs(client_processes=processes), [measured]))
    return point


@pytest.mark.parametrize(
    ("facts", "code", "words"),
    [
        ({}, None, ""),
        ({"client_lag_ms": 8}, None, ""),  # the kernel's stamps stand
        ({"merged_events": 5}, None, ""),  # the server's own batches
        ({"late_ms": 0.3}, None, ""),
        ({"late_events": 2}, "client_bound", "--client-processes 2"),
        ({"late_events": 2, "streams": 1}, "client_bound", "Give the client idle cores."),
        ({"late_first_events": 1}, "client_bound", "first token"),
        ({"unstamped_reads": 11, "client_lag_ms": 8}, "client_bound", "without kernel stamps"),
        ({"late_ms": 20}, "client_bound", "went out late"),
        ({"send_delay_ms": 50}, "client_bound", "25% of the time"),
        ({"late_ms": 20, "send_delay_ms": 0}, None, ""),  # a wait for a slot
        ({"late_ms": 20, "send_delay_ms": 0, "processes": 2}, "split_queue", "100.0% of the requests"),
        ({"processes": 2}, None, ""),
        ({"series": {"clock_step_ms": [(0, 5.0)]}}, "clock_step", "stepped"),
        ({"left_open": 1, "send_delay_ms": 50}, "stream_left_open", "10 responses"),
        ({"resent": 1}, "resent", "10 requests"),
        ({"output_from_usage": 0}, "no_usage", "10 of 10"),
        ({"target_prompt_tokens": 8}, "prompt_length", "10.0 prompt tokens on average where 8.0"),
        ({"hidden_tokens": 3}, "hidden_reasoning", "30 reasoning tokens"),
    ],
)
def test_warnings(facts, code, words):
    point = annotated(**facts)
    assert [warning.code for warning in point.warnings] == [code] * bool(code)
    assert all(words in warning.message for warning in point.warnings)
    assert point.client.clock == ("process" if "unstamped_reads" in facts else "kernel")
    assert point.sources["metrics.output_tokens"].startswith("estimated" if code == "no_usage" else "engine")


@pytest.mark.parametrize(
    ("facts", "marked"),
    [
        ({"merged_events": 5}, []),  # the server's own batches
        ({"late_events": 2}, ["metrics.chunk_gap_ms", "metrics.itl_ms"]),
        ({"late_first_events": 1}, ["metrics.tpot_ms", "metrics.ttft_ms"]),
    ],
)
def test_figures_that_late_reads_blur_are_estimates(facts, marked):
    sources = annotated(**facts).sources
    assert (
        sorted(key for key, source in sources.items() if source.startswith("estimated: the client")) == marked
    )


@pytest.mark.parametrize(("server_stall_ms", "is_marked"), [(30, True), (90, False)])
def test_one_late_read_marks_the_gaps_if_it_made_the_worst(server_stall_ms, is_marked):
    facts = {"send_delay_ms": 0, "events": 1000}
    stalled = request(0, [50, 60, 60 + server_stall_ms], facts=facts)
    paused = request(0, [50, 60, (120, 6), 130], facts=facts | {"late_events": 5})
    point, measured = Point(id="p"), Measured(Repeat(index=0), recording(stalled, paused), None)
    annotate(point, PointData(Inputs(), [measured]))
    assert ("metrics.chunk_gap_ms" in point.sources, "metrics.itl_ms" in point.sources) == (is_marked, False)


def test_a_rate_of_estimated_counts_is_an_estimate():
    assert annotated(output_from_usage=0).sources["metrics.output_tok_per_s"].startswith("estimated")
    assert "metrics.output_tok_per_s" not in annotated().sources
