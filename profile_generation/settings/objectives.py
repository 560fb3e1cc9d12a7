"""Objectives as users write them, such as `ttft.p99<=500ms`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from decimal import Decimal

#: The metrics with a sample for each token or chunk. The others have one for each request.
PER_TOKEN = ("itl", "chunk_gap")
#: The fewest samples from its steady window on which a probe passes, whatever the statistic.
FEWEST_STEADY_SAMPLES = 10
_FORM = re.compile(
    r"(ttft|itl|tpot|e2e|chunk_gap)(?:_ms)?\s*\.\s*(mean|max|p\d\d?(?:\.\d{1,3})?)\s*(?:<=|≤)\s*"
    r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(ms|s)",
    re.ASCII,
)
_EXPECTED = (
    "objectives such as 'ttft.p99<=500ms' or 'e2e.mean<=2s', in quotes: one of ttft, itl, tpot, e2e and "
    "chunk_gap, then mean, max or a percentile, then <= and a time above zero in ms or s"
)


@dataclass(frozen=True)
class Limit:
    """One objective: a statistic of a metric, and the most that it may be."""

    metric: str
    statistic: str
    limit_ms: float

    def __str__(self) -> str:
        return f"{self.metric}.{self.statistic}<={Decimal(repr(self.limit_ms)).normalize():f}ms"

    @property
    def percentile(self) -> float | None:
        """The statistic as a percentile, or None for the mean."""
        if self.statistic == "mean":
            return None
        return 100.0 if self.statistic == "max" else float(self.statistic[1:])

    @property
    def samples_needed(self) -> int:
        """The fewest samples that put one beyond the percentile: 100 for p99."""
        if self.percentile is None or self.percentile == 100:
            return 1
        return math.ceil(round(100 / (100 - self.percentile), 6))


def parse_limit(raw: object) -> Limit:
    found = _FORM.fullmatch(str(raw).strip().lower().replace("chunk-gap", "chunk_gap"))
    if not found or not float(found[3]):
        raise ValueError(_EXPECTED)
    return Limit(found[1], found[2], float(Decimal(found[3]) * (1000 if found[4] == "s" else 1)))
