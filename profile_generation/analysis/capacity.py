"""What the probes of a capacity search say."""

from __future__ import annotations

from profile_generation.settings.settings import Settings
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point
from profile_generation.store.schema.traffic import Capacity, Steady


def why_missed(point: Point) -> str | None:
    """None for a probe that passes. Of several missed objectives, the one that is furthest out."""
    if point.status != "ok" or point.slo is None:
        return "failed_requests" if point.status == "partial" else point.status
    if missed := [objective for objective in point.slo.objectives if not objective.met]:
        return str(max(missed, key=lambda each: (each.value_ms or float("inf")) / each.limit_ms))
    # Under either, the load that the probe names was not served.
    unserved = ("queue_growing", "concurrency_not_reached")
    return next((notice.code for notice in point.warnings if notice.code in unserved), None)


def conclude(settings: Settings, probes: list[Point], found: bool) -> Capacity:
    """If the search found a load, the last probe confirmed it."""
    missed = [point for point in probes if why_missed(point)]
    capacity = Capacity(outcome="none")
    if found:
        best = probes[-1]
        missed = [point for point in missed if (point.rate is None) == (best.rate is None)]
        capacity = Capacity(outcome="found" if missed else "upper_bound", point=best.id, rate=best.rate)
        capacity.concurrency = best.concurrency if best.rate is None else None
        _price(capacity, settings, best)
    if missed:
        # Each miss lowers the ceiling, so the last is the nearest.
        capacity.missed_point, capacity.binding = missed[-1].id, why_missed(missed[-1])
    return capacity


def sustained(point: Point) -> Steady | Metrics:
    """A probe is short, so ramp and drain may be a quarter of it. But where sessions march in waves, the
    steady window leaves out one wave's prefill and would flatter."""
    traffic = point.traffic
    steady = traffic.steady if traffic and not traffic.opening_burst else None
    return steady if steady and steady.requests_per_s else point.metrics


def _price(capacity: Capacity, settings: Settings, point: Point) -> None:
    output, m = sustained(point).output_tok_per_s, point.metrics
    if settings.gpu_hour_price and output and m.output_tokens:
        total = output * (1 + (m.input_tokens or 0) / m.output_tokens)
        seen = len(point.memory.gpus) or len(point.engine.gpu_uuids or () if point.engine else ())
        capacity.gpus = seen or settings.tp
        cost_per_s = settings.gpu_hour_price * capacity.gpus / 3600
        capacity.cost_per_million_output_tokens = cost_per_s / output * 1e6
        capacity.cost_per_million_tokens = cost_per_s / total * 1e6
