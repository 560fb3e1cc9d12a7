"""The answers of two capacity searches, judged by the rule that names a search's winner."""

from __future__ import annotations

import statistics

from msgspec.structs import replace

from profile_generation.analysis import ranking
from profile_generation.analysis.compare.gates import CAPACITY, worse_by
from profile_generation.analysis.compare.result import Answers, Change, Estimate, Outcome
from profile_generation.store.schema.run import Run
from profile_generation.store.schema.traffic import Capacity, answered_load
from profile_generation.workload.key import PointKey, shape_and_variant


class Search(PointKey, kw_only=True):
    """An answer under the key of its variant and shape, so that it is matched as points are."""

    capacity: Capacity
    objectives: frozenset[str]


def searches(run: Run) -> list[Search]:
    found = []
    for capacity in run.capacities or ([run.capacity] if run.capacity else []):
        probes = [point for point in run.points if not run.capacities or point.id in capacity.probes]
        # Release 0.1.0 saved neither the ceiling nor the shape with its answer.
        if capacity.ceiling is None and not capacity.repeats:
            capacity = replace(capacity, ceiling=ranking.ceiling(probes))
        shaped = probes[0] if probes else capacity
        key = {name: getattr(shaped, name) for name in ("prompt_tokens", "completion_tokens", "image_size")}
        objectives = frozenset(str(each) for point in probes if point.slo for each in point.slo.objectives)
        found.append(Search(**key, varied=capacity.varied, capacity=capacity, objectives=objectives))
    return found


def judged(key: PointKey, a: Search | None, b: Search | None, threshold: float | None) -> Answers:
    found = Answers(**shape_and_variant(key), a=a.capacity if a else None, b=b.capacity if b else None)
    if not (a and ranking.answers(a.capacity)):
        return found
    if not (b and ranking.answers(b.capacity)):
        found.gate = None if threshold is None else "failed"
        return found
    found.change = change = _change(a, b)
    if threshold is not None:
        change.threshold = threshold
        found.gate = change.gate = _gate(change, threshold)
    return found


def _estimate(capacity: Capacity) -> Estimate:
    loads = [answered_load(each) for each in ranking.answers(capacity)]
    return Estimate(value=statistics.fmean(loads), samples=len(loads), sample="repeat")


def _change(search_a: Search, search_b: Search) -> Change:
    a, b = search_a.capacity, search_b.capacity
    unit = "arrivals/s" if a.rate or b.rate else "sessions"
    change = Change(metric=CAPACITY, unit=unit, a=_estimate(a), b=_estimate(b))
    if answered_load(a) and answered_load(b) and (a.rate is None) != (b.rate is None):
        change.unit, change.reason = "", "one search is for a rate and the other for a concurrency"
        return change
    load_a, load_b = change.a.value or 0, change.b.value or 0
    change.difference, change.ratio = load_b - load_a, load_b / load_a if load_a else None
    is_bound = any(each.outcome == "upper_bound" for each in ranking.answers(a) + ranking.answers(b))
    if not is_bound and (noise := ranking.noise(a, b)) is not None:
        change.difference_low, change.difference_high = change.difference - noise, change.difference + noise
    if search_a.objectives and search_b.objectives and search_a.objectives != search_b.objectives:
        change.reason = "the searches had different objectives"
    elif ranking.in_doubt([a, b]):
        change.reason = "a search did not finish, or other programs disturbed it"
    elif ranking.exceeds(b, a) or ranking.exceeds(a, b):
        change.verdict = "better" if change.difference > 0 else "worse"
    elif is_bound:
        change.reason = "an answer is only a lower bound; raise --max-concurrency or --max-rate"
    elif not (load_a or load_b):
        change.reason = "no load met the objectives on either side"
    else:
        change.verdict = "no detectable change"
    return change


def _gate(change: Change, threshold: float) -> Outcome:
    is_past = worse_by(change) > threshold + 1e-12
    if is_past and change.verdict == "no detectable change":
        change.verdict = "too little data"
        change.reason = "the noise could hide even this much; search with more repeats"
    return "undecided" if change.verdict == "too little data" else "failed" if is_past else "passed"
