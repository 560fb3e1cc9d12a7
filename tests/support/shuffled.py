"""Recordings whose first tokens were moved in time, so that they cannot have caused the stalls."""

import dataclasses

import numpy as np

from profile_generation.store.recording import selected


def _moved(made, offsets_ns):
    times = {
        name: getattr(made, name) + offsets_ns
        for name in ("request_start_ns", "request_sent_ns", "request_end_ns")
    }
    return dataclasses.replace(
        made, **times, chunk_ns=made.chunk_ns + np.repeat(offsets_ns, made.request_chunks)
    )


def whole_requests(made, rng):
    """Each request starts at a random time, and keeps its own gaps."""
    starts_ns = made.request_start_ns
    return _moved(made, rng.integers(starts_ns.min(), starts_ns.max() + 1, len(starts_ns)) - starts_ns)


def lone_first_tokens(made, rng):
    """The sessions still stall together. Each is one long reply, and the requests have only their first token."""
    answered = np.flatnonzero(made.request_chunks)
    order = answered[np.argsort(made.request_session[answered], kind="stable")]
    by_session = selected(made, order)
    _, firsts = np.unique(by_session.request_session, return_index=True)
    both = selected(made, np.concatenate([order[firsts], answered]))
    chunks = np.concatenate(
        [np.add.reduceat(by_session.request_chunks, firsts), np.ones(len(answered), np.int64)]
    )
    first_ns = made.chunk_ns[made.first_chunk[answered]]
    chunk_ns = np.concatenate([by_session.chunk_ns, first_ns])
    joined = dataclasses.replace(
        both, request_chunks=chunks, chunk_ns=chunk_ns, chunk_tokens=np.ones(len(chunk_ns), np.int32)
    )
    offsets_ns = rng.integers(first_ns.min(), first_ns.max() + 1, len(answered)) - first_ns
    return _moved(joined, np.concatenate([np.zeros(len(firsts), np.int64), offsets_ns]))


SHUFFLES = {"whole requests": whole_requests, "first tokens alone": lone_first_tokens}
