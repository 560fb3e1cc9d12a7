"""The answers of several capacity searches: their order, and which is higher by more than the noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from profile_generation.analysis.capacity import TOO_SHORT, is_lost, why_missed
from profile_generation.analysis.search import RATE_RESOLUTION
from profile_generation.analysis.student_t import t_95
from profile_generation.store.schema.run import Point
from profile_generation.store.schema.traffic import Capacity, answered_load

#: One search cannot show how far the next would differ, so this factor stands in for the noise.
MARGIN = 1.25


def shape_of(capacity: Capacity) -> Hashable:
    return capacity.prompt_tokens, capacity.completion_tokens, capacity.image_size


def clearly_above(load: float, is_rate: bool) -> float:
    """The lowest load that noise would not make of `load`. A limit that is just met gives either of two counts."""
    return MARGIN * load if is_rate else max(math.ceil(MARGIN * load), load + 2)


def ceiling(probes: Sequence[Point]) -> float | None:
    """The lowest load that is clearly above every pass, and by which two probes had missed.

    One miss is not enough: a search never goes above it, even where it was bad luck.
    """
    open_loop = [point for point in probes if point.rate or point.replay_speed]
    loads = [(_load(point), why_missed(point)) for point in open_loop or probes if not is_lost(point)]
    passed = max((load for load, why in loads if not why), default=0)
    missed = sorted(load for load, why in loads if why and why not in TOO_SHORT and load > passed)
    return max(missed[1], clearly_above(passed, bool(open_loop))) if len(missed) > 1 else None


def _load(point: Point) -> float:
    if point.replay_speed:
        return (point.traffic and point.traffic.offered_rate) or 0
    return point.rate or point.concurrency or 0


def merged(searches: Sequence[Capacity]) -> Capacity:
    """One setting's answer from its repeats: the median search's, or the lower of the middle two."""
    if len(searches) == 1:
        return searches[0]
    loaded = sorted((each for each in searches if not each.load_error), key=answered_load)
    finished = [each for each in loaded if each.outcome != "unfinished"]
    middle = finished[(len(finished) - 1) // 2] if finished else (loaded or searches)[0]
    ceilings = [each.ceiling for each in loaded if each.ceiling]
    return replace(
        middle,
        ceiling=max(ceilings) if ceilings and len(ceilings) == len(loaded) else None,
        probes=[name for each in searches for name in each.probes],
        repeats=list(searches),
    )


def answers(capacity: Capacity) -> list[Capacity]:
    """The setting's searches that ran to an answer."""
    searches = capacity.repeats or [capacity]
    return [each for each in searches if each.outcome != "unfinished" and not each.load_error]


def exceeds(high: Capacity, low: Capacity, per_gpu: bool = False) -> bool:
    """Whether one capacity is above another by more than the noise.

    With repeats on both sides that is Student's t test at 5%. Otherwise it must reach the other's ceiling.
    """
    a, b = answers(high), answers(low)
    if not (a and b and answered_load(high)) or any(each.outcome == "upper_bound" for each in b):
        return False
    if answered_load(low) and (high.rate is None) != (low.rate is None):
        return False
    scale = (low.gpus or 1) / (high.gpus or 1) if per_gpu else 1
    loads_a, loads_b = [answered_load(each) * scale for each in a], [answered_load(each) for each in b]
    if (spread := noise(high, low, scale)) is None:
        return low.ceiling is not None and min(loads_a) >= low.ceiling
    return statistics.fmean(loads_a) - statistics.fmean(loads_b) > spread


def noise(first: Capacity, second: Capacity, scale: float = 1) -> float | None:
    """Half the 95% interval of the difference of two capacities, the first times `scale`. It needs repeats."""
    a, b = (
        [answered_load(each) * scale for each in answers(first)],
        [answered_load(each) for each in answers(second)],
    )
    if min(len(a), len(b)) < 2:
        return None
    degrees = len(a) + len(b) - 2
    variance = sum(statistics.variance(each) * (len(each) - 1) for each in (a, b)) / degrees
    # Answers come in steps, so repeats that agree are still uncertain within one.
    higher = max(answered_load(first) * scale, answered_load(second))
    step = higher * (RATE_RESOLUTION - 1) if first.rate or second.rate else max(scale, 1)
    return t_95(degrees) * math.sqrt((variance + step**2 / 12) * (1 / len(a) + 1 / len(b)))


def by_shape(capacities: Sequence[Capacity]) -> list[list[Capacity]]:
    """The settings of each shape, which alone can be compared. The highest come first, then those on fewer GPUs."""
    groups: dict[Hashable, list[Capacity]] = {}
    for each in sorted(capacities, key=_order):
        groups.setdefault(shape_of(each), []).append(each)
    return list(groups.values())


def _order(each: Capacity) -> tuple[float, bool, int, bool, float]:
    cost = each.cost_per_million_tokens or 0
    return -answered_load(each), each.outcome != "upper_bound", each.gpus or 0, bool(each.load_error), cost


def too_close(group: Sequence[Capacity], per_gpu: bool = False) -> tuple[Capacity, list[Capacity]]:
    """The highest of one shape's settings, and those that loaded and that it does not clearly exceed."""
    leader = max(group, key=lambda each: answered_load(each) / ((each.gpus or 1) if per_gpu else 1))
    rivals = (each for each in group if each is not leader and not each.load_error)
    return leader, [each for each in rivals if not exceeds(leader, each, per_gpu)]


def in_doubt(group: Sequence[Capacity], leader: Capacity | None = None) -> list[Capacity]:
    """The settings that rule out a winner: a search is not over, or other programs disturbed it.

    A disturbance only lowers an answer, so the `leader`'s does not count.
    """
    return [
        each
        for each in group
        if any(
            one.outcome == "unfinished" or (one.disturbed_by and each is not leader)
            for one in each.repeats or [each]
        )
    ]


def ranked(capacities: Sequence[Capacity]) -> list[Capacity]:
    """Best first, shape by shape, with each winner marked."""
    ordered = []
    for group in by_shape(capacities):
        leader, close = too_close(group)
        has_rival = sum(not each.load_error for each in group) > 1
        wins = has_rival and not close and not in_doubt(group, leader)
        ordered += [replace(each, winner=wins and each is leader) for each in group]
    return ordered
