"""Splits the time lost in slow gaps between causes. The surest evidence takes its part first."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import host
from profile_generation.analysis.explain import preemption
from profile_generation.analysis.explain.candidate_causes import (
    cache_full,
    delayed_ns,
    gpu_throttled,
    host_delayed_ns,
    paused_ns,
)
from profile_generation.analysis.explain.gaps import Gaps
from profile_generation.analysis.explain.prefill import prefill_ns, prefills
from profile_generation.analysis.explain.spans import Spans, union
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.store.recording import Floats, Ints, Mask
from profile_generation.store.samples import Samples
from profile_generation.store.schema.explain import Stalls

#: The keys of `Stalls.lost_ms_by_cause`, and how a sentence names each.
CAUSES = {
    "prefill": "another request's prefill",
    "kv_cache": "a full KV cache or preemption",
    "gpu_throttling": "GPU throttling",
    "host": "the host (other programs, a CPU quota or garbage collection)",
    "client_lag": "the profiler's delay",
    "unexplained": "no recorded cause",
}
#: A state is credited only if at most this share of random placements overlaps it as much.
SIGNIFICANCE = 0.05
_PLACEMENTS = 199
_MOMENTS = 128
#: If waits for a first token cover more of the calm time than this, they are mostly spent in a queue.
_QUEUED_SHARE = 0.25
#: Waits for a CPU count only if they cover this much of a stall, since idle threads wait during any stall.
_LEAST_HELD = 0.8
#: A cause that was not wholly seen is shown from this share on. Less would read as if it were ruled out.
_LEAST_SHOWN = 0.02


@dataclass(frozen=True)
class Attribution:
    """The time lost in one repeat's slow gaps, split between causes."""

    gaps: Gaps
    #: What each cause takes of each slow gap.
    lost_ns: dict[str, Floats]
    #: The causes that may have cost more than they take, each with the reason.
    unseen: dict[str, str]

    def by_main_cause(self) -> dict[str, Mask]:
        """The slow gaps of which each cause takes the largest part."""
        main = np.argmax(list(self.lost_ns.values()), axis=0)
        return {cause: main == number for number, cause in enumerate(self.lost_ns)}


def attribute(gaps: Gaps, samples: Samples | None) -> Attribution:
    recording = gaps.recording
    lost_ns = {cause: np.zeros(len(gaps.chunk)) for cause in CAUSES}
    left_ns = lost_ns["unexplained"] = gaps.lost_ns.astype(np.float64)
    unseen = _unseen(gaps, samples)

    def take(cause: str, most_ns: Ints | Floats) -> None:
        taken_ns = np.minimum(left_ns, most_ns)
        lost_ns[cause] += taken_ns
        lost_ns["unexplained"] -= taken_ns

    take("host", paused_ns(gaps, *recording.readings("gc_pause_ms")))
    # A client that was kept from a CPU lags too, and that part is the host's.
    delays = host.held_up(samples)
    held_ns = host_delayed_ns(gaps, *delays) if delays else np.zeros_like(gaps.lost_ns)
    take("client_lag", np.maximum(delayed_ns(gaps, *recording.readings("client_lag_ms")) - held_ns, 0))
    evicted = preemption.evictions(gaps, left_ns)
    take("kv_cache", left_ns * evicted)
    read = prefills(gaps, evicted)
    reading_ns, decided = prefill_ns(gaps, read, left_ns)
    take("prefill", reading_ns)
    # These follow prefill: an engine may block the loop to read a prompt, and idle threads wait for a CPU too.
    take("host", held_ns * (held_ns >= _LEAST_HELD * left_ns))
    take("client_lag", paused_ns(gaps, *recording.readings("loop_lag_ms")))
    full = None if preemption.counted(gaps) else cache_full(recording)
    for cause, spans in (("gpu_throttling", gpu_throttled(samples)), ("kv_cache", full)):
        if spans is not None:
            take(cause, _beyond_chance_ns(gaps, spans, left_ns))
            if spans.share_of(gaps.calm) > 0.5 and 2 * left_ns.sum() > gaps.lost_ns.sum():
                unseen[cause] = "its sign was also there while tokens flowed, which proves nothing either way"
    # An engine may put ordinary steps between a prompt's pieces. Then the whole wait for the first token counts.
    waits = union(read.begin_ns, read.end_ns)
    if waits.share_of(gaps.calm) < _QUEUED_SHARE:
        take("prefill", _beyond_chance_ns(gaps, waits, left_ns * ~decided))
    return Attribution(gaps, lost_ns, unseen)


def _unseen(gaps: Gaps, samples: Samples | None) -> dict[str, str]:
    recording, unseen = gaps.recording, {}
    if not preemption.counted(gaps) and cache_full(recording) is None:
        unseen["kv_cache"] = "the engine reports neither preemptions nor the use of its KV cache"
    if gpu_throttled(samples) is None:
        unseen["gpu_throttling"] = "NVML did not say whether a GPU was throttled"
    if reason := host.why_unseen(samples):
        unseen["host"] = reason
    if not any(len(recording.readings(name)[0]) for name in ("client_lag_ms", "loop_lag_ms")):
        unseen["client_lag"] = "the run did not record the profiler's delay"
    return unseen


def _beyond_chance_ns(gaps: Gaps, spans: Spans, left_ns: Floats) -> Floats:
    """What a state takes of `left_ns`. One that holds as often while tokens flow explains nothing."""
    # A stall prolongs whatever begins during it. Only what was there first can be its cause.
    taken_ns: Floats = left_ns * spans.holds(gaps.begin_ns + gaps.typical_ns)
    chance = spans.share_of(gaps.calm)
    if not (taken_ns.any() and chance < 1 and _beats_chance(gaps, spans, left_ns)):
        return np.zeros_like(left_ns)
    # It also overlaps some stalls by luck. Estimate those from the ones that it missed.
    lucky = (left_ns - taken_ns).sum() * chance / (1 - chance) / taken_ns.sum()
    return taken_ns * max(0.0, float(1 - lucky))


def _beats_chance(gaps: Gaps, spans: Spans, left_ns: Floats) -> bool:
    """A permutation test: move the stalls to random places in the calm time, and count hits again."""
    calm, rng = gaps.calm, np.random.default_rng(0)
    if not calm.total_ns:
        return False
    # These moments stand for equal parts of the time still to be explained.
    until_ns = np.cumsum(left_ns)
    drawn = np.searchsorted(until_ns, rng.uniform(0, until_ns[-1], _MOMENTS))
    moments_ns = np.sort(gaps.begin_ns[drawn] + gaps.typical_ns)
    hits = np.count_nonzero(spans.holds(moments_ns))
    # Stalls that one span could cover together are one observation, as are the sessions of one batch.
    places_ns = calm.covered_until(moments_ns)
    longest_ns = calm.overlap_ns(spans.begin_ns, spans.end_ns).max()
    group = np.cumsum(np.diff(places_ns, prepend=places_ns[0]) > longest_ns)
    shifts_ns = rng.integers(calm.total_ns, size=(_PLACEMENTS, group[-1] + 1))
    moved_ns = calm.time_at((places_ns + shifts_ns[:, group]) % calm.total_ns)
    as_good = np.count_nonzero(np.count_nonzero(spans.holds(moved_ns), axis=1) >= hits)
    return bool((as_good + 1) / (_PLACEMENTS + 1) <= SIGNIFICANCE)


def total(repeats: Sequence[Attribution]) -> Stalls:
    lost_ms = sum(int(each.gaps.lost_ns.sum()) for each in repeats) / NS_PER_MS
    taken_ms = {
        cause: sum(float(each.lost_ns[cause].sum()) for each in repeats) / NS_PER_MS for cause in CAUSES
    }
    unseen = {
        cause: reason
        for each in repeats
        for cause, reason in each.unseen.items()
        if taken_ms[cause] <= _LEAST_SHOWN * lost_ms
    }
    taken_ms["unexplained"] += sum(taken_ms[cause] for cause in unseen)
    return Stalls(
        count=sum(len(each.gaps.chunk) for each in repeats),
        typical_gap_ms=statistics.median(each.gaps.typical_ns for each in repeats) / NS_PER_MS,
        lost_ms=lost_ms,
        share_of_decode=lost_ms * NS_PER_MS / max(sum(each.gaps.decode_ns for each in repeats), 1),
        lost_ms_by_cause={cause: None if cause in unseen else ms for cause, ms in taken_ms.items()},
        unobserved=unseen,
    )
