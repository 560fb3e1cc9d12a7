"""What the recordings show of the causes of stalls: delays that were timed, and states that held."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis.explain.gaps import LEAST_LOSS_NS, Gaps
from profile_generation.analysis.explain.spans import Spans, union
from profile_generation.analysis.health import slowdowns
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.store.recording import Floats, Ints, Mask, Recording
from profile_generation.store.samples import Samples

#: Engines keep a few blocks back, so a cache that forces evictions never reads quite 100%.
_NEARLY_FULL = 0.95


def kv_usage(recording: Recording) -> tuple[Ints, Floats] | None:
    """Times, and the share of the KV cache that was in use."""
    times_ns, fraction = recording.readings("kv_used_fraction")
    if len(times_ns):
        return times_ns, fraction
    times_ns, used_bytes = recording.readings("kv_used_bytes")
    pool_bytes = recording.readings("kv_pool_bytes")[1].max(initial=0)
    return (times_ns, used_bytes / pool_bytes) if len(times_ns) and pool_bytes > 0 else None


def cache_full(recording: Recording) -> Spans | None:
    usage = kv_usage(recording)
    return _held(usage[0], usage[1] >= _NEARLY_FULL) if usage else None


def gpu_throttled(samples: Samples | None) -> Spans | None:
    if samples is None or np.isnan(samples.throttle_reasons).all():
        return None
    return _held(samples.sensor_ns, np.count_nonzero(slowdowns(samples.throttle_reasons), axis=1) > 0)


def _held(times_ns: Ints, holds: Mask) -> Spans:
    """When a sampled state held. Seen once, it may have held from the sample before to the next."""
    seen = np.flatnonzero(holds)
    return union(times_ns[np.maximum(seen - 1, 0)], times_ns[np.minimum(seen + 1, len(times_ns) - 1)])


def paused_ns(gaps: Gaps, begin_ns: Ints, pause_ms: Floats) -> Ints:
    """How much of each slow gap lies in pauses whose start and length are known."""
    spans = union(begin_ns, begin_ns + (pause_ms * NS_PER_MS).astype(np.int64))
    return spans.overlap_ns(gaps.begin_ns, gaps.end_ns)


def host_delayed_ns(gaps: Gaps, times_ns: Ints, delay_ms: Floats) -> Ints:
    """As `delayed_ns`, less the waits that go on while tokens flow. On a busy host some thread always waits."""
    since_ns = np.concatenate([times_ns[:1], times_ns[:-1]])
    calm_ms = gaps.calm.overlap_ns(since_ns, times_ns) / NS_PER_MS
    other_ms = (times_ns - since_ns) / NS_PER_MS - calm_ms
    if (flowing := calm_ms > other_ms).any():
        harmless = np.median(np.maximum(delay_ms - other_ms, 0)[flowing] / calm_ms[flowing])
        delay_ms = np.maximum(delay_ms - harmless * calm_ms, 0)
    return delayed_ns(gaps, times_ns, delay_ms)


def delayed_ns(gaps: Gaps, times_ns: Ints, delay_ms: Floats) -> Ints:
    """The most that delays can account for in each slow gap, where each ended since the reading before."""
    delay_ns = (delay_ms * NS_PER_MS).astype(np.int64)
    notable = delay_ns >= max(gaps.typical_ns // 2, LEAST_LOSS_NS)
    since_ns = np.concatenate([np.minimum(times_ns[:1], gaps.recording.start_ns), times_ns[:-1]])
    # The kernel adds up a quota's waits over all CPUs, so a delay may read longer than its window.
    begin_ns = (since_ns - np.minimum(delay_ns, times_ns - since_ns))[notable]
    until_ns = np.concatenate([np.zeros(1, np.int64), np.cumsum(delay_ns[notable])])
    first = np.searchsorted(times_ns[notable], gaps.begin_ns)
    last = np.searchsorted(np.sort(begin_ns), gaps.end_ns)
    reach_ns: Ints = np.maximum(until_ns[last] - until_ns[first], 0)
    return reach_ns
