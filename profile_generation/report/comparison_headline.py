"""The answer of a comparison: what got worse, by how much, and whether the gate passed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from profile_generation.analysis.compare.gates import worse_by
from profile_generation.analysis.compare.result import Change, Comparison
from profile_generation.report.comparison import (
    MOST_NAMED,
    TONES,
    answer_cell,
    difference_cell,
    may_be_trend,
    search_name,
    value_cell,
)
from profile_generation.report.headline import Headline, Tone
from profile_generation.report.table import ABSENT, Table, some, trimmed
from profile_generation.store.schema.traffic import answered_load
from profile_generation.workload.key import name_of

#: The changes that are listed, beside all of those that fail the gate.
_MOST_LISTED = 6
_GATE_TONES: dict[str, Tone] = {"passed": "good", "undecided": "warning", "failed": "bad"}
_UNEQUAL_TOKENS = (
    "the real token counts differ by over 1%; measure the same lengths, and at least 100 output tokens "
    "if one engine adds a token"
)


@dataclass(frozen=True)
class _Judged:
    """A change, and the name of its point or search."""

    where: str
    change: Change
    equal_tokens: bool = True

    def __str__(self) -> str:
        return f"{self.change.metric} at {self.where}"


@dataclass(frozen=True)
class _Lost:
    """A point or search that has figures in A and none in B."""

    where: str
    in_a: str
    in_b: str


def comparison_headline(comparison: Comparison) -> Headline:
    judged, lost = list(_judged(comparison)), list(_lost(comparison))
    changed = sorted((each for each in judged if each.change.verdict in TONES), key=_urgency)
    failing = sum(each.change.gate == "failed" for each in changed)
    listed = changed[: max(failing, _MOST_LISTED)]
    tone, lead = _verdict(comparison, judged, lost)
    text = " ".join(_summary(comparison, judged, changed, lost))
    if len(listed) < len(changed):
        text += f" The first {len(listed)} changes follow."
    lines = [f"{each.where} was {each.in_a} in A and is {each.in_b} in B." for each in lost]
    lines += map(_sentence, listed)
    table = _table(lost, listed) if lines else None
    doubts = [*_gate_doubts(comparison, judged), *_doubts(comparison, changed, lost)]
    return Headline(
        tone, f"{lead}{' (simulated)' if comparison.simulated else ''}.", text, lines, table, doubts
    )


def _judged(comparison: Comparison) -> Iterator[_Judged]:
    """Between two searches the answers count, and their probes only where a gate names a metric."""
    yield from (_Judged(search_name(each), each.change) for each in comparison.capacities if each.change)
    for pair in comparison.points:
        counted = (change for change in pair.changes if change.gate or not comparison.capacities)
        yield from (_Judged(name_of(pair), change, pair.equal_tokens) for change in counted)


def _lost(comparison: Comparison) -> Iterator[_Lost]:
    """Without a gate, what B has merely not measured is no loss."""
    for each in comparison.capacities:
        broke = bool(each.a and answered_load(each.a) and each.b and each.b.load_error)
        if not each.change and (each.gate == "failed" or broke):
            yield _Lost(search_name(each), answer_cell(each.a, None), answer_cell(each.b, None))
    for pair in comparison.points:
        broke = pair.a_status == "ok" and pair.b_status not in ("ok", "missing", "pending", "interrupted")
        if pair.gate == "failed" or (broke and not comparison.capacities):
            yield _Lost(name_of(pair), pair.a_status, pair.b_status)


def _urgency(each: _Judged) -> tuple[bool, bool, float]:
    return each.change.gate != "failed", each.change.verdict != "worse", -abs(worse_by(each.change))


def _verdict(comparison: Comparison, judged: Sequence[_Judged], lost: Sequence[_Lost]) -> tuple[Tone, str]:
    if comparison.gate:
        return _GATE_TONES[comparison.gate], f"Gate: {comparison.gate}"
    verdicts = {each.change.verdict for each in judged}
    if lost or "worse" in verdicts:
        return ("warning", "B is worse and better") if "better" in verdicts else ("bad", "B is worse")
    if "better" in verdicts:
        return "good", "B is better"
    if "no detectable change" in verdicts:
        return "note", "No detectable change"
    return "warning", "Too little data" if judged else "Nothing to compare"


def _summary(
    comparison: Comparison, judged: Sequence[_Judged], changed: Sequence[_Judged], lost: Sequence[_Lost]
) -> Iterator[str]:
    if lost:
        yield f"B loses {some([each.where for each in lost], MOST_NAMED)}."
    if comparison.gate == "passed":
        gated = sum(each.change.gate == "passed" for each in judged)
        yield f"No gated change of {gated} is both significant and past its limit."
    if changed:
        yield _sentence(changed[0])
    elif differences := [each for each in judged if each.change.metric in ("capacity", "e2e.p50")]:
        # One figure in its own unit bounds what the change under test can cost.
        largest = max(differences, key=lambda each: abs(worse_by(each.change)))
        if largest.change.difference is not None:
            yield f"B − A is {difference_cell(largest.change)} for {largest}."
    if len(judged) > 1:
        counts: Counter[str] = Counter(each.change.verdict for each in judged)
        words = {
            "no detectable change": "with no detectable change",
            "too little data": "with too little data",
        }
        order = ("worse", "better", "no detectable change", "too little data")
        parts = [f"{counts[each]} {words.get(each, each)}" for each in order if counts[each]]
        yield f"Of {len(judged)} figures: {', '.join(parts)}."
    elif not judged and not lost:
        yield "No point or search has figures on both sides."


def _size(change: Change) -> str:
    return change.verdict if change.ratio is None else f"{abs(worse_by(change)):.1%} {change.verdict}"


def _limit(change: Change) -> str:
    return ABSENT if change.threshold is None else f"{100 * change.threshold:g}%"


def _sentence(each: _Judged) -> str:
    change = each.change
    limit = f"; the limit is {_limit(change)}" if change.gate and change.verdict == "worse" else ""
    return f"{each} is {_size(change)} ({difference_cell(change)}){limit}."


def _table(lost: Sequence[_Lost], listed: Sequence[_Judged]) -> Table:
    rows = [[each.where, "status", "lost", each.in_a, each.in_b, ABSENT, ABSENT] for each in lost]
    tones = {(row, 2): "bad" for row in range(len(lost))}
    for each in listed:
        change = each.change
        tones[len(rows), 2] = TONES[change.verdict]
        if change.gate == "failed":
            tones[len(rows), 6] = "bad"
        sides = value_cell(change.a, change.unit), value_cell(change.b, change.unit)
        gate = f"{change.gate}, limit {_limit(change)}" if change.gate else ABSENT
        rows.append([each.where, change.metric, _size(change), *sides, difference_cell(change), gate])
    return trimmed(
        Table("What changed", ["point", "metric", "change", "A", "B", "B − A", "gate"], rows, tones=tones)
    )


def _gate_doubts(comparison: Comparison, judged: Sequence[_Judged]) -> Iterator[str]:
    undecided, close = defaultdict(list), []
    if unequal := [name_of(pair) for pair in comparison.points if pair.gate == "undecided"]:
        undecided[_UNEQUAL_TOKENS] = unequal
    for each in (each for each in judged if each.equal_tokens):
        change = each.change
        if change.gate == "undecided":
            undecided[change.reason or ""].append(str(each))
        elif change.gate == "passed" and worse_by(change) > (change.threshold or 0):
            close.append(f"{each} ({worse_by(change):.1%})")
    yield from (f"Cannot judge {some(names, MOST_NAMED)}: {why}." for why, names in undecided.items())
    if comparison.gate == "undecided" and not undecided:
        yield "No point has a gated metric in both runs, so there is nothing to judge."
    if close:
        yield f"Past the limit, but within the noise: {some(close, MOST_NAMED)}. More repeats would tell."


def _doubts(comparison: Comparison, changed: Sequence[_Judged], lost: Sequence[_Lost]) -> Iterator[str]:
    if comparison.unfair:
        whats = list(dict.fromkeys(each.what for each in comparison.unfair))
        yield f"The comparison may be unfair. See: {some(whats, MOST_NAMED)}."
    if drifting := [str(each) for each in changed if may_be_trend(each.change)]:
        yield f"Part of the change in {some(drifting, MOST_NAMED)} may be drift. Measure on a steady machine."
    if any("round" in (each.change.a.sample, each.change.b.sample) for each in changed):
        yield "The samples are rounds of one process, so a change may be noise. Measure with --repeat 5."
    unmatched = sum(not pair.changes for pair in comparison.points) - len(lost)
    if not comparison.capacities and unmatched > 0:
        yield f"Left out, since they are not ok in both: {unmatched} of {len(comparison.points)} points."
