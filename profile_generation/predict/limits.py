"""Finds the limits that a run reached: the most that was admitted, if that explains why requests were refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

import numpy as np

from profile_generation.predict.cache import cache_need
from profile_generation.predict.events import Events, in_progress, prefill_events
from profile_generation.predict.model import CacheRule, Engine, Scheduler
from profile_generation.predict.rules import chances, overtake_ms
from profile_generation.predict.scheduler import company_needed
from profile_generation.predict.steps import rebuild
from profile_generation.store.recording import Ints

#: For each request, the tokens that are still to come and those that it holds.
Batch = list[tuple[int, int]]
#: How many of a recording's fullest moments, and of its refusals, are looked at.
_SAMPLE = 60
#: A limit must explain this many refusals, and this share of what the best one explains.
_FEWEST_EXPLAINED, _OF_THE_BEST = 3, 0.6


def limited(all_events: Sequence[Events], engine: Engine) -> list[Engine]:
    """The engine with each further limit that the run gives evidence of."""
    rules = engine.scheduler
    histories = [_History(each, rules) for each in all_events]
    refused = [batch for each in histories for batch in each.refused(engine.costs.request)]
    refused = [batch for batch in refused if not _exceeds(batch, rules)]
    if len(refused) < _FEWEST_EXPLAINED:
        return []
    candidates = (
        []
        if rules.max_sequences
        else [engine.with_rules(max_sequences=most_sequences(all_events, rules.mixed))]
    )
    if not rules.cache_size:
        admitted, window_ms = (
            [batch for each in histories for batch in each.fullest()],
            overtake_ms(all_events),
        )
        for rule in get_args(CacheRule):
            if rule == "growing":  # A preempted request looks as if it were still in the batch.
                size, lead_ms = max(each.most_held() for each in histories), 0.0
            else:
                size, lead_ms = (
                    max(cache_need(rule, each, rules.block_tokens) for each in admitted),
                    window_ms,
                )
            candidates.append(engine.with_rules(cache_rule=rule, cache_size=size, overtake_ms=lead_ms))
    explained = [sum(_exceeds(batch, each.scheduler) for batch in refused) for each in candidates]
    enough = max(_FEWEST_EXPLAINED, _OF_THE_BEST * max(explained, default=0))
    return [each for each, count in zip(candidates, explained) if count >= enough]


def most_sequences(all_events: Sequence[Events], mixed: bool) -> int:
    """The most requests that one step served, or that stood in the batch during a prefill."""
    most = 1
    for events in all_events:
        count = len(events.time_ms)
        joined = np.bincount(prefill_events(events, mixed), minlength=count)[:count]
        left = np.bincount(events.last + 1, minlength=count)[:count]
        most = max(most, int(np.cumsum(joined - left)[~events.blurred].max(initial=1)))
    return most


def _exceeds(batch: Batch, rules: Scheduler) -> bool:
    if rules.max_sequences and len(batch) > rules.max_sequences:
        return True
    return (
        rules.cache_size is not None
        and cache_need(rules.cache_rule, batch, rules.block_tokens) > rules.cache_size
    )


class _History:
    """Who was in the batch at each event of one recording."""

    def __init__(self, events: Events, rules: Scheduler) -> None:
        self._events, self._rules = events, rules
        self._prefilled = prefill_events(events, rules.mixed)
        decoded = (events.sequences > 0).astype(np.int64)
        self._decodes_before: Ints = np.cumsum(decoded) - decoded
        own = np.minimum(self._prefilled, len(decoded) - 1)
        self._joined_at: Ints = np.cumsum(decoded)[own] if rules.mixed else self._decodes_before[own]

    def _batch(self, event: int, joining: Ints) -> Batch:
        """The running requests just before the event, with those that would join them."""
        lengths = self._events.lengths
        running = np.flatnonzero((self._prefilled < event) & (self._events.last >= event))
        made = np.minimum(
            self._decodes_before[event] - self._joined_at[running] + 1, lengths.output_tokens[running]
        )
        members, made = np.concatenate([running, joining]), np.concatenate([made, np.zeros_like(joining)])
        left, held = lengths.output_tokens[members] - made, lengths.prompt_tokens[members] + made
        return list(zip(left.tolist(), held.tolist()))

    def fullest(self) -> list[Batch]:
        """The admitted batches that were the largest, in tokens or when padded."""
        events, count = self._events, len(self._events.time_ms)
        known = np.flatnonzero(self._prefilled < count)
        moments, at = np.unique(self._prefilled[known], return_inverse=True)
        whole = (events.lengths.prompt_tokens + events.lengths.output_tokens)[known]
        before = np.maximum(moments - 1, 0)
        longest = events.longest[before]
        np.maximum.at(longest, at, whole)
        sizes = (
            events.context[before] + np.bincount(at, whole),
            (in_progress(events)[moments] + np.bincount(at)) * longest**2,
        )
        chosen = np.unique([moments[np.argsort(-each)[:_SAMPLE]] for each in sizes])
        return [self._batch(each, np.flatnonzero(self._prefilled == each)) for each in chosen]

    def most_held(self) -> int:
        events = self._events
        held = events.context + events.sequences * (self._rules.block_tokens - 1) / 2
        return int(held[~events.blurred].max(initial=1))

    def refused(self, delay_ms: float) -> list[Batch]:
        """The batches that the other rules called for and that did not come, each with the head of the queue."""
        events, rules = self._events, self._rules
        seen_ms = np.concatenate([[-np.inf], events.time_ms[:-1]]) if rules.plans_ahead else events.time_ms
        at, queued, batch, waited = chances(events, rules.mixed, seen_ms - delay_ms)
        due = queued >= company_needed(batch, waited, max(rules.company_steps, 1))
        if rules.token_budget:  # A step with prompts may have been too full for more.
            at = at[due & ~np.isin(at, rebuild(events, rules.mixed, rules.token_budget).prefill_event)]
        else:
            at = at[due & (queued > np.bincount(self._prefilled, minlength=len(seen_ms))[at])]
        # Each request counts once, or one that was stuck on its way would pass for a limit.
        batches = {}
        for event in at[:: len(at) // _SAMPLE + 1]:
            head = np.argmin(np.where(self._prefilled > event, events.sent_ms, np.inf))
            # One that came during the last step may just have been slow to reach the queue.
            if event > 1 and events.sent_ms[head] + delay_ms < seen_ms[event - 2]:
                batches[head] = self._batch(event, np.append(np.flatnonzero(self._prefilled == event), head))
        return list(batches.values())
