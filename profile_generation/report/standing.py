"""How points stand against each other, as far as their noise lets us tell: the fastest, and where latency turns up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from profile_generation.analysis.capacity import TOO_SHORT, why_missed
from profile_generation.analysis.evidence import TELLING_SHARE, Effect, combined
from profile_generation.analysis.health import is_disturbed
from profile_generation.report.curves import load_of
from profile_generation.store.schema.repeats import Noise
from profile_generation.store.schema.run import Point

#: The least lead in throughput that names a winner, and the least change in power that shows a curve's course.
LEAD, TURN = 0.03, 0.2
#: Assumed where a point has one round, and so shows no noise of its own.
_UNKNOWN = Noise(error=0.1, degrees=30)
#: The least noise of a disturbed point, since another program may have slowed all of its rounds alike.
_SHARED = Noise(error=0.2, degrees=30)
_RATE, _LATENCY = "output_tok_per_s", "e2e.p50"


@dataclass(frozen=True)
class Fastest:
    """The point with the highest output throughput. It is a winner only if none is `close`."""

    point: Point
    #: Those that the data cannot tell from it, fastest first.
    close: list[Point]
    #: Those that read faster, and do not count because of failures or an early end.
    left_out: list[Point]


@dataclass(frozen=True)
class Course:
    """Where a curve's power, which is its throughput for its latency, peaks."""

    #: "falls" is past the peak at its lowest load already, so the turn was not seen.
    shape: Literal["turns", "rises", "falls", "unclear"]
    peak: Point
    #: The first load that is clearly past the peak.
    past: Point | None
    left_out: list[Point]


@dataclass(frozen=True)
class Within:
    """How far one curve goes within its objectives."""

    #: Of the loads that pass, the one with the highest throughput, and the highest one.
    best: Point | None
    highest: Point | None
    #: The lowest load that misses above those, and the misses below `best`.
    missed: Point | None
    missed_below: list[Point]
    #: Those that were not measured to their end, and so neither pass nor miss.
    left_out: list[Point]


def unsustained(point: Point) -> Literal["queue grows", "too short"] | None:
    """Why figures within the objectives would not show that the load can be kept up."""
    if point.traffic and point.traffic.queue_growing:
        return "queue grows"
    is_probe = point._inputs and point._inputs.command == "capacity"
    return "too short" if is_probe and why_missed(point) in TOO_SHORT else None


def passes(point: Point) -> bool:
    """Whether it meets its objectives, and would go on meeting them."""
    served = point.status == "ok" or is_unfinished(point)
    return served and bool(point.slo and point.slo.met) and not unsustained(point)


def is_unfinished(point: Point) -> bool:
    return point.status in ("pending", "interrupted")


def within_of(points: Sequence[Point]) -> Within:
    """`points` are a curve's, by rising load."""
    passing = [point for point in points if passes(point)]
    left_out = [point for point in points if is_unfinished(point) and not passes(point)]
    missing = [point for point in points if not passes(point) and not is_unfinished(point)]
    best, highest = max(passing, key=rate_of, default=None), passing[-1] if passing else None
    above = [point for point in missing if not highest or load_of(point) > load_of(highest)]
    below = [point for point in missing if best and load_of(point) < load_of(best)]
    return Within(best, highest, next(iter(above), None), below, left_out)


def counts(point: Point) -> bool:
    """Whether its figures stand for its load. A rare failure hardly moves them."""
    m = point.metrics
    rare = point.status == "partial" and (m.requests_failed or 0) <= TELLING_SHARE * (m.requests_ok or 0)
    return bool(m.output_tok_per_s) and not point.incomplete and (point.status == "ok" or rare)


def leads(a: Point, b: Point) -> bool:
    """Whether `a` has the higher throughput, by more than the noise."""
    return _lead(a, b).exceeds(math.log1p(LEAD))


def fastest_of(points: Sequence[Point]) -> Fastest | None:
    ranked = sorted(points, key=rate_of, reverse=True)
    if not (counted := [point for point in ranked if counts(point)]):
        return None
    best = counted[0]
    close = [point for point in counted[1:] if not leads(best, point)]
    return Fastest(best, close, [point for point in ranked if rate_of(point) > rate_of(best)])


def course_of(points: Sequence[Point]) -> Course | None:
    """`points` are a curve's, by rising load. None with fewer than two loads."""
    # A capacity search may measure one load twice.
    loads = list({load_of(p): p for p in points if counts(p) and p.metrics.e2e_ms.p50}.values())
    if len(loads) < 2:
        return None
    at = max(range(len(loads)), key=lambda index: _power(loads[index]))
    peak, least = loads[at], math.log1p(TURN)
    past = next((point for point in loads[at + 1 :] if _gain(peak, point).exceeds(least)), None)
    rose = any(_gain(peak, point).exceeds(least) for point in loads[:at])
    left_out = [point for point in points if not counts(point)]
    if past:
        return Course("turns" if rose else "falls" if at == 0 else "unclear", peak, past, left_out)
    rises = peak is loads[-1] and _gain(peak, loads[-2]).exceeds(least)
    return Course("rises" if rises else "unclear", peak, None, left_out)


def rate_of(point: Point) -> float:
    return point.metrics.output_tok_per_s or 0


def _power(point: Point) -> float:
    return rate_of(point) / (point.metrics.e2e_ms.p50 or math.inf)


def _error(point: Point, *names: str) -> tuple[float, float]:
    """The errors add in full, since a slow spell both lowers the throughput and raises the latency."""
    noises = [point.noise.get(name, _UNKNOWN) for name in names]
    if is_disturbed(point):
        noises = [max(noise, _SHARED, key=lambda each: each.error) for noise in noises]
    return sum(noise.error for noise in noises), min(noise.degrees for noise in noises)


def _lead(a: Point, b: Point) -> Effect:
    return combined(math.log(rate_of(a) / rate_of(b)), _error(a, _RATE), _error(b, _RATE))


def _gain(a: Point, b: Point) -> Effect:
    return combined(math.log(_power(a) / _power(b)), _error(a, _RATE, _LATENCY), _error(b, _RATE, _LATENCY))
