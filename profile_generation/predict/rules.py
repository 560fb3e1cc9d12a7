"""Reads scheduling rules straight from a run's steps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from profile_generation.predict.events import Events, in_progress, prefill_events
from profile_generation.predict.scheduler import company_needed
from profile_generation.store.recording import Floats, Ints, Mask

_MOST_PATIENCE_STEPS = 64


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


def chances(events: Events, mixed: bool, seen_ms: Floats) -> tuple[Ints, Ints, Ints, Ints]:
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
        at, queued, batch, waited = chances(events, False, events.time_ms - delay_ms)
        came, due = (
            np.isin(at, prefill_events(events, False)),
            queued >= company_needed(batch, waited, patience),
        )
        # A limit may hold back a prefill that is due, but nothing explains one that came too early.
        wrong += ((came & ~due) + 0.2 * (due & ~came)).sum(axis=1) / (len(at) + 20)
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
