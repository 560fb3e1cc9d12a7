"""The highest predicted load that meets the objectives, and the fleet that a rate then needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from profile_generation.analysis.cost import GpuSource, cost_per_million, gpus_of, replicas
from profile_generation.analysis.search import highest_concurrency, highest_rate, rounded
from profile_generation.predict.load import Load
from profile_generation.predict.outcome import FIGURES, RATES
from profile_generation.predict.prediction import Estimate
from profile_generation.predict.question import Question, sessions_of
from profile_generation.predict.variants import PredictedPoint, Variant, predicted, unpredicted
from profile_generation.settings.objectives import Limit
from profile_generation.workload.key import PointKey

Axis = Literal["concurrency", "rate", "replay_speed"]
Edge = Literal["low", "value", "high"]
#: A probe is long, since a short one starts on an empty queue and flatters: this many rounds of a closed loop,
#: and this many latencies of an open one, within these counts of requests.
_ROUNDS, _LATENCIES = 8, 30
_FEWEST_REQUESTS, _FEWEST_ARRIVALS, _MOST_ARRIVALS = 200, 1200, 20_000


@dataclass(frozen=True, eq=False)
class PredictedCapacity:
    axis: Axis
    #: As for a measured capacity, or "unknown" where the run cannot tell.
    outcome: Literal["found", "upper_bound", "none", "unknown"]
    #: At the capacity. Without one, at the lowest load that was tried.
    point: PredictedPoint
    #: Why the next load misses: an objective, "queue_growing", "failed_requests" or "not_predictable".
    binding: str | None = None
    #: On `axis`, and in requests a second. `low` is 0 where even the lowest load may miss.
    load: Estimate | None = None
    rate: Estimate | None = None
    gpus: int | None = None
    gpu_source: GpuSource | None = None
    target_rate: float | None = None
    gpu_hour_price: float | None = None
    #: The highest load that was tried, if the run cannot tell what lies above the capacity.
    untold: PredictedPoint | None = None

    def replicas(self, edge: Edge = "value") -> int | None:
        """For the target, if each serves the rate at this edge of its band."""
        rate = getattr(self.rate, edge, None)
        return replicas(self.target_rate, rate) if self.target_rate and rate else None

    def cost_per_hour(self, edge: Edge = "value") -> float | None:
        count = self.replicas(edge)
        return (
            count * self.gpus * self.gpu_hour_price if count and self.gpus and self.gpu_hour_price else None
        )

    def cost_per_million(self, prompts_too: bool) -> float | None:
        """At the capacity."""
        if not (self.gpu_hour_price and self.gpus and self.rate and self.point.load):
            return None
        lengths = self.point.load.lengths
        tokens = lengths.output_tokens.mean() + (lengths.prompt_tokens.mean() if prompts_too else 0)
        return cost_per_million(self.gpu_hour_price, self.gpus, self.rate.value * float(tokens))


def figure_of(limit: Limit) -> str:
    return f"{limit.metric}.{limit.statistic}"


def figures_for(limits: list[Limit]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*FIGURES, *map(figure_of, limits)]))


def why_missed(point: PredictedPoint, limits: list[Limit], edge: Edge = "value") -> str | None:
    """As for a measured probe, with each figure at this edge of its band."""
    shares = []
    for limit in limits:
        if (found := point.figures.get(figure_of(limit))) is None:
            return "not_predictable"
        shares.append((getattr(found, edge) / limit.limit_ms, str(limit)))
    share, furthest = max(shares)
    if share > 1:
        return furthest
    if point.failed:
        return "failed_requests"
    return "queue_growing" if point.prediction.queue_growing else None


def capacity(question: Question, variant: Variant, shape: PointKey) -> PredictedCapacity:
    s, limits, model = question.settings, question.limits, variant.model
    axis: Axis = "replay_speed" if question.trace_rate else "rate" if s.search == "rate" else "concurrency"
    if model is None:
        return PredictedCapacity(axis, "unknown", unpredicted(variant, shape))
    figures = (*figures_for(limits), "requests_per_s")
    fewest = max(_FEWEST_REQUESTS, 2 * max(limit.samples_needed for limit in limits))

    @functools.cache
    def saturated(sessions: int) -> PredictedPoint:
        load = Load(question.lengths(shape, model), sessions, requests=max(fewest, _ROUNDS * sessions))
        return predicted(variant, replace(shape, concurrency=sessions), load, ("e2e.p50", *RATES), quick=True)

    # A closed loop at the highest measured load shows the scale of the rates, which could lie anywhere.
    scale = saturated(max(map(sessions_of, model.points))).figures
    first_rate = scale["requests_per_s"].value if scale["requests_per_s"] else 1.0
    e2e_s = scale["e2e.p50"].value / 1e3 if scale["e2e.p50"] else 1.0
    tried: dict[float, PredictedPoint] = {}

    def probe(load: float) -> PredictedPoint:
        if load not in tried:
            cap = s.max_concurrency if "max_concurrency" in s.given else None
            key = replace(shape, **{"concurrency": cap, axis: load})
            arrivals = min(max(math.ceil(load * e2e_s * _LATENCIES), _FEWEST_ARRIVALS), _MOST_ARRIVALS)
            requests = max(fewest, int(load) * _ROUNDS if axis == "concurrency" else arrivals)
            tried[load] = predicted(variant, key, question.load(key, model, requests), figures, quick=True)
        return tried[load]

    per_load = question.trace_rate or 1
    search: Callable[[Callable[[float], bool]], float | None] = (
        functools.partial(highest_concurrency, most=s.max_concurrency)
        if axis == "concurrency"
        else functools.partial(highest_rate, first=first_rate / per_load, most=rounded(s.max_rate / per_load))
    )

    def highest(edge: Edge) -> float:
        return search(lambda load: why_missed(probe(load), limits, edge) is None) or 0

    best = highest("value")
    missed = min((load for load in tried if load > best), default=None)
    binding = None if missed is None else why_missed(tried[missed], limits)
    if not best:
        return PredictedCapacity(
            axis, "unknown" if binding == "not_predictable" else "none", tried[min(tried)], binding
        )
    low, high = min(highest("high"), best), max(highest("low"), best)
    if axis == "concurrency":
        edges = [probe(load).figures["requests_per_s"] if load else None for load in (best, low, high)]
        rate = edges[0] and Estimate(
            edges[0].value, edges[1].low if edges[1] else 0, (edges[2] or edges[0]).high
        )
    else:
        # Near saturation no latency band shows that the engine may be a little slower, so its throughput's does.
        if served := saturated(max(round(probe(best).prediction.in_flight or 1), 1)).figures[
            "requests_per_s"
        ]:
            low = min(low, rounded(best * served.low / served.value))
            high = max(high, rounded(best * served.high / served.value)) if missed else high
        rate = Estimate(best * per_load, low * per_load, high * per_load)
    own = replace(variant.inputs, server_gpus=s.server_gpus or variant.inputs.server_gpus)
    fitted = next(point for point in variant.points if point.id == model.points[0].id)
    return PredictedCapacity(
        axis,
        "upper_bound" if binding in (None, "not_predictable") else "found",
        tried[best],
        binding,
        Estimate(best, low, high),
        rate,
        *gpus_of(fitted, own),
        question.target_rate,
        s.gpu_hour_price or own.gpu_hour_price,
        tried[max(tried)] if binding == "not_predictable" else None,
    )
