"""Reads scheduling rules and the most that was ever admitted straight from a run's steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profile_generation.predict.cache import cache_need
from profile_generation.predict.events import Events, in_progress, prefill_events
from profile_generation.predict.model import CacheRule
from profile_generation.store.recording import Ints

_MOST_PATIENCE_STEPS = 64
#: The fullest moments by a quick measure, among which the fullest by a cache rule is looked for.
_FULLEST = 150


def mixes_prefill(all_events: Sequence[Events]) -> bool | None:
    """Whether running requests get tokens along with a new one's first. None if none began beside another."""
    together = apart = 0
    for events in all_events:
        assert events.lengths.first_held is not None
        firsts = np.unique(events.first[~events.lengths.first_held])
        firsts = firsts[firsts < len(events.time_ms)]
        firsts = firsts[(in_progress(events)[firsts] > 0) & ~events.blurred[firsts]]
        together += int((events.sequences[firsts] > 0).sum())
        apart += int((events.sequences[firsts] == 0).sum())
    return together > apart if together + apart else None


def company_steps(all_events: Sequence[Events], delay_ms: float) -> int:
    """The patience that best tells after which decoding steps a prefill came, where prefills are separate."""
    patience = np.arange(1, _MOST_PATIENCE_STEPS + 1)[:, None]
    wrong = np.zeros(len(patience))
    for events in all_events:
        count, ends = len(events.time_ms), prefill_events(events, mixed=False)
        prefills = np.bincount(ends, minlength=count)[:count]
        queued = np.searchsorted(np.sort(events.sent_ms + delay_ms), events.time_ms) - np.cumsum(prefills)
        decodes = np.cumsum(events.sequences > 0)
        waited: Ints = decodes - np.maximum.accumulate(
            np.where(prefills > 0, decodes - (events.sequences > 0), 0)
        )
        batch = in_progress(events)[1:]
        chances = np.flatnonzero((events.sequences[:-1] > 0) & (batch > 0) & (queued[:-1] > 0))
        if len(chances):
            needed = batch[chances] * (patience - waited[chances]) // patience
            mistakes = (queued[chances] >= needed) != (prefills[chances + 1] > 0)
            wrong += mistakes.sum(axis=1) / (len(chances) + 20)
    return int(wrong.argmin()) + 1


def overtake_ms(all_events: Sequence[Events]) -> float:
    """By how much a later request has come and still been served first. Less than a step is chance."""
    leads = []
    for events in all_events:
        order = np.lexsort((events.sent_ms, prefill_events(events, mixed=False)))
        sent_ms = events.sent_ms[order]
        lead_ms = np.maximum.accumulate(sent_ms) - sent_ms
        leads += lead_ms[lead_ms > np.median(np.diff(events.time_ms, prepend=0))].tolist()
    return float(np.percentile(leads, 95)) if len(leads) >= 10 else 0.0


def most_sequences(all_events: Sequence[Events]) -> int:
    return max(int(events.sequences[~events.blurred].max(initial=1)) for events in all_events)


def most_admitted(all_events: Sequence[Events], mixed: bool, rule: CacheRule, block_tokens: int) -> int:
    """The greatest need of the cache that the engine accepted, if this is its rule."""
    if rule == "growing":
        held = [
            (e.context + e.sequences * (block_tokens - 1) / 2)[~e.blurred].max(initial=1) for e in all_events
        ]
        return int(max(held))
    most = 1
    for events in all_events:
        ends, lengths = prefill_events(events, mixed), events.lengths
        decodes = np.cumsum(events.sequences > 0)
        known = ends < len(decodes)
        joined_at = decodes[np.where(known, ends, 0)] - (
            (not mixed) & (events.sequences[np.where(known, ends, 0)] > 0)
        )
        moments = np.unique(ends[known])
        after = np.minimum(moments + 1, len(decodes) - 1)
        measure = events.context if rule in ("reserved", "peak") else events.sequences * events.longest**2
        for moment in moments[np.argsort(-np.maximum(measure[moments], measure[after]))[:_FULLEST]]:
            members = np.flatnonzero((ends == moment) | ((ends < moment) & (events.last >= moment)))
            made = joined_at[ends == moment][0] - joined_at[members] + (ends[members] < moment)
            made = np.minimum(made, lengths.output_tokens[members])
            left, held_now = lengths.output_tokens[members] - made, lengths.prompt_tokens[members] + made
            most = max(most, cache_need(rule, zip(left.tolist(), held_now.tolist()), block_tokens))
    return most
