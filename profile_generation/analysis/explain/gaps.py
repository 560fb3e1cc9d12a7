"""Tells slow gaps between chunks from ordinary ones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profile_generation.analysis.explain.spans import Spans, union
from profile_generation.analysis.latency import chunks_with_gap, generating_ns, timed_by_token
from profile_generation.store.recording import Ints, Recording

#: A gap is slow past this many typical gaps...
SLOW_FACTOR = 2
#: ...if it also loses this much, which is more than a scheduler's jitter.
LEAST_LOSS_NS = 1_000_000
#: Of more gaps than this, a random sample gives the median, to within 0.2 percentiles.
_MEDIAN_SAMPLE = 250_000


@dataclass(frozen=True)
class Gaps:
    """The slow gaps of one recording. The arrays have one value for each, in the recording's order."""

    recording: Recording
    typical_ns: int
    #: The index of the chunk that ends each gap.
    chunk: Ints

    @cached_property
    def begin_ns(self) -> Ints:
        return self.recording.chunk_ns[self.chunk - 1]

    @cached_property
    def end_ns(self) -> Ints:
        return self.recording.chunk_ns[self.chunk]

    @cached_property
    def lost_ns(self) -> Ints:
        return self.end_ns - self.begin_ns - self.typical_ns

    @cached_property
    def request(self) -> Ints:
        return np.searchsorted(self.recording.last_chunk, self.chunk).astype(np.int64)

    @cached_property
    def stretch_end_ns(self) -> Ints:
        """When the slow gaps in a row that each belongs to were over, for its request and for the others."""
        lasts = np.flatnonzero(np.diff(self.chunk, append=-1) != 1)
        end_ns = self.end_ns[lasts[np.searchsorted(lasts, np.arange(len(self.chunk)))]]
        # A request may end in the middle of a stretch, which lasts until some session is calm again.
        calm = np.minimum(
            np.searchsorted(self.calm.end_ns, end_ns + self.typical_ns // 2), len(self.calm) - 1
        )
        return np.maximum(end_ns, self.calm.begin_ns[calm]) if len(self.calm) else end_ns

    @cached_property
    def decoding(self) -> Ints:
        """The requests that have a gap, slow or not."""
        return np.flatnonzero(timed_by_token(self.recording) & (self.recording.request_chunks > 1))

    @cached_property
    def decode_ns(self) -> int:
        """The time from first to last token, summed over the requests."""
        first_ns, last_ns = generating_ns(self.recording, self.decoding)
        return int((last_ns - first_ns).sum())

    @cached_property
    def calm(self) -> Spans:
        """The time in which some session was in an ordinary gap."""
        first = np.concatenate([self.recording.first_chunk[self.decoding], self.chunk])
        last = np.concatenate([self.recording.last_chunk[self.decoding], self.chunk - 1])
        return union(self.recording.chunk_ns[np.sort(first)], self.recording.chunk_ns[np.sort(last)])


def split_gaps(recording: Recording) -> Gaps | None:
    """Find the slow gaps. None where no request has two chunks."""
    real = chunks_with_gap(recording)[1:]
    if not real.any():
        return None
    gap_ns = np.diff(recording.chunk_ns)
    if np.count_nonzero(real) > max(_MEDIAN_SAMPLE, len(real) // 2):
        drawn = np.random.default_rng(0).integers(len(real), size=_MEDIAN_SAMPLE)
        typical_ns = int(np.median(gap_ns[drawn[real[drawn]]]))
    else:
        typical_ns = int(np.median(gap_ns[real]))
    slow = gap_ns > max(SLOW_FACTOR * typical_ns, typical_ns + LEAST_LOSS_NS)
    return Gaps(recording, typical_ns, np.flatnonzero(slow & real) + 1)
