"""How a load unfolded in time: its rates, its queue, and the window between ramp and drain."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.latency import NS_PER_S
from profile_generation.protocol.recorder import FAILED
from profile_generation.store.recording import Ints, Mask, Recording
from profile_generation.store.schema.traffic import Steady

#: An open loop has settled only if it lasts this many ramps. Its ramp is the time to its first completion.
_RAMPS_A_RUN = 2


def rate_between(times_ns: list[Ints]) -> float | None:
    """Events a second from the first to the last of each repeat, so that latency does not dilute it."""
    span_ns = sum(int(np.ptp(times)) for times in times_ns if len(times))
    return sum(max(len(times) - 1, 0) for times in times_ns) / span_ns * NS_PER_S if span_ns else None


def offered_rate(recordings: list[Recording]) -> float | None:
    return rate_between([r.request_start_ns[r.request_turn == 0] for r in recordings])


def achieved_rate(recordings: list[Recording]) -> float | None:
    """Completions a second. None for a short run, where one batch ends at a rate that nothing sustains."""
    ends = [r.request_end_ns[(r.request_turn == 0) & (r.request_outcome != FAILED)] for r in recordings]
    return rate_between(ends) if all(map(_outlasts_ramp, ends, recordings)) else None


def arrivals_outlast_ramp(recording: Recording) -> bool:
    """Whether arrivals went on after the engine had filled. If not, an overload may not have shown yet."""
    return _outlasts_ramp(recording.request_start_ns[recording.request_turn == 0], recording)


def _outlasts_ramp(times_ns: Ints, r: Recording) -> bool:
    if not (r.ok.any() and len(times_ns)):
        return False
    return bool(np.ptp(times_ns) >= _RAMPS_A_RUN * (r.request_end_ns[r.ok].min() - r.request_start_ns.min()))


def steady_window_ns(recording: Recording, open_loop: bool) -> tuple[int, int] | None:
    """The time under full load. In an open loop it is from the first completion to the last arrival; in a
    closed one, from when every session has had a token until the first has nothing more to send."""
    r = recording
    if not r.ok.any():
        return None
    if open_loop:
        begin, end = r.request_end_ns[r.ok].min(), r.request_start_ns[r.request_turn == 0].max()
    else:
        served_ns = r.request_end_ns.copy()
        served_ns[r.ok] = r.chunk_ns[r.first_chunk[r.ok]]
        firsts = np.unique(r.request_session, return_index=True)[1]
        lasts = np.unique(r.request_session[::-1], return_index=True)[1]
        begin, end = served_ns[firsts].max(), r.request_end_ns[::-1][lasts].min()
    return (int(begin), int(end)) if end > begin else None


def whole_within(recording: Recording, window_ns: tuple[int, int]) -> Mask:
    """The requests that ran under full load from start to end. They stop at the first that outlasted the
    window, since of later ones only the quick would be left."""
    begun = recording.request_start_ns >= window_ns[0]
    outlasting = begun & (recording.request_end_ns > window_ns[1])
    cutoff_ns = int(recording.request_start_ns[outlasting].min(initial=window_ns[1]))
    return begun & ~outlasting & (recording.request_start_ns <= cutoff_ns)


def steady(recordings: list[Recording], open_loop: bool) -> Steady | None:
    ramp_ns = window_ns = drain_ns = tokens = requests = 0
    ttft_ms, itl_ms = [], []
    for r in recordings:
        if not (window := steady_window_ns(r, open_loop)):
            continue
        begin, end = window
        ramp_ns += begin - int(r.request_start_ns.min())
        window_ns += end - begin
        drain_ns += int(r.request_end_ns.max()) - end
        inside = (r.chunk_ns > begin) & (r.chunk_ns <= end) & np.repeat(r.ok, r.request_chunks)
        tokens += int(r.chunk_tokens[inside].sum())
        requests += int((r.ok & (r.request_end_ns > begin) & (r.request_end_ns <= end)).sum())
        started = (r.request_start_ns >= begin) & (r.request_start_ns <= end)
        ttft_ms.append(latency.request_ttft_ms(r)[started])
        gaps = latency.chunks_with_gap(r)
        itl_ms.append(latency.itl_ms(r)[np.repeat(inside[gaps], r.chunk_tokens[gaps])])
    if not window_ns:
        return None
    return Steady(
        ramp_s=ramp_ns / NS_PER_S,
        window_s=window_ns / NS_PER_S,
        drain_s=drain_ns / NS_PER_S,
        output_tok_per_s=tokens / window_ns * NS_PER_S,
        requests_per_s=requests / window_ns * NS_PER_S,
        ttft_ms=latency.distribution(np.concatenate(ttft_ms)),
        itl_ms=latency.distribution(np.concatenate(itl_ms)),
    )
