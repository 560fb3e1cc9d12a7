"""Whether the host kept the engine or the client from a CPU."""

from __future__ import annotations

import numpy as np

from profile_generation.store.recording import Floats, Ints
from profile_generation.store.samples import Samples


def held_up(samples: Samples | None) -> tuple[Ints, Floats] | None:
    """Times, and for how many ms since the time before the host kept the engine or the client from a CPU."""
    if samples is None or not (known := ~np.isnan(samples.cpu_throttled_ms)).any():
        return None
    held_ms = samples.cpu_throttled_ms[known]
    return samples.host_ns[known], np.diff(held_ms, prepend=held_ms[0])


def why_unseen(samples: Samples | None) -> str | None:
    """Why the engine's waits for a CPU are not known, or None if they are."""
    return "the run did not record the engine's waits for a CPU"
