"""What the probes of a capacity search say."""

from __future__ import annotations

from profile_generation.analysis.cost import cost_of, gpus_of, replicas, sustained
from profile_generation.analysis.health import OTHER_PROGRAMS
from profile_generation.settings.settings import Settings
from profile_generation.store.schema.inputs import inputs_of
from profile_generation.store.schema.run import Point, has_warning
from profile_generation.store.schema.traffic import Capacity, Traffic

#: The warnings of a probe that ended before it could show whether its load passes.
TOO_SHORT = ("concurrency_not_reached", "steady_window_short")
#: The failures of a request that are the client's own.
_OUR_FAILURES = {"client_limit", "client_file", "client_lost", "node_lost"}


def why_missed(point: Point) -> str | None:
    """Why a probe failed, or None if it passed. Of several missed objectives, it names the furthest out."""
    if point.status != "ok" or point.slo is None:
        return "failed_requests" if point.status == "partial" else point.status
    if missed := [objective for objective in point.slo.objectives if not objective.met]:
        return str(max(missed, key=lambda each: (each.value_ms or float("inf")) / each.limit_ms))
    # Each of these means that the probe's load was not really served.
    codes = {notice.code for notice in point.warnings}
    return next((code for code in ("queue_growing", *TOO_SHORT) if code in codes), None)


def is_lost(point: Point) -> bool:
    """Whether a probe failed for a reason other than its load: no engine was there, or a node or the client gave
    out. Requests that the client could not send only lighten the load, so a miss by the others still counts."""
    if point.status in ("ok", "interrupted") or (point.status == "pending" and not point.error):
        return False
    codes = {notice.code for notice in point.warnings}
    if (point.repeats and not point.engine) or (point.status == "crashed" and "node_lost" in codes):
        return True
    failures, objectives = point.metrics.failures, point.slo.objectives if point.slo else []
    missed = "queue_growing" in codes or any(each.samples and not each.met for each in objectives)
    return bool(failures) and failures.keys() <= _OUR_FAILURES and not missed


def conclude(settings: Settings, probes: list[Point], found: bool) -> Capacity:
    """The answer of a search. If it `found` a load, that is the last probe's, which confirmed it."""
    missed = [point for point in probes if why_missed(point)]
    capacity = Capacity(outcome="none")
    if found:
        best = probes[-1]
        missed = [point for point in missed if (point.rate is None) == (best.rate is None)]
        capacity = Capacity(outcome="found" if missed else "upper_bound", point=best.id, rate=best.rate)
        if best.replay_speed is not None:
            capacity.replay_speed, capacity.rate = best.replay_speed, (best.traffic or Traffic()).offered_rate
        elif best.rate is None:
            capacity.concurrency = best.concurrency
        _size(capacity, settings, best)
    if missed:
        # Each miss lowers the ceiling, so the last is the nearest.
        capacity.missed_point, capacity.binding = missed[-1].id, why_missed(missed[-1])
    decisive = [point for point in probes if point.id in (capacity.point, capacity.missed_point)]
    capacity.disturbed_by = [
        code for code in OTHER_PROGRAMS if any(has_warning(each, code) for each in decisive)
    ]
    return capacity


def _size(capacity: Capacity, settings: Settings, point: Point) -> None:
    """Add the GPUs, cost and replicas at the answer, which is `point`."""
    inputs = inputs_of(settings)
    capacity.gpus, capacity.gpus_source = gpus_of(point, inputs)
    if cost := cost_of(point, inputs):
        capacity.cost_per_million_output_tokens = cost.cost_per_million_output_tokens
        capacity.cost_per_million_tokens = cost.cost_per_million_tokens
    elif capacity.gpus_source == "unknown":
        capacity.gpus = None
    rate = capacity.rate or (sustained(point).requests_per_s or 0) / settings.turns
    if settings.target_rate and rate:
        capacity.replicas = replicas(settings.target_rate, rate)
