"""Finds the stalls in which the engine read a prompt: another request's first token lands in them.

A request may wait in a queue for any time, so its first token is the only sure sign of when it was read.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.gaps import SLOW_FACTOR, Gaps
from profile_generation.analysis.explain.spans import union
from profile_generation.analysis.latency import NS_PER_MS, chunks_with_gap
from profile_generation.store.recording import Floats, Ints, Mask

#: The ordinary gaps that are drawn as the control.
_CONTROLS = 4096
#: Stalls beat the control if they outrank it by this many standard errors, or outrank this much of it.
_LEAST_ERRORS, _LEAST_RANK = 4, 0.9
#: A prefill is compared with this many of the nearest size, and is too long past this many times their upper quartile.
_PEERS, _TOO_LONG = 15, 2
#: Unrelated stalls may strike prefills up to this many times as hard as they strike the time between them.
_COINCIDENCES = 3


@dataclass(frozen=True)
class Prefills:
    """The steps in which the engine finished reading prompts, in order. The arrays have one value for each."""

    #: The earliest that the reading can have begun.
    begin_ns: Ints
    #: When its first tokens came.
    end_ns: Ints
    tokens: Floats

    def ended(self, time_ns: Ints) -> Ints:
        """How many had ended by each time."""
        return np.searchsorted(self.end_ns, time_ns, side="right").astype(np.int64)

    def tokens_between(self, begin_ns: Ints, end_ns: Ints) -> Floats:
        return _sums(self.tokens, self.ended(begin_ns), self.ended(end_ns))


def prefills(gaps: Gaps, evicted: Mask) -> Prefills:
    """A first token ends one. So does the token with which an evicted request resumes, as it is read again."""
    recording, resumed = gaps.recording, gaps.request[evicted]
    answered = recording.request_chunks > 0
    # One step of slack: an engine may count the step in which it admits a request as time in the queue.
    queue_ns = np.maximum(np.nan_to_num(recording.fact("queue_ms")) * NS_PER_MS - gaps.typical_ns, 0)
    admitted_ns = recording.request_sent_ns + queue_ns.astype(np.int64)
    fresh = recording.request_prompt_tokens - np.nan_to_num(recording.fact("cached_tokens"))
    again = recording.request_prompt_tokens[resumed] + gaps.chunk[evicted] - recording.first_chunk[resumed]
    end_ns = np.concatenate([recording.chunk_ns[recording.first_chunk[answered]], gaps.end_ns[evicted]])
    order = np.argsort(end_ns)
    end_ns = end_ns[order]
    begin_ns = np.concatenate([admitted_ns[answered], gaps.begin_ns[evicted]])[order]
    tokens = np.maximum(np.concatenate([fresh[answered], again]), 1)[order]
    # A first token without text comes a step late, so those up to a step apart are taken for one prefill.
    near_ns = max(3 * gaps.typical_ns // 2, 1)
    apart = np.diff(end_ns, prepend=end_ns[0] - near_ns) >= near_ns
    step = (end_ns - end_ns[apart][np.cumsum(apart) - 1]) // near_ns
    firsts = np.flatnonzero(apart | (np.diff(step, prepend=0) != 0))
    return Prefills(np.minimum.reduceat(begin_ns, firsts), end_ns[firsts], np.add.reduceat(tokens, firsts))


def prefill_ns(gaps: Gaps, read: Prefills, left_ns: Floats) -> tuple[Floats, Mask]:
    """What prefill takes of `left_ns`, and the gaps for which a first token has decided that."""
    # The tokens of one step reach their streams a little apart.
    slack_ns = gaps.typical_ns // 2
    first, last = read.ended(gaps.begin_ns + slack_ns), read.ended(gaps.end_ns + slack_ns)
    lands = last > first
    # A prompt that is read in pieces slows several steps in a row, and its last piece may be too small to show.
    until_ns = np.where(lands, gaps.end_ns, gaps.stretch_end_ns)
    follows = read.ended(until_ns + SLOW_FACTOR * gaps.typical_ns) > first
    # A stall delays whatever is sent during it. Only a request that was there first can be its cause.
    waiting = read.begin_ns.take(first, mode="clip") <= gaps.begin_ns + gaps.typical_ns
    theirs = (lands | (follows & waiting)) & (left_ns > 0)
    taken_ns = np.zeros(len(left_ns))
    if not theirs.any() or not _beats_control(gaps, read, left_ns):
        return taken_ns, np.zeros(len(left_ns), bool)
    last = np.maximum(last, first + 1)
    # After the last first token, no more than an ordinary step is due.
    after_ns = gaps.end_ns - read.end_ns.take(last - 1, mode="clip") - gaps.typical_ns
    during_ns = np.maximum(left_ns - after_ns * (after_ns > gaps.typical_ns), 0)
    taken_ns[theirs] = _fitting_ns(
        gaps, read, first[theirs], last[theirs], waiting[theirs], during_ns[theirs]
    )
    # The rest is put down to coincidence only as far as such stalls also strike between prefills. A short time
    # between them may have been spared by luck, so one more is allowed for.
    doubted_ns = (left_ns - taken_ns) * (theirs & waiting)
    struck_ns = left_ns[~theirs].sum() + np.bincount(first, doubted_ns).max()
    possible_ns = (
        _COINCIDENCES * struck_ns * _odds(gaps, read, taken_ns.sum() + theirs.sum() * gaps.typical_ns)
    )
    if doubted_ns.sum() > possible_ns:
        taken_ns += doubted_ns * (1 - possible_ns / doubted_ns.sum())
    return taken_ns, theirs


def _odds(gaps: Gaps, read: Prefills, reading_ns: float) -> float:
    """The decode time in which an unrelated stall would pass for a prefill, over the rest of it."""
    begin_ns = np.maximum(read.begin_ns, read.end_ns - SLOW_FACTOR * gaps.typical_ns)
    near = union(begin_ns, read.end_ns).share_of(gaps.calm)
    calm_ns = gaps.decode_ns - (gaps.end_ns - gaps.begin_ns).sum()
    return float((reading_ns + near * calm_ns) / max((1 - near) * calm_ns, 1))


def _beats_control(gaps: Gaps, read: Prefills, left_ns: Floats) -> bool:
    """Whether more prompt tokens end at the end of a stall than at the end of an ordinary gap."""
    step_ns, recording = gaps.typical_ns, gaps.recording
    ordinary = chunks_with_gap(recording)
    ordinary[gaps.chunk] = False
    control_ns = recording.chunk_ns[np.random.default_rng(0).choice(np.flatnonzero(ordinary), _CONTROLS)]

    def tokens_at(time_ns: Ints) -> Floats:
        return read.tokens_between(time_ns - step_ns // 2, time_ns + step_ns // 2)

    control = np.sort(tokens_at(control_ns))

    def rank(tokens: Floats) -> Floats:
        below = np.searchsorted(control, tokens) + np.searchsorted(control, tokens, side="right")
        return below / (2 * _CONTROLS)

    spread, open_ = rank(control).std(), left_ns > 0
    controls = len(np.unique(control_ns // max(step_ns, 1)))
    for end_ns in (gaps.end_ns[open_], gaps.stretch_end_ns[open_]):
        # The sessions of one batch stall together, which is one observation.
        _, one, stall = np.unique(end_ns // max(step_ns, 1), return_index=True, return_inverse=True)
        # The first token comes with the others' tokens, a step before them, or a step after.
        for steps in (0, -1, 1):
            ranks = rank(tokens_at(end_ns[one] + steps * step_ns))
            for weights in (np.ones(len(one)), np.bincount(stall, left_ns[open_])):
                error = spread * np.sqrt((weights**2).sum() / weights.sum() ** 2 + 1 / controls)
                if np.average(ranks, weights=weights) > min(_LEAST_RANK, 0.5 + _LEAST_ERRORS * error + 1e-9):
                    return True
    return False


def _fitting_ns(
    gaps: Gaps, read: Prefills, first: Ints, last: Ints, waiting: Mask, lost_ns: Floats
) -> Floats:
    """Of gaps that hold the prefills from `first` to `last`, the loss that fits the size of those prompts."""
    # Within one gap, each prefill after the first took the time since the one before.
    since_ns = np.diff(read.end_ns, prepend=read.end_ns[0]).astype(np.float64)
    first_ns = np.maximum(lost_ns - _sums(since_ns, first + 1, last), 0)
    # What each prefill cost. It is nothing if others streamed on, and unknown if there were none.
    cost_ns = np.where(gaps.calm.holds(read.end_ns - gaps.typical_ns // 2), 0, np.nan)
    edges = len(cost_ns) + 1
    later = np.cumsum(np.bincount(first + 1, minlength=edges) - np.bincount(last, minlength=edges))[:-1] > 0
    cost_ns[later] = since_ns[later]
    which, counts = np.unique(first, return_counts=True)
    cost_ns[which] = first_ns[np.lexsort((first_ns, first))][np.cumsum(counts) - counts // 2 - 1]
    usual_ns, most_ns = _like_peers(read.tokens, cost_ns, gaps.typical_ns)
    fits = waiting & (first_ns <= most_ns[first])
    later_ns = _sums(np.where(since_ns <= most_ns, since_ns, usual_ns), first + 1, last)
    return np.minimum(np.where(fits, first_ns, np.minimum(first_ns, usual_ns[first])) + later_ns, lost_ns)


def _like_peers(tokens: Floats, cost_ns: Floats, typical_ns: int) -> tuple[Floats, Floats]:
    """For each prefill of known cost: what those of about its size cost as a rule, and the most that it may."""
    known = np.flatnonzero(~np.isnan(cost_ns))
    known = known[np.argsort(tokens[known], kind="stable")]
    count = min(_PEERS, len(known))
    start = np.clip(np.arange(len(known)) - count // 2, 0, len(known) - count)
    peers = known[start[:, None] + np.arange(count)]
    scale = np.maximum(tokens[known, None] / tokens[peers], 1)
    usual_ns, most_ns = np.zeros((2, len(tokens)))
    usual_ns[known] = np.median(cost_ns[peers] * scale, axis=1)
    # One that stalled nobody may still have cost nearly a typical gap.
    costs_ns = np.sort(np.maximum(cost_ns[peers], typical_ns) * scale, axis=1)
    # The upper quartile allows for uneven costs, unless it is itself too long beside the median.
    high_ns = np.minimum(costs_ns[:, 3 * (count - 1) // 4], _TOO_LONG * np.median(costs_ns, axis=1))
    most_ns[known] = _TOO_LONG * high_ns
    return usual_ns, most_ns


def _sums(values: Floats, first: Ints, last: Ints) -> Floats:
    """The sum of each `values[first:last]`."""
    before = np.concatenate([np.zeros(1), np.cumsum(values)])
    sums: Floats = before[last] - before[first]
    return sums
