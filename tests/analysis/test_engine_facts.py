"""The engine's own figures, and the warning that it queued requests."""

import re

import pytest

from profile_generation.analysis.engine_facts import annotate
from profile_generation.analysis.latency import metrics
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.report.sections.engine import COLUMNS, tables
from profile_generation.report.table import label
from profile_generation.settings.settings import make_settings
from profile_generation.store.schema.engine import EngineInfo
from profile_generation.store.schema.inputs import inputs_of
from profile_generation.store.schema.run import Point, Repeat, Run
from tests.support.recordings import ns, recording, request


def annotated(requests, *, polled=None, engine=None, name="e", **given):
    series = {name: [(ns(n), v) for n, v in enumerate(values)] for name, values in (polled or {}).items()}
    recorded = recording(*requests, series=series)
    repeat = Repeat(index=0, engine=EngineInfo(name=name, settings=engine or {}))
    point = Point(id="p", backend=given.get("backend", ""), metrics=metrics([recorded]), repeats=[repeat])
    annotate(point, PointData(inputs_of(make_settings("sweep", given)), [Measured(repeat, recorded, None)]))
    return point


def in_turn(**second):
    return [request(0, [10, 100]), request(0, [110, 200], **second)]


def warnings(point):
    return {warning.code: warning.message for warning in point.warnings}


def test_facts_cover_the_requests_that_succeeded_and_reported():
    drafts = {"draft_tokens": 10, "accepted_draft_tokens": 4}
    point = annotated(
        [
            request(0, [10, 90], facts={"queue_ms": 2, "cached_tokens": 5, **drafts}),
            request(0, [10, 90], facts={"queue_ms": 4, **drafts}),
            request(0, [10, 90], facts={"queue_ms": 900, "cached_tokens": 10}, cause="boom"),
        ]
    )
    facts = point.engine_facts
    assert (facts.queue_ms.count, facts.cached_fraction, facts.preemptions) == (2, 0.5, None)
    assert [column.value(point) for column in COLUMNS] == [
        3,
        pytest.approx(3.98),
        5,
        0.4,
        None,
        3,
        None,
        None,
    ]
    assert point.sources["engine_facts.queue_ms"] == "engine"
    (table,) = tables(Run(points=[point]))
    assert table.rows == [[label(point), "3.00", "3.00", "3.98", "5", "50.0%", "40.0%"]] and not table.detail


def test_an_engine_that_says_nothing_gives_nothing():
    point = annotated(in_turn())
    assert (point.engine_facts, point.warnings, tables(Run(points=[point]))) == (None, [], [])
    assert [column.value(point) for column in COLUMNS] == [None] * len(COLUMNS)


@pytest.mark.parametrize(
    ("second", "known", "evidence"),
    [
        ({}, {"engine": {"max_batch_size": 1}}, "max_batch_size is 1"),
        ({}, {"polled": {"kv_capacity_tokens": [16]}}, "need 24 tokens of KV cache and the pool holds 16"),
        ({}, {"polled": {"waiting_requests": [1, 1, 1, 0, 0], "running_requests": [1] * 5}}, "ran at most 1"),
        ({"facts": {"queue_ms": 100}}, {}, "100 ms in its queue"),
    ],
)
def test_queueing_is_warned_of_with_its_evidence(second, known, evidence):
    assert evidence in warnings(annotated(in_turn(**second), **known))["engine_queued"]


def test_taking_turns_at_prefill_is_no_queue():
    staggered = [request(0, [10, 200]), request(0, [110, 300], facts={"queue_ms": 150})]
    assert not annotated(staggered, engine={"max_batch_size": 2}).warnings
    assert not annotated(in_turn(), engine={"max_batch_size": 1, "dp": 2}).warnings
    assert not annotated(
        in_turn(), polled={"waiting_requests": [1, 0, 0, 0, 0], "running_requests": [1]}
    ).warnings


def test_cache_hits_warn_only_where_none_were_meant():
    def hit(tokens):
        return [request(0, [10], prompt_tokens=128, facts={"cached_tokens": tokens})]

    assert "75% of the prompt tokens" in warnings(annotated(hit(96)))["unexpected_cache_hits"]
    assert not annotated(hit(96), shared_prefix=96).warnings
    assert not annotated(hit(20)).warnings


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"backend": "pytorch"}, ["--max-batch-size", "--cache-max-entry-count"]),
        ({"backend": "simulated"}, ["--max-batch-size"]),
        ({"url": "localhost:1"}, []),
        ({"backend": "openai", "name": "vLLM"}, ["--max-num-seqs", "--gpu-memory-utilization"]),
        ({"backend": "openai", "name": "llama.cpp"}, ["--parallel", "--ctx-size"]),
    ],
)
def test_the_advice_names_only_flags_that_the_backend_takes(given, named):
    message = warnings(annotated(in_turn(facts={"queue_ms": 100}), **given))["engine_queued"]
    assert re.findall(r"--[\w-]+", message) == named
