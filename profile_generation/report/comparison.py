"""A comparison as tables and sentences."""

from __future__ import annotations

from collections import defaultdict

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
from profile_generation.store.schema.traffic import Capacity
from profile_generation.workload.key import PointKey, describe

_MOST_NAMED = 4
_UNEQUAL_TOKENS = (
    "the real token counts differ by over 1%; measure the same lengths, and at least 100 output tokens "
    "if one engine adds a token"
)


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
    found = [table for table in found if table.rows]
    if not comparison.unfair and any(pair.changes for pair in comparison.points):
        found.insert(0, Table("What makes this comparison unfair", [], [], ["Nothing that the runs record."]))
    if comparison.gate:
        found.append(Table(f"Gate: {comparison.gate}", [], [], _gate_notes(comparison)))
    return found


def _label(pair: PointKey) -> str:
    return describe(pair) or "point"


def _differences(title: str, differences: list[Difference], comparison: Comparison) -> Table:
    compared = sum(pair.a_status == pair.b_status == "ok" for pair in comparison.points)

    def where(each: Difference) -> str:
        everywhere = len(each.points) == compared
        return "all" if everywhere else some([_label(comparison.points[n]) for n in each.points], _MOST_NAMED)

    return Table(title, ["what", "A", "B", "points"], [[d.what, d.a, d.b, where(d)] for d in differences])


def _not_compared(comparison: Comparison) -> Table:
    rows = [
        [_label(pair), pair.a_status, pair.b_status]
        for pair in comparison.points
        if not (comparison.capacities or pair.a_status == pair.b_status == "ok")
    ]
    return Table("Points not compared", ["point", "A", "B"], rows, ["A point must be ok in both A and B."])


def _value(estimate: Estimate, unit: str) -> str:
    if estimate.value is None:
        return ABSENT
    text = size(estimate.value) if unit == "bytes" else f"{figure(estimate.value)} {unit}"
    return qualified(text, estimate.estimated, estimate.thin)


def _ratio(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.3f}" if value < 100 else f"{value:.3g}"


def _difference(change: Change) -> str:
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
        _label(pair),
        change.metric,
        _value(change.a, change.unit),
        _value(change.b, change.unit),
        _difference(change),
        _ratio(change.ratio),
        ABSENT if change.low is None else f"{_ratio(change.low)} to {_ratio(change.high)}",
        f"{change.a.samples}/{change.b.samples}{'†' if rounds else ''}",
        change.verdict + ("" if pair.equal_tokens else " ‡"),
    ]


def _may_be_trend(change: Change) -> bool:
    """Whether one pass's trend is at least half of a change that was found."""
    found = change.verdict in ("better", "worse")
    return found and abs(change.trend or 0) >= abs(worse_by(change)) / 2


def _changes(comparison: Comparison) -> Table:
    pairs = [(pair, change) for pair in comparison.points for change in pair.changes]
    estimates = [estimate for _, change in pairs for estimate in (change.a, change.b)]
    notes = []
    if any(change.low is not None for _, change in pairs):
        notes.append(
            "A and B are means over n samples, and ± is a 95% interval. Each interval stands alone; the verdicts "
            "are corrected for the number of comparisons, so an interval may exclude 1 without a detectable change."
        )
    if any(change.paired for _, change in pairs):
        notes.append("Repeats are paired by their pass over the grid, which cancels drift between passes.")
    if trends := [f"{c.metric} at {_label(pair)} ({c.trend:+.1%})" for pair, c in pairs if _may_be_trend(c)]:
        notes.append(
            f"These drift steadily from pass to pass: {some(trends, _MOST_NAMED)}. Each pass measures the variants "
            "in the same order, so much of their change may be drift. Measure again in the reverse order."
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
        notes.append(f"Too little data for {some(names, _MOST_NAMED)}: {why}.")
    notes += [f"{each}." for each in comparison.damaged[:_MOST_NAMED]]
    headers = ["point", "metric", "A", "B", "B − A", "B ÷ A", "95% interval", "n", "verdict"]
    title = "Changes (simulated)" if comparison.simulated else "Changes"
    # The probes that two searches share would scroll their answers away.
    detail = bool(comparison.capacities) and not any(change.gate for _, change in pairs)
    return Table(title, headers, [_row(pair, change) for pair, change in pairs], notes, detail)


def _answer(capacity: Capacity | None, estimate: Estimate | None) -> str:
    if capacity is None or capacity.load_error or capacity.outcome == "unfinished":
        return "missing" if capacity is None else "not loaded" if capacity.load_error else "unfinished"
    if not (load := estimate.value if estimate else capacity.load):
        return "none"
    bound = "≥" if capacity.outcome == "upper_bound" else ""
    return f"{bound}{load:.4g} {'arrivals/s' if capacity.rate else 'sessions'}"


def _capacities(comparison: Comparison) -> Table:
    def row(each: Answers) -> list[str]:
        change, sides = each.change, (each.a, each.b)
        limits = " → ".join(dict.fromkeys((side and side.binding) or ABSENT for side in sides))
        if change is None:
            return [_search(each), *(_answer(side, None) for side in sides), *[ABSENT] * 3, limits, ABSENT]
        answers = _answer(each.a, change.a), _answer(each.b, change.b)
        samples = f"{change.a.samples}/{change.b.samples}"
        return [
            _search(each),
            *answers,
            _difference(change),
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
    return Table(title, headers, [*map(row, comparison.capacities)], notes)


def _search(answers: Answers) -> str:
    return describe(answers) or "the search"


def _gate_notes(comparison: Comparison) -> list[str]:
    failed, close, changes = [], [], []
    undecided = defaultdict(list)
    for pair in comparison.points:
        if pair.gate == "failed":
            failed.append(f"{_label(pair)} was ok in A and is {pair.b_status} in B.")
        if pair.gate == "undecided":
            undecided[_UNEQUAL_TOKENS].append(_label(pair))
        else:
            changes += [(_label(pair), change) for change in pair.changes]
    for each in comparison.capacities:
        if each.change:
            changes.append((_search(each), each.change))
        elif each.gate == "failed":
            failed.append(f"{_search(each)} has an answer in A and is {_answer(each.b, None)} in B.")
    for label, change in changes:
        name, worse = f"{change.metric} at {label}", worse_by(change)
        if change.gate == "failed":
            failed.append(f"{name} is {worse:.1%} worse; the limit is {100 * (change.threshold or 0):g}%.")
        elif change.gate == "undecided":
            undecided[change.reason or ""].append(name)
        elif change.threshold is not None and worse > change.threshold:
            close.append(f"{name} ({worse:.1%})")
    notes = failed + [f"Cannot judge {some(names, _MOST_NAMED)}: {why}." for why, names in undecided.items()]
    if comparison.gate == "undecided" and not notes:
        notes.append("No point has a gated metric in both runs, so there is nothing to judge.")
    if comparison.gate == "passed":
        judged = sum(change.gate == "passed" for _, change in changes)
        notes.append(f"No gated change of {judged} is both significant and past its limit.")
    if close:
        named = some(close, _MOST_NAMED)
        notes.append(f"Past the limit, but within the noise: {named}. More repeats would tell.")
    return notes
