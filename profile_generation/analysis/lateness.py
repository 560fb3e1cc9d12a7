"""The profiler's own part in a request's times: what kept it from being sent, and its tokens from being stamped."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.spans import union
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.worker.loop_lag import PERIOD_NS


@dataclass(frozen=True)
class BeforeSend:
    """Each request's time from its start to its send, in three parts. Only a schedule starts one earlier."""

    session_wait_ms: Floats
    connect_ms: Floats
    late_ms: Floats


def before_send(r: Recording, sessions: int | None) -> BeforeSend:
    """`sessions` is the cap on concurrency, if there is one."""
    whole_ms = (r.request_sent_ns - r.request_start_ns) / NS_PER_MS
    if "send_delay_ms" in r.facts:
        delay_ms = np.fmin(r.fact("send_delay_ms"), whole_ms)
    else:
        delay_ms = whole_ms - np.clip(_session_wait_ns(r, sessions) / NS_PER_MS, 0, whole_ms)
    connect_ms = np.minimum(np.nan_to_num(r.fact("connect_ms")), delay_ms)
    return BeforeSend(whole_ms - delay_ms, connect_ms, delay_ms - connect_ms)


def _session_wait_ns(r: Recording, sessions: int | None) -> Ints:
    """For a conversation that arrived while all sessions were taken, the time until its own came free."""
    wait_ns = np.zeros(len(r.ok), np.int64)
    if not sessions:
        return wait_ns
    order = np.lexsort((r.request_sent_ns, r.request_session))
    before, after = order[:-1], order[1:]
    follows = r.request_session[before] == r.request_session[after]
    wait_ns[after[follows]] = r.request_end_ns[before[follows]] - r.request_start_ns[after[follows]]

    _, conversation = np.unique(r.request_conversation, return_inverse=True)
    ends_ns = np.zeros(conversation.max(initial=0) + 1, np.int64)
    np.maximum.at(ends_ns, conversation, r.request_end_ns)
    opens = r.request_turn == 0
    under_way = np.cumsum(opens) - 1 - np.searchsorted(np.sort(ends_ns), r.request_start_ns)
    return np.where(opens & (under_way >= sessions), wait_ns, 0)


def blocked_ms(r: Recording, since_ns: Ints, until_ns: Ints, least_ns: float) -> Floats:
    """How much of each stretch the event loop spent in blocks longer than `least_ns`."""
    begin_ns, lag_ms = r.readings("loop_lag_ms")
    lag_ns = (lag_ms * NS_PER_MS).astype(np.int64)
    blocks = union(begin_ns, begin_ns + lag_ns * (lag_ns > least_ns))
    return blocks.overlap_ns(since_ns, until_ns) / NS_PER_MS


def held_ms(r: Recording, since_ns: Ints, stamp_ns: Ints) -> Floats | None:
    """The most by which a blocked event loop delayed each stamp, counted from `since_ns` at the earliest.

    That is the length of the block that ended just before it. None if no loop was watched.
    """
    begin_ns, lag_ms = r.readings("loop_lag_ms")
    if not len(begin_ns):
        return None
    block = np.maximum(np.searchsorted(begin_ns, stamp_ns) - 1, 0)
    end_ns = begin_ns[block] + (lag_ms[block] * NS_PER_MS).astype(np.int64)
    held_ns = np.minimum(end_ns, stamp_ns) - np.maximum(begin_ns[block], since_ns)
    return np.where(stamp_ns - end_ns <= PERIOD_NS, np.maximum(held_ns, 0) / NS_PER_MS, 0.0)
