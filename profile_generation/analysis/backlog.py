"""Whether an open loop offers more than the engine serves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.evidence import block_medians, slope
from profile_generation.store.recording import Recording

#: The overload from which a queue is said to grow. At 3%, each second of arrivals adds 0.03 s of waiting.
OVERLOAD = 0.03
_FEWEST_REQUESTS, _MOST_BLOCKS = 8, 16
#: The queue counts as empty while the wait is within this factor of the run's lowest.
_EMPTY = 2
#: The least share of the arrivals, at the end, through which a growing queue never empties.
_STANDING_SHARE = 1 / 3


@dataclass(frozen=True)
class Backlog:
    """One repeat's queue, since it was last empty."""

    #: How far the offered rate is above the rate at which the queue was served. 0 if it kept emptying.
    overload: float = 0.0
    #: The overload passes the threshold, and is no accident of the noise.
    growing: bool = False


def backlog(recording: Recording) -> Backlog | None:
    """None with too few requests to tell. The wait is the first-token time, or without streaming the whole.

    A burst of arrivals makes any queue grow for a while. But a standing queue shows the engine's own rate, and
    only if that is below the whole run's offered rate will the queue grow without end.
    """
    timed = latency.timed_by_token(recording).any()
    arrivals = recording.request_turn == 0
    wait_ms = (latency.request_ttft_ms if timed else latency.request_e2e_ms)(recording)[arrivals]
    start_ms = (recording.request_start_ns[arrivals] - recording.start_ns) / latency.NS_PER_MS
    known = np.flatnonzero(~np.isnan(wait_ms))
    if len(known) < _FEWEST_REQUESTS or not np.ptp(start_ms):
        return None
    # When each request would have come at an even rate.
    due_ms = np.linspace(start_ms[0], start_ms[-1], len(start_ms))
    waits, due, served = (
        block_medians(each[known], _MOST_BLOCKS) for each in (wait_ms, due_ms, start_ms + wait_ms)
    )
    last_empty = np.flatnonzero(waits <= _EMPTY * waits.min())[-1]
    if len(waits) - last_empty < _STANDING_SHARE * len(waits):
        return Backlog()
    overload = slope(due[last_empty:], (served - due)[last_empty:])
    # The queue itself must have kept some of that pace, or a slow spell during a lull would pass for overload.
    if waits[-1] - waits.min() < OVERLOAD / 2 * (due[-1] - due[last_empty]):
        return Backlog()
    return Backlog(max(overload.size, 0), overload.exceeds(OVERLOAD))
