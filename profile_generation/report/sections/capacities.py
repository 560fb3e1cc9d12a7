"""The answers of several capacity searches, as one table with its verdict."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from profile_generation.analysis.capacity import TOO_SHORT, why_missed
from profile_generation.analysis.ranking import MARGIN, answers, by_shape, in_doubt, too_close
from profile_generation.report.doubts import DOUBTS, tie
from profile_generation.report.sections.cost import gpu_cell, gpu_notes
from profile_generation.report.table import ABSENT, Column, Table, figure, label, some, titled
from profile_generation.store.schema.run import Point, Run, has_warning
from profile_generation.store.schema.traffic import Capacity, answered_load
from profile_generation.workload.key import PointKey, describe, identity

COLUMNS: list[Column] = []
_LIMITS = {"queue_growing": "growing queue", **dict.fromkeys(TOO_SHORT, "short probe")}
_NAMED = 4


def has_several(run: Run) -> bool:
    return len(run.capacities) > 1 or any(each.repeats for each in run.capacities)


def tables(run: Run) -> list[Table]:
    if not has_several(run):
        return []
    table = ranking(run)
    return [replace(table, notes=[*table.notes, *doubts(run), *verdicts(run)])]


def ranking(run: Run) -> Table:
    entries = run.capacities
    columns = {
        "setting": [name_of(run, each) for each in entries],
        f"capacity\n{_unit(run)}": [_load_cell(each) for each in entries],
        "limited by": [_limit(each) for each in entries],
        "GPUs": [
            gpu_cell(each.gpus or (1 if each.gpus_source else None), each.gpus_source) for each in entries
        ],
    }
    if any(each.cost_per_million_output_tokens for each in entries):
        columns["cost, 1M\noutput"] = [figure(each.cost_per_million_output_tokens) for each in entries]
    if target := run.settings.get("target_rate"):
        columns[f"replicas\nfor {target:g}/s"] = [replicas_cell(each) for each in entries]
    rows = [list(row) for row in zip(*columns.values())]
    tones = {(row, 0): "good" for row, each in enumerate(entries) if each.winner}
    title = titled("Capacity, best first", run.points)
    return Table(title, list(columns), rows, list(_legend(run)), tones=tones)


def name_of(run: Run, capacity: Capacity) -> str:
    """The variant, after its shape if the run has several or nothing else to tell."""
    key = PointKey(varied=capacity.varied)
    if len(by_shape(run.capacities)) > 1 or not capacity.varied:
        key.prompt_tokens, key.completion_tokens = capacity.prompt_tokens, capacity.completion_tokens
        key.image_size = capacity.image_size
    return describe(key) or "as given"


def _names(run: Run, capacities: Sequence[Capacity]) -> str:
    return some([name_of(run, each) for each in capacities], _NAMED)


def _unit(run: Run) -> str:
    by_rate = run.settings.get("search") == "rate" or any(point.replay_speed for point in run.points)
    return "arrivals/s" if by_rate else "sessions"


def _load(capacity: Capacity) -> str:
    number = figure(capacity.rate) if capacity.rate else str(capacity.concurrency or 0)
    return f"≥{number}" if capacity.outcome == "upper_bound" else number


def _load_cell(capacity: Capacity) -> str:
    if not (found := sorted(answers(capacity), key=answered_load)):
        return ABSENT
    return _load(capacity) + (f" ({_load(found[0])}–{_load(found[-1])})" if len(found) > 1 else "")


def _limit(capacity: Capacity) -> str:
    if capacity.load_error:
        return "cannot load"
    if capacity.outcome == "upper_bound":
        return "--max-rate" if capacity.rate else "--max-concurrency"
    binding = capacity.binding or "unfinished"
    return _LIMITS.get(binding, binding if "<" in binding else binding.replace("_", " "))


def replicas_cell(capacity: Capacity) -> str:
    if capacity.replicas is None:
        return ABSENT
    sign = "~" if capacity.rate is None else "≤" if capacity.outcome == "upper_bound" else ""
    return f"{sign}{capacity.replicas:,}"


def replicas_note(capacities: Sequence[Capacity]) -> list[str]:
    if not any(each.replicas and not each.rate for each in capacities):
        return []
    return [
        "~ Replicas are counted from a closed loop's requests a second. Random arrivals queue at that rate "
        "and need more: size a fleet with --search rate."
    ]


def _legend(run: Run) -> Iterator[str]:
    if any(each.repeats for each in run.capacities):
        yield "Each row is its median search, with the range of the repeats."
    if any(each.cost_per_million_output_tokens for each in run.capacities):
        yield "The cost is that of a million output tokens, at the capacity."
    yield from gpu_notes(each.gpus_source for each in run.capacities)
    yield from replicas_note(run.capacities)


def wavering(probes: Sequence[Point]) -> list[str]:
    """A sentence on the loads of one search that gave both verdicts."""
    measured = [point for point in probes if point.status == "ok" and why_missed(point) not in TOO_SHORT]
    passed = {identity(point) for point in measured if not why_missed(point)}
    latest = {identity(point): point for point in measured}
    both = [label(point) for load, point in latest.items() if why_missed(point) and load in passed]
    remedy = "Longer probes (-n) or a quieter machine make the answer firmer."
    return [f"Passed, then missed when measured again: {', '.join(both)}. {remedy}"] if both else []


def doubts(run: Run) -> Iterator[str]:
    points = {point.id: point for point in run.points}
    for each in run.capacities:
        name, searches = name_of(run, each), each.repeats or [each]
        if errors := [one.load_error for one in searches if one.load_error]:
            when = (
                "cannot load"
                if len(errors) == len(searches)
                else f"did not load in {len(errors)} of its repeats"
            )
            yield f"{name} {when}: {textwrap.shorten(errors[0], 300)}"
        if not each.repeats:  # With repeats, the range of their answers shows the same.
            yield from wavering([points[name] for name in each.probes if name in points])
        for one in answers(each):
            last = points.get(one.probes[-1]) if one.probes else None
            if one.point and last and last.id != one.point and not why_missed(last):
                yield f"{label(last)} passed, above a load that missed, so that answer may be too low."
    yield from warned(run)
    if any(repeat.host_shared for point in run.points for repeat in point.repeats):
        yield "Searches ran side by side on one host, and shared its CPUs."


def deciding(run: Run, capacity: Capacity) -> list[Point]:
    """The probes on either side of the answer, in each of its repeats."""
    ends = [end for one in answers(capacity) for end in (one.point, one.missed_point)]
    return [point for end in ends for point in run.points if point.id == end]


def warned(run: Run) -> list[str]:
    probes = [(each, deciding(run, each)) for each in run.capacities]
    return [
        f"At the answer of {_names(run, which)}, {words}."
        for code, words in DOUBTS.items()
        if (which := [each for each, points in probes if any(has_warning(point, code) for point in points)])
    ]


def _tie(run: Run, leader: Capacity, close: Sequence[Capacity]) -> str:
    disturbed = [each for each in (leader, *close) if any(one.disturbed_by for one in answers(each))]
    remedy = "More repeats may tell" if leader.repeats else "--repeat 3 measures the noise"
    return tie(name_of(run, leader), _names(run, close), _names(run, disturbed), remedy)


def verdicts(run: Run) -> list[str]:
    """For each shape that has several variants, who won or why nobody did."""
    return [line for group in by_shape(run.capacities) if len(group) > 1 for line in _verdict(run, group)]


def _verdict(run: Run, group: Sequence[Capacity]) -> Iterator[str]:
    leader, close = too_close(group)
    name = name_of(run, leader)
    if doubted := in_doubt(group, leader):
        if all(one.outcome != "unfinished" for each in doubted for one in each.repeats or [each]):
            yield f"No winner: {_tie(run, leader, doubted)}"
        else:
            yield "No winner yet: not every search has finished. Go on with --resume."
        return
    if not answered_load(leader):
        yield "No winner: no setting meets the objectives."
        return
    if leader.winner:
        how = "the spread of the repeats" if leader.repeats else f"taken as {MARGIN - 1:.0%} without --repeat"
        yield f"Winner: {name}. It leads by more than the noise ({how})."
    elif bounded := [each for each in close if any(one.outcome == "upper_bound" for one in answers(each))]:
        bound = "--max-rate" if leader.rate else "--max-concurrency"
        yield f"No winner: {_names(run, bounded)} still passed at the upper bound. Raise {bound}."
    elif close:
        yield f"No winner: {_tie(run, leader, close)}"
    else:
        yield f"No winner: only {name} loaded."
    known = [each for each in group if answered_load(each)]
    if len({each.gpus for each in known}) > 1 and all(each.gpus_source != "unknown" for each in known):
        leader, close = too_close(group, per_gpu=True)
        if close:
            yield f"For each GPU, no winner: {_tie(run, leader, close)}"
        else:
            yield f"For each GPU, {name_of(run, leader)} serves the most, by more than the noise."
