"""What each prompt's prefill took, and when the engine was at it, inferred from the times of first tokens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.spans import Spans, union
from profile_generation.store.recording import Floats, Ints

#: Times that differ by this factor show that requests held each other up.
_CONTENDED = 1.25
#: A rate is read only from amounts of work that differ by this factor.
_LEAST_RANGE = 1.5
#: The fastest time is kept for each stretch of lengths of this ratio, which bounds the work on a long run.
_STRETCH = 1.02


@dataclass(frozen=True)
class Waits:
    """The requests that got a first token, in the order in which they got it."""

    #: The prompt, less what came from the cache.
    tokens: Floats
    #: Its prefill lies between these two.
    ready_ns: Ints
    first_ns: Ints
    #: The time of a step without prefill, or 0 if none was seen.
    step_ns: float


@dataclass(frozen=True)
class Prefills:
    #: What each prompt takes by itself, and what it adds to steps that run anyway.
    own_ns: Floats
    work_ns: Floats
    #: When the engine did that work.
    busy: Spans


def prefills(waits: Waits, in_engine: bool) -> Prefills | None:
    """`in_engine` says that the waits hold little but the engine's time. Otherwise any fixed delay, such as a
    gateway's, would pass for prefill, so only time that grows with the tokens counts. None if none does.
    """
    waited_ns = (waits.first_ns - waits.ready_ns).astype(np.float64)
    own_ns = np.interp(waits.tokens, *_fastest(waits.tokens, waited_ns))
    work_ns = np.maximum(own_ns - waits.step_ns, 0)
    waiting = union(waits.ready_ns, waits.first_ns)
    # Under contention some lengths are never served alone, and even their fastest time is mostly others'.
    if not in_engine or _contended(waits, waited_ns, own_ns):
        if (added_ns := _added_ns(waits, waiting)) is not None:
            work_ns = np.minimum(work_ns, added_ns)
            is_sure = in_engine & (_alone_ns(waits, waited_ns, waiting) <= _CONTENDED * own_ns)
            own_ns = np.where(is_sure, own_ns, np.minimum(own_ns, waits.step_ns + added_ns))
        elif not in_engine:
            return None
    return Prefills(own_ns, work_ns, _laid_out(waits, work_ns, waiting))


def _contended(waits: Waits, waited_ns: Floats, fastest_ns: Floats) -> bool:
    """Whether requests took much longer than the fastest of their length, or long prompts longer for each token."""
    token_ns = fastest_ns / waits.tokens
    return bool(
        waited_ns.sum() > _CONTENDED * fastest_ns.sum()
        or token_ns[waits.tokens.argmax()] > _CONTENDED * token_ns.min()
    )


def _alone_ns(waits: Waits, waited_ns: Floats, waiting: Spans) -> Floats:
    """The least that a prompt of each length took while no other waited. Infinite for a length that never did."""
    span = np.searchsorted(waiting.begin_ns, waits.first_ns)
    if not (alone := np.bincount(span)[span] == 1).any():
        return np.full(len(span), np.inf)
    return np.interp(waits.tokens, *_fastest(waits.tokens[alone], waited_ns[alone]), np.inf, np.inf)


def _fastest(tokens: Floats, times_ns: Floats) -> tuple[Floats, Floats]:
    """The corners of the highest rising, convex line that no time lies below. Disturbances only add time."""
    stretch = (np.log(np.maximum(tokens, 1)) / np.log(_STRETCH)).astype(np.int64)
    order = np.lexsort((times_ns, stretch))
    best = order[np.unique(stretch[order], return_index=True)[1]]
    corners: list[tuple[float, float]] = []
    for x, y in zip(tokens[best], np.minimum.accumulate(times_ns[best][::-1])[::-1], strict=True):
        while len(corners) > 1:
            (x0, y0), (x1, y1) = corners[-2:]
            if (y1 - y0) * (x - x0) < (y - y0) * (x1 - x0):
                break
            corners.pop()
        corners.append((x, y))
    return np.array([x for x, _ in corners]), np.array([y for _, y in corners])


def _added_ns(waits: Waits, waiting: Spans) -> Floats | None:
    """What each prompt adds, at the best rate at which the engine worked off prompts that waited together."""
    if not len(waiting):
        return None
    span = np.maximum(np.searchsorted(waiting.begin_ns, waits.first_ns) - 1, 0)
    until = np.concatenate([[0], np.cumsum(waits.tokens)])
    # The first tokens of one step arrive a little apart.
    same_step = np.searchsorted(waits.first_ns, waits.first_ns + waits.step_ns / 2, side="right")
    last = np.minimum(same_step, np.searchsorted(span, span, side="right"))
    done = until[last] - until[np.searchsorted(span, span)]
    tokens, times_ns = _fastest(done, (waits.first_ns - waiting.begin_ns[span]).astype(np.float64))
    if tokens[-1] < _LEAST_RANGE * tokens[0]:
        return None
    high = np.minimum(2 * np.maximum(waits.tokens, tokens[0]), tokens[-1])
    low = np.maximum(high / 2, tokens[0])
    rise_ns = np.interp(high, tokens, times_ns) - np.interp(low, tokens, times_ns)
    added_ns: Floats = waits.tokens * rise_ns / (high - low)
    return added_ns


def _laid_out(waits: Waits, work_ns: Floats, waiting: Spans) -> Spans:
    """One prefill after another, each as late as its first token allows, and only while some request waits."""
    done_ns = np.cumsum(work_ns.astype(np.int64))
    slack_ns = waiting.covered_until(waits.first_ns) - done_ns
    end_ns = np.minimum.accumulate(slack_ns[::-1])[::-1] + done_ns
    # These are readings of the clock that runs only while some request waits. No work precedes its own span.
    span = np.maximum(np.searchsorted(waiting.begin_ns, waits.first_ns) - 1, 0)
    opened_ns = waiting.begin_ns[span] if len(waiting) else waits.first_ns
    end_ns += opened_ns - waiting.covered_until(opened_ns)
    return union(np.maximum(end_ns - work_ns.astype(np.int64), opened_ns), end_ns)
