"""The search for the highest load that meets the objectives: bracket, bisect, then confirm with a fresh measurement."""

from __future__ import annotations

import math
from collections.abc import Callable

from profile_generation.analysis.capacity import TOO_SHORT, conclude, is_lost, why_missed
from profile_generation.analysis.health import is_disturbed
from profile_generation.analysis.ranking import ceiling, clearly_above
from profile_generation.analysis.search import FIRST_CONCURRENCY, highest_concurrency, highest_rate, rounded
from profile_generation.settings.settings import Settings
from profile_generation.store.schema.run import Point
from profile_generation.store.schema.traffic import Capacity, answered_load
from profile_generation.workload.probes import Probes
from profile_generation.workload.spec import PointSpec

_MOST_TRIES = 2


class _LostTwice(Exception):
    """A search cannot go on, since it does not know whether this load passes."""


def failure_stands(point: Point, before: Point | None) -> bool:
    """Whether a resume keeps a failed probe. A crash or a hang may have had any cause, so it is measured again.

    A lost probe stays unless the one `before` it was lost too, so that the probes after it keep their places.
    """
    if is_lost(point):
        return not (before and is_lost(before))
    is_whole = point.status in ("partial", "failed") and not point.incomplete
    return point.status == "out_of_memory" or (is_whole and bool(point.metrics.requests_failed))


def settled(spec: PointSpec, probes: Probes, measure: Callable[[PointSpec], Point]) -> Point:
    """The probe that decides the load of `spec`, the latest of `probes`. One that was too short to tell is
    measured again, longer. One that was lost, or missed beside other programs, gets a second chance."""
    point, was_lost, had_second_chance = measure(spec), False, False
    while True:
        binding, again = why_missed(point), None
        if is_lost(point):
            again = None if was_lost else probes.again()
        elif binding in TOO_SHORT:
            again = probes.again(longer=2 if point.traffic and point.traffic.steady else 4)
        elif binding and point.status == "ok" and is_disturbed(point) and not had_second_chance:
            again, had_second_chance = probes.again(), True
        if again is None:
            return point
        was_lost, point = is_lost(point), measure(again)


def find_answer(
    settings: Settings, probes: Probes, measure: Callable[[PointSpec], Point], checks_above: bool
) -> Capacity:
    """The capacity with its ceiling. If it `checks_above`, one more probe may bring that as low as it can be.
    Should that probe pass, a miss was bad luck, and the search runs once more."""
    points: list[Point] = []

    def noting(spec: PointSpec) -> Point:
        points.append(measure(spec))
        return points[-1]

    for _ in range(_MOST_TRIES):
        capacity = find_capacity(settings, probes, noting)
        above = _probe_above(settings, probes, capacity, points) if checks_above else None
        if above is None or why_missed(settled(above, probes, noting)):
            break
    capacity.ceiling = ceiling(points)
    return capacity


def _probe_above(
    settings: Settings, probes: Probes, found: Capacity, points: list[Point]
) -> PointSpec | None:
    """A probe clearly above the answer, unless two have missed by that load."""
    load = clearly_above(answered_load(found), found.rate is not None)
    if found.outcome != "found" or (ceiling(points) or math.inf) <= load:
        return None
    if found.rate is None:
        return probes.at_concurrency(min(int(load), settings.max_concurrency))
    rate = min(load, settings.max_rate)
    if found.replay_speed:
        return probes.at_speed(rounded(found.replay_speed * rate / found.rate))
    return probes.at_rate(rounded(rate), (points[-1].metrics.e2e_ms.mean or 0) / 1e3)


def find_capacity(settings: Settings, probes: Probes, measure: Callable[[PointSpec], Point]) -> Capacity:
    """The answer is unfinished if a load's probe was lost twice in a row."""
    try:
        return _search(settings, probes, measure)
    except _LostTwice:
        return Capacity()


def _search(settings: Settings, probes: Probes, measure: Callable[[PointSpec], Point]) -> Capacity:
    points: list[Point] = []

    def passes(spec: PointSpec) -> bool:
        points.append(settled(spec, probes, measure))
        if is_lost(points[-1]):
            raise _LostTwice
        return why_missed(points[-1]) is None

    def passes_with(concurrency: int) -> bool:
        return passes(probes.at_concurrency(concurrency))

    found: float | None = None
    if probes.trace_rate:
        most = rounded(settings.max_rate / probes.trace_rate)
        found = highest_rate(lambda speed: passes(probes.at_speed(speed)), settings.replay_speeds[0], most)
    elif settings.search == "concurrency":
        found = highest_concurrency(passes_with, settings.max_concurrency)
    elif any(map(passes_with, sorted({1, min(FIRST_CONCURRENCY, settings.max_concurrency)}, reverse=True))):
        # A closed loop that passes shows the scale of the rates, which could lie anywhere.
        scout = points[-1].metrics
        first, e2e_s = (scout.requests_per_s or 1) / settings.turns, (scout.e2e_ms.mean or 0) / 1e3
        found = highest_rate(lambda rate: passes(probes.at_rate(rate, e2e_s)), first, settings.max_rate)
    return conclude(settings, points, found is not None)
