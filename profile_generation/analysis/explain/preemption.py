"""Finds the gaps in which a request was evicted: it is silent while the others stream."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis.explain.candidate_causes import kv_usage
from profile_generation.analysis.explain.gaps import Gaps
from profile_generation.analysis.latency import generating_ns
from profile_generation.store.recording import Floats, Ints, Mask

#: An engine without a counter evicts if, of this many of its longest silences, this share bears the marks.
_EXAMINED, _MARKED_SHARE = 64, 0.6
#: A KV cache that never read this full evicted nobody.
_ROOMY = 0.5


def counted(gaps: Gaps) -> bool:
    """Whether the engine counts its evictions, for each request or in all."""
    recording = gaps.recording
    return bool(len(recording.readings("preemptions_total")[0])) or _told(gaps)


def evictions(gaps: Gaps, left_ns: Floats) -> Mask:
    """The slow gaps that are evictions. `left_ns` is what measured delays leave of each."""
    passed_over = _passed_over(gaps)
    if _told(gaps):
        times = np.nan_to_num(gaps.recording.fact("preemptions"))[gaps.request]
        return _foremost(gaps.request, times, left_ns, passed_over)
    if counted(gaps):
        times_ns, counts = gaps.recording.readings("preemptions_total")
        before = counts[np.maximum(np.searchsorted(times_ns, gaps.begin_ns) - 1, 0)]
        after = counts.take(np.searchsorted(times_ns, gaps.end_ns), mode="clip")
        # A server may publish an eviction late, so for a silence any later rise will do.
        possible = np.where(passed_over, counts[-1], after) > before
        everyone = np.zeros_like(gaps.request)
        return _foremost(everyone, possible * (counts[-1] - counts[0]), left_ns, passed_over)
    return passed_over & _look_evicted(gaps, np.flatnonzero(passed_over))


def _told(gaps: Gaps) -> bool:
    return not np.isnan(gaps.recording.fact("preemptions")).all()


def _passed_over(gaps: Gaps) -> Mask:
    """The gaps in which others took two ordinary steps or more, and whose tokens were not merely held back."""
    others_ns = gaps.calm.overlap_ns(gaps.begin_ns, gaps.end_ns)
    tokens = gaps.recording.chunk_tokens
    made_up_ns = (tokens[gaps.chunk] / tokens.mean() - 1) * gaps.typical_ns
    passed_over: Mask = others_ns - np.maximum(made_up_ns, 0) > np.maximum(2 * gaps.typical_ns, others_ns / 2)
    return passed_over


def _foremost(group: Ints, count: Floats, left_ns: Floats, preferred: Mask) -> Mask:
    """Of each group, `count` gaps: first the preferred, then those with the most left to explain."""
    order = np.flatnonzero(count)
    order = order[np.lexsort((-left_ns[order], ~preferred[order], group[order]))]
    chosen = np.zeros(len(group), bool)
    chosen[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order]) < count[order]
    return chosen


def _look_evicted(gaps: Gaps, silences: Ints) -> bool:
    """Whether the silent time bears the marks of an eviction.

    A stall of one replica among several leaves the others streaming too. But an evicted request resumes only
    once another has left room, and it was in step with those that go on, or was the newest of them.
    """
    usage = kv_usage(gaps.recording)
    if not len(silences) or (usage and usage[1].max() < _ROOMY):
        return False
    silences = silences[np.argsort(gaps.lost_ns[silences])[-_EXAMINED:]]
    first_ns, last_ns = generating_ns(gaps.recording, gaps.decoding)
    chunk_ns, step_ns, marked_ns = np.sort(gaps.recording.chunk_ns), gaps.typical_ns, 0
    for gap in silences:
        begin_ns, end_ns = gaps.begin_ns[gap], gaps.end_ns[gap]
        now_ns = gaps.calm.time_at(gaps.calm.covered_until(begin_ns) + 3 * step_ns // 2)
        silent = (gaps.begin_ns < now_ns) & (now_ns < gaps.end_ns)
        going_on = (first_ns < begin_ns) & (last_ns > now_ns) & ~np.isin(gaps.decoding, gaps.request[silent])
        with_it = np.diff(np.searchsorted(chunk_ns, [begin_ns - step_ns // 6, begin_ns + step_ns // 6 + 1]))[
            0
        ]
        with_it -= np.count_nonzero(silent & (abs(gaps.begin_ns - begin_ns) <= step_ns // 6))
        own_first_ns = first_ns[np.searchsorted(gaps.decoding, gaps.request[gap])]
        is_newest = going_on.any() and (first_ns[going_on] <= own_first_ns + step_ns).all()
        if (is_newest or 2 * with_it > going_on.sum()) and ((last_ns > now_ns) & (last_ns < end_ns)).any():
            marked_ns += gaps.lost_ns[gap]
    return bool(marked_ns > _MARKED_SHARE * gaps.lost_ns[silences].sum())
