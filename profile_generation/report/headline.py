"""The answer to the question that a run asked. The terminal, the page and the Markdown all show this one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.health import is_disturbed
from profile_generation.analysis.ranking import by_shape
from profile_generation.report.curves import Curve, curves, load_of, load_words
from profile_generation.report.doubts import tie, warned
from profile_generation.report.sections import capacities, capacity
from profile_generation.report.standing import (
    Within,
    fastest_of,
    is_unfinished,
    leads,
    rate_of,
    within_of,
)
from profile_generation.report.table import ABSENT, Table, figure, label, names, objective_figure, qualified
from profile_generation.store.schema.run import Point, Run
from profile_generation.store.schema.traffic import Capacity, Objective, answered_load

Tone = Literal["good", "note", "warning", "bad"]


@dataclass(frozen=True)
class Headline:
    """`lead` and `text` together are the answer, in a sentence or two."""

    tone: Tone
    lead: str
    text: str
    #: The answer for each curve or shape, where there are several.
    lines: list[str] = field(default_factory=list)
    #: The same as `lines` and more, for where a table fits.
    table: Table | None = None
    #: What makes the answer less sure, and what it leaves out.
    doubts: list[str] = field(default_factory=list)
    #: Those of the doubts that only restate a warning, for a reader who is shown the warnings too.
    restated: list[str] = field(default_factory=list)
    #: The points that are the answer, the best first. One that misses an objective is never among them.
    points: list[Point] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.lead} {self.text}"


def headline(run: Run) -> Headline:
    if run.capacity:
        found = _searches(run) if capacities.has_several(run) else _search(run, run.capacity)
    elif any(point.slo for curve in curves(run) for point in curve.points):
        found = _within_objectives(run)
    else:
        found = _throughput(run)
    messages = [notice.message for point in run.points for notice in point.warnings]
    found = replace(found, restated=found.restated + [line for line in found.doubts if line in messages])
    if any(point.simulated for point in run.points):
        found = replace(found, lead=f"{found.lead[:-1]} (simulated):")
    return found


def objective_words(points: Sequence[Point]) -> str:
    """The objectives as they were typed."""
    stated = {" and ".join(map(str, point.slo.objectives)) for point in points if point.slo}
    return stated.pop() if len(stated) == 1 else "the objectives"


def _answering(run: Run, searches: Sequence[Capacity]) -> list[Point]:
    return [point for each in searches for point in run.points if point.id == each.point]


def _search_tone(found: Capacity, doubts: Sequence[str]) -> Tone:
    if found.outcome == "none":
        return "bad"
    return "good" if found.outcome == "found" and not doubts else "warning"


def _search(run: Run, found: Capacity) -> Headline:
    points, doubts = _answering(run, [found]), capacity.doubts(run, found)
    text = f"{capacity.answer(run, found)}."
    if points:
        text += f" It gives {capacity.throughput(points[0])}, within {objective_words(points)}."
    if limit := capacity.limit(run, found):
        text += f" Limited by {limit}."
    if found.replicas:
        target = run.settings.get("target_rate")
        text += f" Replicas for {target:g} arrivals a second: {capacities.replicas_cell(found)}."
    notes = capacities.replicas_note([found])
    return Headline(_search_tone(found, doubts), "Capacity:", text, doubts=doubts + notes, points=points)


def _searches(run: Run) -> Headline:
    """Only the settings of one shape compete, so each shape has its own leader."""
    leaders = [group[0] for group in by_shape(run.capacities)]
    lines = [f"{capacities.name_of(run, each)}: {capacity.answer(run, each)}." for each in leaders]
    within, doubts = objective_words(run.points), list(capacities.doubts(run))
    lead = f"{'Highest capacity' if len(run.capacities) > len(leaders) else 'Capacity'} within {within}:"
    if len(leaders) == 1:
        only = leaders[0]
        where = (
            f", with {capacities.name_of(run, only)}"
            if answered_load(only) and len(run.capacities) > 1
            else ""
        )
        words, dot, remedy = capacity.answer(run, only).partition(": ")
        text, lines = f"{words}{where}{dot}{remedy}.", []
    else:
        text = f"found for {sum(bool(answered_load(each)) for each in leaders)} of {len(leaders)} shapes."
    tones = {_search_tone(each, doubts) for each in leaders}
    tone = tones.pop() if len(tones) == 1 else "warning"
    if tone == "good" and any(len(group) > 1 and not group[0].winner for group in by_shape(run.capacities)):
        tone = "note"
    text = " ".join([text, *capacities.verdicts(run)])
    table, restated = capacities.ranking(run), capacities.warned(run)
    return Headline(tone, lead, text, lines, table, doubts, restated, _answering(run, leaders))


def _within_objectives(run: Run) -> Headline:
    found = [(curve, within_of(curve.points)) for curve in curves(run, whole=True)]
    best = sorted((each.best for _, each in found if each.best), key=rate_of, reverse=True)
    # A miss decides the answer as much as a pass does.
    restated = warned(best + [each.missed for _, each in found if each.missed])
    doubts = [line for _, each in found for line in _objective_doubts(each)] + restated
    tone: Tone = "bad" if not best else "good" if len(best) == len(found) and not doubts else "warning"
    within = objective_words(run.points)
    answer = Headline(tone, f"Best load within {within}:", "", doubts=doubts, restated=restated, points=best)
    if len(run.points) == 1:
        return _one_point(run.points[0], answer, within)
    if len(found) == 1:
        return replace(answer, text=_within_words(found[0][1]))
    if best:
        close = [point for point in best[1:] if not leads(best[0], point)]
        most = _tie(best[0], close) if close else f"{_tokens(best[0])}, at {label(best[0])}."
        text = f"found for {len(best)} of {len(found)} curves. The most is {most}"
    else:
        text = f"none, on any of the {len(found)} curves."
    lines = [f"{curve.name}: {_within_words(each)}" for curve, each in found]
    return replace(answer, text=text, lines=lines, table=_within_table(found))


def _one_point(point: Point, found: Headline, within: str) -> Headline:
    """With one point there is no load to choose, so the question is whether it passes."""
    if found.points and point.slo:
        values = " and ".join(map(_value, point.slo.objectives))
        return replace(found, lead=f"Meets {within}:", text=f"{values}, at {_tokens(point)}.")
    verb = "Not judged against" if is_unfinished(point) else "Misses"
    return replace(found, lead=f"{verb} {within}:", text=f"{_miss(point)}.", doubts=found.restated)


def _within_words(found: Within) -> str:
    missed = f"{_load(found.missed)} misses, since {_miss(found.missed)}." if found.missed else ""
    if found.best is None:
        return f"none. Even {missed}" if missed else "none: no point was measured to its end."
    text = f"{_load(found.best)}, at {_tokens(found.best)}."
    if missed:
        return f"{text} {missed[0].upper()}{missed[1:]}"
    if found.highest is not found.best and found.highest:
        return f"{text} Up to {_load(found.highest)} passes too, and gives no more."
    return f"{text} No higher load was measured{' to its end' if found.left_out else ''}."


def _within_table(found: Sequence[tuple[Curve, Within]]) -> Table:
    rows = [
        [
            curve.name,
            _load(each.best) if each.best else "none",
            qualified(figure(rate_of(each.best)), _is_estimate(each.best)) if each.best else ABSENT,
            ", ".join(map(_value, each.best.slo.objectives)) if each.best and each.best.slo else ABSENT,
            f"{_load(each.missed)}: {_miss(each.missed)}" if each.missed else "none measured",
        ]
        for curve, each in found
    ]
    tones = {(row, 1): "good" if each.best else "bad" for row, (_, each) in enumerate(found)}
    headers = ["curve", "best load", "output\ntok/s", "there", "first load that misses"]
    return Table("Best load of each curve", headers, rows, tones=tones)


def _objective_doubts(found: Within) -> Iterator[str]:
    if found.best and found.missed_below:
        yield f"{label(found.best)} passes, but the lower {names(found.missed_below)} missed. Measure again."
    if found.left_out:
        yield f"Left out, since they were not measured to their end: {names(found.left_out)}."
    if found.best and is_unfinished(found.best):
        yield f"{label(found.best)} still lacks some of its repeats."


def _tie(best: Point, close: Sequence[Point]) -> str:
    disturbed = [point for point in (best, *close) if is_disturbed(point)]
    return f"{_tokens(best)}, with no winner: {tie(label(best), names(close), names(disturbed))}"


def _throughput(run: Run) -> Headline:
    if not (found := fastest_of(run.points)):
        return _no_answer(run)
    best, metrics = found.point, found.point.metrics
    text = f"up to {_tie(best, found.close)}" if found.close else f"{_tokens(best)}, at {label(best)}."
    if metrics.ttft_ms.p50 is not None and not found.close:
        text += f" There the median request waits {figure(metrics.ttft_ms.p50)} ms for its first token"
        pace = _hedge(best, "tpot_ms") + figure(metrics.tpot_ms.p50)
        text += f", then {pace} ms a token." if metrics.tpot_ms.count else "."
    doubts = [f"At {label(best)}, {_flaw(best)}."] if best.status != "ok" else []
    doubts += [
        f"Left out: {label(point)} read {figure(rate_of(point))} tokens/s, but {_flaw(point)}."
        for point in found.left_out
    ]
    lead = "Best throughput:" if len(run.points) > 1 else "Throughput:"
    restated = warned([best])
    return Headline(
        "note", lead, text, doubts=doubts + restated, restated=restated, points=[best, *found.close]
    )


def _no_answer(run: Run) -> Headline:
    if measured := [point for point in run.points if rate_of(point)]:
        best = max(measured, key=rate_of)
        text = f"{label(best)} read {_tokens(best)}, but {_flaw(best)}."
    elif run.points and all(point.status == "pending" for point in run.points):
        text = "nothing has been measured yet."
    else:
        text = "no point has a throughput."
    return Headline("bad", "No answer:", text)


def _is_estimate(point: Point) -> bool:
    return estimated(point, "metrics", "output_tok_per_s")


def _hedge(point: Point, metric: str) -> str:
    return "an estimated " if estimated(point, "metrics", metric) else ""


def _tokens(point: Point) -> str:
    return f"{_hedge(point, 'output_tok_per_s')}{figure(rate_of(point))} output tokens/s"


def _load(point: Point) -> str:
    return load_words(point) if load_of(point) else "the replay"


def _value(objective: Objective) -> str:
    name = str(objective).partition("<=")[0]
    return (
        f"{name} has no sample"
        if objective.value_ms is None
        else f"{name} is {objective_figure(objective)} ms"
    )


def _miss(point: Point) -> str:
    """Why a point is not within its objectives."""
    objectives = point.slo.objectives if point.slo and rate_of(point) else []
    reasons = [_value(each) for each in objectives if not each.met]
    if point.status != "ok" or point.incomplete:
        reasons.append(_flaw(point))
    elif point.traffic and point.traffic.queue_growing:
        reasons.append("its queue only grows")
    return " and ".join(reasons) or "a recording is missing"


def _flaw(point: Point) -> str:
    """Why a point that has figures is not simply ok."""
    failed, succeeded = point.metrics.requests_failed or 0, point.metrics.requests_ok or 0
    if point.status == "partial" and not point.incomplete:
        return f"{failed:,} of {failed + succeeded:,} requests failed"
    status = point.status.replace("_", " ")
    if point.incomplete:
        return "it was cut short" + ("" if is_unfinished(point) else f" ({status})")
    return f"its status is {status}"
