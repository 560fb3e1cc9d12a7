"""Rebuilds the engine's steps: what work lay between one delivery of tokens and the next."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.predict.events import Events, in_progress, prefill_events
from profile_generation.predict.model import Costs
from profile_generation.store.recording import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Steps:
    """For each event, the time since the one before and the work done in it."""

    events: Events
    mixed: bool
    duration_ms: Floats
    #: The engine had nothing to do, so the time counts from a request's send.
    from_idle: Mask
    #: Several requests came at once to an empty engine.
    burst: Mask
    #: A prompt's chunk may lie on either side of its start, so only its sum with the event before is sure.
    joined: Mask
    #: For each step with prompts: the event that it led to, and the arguments of `Costs.prefill_ms`.
    prefill_event: Ints
    prefill_work: Floats
    #: The arguments of `Costs.join_ms` and of `Costs.leave_ms`, which are 0 where the batch did not change.
    join_work: Floats
    leave_work: Floats

    def priced_ms(self, costs: Costs) -> Floats:
        events, count = self.events, len(self.duration_ms)
        each_ms = costs.prefill_ms(*self.prefill_work.T) + np.zeros(len(self.prefill_event))
        steps = events.sequences > 0
        if self.mixed:
            steps = np.maximum(steps, np.bincount(self.prefill_event, minlength=count))
        total: Floats = np.zeros(count) + costs.step * steps + costs.request * self.from_idle
        total += costs.decode_ms(events.sequences, events.context, events.longest)
        total += costs.join_ms(*self.join_work) + costs.leave_ms(*self.leave_work)
        return total + np.bincount(self.prefill_event, each_ms, count)


def rebuild(events: Events, mixed: bool, token_budget: int | None) -> Steps:
    """Prompts are taken in the order of their first tokens, and each step but a prompt's last is full."""
    count, lengths = len(events.time_ms), events.lengths
    assert lengths.cached_tokens is not None
    ends = prefill_events(events, mixed)
    order = np.lexsort((events.sent_ms, ends))
    order = order[ends[order] < count]
    previous_ms = np.concatenate([[-np.inf], events.time_ms[:-1]])
    earliest_ms = np.full(count, np.inf)
    np.minimum.at(earliest_ms, ends[order], events.sent_ms[order])
    from_idle = (in_progress(events) == 0) & (earliest_ms >= previous_ms) & np.isfinite(earliest_ms)
    from_idle[0] = True
    duration_ms = events.time_ms - np.where(from_idle, earliest_ms, previous_ms)

    budget = token_budget or 1 << 62
    decoding: list[int] = events.sequences.tolist()
    room = [max(budget - each, 1) for each in decoding] if mixed else [budget] * count
    time_ms, took_ms = events.time_ms.tolist(), duration_ms.tolist()
    joined, steps_in = np.zeros(count, bool), [0] * count
    # Each row is an event, and then the prompts, tokens, attended tokens and longest chunk of one step.
    rows: list[list[float]] = []
    columns = (ends, lengths.prompt_tokens, lengths.prompt_tokens - lengths.cached_tokens, events.sent_ms)
    for end, prompt, unread, sent_ms in zip(*(column[order].tolist() for column in columns)):
        last = int(rows[-1][0]) if rows else -1
        # Go back over the steps that the prompt needed. Those that gave no token left no event.
        at, fits = end, room[end]
        while mixed and fits < unread and at - 1 > last and decoding[at - 1] and sent_ms < time_ms[at - 1]:
            at -= 1
            fits += room[at]
        spare = room[last] - rows[-1][2] if rows else 0
        began_ms = time_ms[last] - took_ms[last] / max(steps_in[last], 1)
        spills = at == last + 1 and unread > spare + fits - room[end] and sent_ms < began_ms
        shares_step = spare > 0 and (end == last or spills)
        if shares_step:
            at = last
            joined[last + 1 : end + 1] = True
        while unread:
            if not shares_step:
                rows.append([at, 0, 0, 0, 0])
                steps_in[at] += 1
            row, shares_step = rows[-1], False
            part = min(unread, room[at] - row[2])
            unread -= part
            row[1:] = (
                row[1] + 1,
                row[2] + part,
                row[3] + part * (prompt - unread - part / 2),
                max(row[4], part),
            )
            at = min(at + 1, end)
    table = np.array(rows, float).reshape(-1, 5)
    sends = np.searchsorted(np.sort(events.sent_ms), [earliest_ms, events.time_ms])
    burst = (in_progress(events) == 0) & (earliest_ms > np.roll(previous_ms, 1)) & (sends[1] - sends[0] > 1)
    burst[0] = sends[1, 0] > 1
    prefills = table[:, 0].astype(np.int64), table[:, 1:]
    return Steps(events, mixed, duration_ms, from_idle, burst, joined, *prefills, *_changes(events))


def _changes(events: Events) -> tuple[Floats, Floats]:
    """The batch at its first decoding step after others joined it, and at any step after some left."""
    count, batch = len(events.time_ms), in_progress(events)
    decoding = np.flatnonzero(events.sequences > 0)
    ending = np.bincount(events.last, minlength=count)[:count]
    stayed = (events.sequences - ending)[decoding[:-1]]
    grown = decoding[1:][(stayed > 0) & (events.sequences[decoding[1:]] > stayed)]
    join = np.zeros((2, count))
    join[:, grown] = events.sequences[grown], events.longest[grown]
    latest = np.maximum.accumulate(np.where(events.sequences > 0, np.arange(count), 0))
    left = np.concatenate([[False], ending[:-1] > 0])
    return join, np.array([batch, events.longest[latest]]) * left
