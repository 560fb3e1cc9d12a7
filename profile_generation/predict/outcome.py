"""The figures of one measured or simulated point, as docs/metrics.md defines them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.explain.spans import union
from profile_generation.store.recording import Floats, Ints, Mask, Recording

#: Any of ttft, tpot, e2e, itl and chunk_gap with mean, max or a percentile may be asked for, as may each rate.
FIGURES = ("ttft.p50", "ttft.p95", "tpot.p50", "e2e.p50", "output_tok_per_s")
RATES = ("output_tok_per_s", "total_tok_per_s", "requests_per_s")
#: A point has too many gaps to keep, so they are kept as this many evenly spaced quantiles.
GAP_QUANTILES = 4001
_EDGE_STEPS = 2


@dataclass(frozen=True, eq=False)
class Outcome:
    #: By latency, such as "ttft", without NaN.
    samples_ms: dict[str, Floats]
    rates: dict[str, float]
    duration_s: float
    #: The mean number of requests in flight.
    in_flight: float
    #: The share of the requests whose first token came in the middle of another's reply.
    overlapping: float = 0.0
    #: Of a simulation: the most that one step held of "sequences", "context_tokens" and "prefill_tokens".
    peaks: dict[str, float] = field(default_factory=dict)
    #: Of a simulation: those of "max_sequences" and "cache_size" that kept a request waiting.
    limits_reached: frozenset[str] = frozenset()
    queue_growing: bool = False
    #: Of a simulation: its own work, in units of about a microsecond.
    effort: int = 0

    def figure(self, name: str) -> float | None:
        """Such as "ttft.p95" or "output_tok_per_s". None without a sample."""
        if name in RATES:
            return self.rates.get(name)
        values = self._sorted_ms[name.partition(".")[0]]
        if not len(values):
            return None
        if (percent := percentile_in(name)) is None:
            return float(values.mean())
        below, share = divmod((len(values) - 1) * percent / 100, 1)
        return float(np.interp(share, (0, 1), values[[int(below), min(int(below) + 1, len(values) - 1)]]))

    @cached_property
    def _sorted_ms(self) -> dict[str, Floats]:
        return {name: np.sort(values) for name, values in self.samples_ms.items()}


def percentile_in(name: str) -> float | None:
    """95 for "ttft.p95". None for a mean or a rate."""
    statistic = name.partition(".")[2]
    return 100.0 if statistic == "max" else float(statistic[1:]) if statistic.startswith("p") else None


def rates_of(requests: int, prompt_tokens: int, output_tokens: int, duration_s: float) -> dict[str, float]:
    counts = (output_tokens, prompt_tokens + output_tokens, requests)
    return {name: count / duration_s for name, count in zip(RATES, counts)} if duration_s > 0 else {}


def overlaps(first_ns: Ints, last_ns: Ints, tokens: Ints) -> Mask:
    """See `Outcome.overlapping`. A reply's ends are left out, where requests in lockstep meet by jitter."""
    edge_ns = _EDGE_STEPS * (last_ns - first_ns) // np.maximum(tokens - 1, 1) + 1
    return union(first_ns + edge_ns, last_ns - edge_ns).holds(first_ns)


def measured_outcome(recordings: Sequence[Recording]) -> Outcome:
    samples = {}
    for name in latency.SAMPLES:
        values = latency.pooled(name, recordings)
        values = np.sort(values[~np.isnan(values)])
        if name in ("itl_ms", "chunk_gap_ms") and len(values) > GAP_QUANTILES:
            values = values[np.linspace(0, len(values) - 1, GAP_QUANTILES).round().astype(int)]
        samples[name.removesuffix("_ms")] = values
    windows = [window for each in recordings if (window := latency.window_ns(each))]
    duration_s = sum(end - begin for begin, end in windows) / latency.NS_PER_S
    rates = rates_of(
        len(samples["e2e"]),
        sum(int(r.request_prompt_tokens[r.ok].sum()) for r in recordings),
        sum(int(r.request_output_tokens[r.ok].sum()) for r in recordings),
        duration_s,
    )
    in_flight = float(samples["e2e"].sum()) / 1e3 / duration_s
    overlapping = [
        overlaps(*latency.generating_ns(r, r.ok), r.request_output_tokens[r.ok]) for r in recordings
    ]
    return Outcome(samples, rates, duration_s, in_flight, float(np.concatenate(overlapping).mean()))
