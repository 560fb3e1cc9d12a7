"""Judges each change between two runs, or between the variants of one."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from profile_generation.analysis.compare import gates
from profile_generation.analysis.compare.answers import Search, judged, searches
from profile_generation.analysis.compare.compared_run import ComparedRun, Measurement
from profile_generation.analysis.compare.differences import differences, equal_tokens
from profile_generation.analysis.compare.matching import Matches, match, match_variants
from profile_generation.analysis.compare.result import Change, Comparison, Pair
from profile_generation.analysis.compare.statistics import (
    ALPHA,
    difference_of_means,
    holm,
    ratio_of_means,
    steady_trend,
)
from profile_generation.analysis.compare.variants import Split
from profile_generation.analysis.named import METRICS, PER_GPU, Metric
from profile_generation.store.schema.run import Point, has_warning
from profile_generation.workload.key import axes

#: Of each group, the first that both runs have is shown. The others serve upstream's CSVs.
_SHOWN = (
    ("output_tok_per_s",),
    ("ttft.p50", "ttft.mean"),
    ("tpot.p50", "itl.p50", "tpot.mean"),
    ("itl.p99",),
    ("e2e.p50", "e2e.mean"),
    (PER_GPU,),
)


def compare(a: ComparedRun, b: ComparedRun, thresholds: Mapping[str, float]) -> Comparison:
    """`thresholds` holds the gates, as `gates.parse_gates` gives them."""
    by_load = "throughput" in (a.run.command, b.run.command)
    ignored = ("prompt_tokens", "completion_tokens") if by_load else ()
    found = match(searches(a.run), searches(b.run)) if a.run.capacity and b.run.capacity else []
    return _compare(a, b, match(a.run.points, b.run.points, ignored), found, thresholds, interleaved=False)


def compare_variants(whole: ComparedRun, split: Split, thresholds: Mapping[str, float]) -> Comparison:
    points, found = match_variants(whole.run.points, split), match_variants(searches(whole.run), split)
    # A search measures one probe after another, and the rows of a CSV may come from any day.
    interleaved = not (found or whole.from_csv)
    return replace(
        _compare(whole, whole, points, found, thresholds, interleaved),
        a=f"{whole.name} ({split.named(split.baseline)})",
        b=f"{whole.name} ({', '.join(map(split.named, split.others))})",
        by=split.key,
        baseline=split.baseline,
    )


def _compare(
    a: ComparedRun,
    b: ComparedRun,
    matches: Matches[Point],
    matched_searches: Matches[Search],
    thresholds: Mapping[str, float],
    interleaved: bool,
) -> Comparison:
    capacities = [judged(*each, thresholds.get(gates.CAPACITY)) for each in matched_searches]
    both_ok: dict[int, tuple[Point, Point]] = {}
    pairs: list[Pair] = []
    for key, point_a, point_b in matches:
        pair = Pair(
            **axes(key),
            a_status=point_a.status if point_a else "missing",
            b_status=point_b.status if point_b else "missing",
        )
        if point_a and point_b and point_a.status == point_b.status == "ok":
            both_ok[len(pairs)] = point_a, point_b
            pair.equal_tokens = equal_tokens(point_a, point_b)
            pair.a_lost_to_host, pair.b_lost_to_host = a.lost_to_host(point_a), b.lost_to_host(point_b)
            for metric in _metrics(point_a, point_b, thresholds):
                change = _change(metric, a.measure(point_a, metric), b.measure(point_b, metric), interleaved)
                change.threshold = thresholds.get(metric.name)
                pair.changes.append(change)
        pairs.append(pair)
    _judge([change for pair in pairs for change in pair.changes])
    for index, (point_a, point_b) in both_ok.items():
        if a is not b and _came_from_cache(point_b) and not _came_from_cache(point_a):
            for change in pairs[index].changes:
                gates.withdraw_if_cache_flatters(change)
    gate = gates.decide(pairs, capacities) if thresholds else None
    for pair in pairs:
        for change in pair.changes:
            gates.withdraw_if_host_explains(pair, change)
    unfair, other = differences(a, b, both_ok)
    return Comparison(
        a=a.name,
        b=b.name,
        simulated=any(point.simulated for point in a.run.points + b.run.points),
        unfair=unfair,
        other_differences=other,
        points=pairs,
        capacities=capacities,
        gate=gate,
        damaged=list(dict.fromkeys(a.damaged + b.damaged)),
    )


def _came_from_cache(point: Point) -> bool:
    """As when a saved config is run again, with its seed, against a server that stayed up."""
    return has_warning(point, "unexpected_cache_hits", "prompts_cached")


def _metrics(a: Point, b: Point, thresholds: Mapping[str, float]) -> list[Metric]:
    def in_both(name: str) -> bool:
        return None not in (METRICS[name].read(a), METRICS[name].read(b))

    shown = [name for group in _SHOWN for name in [*filter(in_both, group)][:1]]
    one_token = a.completion_tokens == 1 and b.completion_tokens == 1
    named = [name for name in thresholds if name != gates.CAPACITY]
    gated = [name for name in named if not (one_token and METRICS[name].needs_two_tokens)]
    return [METRICS[name] for name in dict.fromkeys(shown + gated)]


def _change(metric: Metric, measured_a: Measurement, measured_b: Measurement, interleaved: bool) -> Change:
    (a, samples_a), (b, samples_b) = measured_a, measured_b
    change = Change(metric=metric.name, unit=metric.unit, a=a, b=b)
    if a.value is None or b.value is None:
        change.reason = f"it is absent in {_which(a.value is None, b.value is None)}"
    elif a.value <= 0 or b.value <= 0:
        change.difference = b.value - a.value
        change.reason = f"it is 0 in {_which(a.value <= 0, b.value <= 0)}"
    elif a.samples < 2 or b.samples < 2:
        change.ratio, change.difference = b.value / a.value, b.value - a.value
        which = _which(a.samples < 2, b.samples < 2)
        change.reason = f"there is only one sample in {which}; measure with --repeat 5"
    elif a.sample != b.sample and _is_extreme(metric):
        change.reason = (
            f"{_which(a.sample == 'round', b.sample == 'round')} has only rounds, whose tails are shorter "
            "than a whole process's; measure both with --repeat 5"
        )
    else:
        change.paired = interleaved and a.sample == b.sample == "repeat" and [*samples_a] == [*samples_b]
        _test(change, [*samples_a.values()], [*samples_b.values()])
    return change


def _test(change: Change, a: list[float], b: list[float]) -> None:
    ratio, difference = ratio_of_means(a, b, change.paired), difference_of_means(a, b, change.paired)
    change.ratio, change.low, change.high = ratio.value, ratio.low, ratio.high
    change.difference = difference.value
    change.difference_low, change.difference_high = difference.low, difference.high
    change.p_value = ratio.p_value
    if change.paired:
        change.trend = steady_trend([x + y for x, y in zip(a, b)])
    if change.paired and ratio.p_value <= ALPHA:
        # Pairs cancel drift but halve the degrees of freedom, which blinds a large table where nothing
        # drifts. So the test without pairs may decide as well, and each gets half of the error allowed.
        change.p_value = min(2 * ratio.p_value, 2 * ratio_of_means(a, b).p_value)


def _is_extreme(metric: Metric) -> bool:
    """Whether the metric's expected value depends on how many requests a sample holds."""
    return metric.path[-1] in ("min", "max") or (metric.percent or 0) > 50


def _which(in_a: bool, in_b: bool) -> str:
    return "each run" if in_a and in_b else "A" if in_a else "B"


def _judge(changes: list[Change]) -> None:
    tested = [(change, change.p_value) for change in changes if change.p_value is not None]
    for (change, _), corrected in zip(tested, holm([raw for _, raw in tested])):
        change.p_value = corrected
    # A gate asks only "is it worse?", and only of its own metrics: what else is shown must not weaken it.
    gated = [(change, raw) for change, raw in tested if change.threshold is not None]
    one_sided = [raw / 2 if gates.worse_by(change) > 0 else 1 - raw / 2 for change, raw in gated]
    for (change, raw), corrected in zip(gated, holm(one_sided)):
        if gates.worse_by(change) > 0:
            change.p_value = max(corrected, raw)  # never significant while its interval holds 1
    for change, _ in tested:
        if change.p_value is not None and change.p_value <= ALPHA:
            change.verdict = "worse" if gates.worse_by(change) > 0 else "better"
        else:
            change.verdict = "no detectable change"
