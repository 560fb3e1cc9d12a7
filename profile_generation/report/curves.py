"""Points that differ only in load form a curve."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from profile_generation.store.schema.run import Point, Run
from profile_generation.workload.key import describe, identity


@dataclass(frozen=True)
class Curve:
    #: What its points share, such as `128→256 tp=2`. Empty where they share only the data set.
    name: str
    #: Those with figures, by rising load.
    points: list[Point]


def load_axis(point: Point) -> str:
    """The field of the point's key that sets its load."""
    if point.rate is not None:
        return "rate"
    return "concurrency" if point.replay_speed is None else "replay_speed"


def load_of(point: Point) -> float:
    return getattr(point, load_axis(point)) or 0


def load_words(point: Point) -> str:
    words = {"rate": "{:g} requests/s", "replay_speed": "replay speed {:g}", "concurrency": "concurrency {}"}
    return words[load_axis(point)].format(load_of(point))


def _shared(point: Point) -> Point:
    """The point without its load. Under a rate or a replay, the concurrency is a cap and not the load."""
    return replace(point, **{load_axis(point): None})


def curve_identity(point: Point) -> Hashable:
    """Equal for the points of one curve."""
    return identity(_shared(point))


def curves(run: Run, whole: bool = False) -> list[Curve]:
    """`whole` keeps the points without figures, such as one that ran out of memory."""
    found: dict[object, Curve] = {}
    for point in run.points:
        if whole or point.metrics.output_tok_per_s:
            curve = found.setdefault(curve_identity(point), Curve(describe(_shared(point)), []))
            bisect.insort(curve.points, point, key=load_of)
    return list(found.values())


def frontier(pairs: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The pairs that no other beats on both values, by falling first value."""
    kept: list[tuple[float, float]] = []
    for pair in sorted(pairs, reverse=True):
        if not kept or pair[1] > kept[-1][1]:
            kept.append(pair)
    return kept
