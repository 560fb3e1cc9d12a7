"""A recording's chunks, grouped into the moments at which a step of the engine delivered them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.predict.load import Lengths
from profile_generation.store.recording import Floats, Ints, Mask, Recording

#: A pause of this share of a quick step parts two deliveries.
_PAUSE_SHARE = 0.3
#: Deliveries past these add time to a fit, and no knowledge.
_MOST_EVENTS = 20_000


@dataclass(frozen=True, eq=False)
class Events:
    """Requests without a chunk are left out. Times count from the first request's start."""

    #: For each event: its time, and the sequences to which it gave a token other than their first.
    time_ms: Floats
    sequences: Ints
    #: The tokens that those held, together and at most.
    context: Floats
    longest: Floats
    #: It cannot be timed: it ran together with another, or holds a request that had missed a step.
    blurred: Mask
    #: For each request: the events of its first and last chunk, which may lie past the last event kept.
    lengths: Lengths
    sent_ms: Floats
    first: Ints
    last: Ints


def lengths_of(r: Recording) -> Lengths:
    """What the engine did for each request that got a chunk."""
    served = r.request_chunks > 0
    prompt = np.maximum(r.request_prompt_tokens[served], 1)
    cached = np.nan_to_num(r.fact("cached_tokens")[served]).astype(np.int64)
    held = (r.chunk_tokens[r.first_chunk[served]] == 2) & (tokens_per_step(r) == 1)
    return Lengths(prompt, r.request_output_tokens[served], held, np.minimum(cached, prompt - 1))


def tokens_per_step(r: Recording) -> float:
    """The mean size of the chunks after a request's first. Now and then a late reader merges two, which is no rule."""
    served = r.request_chunks > 0
    chunks = len(r.chunk_ns) - served.sum()
    mean = (r.chunk_tokens.sum() - r.chunk_tokens[r.first_chunk[served]].sum()) / chunks if chunks else 1.0
    return float(mean) if mean > 1.2 else 1.0


def events_of(r: Recording) -> Events:
    served, lengths = r.request_chunks > 0, lengths_of(r)
    assert lengths.first_held is not None
    counts, first_chunk = r.request_chunks[served], r.first_chunk[served]
    origin_ns = r.request_start_ns.min()
    chunk_ms = (r.chunk_ns - origin_ns) / NS_PER_MS
    sent_ms = (r.request_sent_ns[served] - origin_ns) / NS_PER_MS
    later = np.ones(len(chunk_ms), bool)
    later[first_chunk] = False
    gaps_ms = np.diff(chunk_ms)[later[1:]] if later.any() else chunk_ms[first_chunk] - sent_ms

    order = np.argsort(chunk_ms, kind="stable")
    opens = np.diff(chunk_ms[order], prepend=-np.inf) > _PAUSE_SHARE * np.percentile(gaps_ms, 25)
    event = np.empty(len(order), np.int64)
    event[order] = np.cumsum(opens) - 1
    count = int(opens.sum())
    time_ms = np.bincount(event, chunk_ms) / np.bincount(event)

    before = np.cumsum(r.chunk_tokens) - r.chunk_tokens
    held = before + np.repeat(lengths.prompt_tokens - before[first_chunk], counts)
    decoded = later.copy()
    decoded[first_chunk[lengths.first_held]] = True
    sequences = np.bincount(event[decoded], minlength=count)
    longest = np.zeros(count)
    np.maximum.at(longest, event[decoded], held[decoded])

    decodes_so_far = np.cumsum(sequences > 0)[event]
    odd = later & (np.diff(decodes_so_far, prepend=0) != 1)
    if tokens_per_step(r) == 1:
        odd |= later & (r.chunk_tokens > 1)
    blurred = np.bincount(event[odd], minlength=count) > 0
    # A delivery that was cut in two shows only in its second half.
    blurred[:-1] |= blurred[1:]
    kept = slice(_MOST_EVENTS)
    return Events(
        time_ms[kept],
        sequences[kept],
        np.bincount(event[decoded], held[decoded], count)[kept].astype(float),
        longest[kept],
        blurred[kept],
        lengths,
        sent_ms,
        event[first_chunk],
        event[first_chunk + counts - 1],
    )


def in_progress(events: Events) -> Ints:
    """For each event, the requests that had a chunk before it and have one in it or later."""
    count = len(events.time_ms)
    began, ended = (np.bincount(each + 1, minlength=count)[:count] for each in (events.first, events.last))
    return np.cumsum(began - ended)


def prefill_events(events: Events, mixed: bool) -> Ints:
    """For each request, the event that ended its prefill. A held token's came before its first chunk."""
    assert events.lengths.first_held is not None
    before = np.clip(events.first - 1, 0, len(events.time_ms) - 1)
    was_prefill = (mixed | (events.sequences[before] == 0)) & (events.sent_ms < events.time_ms[before])
    # Where a prefill's first tokens were all held it left no event, and is counted with the decoding after it.
    return np.where(
        events.lengths.first_held & was_prefill & (events.first > 0), events.first - 1, events.first
    )
