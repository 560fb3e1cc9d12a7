"""Seeded samples of the trials in benchmarks/false_alarms.py, and the cases that were once wrong."""

import dataclasses

import numpy as np
import pytest

from profile_generation.analysis import client, health, traffic
from tests.support import alarms, noisy
from tests.support.alarms import analysed, raised, rate

SEEDS = 20


@pytest.mark.parametrize(
    "trial",
    [alarms.drift(16), alarms.queue(200), alarms.late_sends(1000), alarms.late_reads(16), alarms.throttling],
    ids=["drift", "queue", "sends", "reads", "throttling"],
)
def test_noise_is_seldom_warned_of_and_twice_the_threshold_nearly_always(trial):
    assert rate(trial, False, SEEDS) <= 0.1
    assert rate(trial, True, SEEDS) >= 0.8


def test_three_requests_that_differ_by_chance_are_no_drift():
    assert rate(alarms.drift(1, spread=0.15), False, 100) <= 0.05


def test_three_requests_show_a_drift_that_goes_on_within_each():
    assert rate(alarms.drift(1, noise=0.2), True, SEEDS) >= 0.9


def test_requests_that_slow_as_their_context_grows_show_no_drift_by_that():
    gaps_ms = np.outer([20, 21, 26], np.linspace(1, 1.12, 129))
    recording = noisy.from_times(gaps_ms.cumsum().reshape(3, -1), 1)
    assert not raised("rounds_drift", health, recording, concurrency=1)


def test_a_last_round_that_is_faster_because_the_load_drains_is_no_warm_up():
    recording = noisy.from_times(noisy.chunked(64), 64)
    assert not raised("rounds_drift", health, recording, concurrency=64)


def test_a_queue_that_a_late_burst_leaves_is_not_growing():
    # The engine serves 100 a second, and is offered 90: slowly at first, and then all at once.
    start_ms = np.r_[np.linspace(0, 2000, 100), np.linspace(2010, 2210, 100)]
    served_ms = np.maximum.accumulate(start_ms - 10 * np.arange(200)) + 10 * np.arange(1, 201)
    point = analysed(traffic, [noisy.from_times(np.c_[start_ms, served_ms])], rate=90.0)
    assert (point.traffic.queue_growing, point.warnings) == (False, [])


@pytest.mark.parametrize(("late_ms", "warned"), [([4], False), ([4] * 5, True), ([500], True)])
def test_one_send_that_is_slightly_late_is_not_the_client_falling_behind(late_ms, warned):
    delays_ms = np.r_[late_ms, np.zeros(48 - len(late_ms))]
    recording = noisy.from_times(1000.0 * np.arange(48)[:, None] + np.outer(20 + delays_ms, [0, 1]))
    sent_ns = recording.request_start_ns + (delays_ms * 1e6).astype(np.int64)
    recording = dataclasses.replace(recording, request_sent_ns=sent_ns)
    recording = noisy.with_facts(recording, **alarms.HTTP | {"send_delay_ms": delays_ms})
    assert raised("client_bound", client, recording) == warned
