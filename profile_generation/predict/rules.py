"""Reads scheduling rules and the most that was ever admitted straight from a run's steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profile_generation.predict.cache import cache_need
from profile_generation.predict.events import Events, in_progress, prefill_events
from profile_generation.predict.model import CacheRule, Engine
from profile_generation.predict.scheduler import company_needed
from profile_generation.predict.steps import rebuild
from profile_generation.store.recording import Floats, Ints, Mask

_MOST_PATIENCE_STEPS = 64
#: The fullest moments by a quick measure, among which the fullest by a cache rule is looked for.
_FULLEST = 100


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


def _chances(events: Events, mixed: bool, seen_ms: Floats) -> tuple[Ints, Ints, Ints, Ints]:
    """The events that follow a decoding step while requests wait that were sent by that step's `seen_ms`.

    With them come the requests waiting, the batch, and the decoding steps since the last prefill.
    """
    count = len(events.time_ms)
    prefills = np.bincount(prefill_events(events, mixed), minlength=count)[:count]
    queued = np.searchsorted(np.sort(events.sent_ms), seen_ms) - np.cumsum(prefills)
    decoded: Mask = events.sequences > 0
    decodes = np.cumsum(decoded)
    waited: Ints = decodes - np.maximum.accumulate(np.where(prefills > 0, decodes - decoded, 0))
    batch = in_progress(events)[1:]
    at = np.flatnonzero(decoded[:-1] & (batch > 0) & (queued[:-1] > 0))
    return at + 1, queued[at], batch[at], waited[at]


def company_steps(all_events: Sequence[Events], delay_ms: float) -> int:
    """The patience that best tells after which decoding steps a prefill came, where prefills are separate."""
    patience = np.arange(1, _MOST_PATIENCE_STEPS + 1)[:, None]
    wrong = np.zeros(len(patience))
    for events in all_events:
        at, queued, batch, waited = _chances(events, False, events.time_ms - delay_ms)
        came, due = (
            np.isin(at, prefill_events(events, False)),
            queued >= company_needed(batch, waited, patience),
        )
        # A limit may hold back a prefill that is due, but nothing explains one that came too early.
        wrong += ((came & ~due) + 0.2 * (due & ~came)).sum(axis=1) / (len(at) + 20)
    return int(wrong.argmin()) + 1


def kept_waiting(all_events: Sequence[Events], engine: Engine) -> bool:
    """Whether requests that the rules would let in were left in the queue, which shows that a limit was reached."""
    rules = engine.scheduler
    for events in all_events:
        # Two steps of grace allow for planning ahead, and for a late request.
        seen_ms = np.concatenate([[-np.inf] * 2, events.time_ms])[:-2] - engine.costs.request
        at, queued, batch, waited = _chances(events, rules.mixed, seen_ms)
        due = queued >= company_needed(batch, waited, max(rules.company_steps, 1))
        refused = due & ~np.isin(at, rebuild(events, rules.mixed, rules.token_budget).prefill_event)
        if refused.sum() >= max(5, 0.01 * len(events.time_ms)):
            return True
    return False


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
    """The most requests that one step served, or that stood in the batch during a prefill."""
    most = 1
    for events in all_events:
        count = len(events.time_ms)
        joining = np.bincount(events.first, minlength=count)[:count]
        most = max(most, int((in_progress(events) + joining)[~events.blurred].max(initial=1)))
    return most


def most_admitted(all_events: Sequence[Events], mixed: bool, rule: CacheRule, block_tokens: int) -> int:
    """The greatest need of the cache that the engine accepted, if this is its rule."""
    most = 1
    for events in all_events:
        if rule == "growing":
            held = events.context + events.sequences * (block_tokens - 1) / 2
            most = max(most, int(held[~events.blurred].max(initial=1)))
            continue
        known = np.flatnonzero(prefill_events(events, mixed) < len(events.time_ms))
        ends, lasts, lengths = (
            prefill_events(events, mixed)[known],
            events.last[known],
            events.lengths.take(known),
        )
        decodes = np.cumsum(events.sequences > 0)
        joined_at: Ints = decodes[ends] - np.where(mixed, 0, events.sequences[ends] > 0)
        moments = np.unique(ends)
        measure = events.context if rule in ("reserved", "peak") else events.sequences * events.longest**2
        fullness = np.maximum(measure[moments], measure[np.minimum(moments + 1, len(measure) - 1)])
        for moment in moments[np.argsort(-fullness)[:_FULLEST]]:
            members = np.flatnonzero((ends <= moment) & (lasts >= moment))
            made = joined_at[members].max() - joined_at[members] + (ends[members] < moment)
            made = np.minimum(made, lengths.output_tokens[members])
            left, held_now = lengths.output_tokens[members] - made, lengths.prompt_tokens[members] + made
            most = max(most, cache_need(rule, zip(left.tolist(), held_now.tolist()), block_tokens))
    return most
