"""How far a point's figures can be trusted: the spread over its repeats, and its sample counts."""

from __future__ import annotations

from profile_generation.store.schema.latency import Distribution


def too_few(distribution: Distribution, percent: float) -> bool:
    """Not one whole sample lies beyond this percentile: p99 takes 100 samples, p95 20 and the median 2."""
    return 0 < distribution.count * (100 - percent) < 100
