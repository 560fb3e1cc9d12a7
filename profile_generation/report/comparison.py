"""A comparison as tables and sentences."""

from __future__ import annotations

from collections.abc import Iterable

from profile_generation.analysis.compare.gates import worse_by
from profile_generation.analysis.compare.result import Answers, Change, Comparison, Difference, Estimate, Pair
from profile_generation.analysis.ranking import MARGIN
from profile_generation.report.table import (
    ABSENT,
    Table,
    figure,
    qualified,
    size,
    size_unit,
    some,
)
from profile_generation.store.schema.traffic import Capacity, answered_load
from profile_generation.workload.key import PointKey, describe, name_of, shape_and_variant

MOST_NAMED = 4
#: The verdicts that say that something changed, and how a page shows each.
TONES = {"worse": "bad", "better": "good"}


def introduction(comparison: Comparison) -> list[str]:
    simulated = ["Simulated results take part: they say nothing about a real engine."]
    return [f"A: {comparison.a}", f"B: {comparison.b}", *(simulated if comparison.simulated else [])]


def tables(comparison: Comparison) -> list[Table]:
    found = [
        _differences("What makes this comparison unfair", comparison.unfair, comparison),
        _differences("Other differences", comparison.other_differences, comparison),
        _not_compared(comparison),
        _changes(comparison),
        _capacities(comparison),
    ]
    return [table for table in found if table.rows]


def _differences(title: str, differences: list[Difference], comparison: Comparison) -> Table:
    compared = sum(pair.a_status == pair.b_status == "ok" for pair in comparison.points)

    def where(each: Difference) -> str:
        everywhere = len(each.points) == compared
        return "all" if everywhere else some([name_of(comparison.points[n]) for n in each.points], MOST_NAMED)

    return Table(title, ["what", "A", "B", "points"], [[d.what, d.a, d.b, where(d)] for d in differences])


def _not_compared(comparison: Comparison) -> Table:
    rows = [
        [name_of(pair), pair.a_status, pair.b_status]
        for pair in comparison.points
        if not (comparison.capacities or pair.a_status == pair.b_status == "ok")
    ]
    return Table("Points not compared", ["point", "A", "B"], rows, ["A point must be ok in both A and B."])


def value_cell(estimate: Estimate, unit: str) -> str:
    if estimate.value is None:
        return ABSENT
    text = size(estimate.value) if unit == "bytes" else f"{figure(estimate.value)} {unit}"
    return qualified(text, estimate.estimated, estimate.thin)


def _ratio(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.3f}" if value < 100 else f"{value:.3g}"


def difference_cell(change: Change) -> str:
    """B − A in the metric's unit, with half of its interval."""
    if change.difference is None:
        return ABSENT
    half = None if change.difference_high is None else change.difference_high - change.difference
    largest = max(abs(change.difference), half or 0)
    unit, scale = size_unit(largest) if change.unit == "bytes" else (change.unit, 1)
    decimals = len(figure(largest / scale).partition(".")[2])
    spread = "" if half is None else f" ± {half / scale:,.{decimals}f}"
    text = f"{change.difference / scale:+,.{decimals}f}{spread} {unit}"
    return qualified(text, change.a.estimated or change.b.estimated)


def _row(pair: Pair, change: Change) -> list[str]:
    rounds = "round" in (change.a.sample, change.b.sample)
    return [
        name_of(pair),
        change.metric,
        value_cell(change.a, change.unit),
        value_cell(change.b, change.unit),
        difference_cell(change),
        _ratio(change.ratio),
        ABSENT if change.low is None else f"{_ratio(change.low)} to {_ratio(change.high)}",
        f"{change.a.samples}/{change.b.samples}{'†' if rounds else ''}",
        change.verdict + ("" if pair.equal_tokens else " ‡"),
    ]


def may_be_trend(change: Change) -> bool:
    """Whether one pass's trend is at least half of a change that was found."""
    found = change.verdict in ("better", "worse")
    return found and abs(change.trend or 0) >= abs(worse_by(change)) / 2


def _changes(comparison: Comparison) -> Table:
    pairs = [(pair, change) for pair in comparison.points for change in pair.changes]
    estimates = [estimate for _, change in pairs for estimate in (change.a, change.b)]
    notes = [] if comparison.unfair else ["As far as the runs record, the comparison is fair."]
    if any(change.low is not None for _, change in pairs):
        notes.append(
            "A and B are means over n samples, and ± is a 95% interval. Each interval stands alone; the verdicts "
            "are corrected for the number of comparisons, so an interval may exclude 1 without a detectable change."
        )
    if any(change.paired for _, change in pairs):
        notes.append("Repeats are paired by their pass over the grid, which cancels drift between passes.")
    if trends := [f"{c.metric} at {name_of(pair)} ({c.trend:+.1%})" for pair, c in pairs if may_be_trend(c)]:
        notes.append(
            f"These drift steadily from pass to pass: {some(trends, MOST_NAMED)}. Part of their change "
            "may be drift. Measure again once the machine is steady."
        )
    if any(estimate.sample == "round" for estimate in estimates):
        notes.append(
            "† The samples are rounds of one process, which understates the noise between processes. "
            "Measure both runs with --repeat 5."
        )
    if any(estimate.thin for estimate in estimates):
        notes.append("* Too few values for this percentile in each sample: it is close to their maximum.")
    if any(estimate.estimated for estimate in estimates):
        notes.append("~ An estimate, not a measurement: that run's own report says why.")
    if not all(pair.equal_tokens for pair, _ in pairs):
        notes.append("‡ The real token counts differ, so the runs did not do the same work.")
    for why in dict.fromkeys(change.reason for _, change in pairs if change.reason):
        names = list(dict.fromkeys(change.metric for _, change in pairs if change.reason == why))
        notes.append(f"Too little data for {some(names, MOST_NAMED)}: {why}.")
    notes += [f"{each}." for each in comparison.damaged[:MOST_NAMED]]
    headers = ["point", "metric", "A", "B", "B − A", "B ÷ A", "95% interval", "n", "verdict"]
    title = "Changes (simulated)" if comparison.simulated else "Changes"
    # The probes that two searches share would scroll their answers away.
    detail = bool(comparison.capacities) and not any(change.gate for _, change in pairs)
    rows = [_row(pair, change) for pair, change in pairs]
    return Table(
        title, headers, rows, notes, detail, _tones((change for _, change in pairs), len(headers) - 1)
    )


def _tones(changes: Iterable[Change | None], column: int) -> dict[tuple[int, int], str]:
    return {(row, column): TONES[c.verdict] for row, c in enumerate(changes) if c and c.verdict in TONES}


def answer_cell(capacity: Capacity | None, estimate: Estimate | None) -> str:
    if capacity is None or capacity.load_error or capacity.outcome == "unfinished":
        return "missing" if capacity is None else "not loaded" if capacity.load_error else "unfinished"
    if not (load := estimate.value if estimate else answered_load(capacity)):
        return "none"
    bound = "≥" if capacity.outcome == "upper_bound" else ""
    return f"{bound}{load:.4g} {'arrivals/s' if capacity.rate else 'sessions'}"


def _capacities(comparison: Comparison) -> Table:
    def row(each: Answers) -> list[str]:
        change, sides = each.change, (each.a, each.b)
        limits = " → ".join(dict.fromkeys((side and side.binding) or ABSENT for side in sides))
        if change is None:
            return [
                search_name(each),
                *(answer_cell(side, None) for side in sides),
                *[ABSENT] * 3,
                limits,
                ABSENT,
            ]
        answers = answer_cell(each.a, change.a), answer_cell(each.b, change.b)
        samples = f"{change.a.samples}/{change.b.samples}"
        return [
            search_name(each),
            *answers,
            difference_cell(change),
            _ratio(change.ratio),
            samples,
            limits,
            change.verdict,
        ]

    changes = [each.change for each in comparison.capacities if each.change]
    notes = [f"Too little data: {why}." for why in dict.fromkeys(c.reason for c in changes if c.reason)]
    if any(min(change.a.samples, change.b.samples) < 2 for change in changes):
        notes.append(
            f"One search shows no noise, so a change counts from a factor of {MARGIN:g}. Search with --repeat 3."
        )
    headers = ["search", "A", "B", "B − A", "B ÷ A", "n", "limited by", "verdict"]
    title = "Capacity (simulated)" if comparison.simulated else "Capacity"
    tones = _tones((each.change for each in comparison.capacities), len(headers) - 1)
    return Table(title, headers, [*map(row, comparison.capacities)], notes, tones=tones)


def search_name(answers: Answers) -> str:
    return describe(PointKey(**shape_and_variant(answers))) or "the search"
