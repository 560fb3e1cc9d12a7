"""When each possible cause of a stall was at work, as far as the recordings show."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.gaps import Gaps
from profile_generation.analysis.explain.spans import Spans, union
from profile_generation.analysis.health import SLOWDOWNS
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.store.recording import Floats, Ints, Mask, Recording
from profile_generation.store.samples import Samples

#: Engines keep a few blocks back, so a cache that forces evictions never reads quite 100%.
_NEARLY_FULL = 0.95
#: Waits that cover more of the calm time than this are mostly spent in a queue.
_QUEUED_SHARE = 0.25


@dataclass(frozen=True)
class Suspect:
    cause: str
    spans: Spans
    #: Its spans are pauses that were timed, and not a state that held.
    timed: bool
    #: For each slow gap, the most that it can account for.
    reach_ns: Ints


def suspects(gaps: Gaps, samples: Samples | None) -> list[Suspect]:
    """Those of which something was recorded, be it only that they never happened."""
    recording = gaps.recording
    found = [_prefill(gaps), _pauses(gaps, "host", *recording.series.get("gc_pause_ms", _NO_READINGS))]
    if "client_lag_ms" in recording.series:
        found.append(_pauses(gaps, "client_lag", *recording.series["client_lag_ms"]))
    if usage := kv_usage(recording):
        found.append(_state(gaps, "kv_cache", usage[0], usage[1] >= _NEARLY_FULL))
    if samples is not None and not np.isnan(samples.throttle_reasons).all():
        reasons = np.nan_to_num(samples.throttle_reasons).astype(np.uint64).astype(np.int64)
        throttled = np.count_nonzero(reasons & sum(SLOWDOWNS), axis=1) > 0
        found.append(_state(gaps, "gpu_throttling", samples.sensor_ns, throttled))
    if samples is not None and np.count_nonzero(~np.isnan(samples.cpu_throttled_ms)) > 1:
        found.append(_cpu_quota(gaps, samples))
    return found


_NO_READINGS = (np.empty(0, np.int64), np.empty(0))


def kv_usage(recording: Recording) -> tuple[Ints, Floats] | None:
    """Times, and the share of the KV cache that was in use."""
    series = recording.series
    if "kv_used_fraction" in series:
        return series["kv_used_fraction"]
    if "kv_used_bytes" in series and "kv_pool_bytes" in series:
        (times_ns, used), pool = series["kv_used_bytes"], series["kv_pool_bytes"][1].max(initial=0)
        return (times_ns, used / pool) if pool > 0 else None
    return None


def _pauses(gaps: Gaps, cause: str, begin_ns: Ints, duration_ms: Floats) -> Suspect:
    spans = union(begin_ns, begin_ns + (duration_ms * NS_PER_MS).astype(np.int64))
    return Suspect(cause, spans, True, spans.overlap_ns(gaps.begin_ns, gaps.end_ns))


def _state(gaps: Gaps, cause: str, times_ns: Ints, holds: Mask) -> Suspect:
    """A state seen in one sample may have held from the sample before until the one after."""
    seen = np.flatnonzero(holds)
    spans = union(times_ns[np.maximum(seen - 1, 0)], times_ns[np.minimum(seen + 1, len(times_ns) - 1)])
    return Suspect(cause, spans, False, gaps.lost_ns)


def _cpu_quota(gaps: Gaps, samples: Samples) -> Suspect:
    known = ~np.isnan(samples.cpu_throttled_ms)
    times_ns = samples.host_ns[known]
    held_ns = np.maximum.accumulate(samples.cpu_throttled_ms[known] * NS_PER_MS).astype(np.int64)
    grew = np.flatnonzero(np.diff(held_ns))
    # The kernel counts a wait when it ends, so it may have begun before the previous sample.
    earliest_ns = times_ns[grew] - np.minimum(np.diff(held_ns), np.diff(times_ns))[grew]
    before = np.maximum(np.searchsorted(times_ns, gaps.begin_ns, side="right") - 1, 0)
    after = np.minimum(np.searchsorted(times_ns, gaps.end_ns), len(times_ns) - 1)
    return Suspect("host", union(earliest_ns, times_ns[grew + 1]), False, held_ns[after] - held_ns[before])


def _prefill(gaps: Gaps) -> Suspect:
    """A request is in prefill from when it leaves the queue until its first token."""
    recording = gaps.recording
    answered = recording.request_chunks > 0
    first_ns = recording.chunk_ns[recording.first_chunk[answered]]
    queue_ns = (np.nan_to_num(recording.fact("queue_ms")[answered]) * NS_PER_MS).astype(np.int64)
    # One step of slack: an engine may count the step in which it admits a request as time in the queue.
    begin_ns = recording.request_sent_ns[answered] + np.maximum(queue_ns - gaps.typical_ns, 0)
    end_ns = first_ns + gaps.typical_ns // 2
    spans = union(begin_ns, end_ns)
    if len(gaps.chunk) and spans.share_of(gaps.calm) > _QUEUED_SHARE:
        # Somebody is always waiting, which says nothing. A prefill is the end of its wait, and one that
        # stalls the others is about as long as their stalls.
        lost_ns = np.sort(gaps.lost_ns)
        long_ns = lost_ns[np.searchsorted(np.cumsum(lost_ns), 0.9 * lost_ns.sum())]
        spans = union(np.maximum(begin_ns, first_ns - long_ns - gaps.typical_ns // 2), end_ns)
    return Suspect("prefill", spans, False, spans.overlap_ns(gaps.begin_ns, gaps.end_ns))
