"""A simulated trial of each warning and finding that rests on noisy samples, judged by the real analysis.

A trial takes a random generator and whether to plant a fault of twice the threshold, and says whether it was raised.
"""

import dataclasses

import numpy as np

from profile_generation.analysis import client, engine_facts, explain, health, latency, repeats, traffic
from profile_generation.analysis.point_data import Measured, PointData
from profile_generation.report.sections.explain import stalls_matter
from profile_generation.report.standing import course_of, fastest_of
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Point, Repeat
from tests.support import noisy, samples
from tests.support.noisy import from_times, on_machine, with_facts

HTTP = {"send_delay_ms": 0, "prompt_from_usage": 1, "output_from_usage": 1}


def analysed(topic, recordings, *, sampled=None, inputs=None, **key):
    measured = [
        Measured(Repeat(index=n, status="ok", metrics=latency.metrics([each])), each, sampled)
        for n, each in enumerate(recordings)
    ]
    metrics = latency.metrics(recordings) if recordings[1:] else measured[0].repeat.metrics
    point = Point(id="point", status="ok", metrics=metrics, **key)
    topic.annotate(point, PointData(Inputs(**inputs or {}), measured))
    return point


def raised(code, topic, recording, **more):
    return any(notice.code == code for notice in analysed(topic, [recording], **more).warnings)


def slowing(rounds):
    """The last round is 30% slower than the first."""
    return lambda share: 1 + 0.3 * (share * rounds - 0.5) / (rounds - 1)


def warming(rounds):
    """The first third of the run is 30% slower than the rest."""
    return lambda share: np.where(share < 1 / 3, 1.3, 1)


def drift(sessions, rounds=3, *, spread=0.0, noise=1.0, prompts_a_step=None, shape=slowing):
    def trial(random, faulty):
        if prompts_a_step:
            ideal_ms = noisy.chunked(sessions, prompts_a_step, rounds)
        else:
            ideal_ms = noisy.apart(random, sessions, rounds, spread=spread)
        times_ms = on_machine(random, ideal_ms, shape(rounds) if faulty else None, noise)
        return raised("rounds_drift", health, from_times(times_ms, sessions), concurrency=sessions)

    return trial


def queue(count, load=0.9, **engine):
    def trial(random, faulty):
        recording = noisy.queued(random, 1.06 if faulty else load, count, **engine)
        return raised("queue_growing", traffic, recording, rate=1.0)

    return trial


def _delays_ms(random, recording, faulty):
    """The client's waits: its own heavy-tailed jitter, and the rest of any freeze that a send falls in."""
    start_ms = recording.request_start_ns / 1e6
    frozen_ms = noisy.freezes_ms(random, int(start_ms[-1]) + 1, step_ms=1)
    thaw_ms = np.maximum.accumulate(np.arange(len(frozen_ms)) + frozen_ms)[start_ms.astype(int)]
    delays_ms = np.maximum(thaw_ms - start_ms, 0) + 0.1 * random.lognormal(0, 1, len(start_ms))
    planted = faulty & (random.random(len(start_ms)) < 0.02)
    return delays_ms + planted * np.maximum(4, 0.1 * latency.request_ttft_ms(recording))


def late_sends(count, code="client_bound"):
    """Under `split_queue` the same waits are for a slot of the client's process."""

    def trial(random, faulty):
        recording = with_facts(noisy.queued(random, 0.5, count, tokens=4), **HTTP)
        delays_ms = _delays_ms(random, recording, faulty)
        start_ns = recording.request_sent_ns - (delays_ms * 1e6).astype(np.int64)
        recording = dataclasses.replace(recording, request_start_ns=start_ns)
        if code == "client_bound":
            recording = with_facts(recording, send_delay_ms=delays_ms)
        return raised(code, client, recording, inputs={"client_processes": 2})

    return trial


def late_reads(sessions):
    """A freeze of the client's merges the steps that it lasts, in every stream."""

    def trial(random, faulty):
        shape = (noisy.ROUNDS, noisy.TOKENS)
        merged = noisy.freezes_ms(random, noisy.ROUNDS * noisy.TOKENS).reshape(shape) // noisy.STEP_MS
        planted = random.binomial(noisy.TOKENS, 0.02 * faulty, (noisy.ROUNDS, sessions))
        late = (merged.sum(axis=1)[:, None] + planted).ravel()
        recording = from_times(noisy.apart(random, sessions, spread=0), sessions)
        counts = {"events": noisy.TOKENS, "reads": noisy.TOKENS, "late_events": late, "client_lag_ms": 1}
        return raised("client_bound", client, with_facts(recording, **HTTP, **counts))

    return trial


def throttling(random, faulty):
    """Ten seconds at the power cap, which takes a wandering 15% of the clock; or one of them at a thermal limit."""
    count = len(samples.TIMES_MS)
    drop = 0.15 + 0.03 * noisy.wander(random, count, 100) + 0.015 * random.standard_t(3, count)
    hot = faulty & (abs(np.arange(count) - random.uniform(6, 94)) < 5)
    clocks, reasons = 1980 * (1 - np.where(hot, 0.2, drop.clip(0, 0.9))), np.where(hot, 0x20, 0x04)
    gpu = samples.track(
        sm_clock_mhz=lambda ms: clocks[ms // 100], throttle_reasons=lambda ms: reasons[ms // 100]
    )
    recording = from_times(np.array([[0, 100, 10_000.0]]))
    return raised("gpu_throttled", health, recording, sampled=samples.samples(gpu))


def _cache_trial(code, topic, count, cached_tokens, **inputs):
    def trial(random, faulty):
        recording = from_times(noisy.apart(random, 1, count, tokens=2), prompt_tokens=512)
        recording = with_facts(recording, cached_tokens=cached_tokens(random, faulty))
        point = analysed(engine_facts, [recording], inputs=inputs, concurrency=1)
        if topic is not engine_facts:
            topic.annotate(point, PointData(Inputs(**inputs), [Measured(Repeat(index=0), recording, None)]))
        return any(notice.code == code for notice in point.warnings)

    return trial


def cached_prompts(count):
    """One row in a hundred repeats another; or one in ten."""

    def cached(random, faulty):
        return 496 * (random.random(count) < (0.1 if faulty else 0.01))

    return _cache_trial("prompts_cached", traffic, count, cached, command="throughput", has_dataset=True)


def uncached_prefix(count):
    """One request in ten misses the cache; or three in four, for half the hit rate that is warned of."""

    def cached(random, faulty):
        return 240 * (random.random(count) > (0.75 if faulty else 0.1))

    return _cache_trial("prefix_not_cached", traffic, count, cached, shared_prefix=250)


def cache_hits(count):
    """A chat template of one to three blocks is cached; or twice the longest template."""

    def cached(random, faulty):
        return 16 * random.integers(1, 4, count) + 64 * faulty

    return _cache_trial("unexpected_cache_hits", engine_facts, count, cached)


def engine_queue(random, faulty):
    """Bursts of arrivals at 70% load; or a load at which the slowest tenth spend two thirds of their time queued."""
    recording = noisy.queued(random, 1.6 if faulty else 0.7, 100, slots=16)
    return raised("engine_queued", engine_facts, recording)


def _point(random, sessions, slower, noise, spread, repeat):
    ideals_ms = (slower * noisy.apart(random, sessions, spread=spread) for _ in range(repeat))
    recordings = [from_times(on_machine(random, each, noise=noise), sessions) for each in ideals_ms]
    return analysed(repeats, recordings, concurrency=sessions)


def winner(lead, *, noise=1.0, spread=0.0, repeat=1):
    """Two points that are as fast; or one that leads."""

    def trial(random, faulty):
        points = [_point(random, 4, slower, noise, spread, repeat) for slower in (1, 1 + lead * faulty)]
        return not fastest_of(points).close

    return trial


def turn(fall, *, noise=1.0, spread=0.0):
    """Power rises from 1 session to 4 and is the same at 8; or falls there."""

    def trial(random, faulty):
        slower = {1: 1, 4: 1, 8: (2 * (1 + fall * faulty)) ** 0.5}
        points = [_point(random, sessions, each, noise, spread, 1) for sessions, each in slower.items()]
        return course_of(points).shape == "turns"

    return trial


def stalls(sessions, tokens=noisy.TOKENS):
    """The machine's own jitter and freezes; or one step in a hundred that loses ten steps' time."""

    def trial(random, faulty):
        times_ms = on_machine(random, noisy.apart(random, sessions, tokens=tokens, spread=0))
        times_ms += faulty * 100 * ((times_ms + random.uniform(0, 1000)) // 1000)
        return stalls_matter(analysed(explain, [from_times(times_ms, sessions)]))

    return trial


def rate(trial, faulty, seeds):
    return np.mean([trial(np.random.default_rng([seed, faulty]), faulty) for seed in range(seeds)])
