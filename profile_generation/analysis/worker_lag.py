"""Whether the worker kept up with an engine in its own process. `client.py` judges the HTTP client."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.advice import keeping_up
from profile_generation.analysis.evidence import (
    DISTORTING_SHARE,
    TELLING_SHARE,
    distorted_share,
    distorts,
    share_exceeds,
)
from profile_generation.analysis.explain.first_token import split_each
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.analysis.lateness import before_send, held_ms
from profile_generation.analysis.point_data import OkRequests, PointData, polled
from profile_generation.backends.table import backend_of
from profile_generation.store.recording import Floats, Recording
from profile_generation.store.schema.explain import Explanation, LoopLag
from profile_generation.store.schema.run import Notice, Point

#: A healthy thread may wait this long for a core and the interpreter lock, so a single shorter delay is no sign.
_LEAST_HELD_MS = 10.0
#: A loop that is blocked for more of the time than this sets the pace itself.
_SATURATED_SHARE = 0.5


def annotate(point: Point, point_data: PointData) -> None:
    recordings = [recording for recording in point_data.recordings if recording.ok.any()]
    if not recordings or backend_of(point.backend).over_http:
        return
    signs = list(_late_sends(point, recordings))
    lag_ms = polled(recordings, "loop_lag_ms")
    if len(lag_ms):
        watched_ms = sum(r.request_end_ns.max() - r.start_ns for r in recordings) / NS_PER_MS
        lag = LoopLag(max_ms=float(lag_ms.max()), share=min(float(lag_ms.sum() / max(watched_ms, 1)), 1))
        point.explanation = point.explanation or Explanation()
        point.explanation.loop_lag = lag
        signs += _late_stamps(point, recordings, lag)
    else:
        point.sources["explanation.loop_lag"] = "absent: no event loop was watched"
    if signs:
        blocked = f" Its event loop was blocked for up to {lag_ms.max():,.0f} ms." if lag_ms.any() else ""
        remedy = keeping_up(point)
        message = f"The worker did not keep up: {'; '.join(signs)}.{blocked} {remedy[0].upper()}{remedy[1:]}."
        point.warnings.append(Notice("client_bound", message))


def _late_sends(point: Point, recordings: list[Recording]) -> Iterator[str]:
    ok = OkRequests(recordings)
    late_ms = ok.each(lambda r: before_send(r, point.concurrency).late_ms)
    first_ms = np.fmin(ok.each(latency.request_ttft_ms), ok.each(latency.request_e2e_ms))
    if not distorts(late_ms.mean(), first_ms.mean()):
        late_ms = np.where(late_ms > _LEAST_HELD_MS, late_ms, 0)
    if share := distorted_share(late_ms, first_ms):
        yield (
            f"{share:.1%} of the requests went out late (by up to {late_ms.max():,.1f} ms), "
            "which their latency includes"
        )


def _late_stamps(point: Point, recordings: list[Recording], lag: LoopLag) -> Iterator[str]:
    gaps, streams = point.metrics.chunk_gap_ms, point.metrics.peak_concurrency or 1
    if lag.share > _SATURATED_SHARE:
        if streams > 1:  # An engine that computes on the loop for one request holds up nothing else.
            yield f"requests took turns on a loop that was busy {lag.share:.0%} of the time"
        return
    typical_ms = gaps.p50 or 0
    # An engine handles each step's output on the loop, as in its server, and that takes less than the step.
    least_ms = max(typical_ms, _LEAST_HELD_MS)
    if lag.max_ms <= least_ms:
        return
    splits = [split_each(point, r) for r in recordings if latency.timed_by_token(r).any()]
    if splits := [each for each in splits if "loop_lag" in each.ms_by_part]:
        first_ms = np.concatenate([each.ms_by_part["loop_lag"] for each in splits])
        ttft_ms = np.concatenate([each.ttft_ms for each in splits])
        if share := distorted_share(np.where(first_ms > least_ms, first_ms, 0), ttft_ms):
            yield f"{share:.1%} of the first tokens may have been stamped late"
    later_ms = np.concatenate([_added_to_gaps_ms(r, typical_ms) for r in recordings])
    later_ms = later_ms[later_ms > least_ms]
    moves_mean = later_ms.sum() > DISTORTING_SHARE * gaps.count * (gaps.mean or 0)
    if moves_mean or share_exceeds(len(later_ms), gaps.count, TELLING_SHARE, together=streams):
        yield f"{len(later_ms) / gaps.count:.1%} of the gaps between chunks hold a wait for the loop"


def _added_to_gaps_ms(r: Recording, typical_ms: float) -> Floats:
    """For each slow gap, the part of its excess for which the loop was blocked."""
    slow = np.flatnonzero(latency.chunks_with_gap(r))[latency.chunk_gap_ms(r) > 2 * typical_ms]
    since_ns, stamp_ns = r.chunk_ns[slow - 1], r.chunk_ns[slow]
    blocked_ms = held_ms(r, since_ns, stamp_ns)
    return np.minimum(0 if blocked_ms is None else blocked_ms, (stamp_ns - since_ns) / NS_PER_MS - typical_ms)
