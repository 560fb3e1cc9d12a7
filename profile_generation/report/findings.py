"""What else a run found, beside its headline, most important first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from profile_generation.analysis.advice import stall_remedy
from profile_generation.analysis.explain.stalls import CAUSES
from profile_generation.analysis.figures import estimated
from profile_generation.analysis.health import is_disturbed
from profile_generation.report import sections
from profile_generation.report.curves import Curve, curves, load_of, load_words
from profile_generation.report.guard import costing_only
from profile_generation.report.headline import Headline, Tone
from profile_generation.report.sections.explain import CAUSE_NAMES, efficiency_of, stalls_matter, stalls_of
from profile_generation.report.sections.first_token import verdict
from profile_generation.report.sections.latency import failures_text
from profile_generation.report.standing import (
    Course,
    course_of,
    fastest_of,
    is_unfinished,
    passes,
)
from profile_generation.report.table import (
    MOST_NAMED,
    Table,
    figure,
    label,
    names,
    percent,
    qualified,
    tidied,
)
from profile_generation.store.schema.run import Point, Run

Kind = Literal[
    "throughput",
    "turn",
    "first_token",
    "stalls",
    "bandwidth",
    "failures",
    "report",
    "warning",
]


@dataclass(frozen=True)
class Finding:
    """One statement of the summary: a bold lead, the rest of its sentence, and lines beneath."""

    tone: Tone
    lead: str
    text: str
    lines: list[str] = field(default_factory=list)
    #: More lines, which a page folds away.
    details: list[str] = field(default_factory=list)
    #: What it is about, for choosing among findings without reading their words.
    kind: Kind = "report"
    #: The points that it rests on, the most telling first. Empty where it is about the whole run.
    points: list[Point] = field(default_factory=list)


def findings(run: Run, damaged: Sequence[str] = (), left_out: Sequence[str] = ()) -> list[Finding]:
    """`left_out` has a sentence for each other part of the report that could not be made."""
    found: list[Finding] = []
    left_out = list(left_out)
    finders: dict[Kind, Callable[[Run], Iterator[Finding]]] = {
        "failures": _failures,
        "throughput": _beyond,
        "turn": _turns,
        "first_token": _first_token,
        "stalls": _stalls,
        "bandwidth": _bandwidth,
    }
    for kind, find in finders.items():
        with costing_only("a finding", left_out):
            found += [replace(finding, kind=kind) for finding in find(run)]
    if left_out:
        found.append(_listing("bad", "This report is not whole.", "", list(dict.fromkeys(left_out))))
    if damaged:
        text = "What cannot be read is left out of the distributions, the timeline and the trace."
        files = [sentence.replace(f"{run.path}/", "") for sentence in damaged]
        found.append(_listing("bad", "Damaged recordings.", text, files))
    return found + list(_warnings(run))


def tables_beside(answer: Headline, run: Run) -> list[Table]:
    """A report's tables, less the one that its headline shows."""
    shown = answer.table and answer.table.title
    return tidied(table for table in sections.tables(run) if table.title != shown)


def simulated_notice(run: Run) -> str | None:
    simulated = [point for point in run.points if point.simulated]
    if not simulated:
        return None
    where = "" if len(simulated) == len(run.points) else f" at {names(simulated)}"
    return f"Simulated results{where}: no model ran, so these figures say nothing about a real engine."


def _listing(tone: Literal["note", "bad"], lead: str, text: str, items: Sequence[str]) -> Finding:
    lines = [item if item.endswith(".") else f"{item}." for item in items]
    if len(lines) == 1:
        return Finding(tone, lead, f"{lines[0]} {text}".strip())
    return Finding(tone, lead, text, lines[:MOST_NAMED], lines[MOST_NAMED:])


def _beyond(run: Run) -> Iterator[Finding]:
    """The throughput that the objectives give up. It is a note, since it is no answer."""
    found = None if run.capacity else fastest_of(run.points)
    if found and found.point.slo and not passes(found.point) and len(run.points) > 1:
        rate = qualified(
            figure(found.point.metrics.output_tok_per_s),
            estimated(found.point, "metrics", "output_tok_per_s"),
        )
        text = f"throughput reaches {rate} output tokens/s, at {label(found.point)}, which misses them."
        yield Finding("note", "Without the objectives,", text, points=[found.point])


def _turns(run: Run) -> Iterator[Finding]:
    """Said only if some curve shows its course. The other curves are then named too."""
    all_curves = curves(run)
    courses = [(course, curve) for curve in all_curves if (course := course_of(curve.points))]
    courses.sort(key=lambda pair: ("turns", "rises", "falls", "unclear").index(pair[0].shape))
    shapes = {course.shape for course, _ in courses}
    if "turns" in shapes or "rises" in shapes:
        lead = "Where latency turns up." if "turns" in shapes else "No turn in latency was seen."
        if shapes == {"rises"}:
            lead = "Latency has not turned up yet."
        lines = [_course_words(course, curve, len(all_curves) > 1) for course, curve in courses]
        peaks = [course.peak for course, _ in courses if course.shape in ("turns", "rises")]
        yield replace(_listing("note", lead, "", lines), points=peaks)


def _course_words(course: Course, curve: Curve, among_others: bool) -> str:
    load = load_words(course.peak)
    if course.shape == "turns" and course.past:
        low, high = course.peak.metrics, course.past.metrics
        words = (
            f"past {load}. Going to {load_of(course.past):g} gives "
            f"{_ratio(high.output_tok_per_s, low.output_tok_per_s)} the throughput, and the median request "
            f"takes {_ratio(high.e2e_ms.p50, low.e2e_ms.p50)} as long"
        )
    elif course.shape == "falls" and course.past:
        words = f"below {load_words(course.past)}, but no load shows the rise before it"
    elif course.shape == "rises":
        words = f"throughput grows faster than latency up to {load}"
    elif disturbed := [point for point in curve.points if is_disturbed(point)]:
        words = f"other programs disturbed {names(disturbed)}, which hides the course"
    else:
        words = "the loads differ too little, for their noise, to tell"
    if course.left_out:
        words += f". Left out for failures or an early end: {names(course.left_out)}"
    return _sentence(f"For {curve.name}, {words}" if among_others and curve.name else words)


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _ratio(new: float | None, old: float | None) -> str:
    return f"{figure((new or 0) / old if old else None)}×"


def _first_token(run: Run) -> Iterator[Finding]:
    if found := verdict(run):
        lines = [found.median] if found.splits.median.cause != found.splits.slowest.cause else []
        yield Finding("note", "First token.", found.slowest, lines, points=[found.point])


def _stalls(run: Run) -> Iterator[Finding]:
    stalled = [(stalls, p) for p in run.points if (stalls := stalls_of(p)) and stalls_matter(p)]
    if not stalled:
        return
    stalls, point = max(stalled, key=lambda pair: pair[0].share_of_decode)
    parts = sorted(((ms or 0, cause) for cause, ms in stalls.lost_ms_by_cause.items()), reverse=True)
    split = ", ".join(
        f"{percent(lost_ms / stalls.lost_ms)} to {CAUSES.get(cause, cause)}"
        for lost_ms, cause in parts
        if lost_ms >= 0.1 * stalls.lost_ms
    )
    share = ("up to " if len(stalled) > 1 else "") + percent(stalls.share_of_decode)
    text = (
        f"take {share} of the decode time, at {label(point)}. Inferred from overlap, that time goes {split}."
    )
    if (main := parts[0][1]) != "unexplained":
        text += " " + _sentence(stall_remedy(point, main))
    elif stalls.unobserved:
        text += f" Not observed: {', '.join(CAUSE_NAMES.get(cause, cause) for cause in stalls.unobserved)}."
    yield Finding("note", "Stalls", text, points=[point])


def _bandwidth(run: Run) -> Iterator[Finding]:
    shares = [(found.bandwidth_share, point) for point in run.points if (found := efficiency_of(point))]
    if shares:
        share, point = max(shares, key=lambda pair: pair[0])
        text = f"Decoding reaches an estimated {percent(share)} of the GPUs' peak at best, at {label(point)}."
        yield Finding("note", "Memory bandwidth.", text, points=[point])


def _failures(run: Run) -> Iterator[Finding]:
    if failed := [point for point in run.points if point.status != "ok" and not is_unfinished(point)]:
        lead = f"{len(failed)} of {len(run.points)} points failed, wholly or in part."
        yield replace(_listing("bad", lead, "", [_failure(point) for point in failed]), points=failed)
    if pending := [point for point in run.points if is_unfinished(point)]:
        lead = f"{len(pending)} of {len(run.points)} points were not measured to their end:"
        yield Finding("warning", lead, f"{names(pending)}. Go on with --resume.", points=pending)


def _failure(point: Point) -> str:
    metrics = point.metrics
    text = f"{label(point)}: {point.status.replace('_', ' ')}"
    if metrics.requests_failed:
        text += f", requests: {metrics.requests_ok} succeeded, {metrics.requests_failed} failed ({failures_text(metrics)})"
    return f"{text} – {point.error}" if point.error else text


def _warnings(run: Run) -> Iterator[Finding]:
    """One finding a code: its first message, with those that differ from it as details."""
    by_code: dict[str, dict[str, list[Point]]] = {}
    for point in run.points:
        for notice in point.warnings:
            by_code.setdefault(notice.code, {}).setdefault(notice.message, []).append(point)
    for code, messages in by_code.items():
        first, *others = (
            message if len(points) == len(run.points) else f"{names(points)}: {message}"
            for message, points in messages.items()
        )
        warned = [point for points in messages.values() for point in points]
        yield Finding("warning", f"Warning ({code}).", first, details=others, kind="warning", points=warned)
