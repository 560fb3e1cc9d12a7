"""A load to simulate, and the requests that it sends."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from profile_generation.store.recording import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Lengths:
    """Requests' lengths, side by side. One pair stands for a fixed shape."""

    prompt_tokens: Ints
    output_tokens: Ints
    #: Whether each one's first token had no text, and so came with its second. None if not measured.
    first_held: Mask | None = None
    #: The part of each prompt that a prefix cache serves. None for nothing.
    cached_tokens: Ints | None = None

    @classmethod
    def fixed(cls, prompt_tokens: int, output_tokens: int) -> Lengths:
        return cls(np.array([prompt_tokens]), np.array([output_tokens]))

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    def take(self, which: Ints | Mask) -> Lengths:
        arrays: dict[str, Any] = {name: each[which] for name, each in vars(self).items() if each is not None}
        return Lengths(**arrays)


@dataclass(frozen=True, eq=False)
class Load:
    """A closed loop, an open loop with `rate`, or a trace with `starts_s`. `concurrency` caps the last two."""

    lengths: Lengths
    concurrency: int | None = None
    rate: float | None = None
    #: The shape of the gamma distribution of gaps: 1 is a Poisson process, and infinity is constant.
    burstiness: float = 1.0
    #: Ascending, with one for each of `lengths`.
    starts_s: Floats | None = None
    #: Sending stops at the first of these two. Without either, each of `lengths` is sent once.
    requests: int | None = None
    duration_s: float | None = None
    #: Closed loop: session `i` begins after `stagger_s * i / concurrency`.
    stagger_s: float = 0.0
    #: The lengths are sent in their order, and not drawn. A trace's always are.
    in_order: bool = False

    @property
    def open_loop(self) -> bool:
        return self.rate is not None or self.starts_s is not None

    @property
    def most_requests(self) -> int | None:
        """None where only `duration_s` ends a closed loop."""
        if self.starts_s is not None:
            return len(self.starts_s)
        if self.duration_s is None:
            return self.requests or len(self.lengths)
        if self.rate is None:
            return self.requests
        timed = max(math.ceil(round(self.rate * self.duration_s, 6)), 1)
        return min(timed, self.requests or timed)
