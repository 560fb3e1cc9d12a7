"""How a run ends in the terminal: one table, the answer, what went wrong, and where the files are."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from profile_generation.analysis.capacity import TOO_SHORT, why_missed
from profile_generation.protocol.names import WARNINGS
from profile_generation.report import sections
from profile_generation.report.closing import closing_table, telling
from profile_generation.report.console import folded, say, width
from profile_generation.report.findings import findings
from profile_generation.report.guard import costing_only
from profile_generation.report.headline import headline
from profile_generation.report.sections import capacity
from profile_generation.report.sections.capacities import has_several
from profile_generation.report.sections.first_token import verdict
from profile_generation.report.table import Table, label
from profile_generation.report.terminal import print_answer, print_tables
from profile_generation.store.folder import LOG_FILE, RESULTS_FILE, RUN_FILE, repeat_folder
from profile_generation.store.schema.run import Notice, Point, Run

#: A first token that comes sooner, or spends its time on its own prefill, is explained only if it misses an objective.
_NOTABLE_TTFT_MS = 100.0
#: The remedy for a cause of less than this share of the wait would change little.
_TELLING_SHARE = 1 / 3
#: The lines for the ending of one search. With five probes, its start and its files, that makes 30.
_SEARCH_LINES = 22


def print_ending(run: Run, verbose: bool, announced: Collection[str] = ()) -> None:
    """`announced` has the warnings that were shown before the run began."""
    said, explanations = list(announced), []
    height = _height(announced)
    with costing_only("the closing table"):
        tables = _all_tables(run) if verbose else [closing_table(run, width())]
        height += print_tables(tables)
        said += [line for table in tables if not table.detail for line in table.notes]
    with costing_only("the answer"):
        found = headline(run)
        doubts = [line for line in found.doubts if line not in found.restated]
        # The ranking of several searches has a row for each of these lines.
        height += print_answer(str(found), [*(() if has_several(run) else found.lines), *doubts])
        explanations = [sentence for sentence in _explanations(run) if sentence not in said]
    points = run.points if verbose else telling(run)
    failures, warnings = list(_failures(run, points)), _warnings(run, points, said)
    remarks = [*explanations, *failures, *warnings.values()]
    if run.capacity and not (verbose or has_several(run)):
        brief = [*failures, *min(list(warnings.values()), _in_brief(warnings), key=_height)]
        fitting = (
            each for each in (remarks, explanations + brief) if height + _height(each) <= _SEARCH_LINES
        )
        remarks = next(fitting, brief)
    for text in remarks:
        say(text, hang=2)


def _height(texts: Iterable[str]) -> int:
    return sum(folded(text, hang=2).count("\n") + 1 for text in texts)


def _all_tables(run: Run) -> list[Table]:
    """A search's table comes without the doubts and verdicts that the answer has, and a ranking comes last."""
    if not has_several(run):
        answers = capacity.tables(run)
        return [replace(table, notes=[]) if table in answers else table for table in sections.tables(run)]
    ranking = closing_table(run, width())
    return [*(table for table in sections.tables(run) if table.title != ranking.title), ranking]


def _explanations(run: Run) -> Iterator[str]:
    """Why first tokens were slow and streams stalled. A search explains only what limits it."""
    if run.capacity:
        limiting = [point for point in run.points if point.id == run.capacity.missed_point]
        run = structs.replace(run, points=limiting)
    missed = {o.metric for point in run.points if point.slo for o in point.slo.objectives if not o.met}
    first_token = False
    if (worst := verdict(run)) and (slowest := worst.splits.slowest).cause != "unknown":
        is_notable = slowest.ttft_ms >= _NOTABLE_TTFT_MS and slowest.cause != "own_prefill"
        explains = (slowest.ms_by_part[slowest.cause] or 0) >= _TELLING_SHARE * slowest.ttft_ms
        first_token = explains and ("ttft_ms" in missed or (is_notable and not run.capacity))
    stalls = not run.capacity or (bool(missed - {"ttft_ms"}) and not first_token)
    for finding in findings(run):
        if finding.kind == "first_token" and first_token:
            yield finding.text
        elif finding.kind == "stalls" and stalls:
            yield f"{finding.lead} {finding.text}"


def _where(points: Sequence[Point]) -> str:
    return label(points[0]) + (f" and {len(points) - 1} more" if points[1:] else "")


def _failures(run: Run, points: Sequence[Point]) -> Iterator[str]:
    """Each kind of failure once, with its first point's words and log."""
    kinds: dict[str, list[Point]] = {}
    unfinished = []
    for point in points:
        if point.status == "interrupted" or (point.status == "pending" and not point.error):
            unfinished.append(point)
        elif point.error:
            kinds.setdefault(re.sub(r"0x[0-9a-f]+|\d+", "#", point.error.splitlines()[0]), []).append(point)
    for failed in kinds.values():
        first = failed[0]
        lines = f"{_where(failed)}: {first.status}: {first.error}".splitlines()
        logs = (repeat_folder(run, first, each.index) / LOG_FILE for each in first.repeats if each.error)
        yield "\n  ".join(lines + [f"log: {shown(log)}" for log in logs if log.is_file()][:1])
    if unfinished:
        how = "interrupted" if unfinished[0].status == "interrupted" else "not measured"
        yield f"{_where(unfinished)}: {how}. Go on with --resume."


def _warnings(run: Run, points: Sequence[Point], said: Collection[str]) -> dict[str, str]:
    """A text for each code, in the words of its first point, unless those have been `said`."""
    # The answer of a single search has these, with their remedies.
    only = None if has_several(run) else run.capacity
    answered = {only.binding, *{"host_busy"}.intersection(only.disturbed_by)} if only else set()
    by_code: dict[str, dict[str, tuple[Point, str]]] = {}
    for point in points:
        for notice in (each for each in point.warnings if _matters(each, point)):
            if notice.code not in answered and not any(notice.message in line for line in said):
                by_code.setdefault(notice.code, {}).setdefault(point.id, (point, notice.message))
    texts = {}
    for code, warned in by_code.items():
        where, messages = zip(*warned.values())
        is_general = len(where) == len(points) and len(set(messages)) == 1
        texts[code] = f"warning ({code}){'' if is_general else f' at {_where(where)}'}: {messages[0]}"
    return texts


def _matters(notice: Notice, point: Point) -> bool:
    """A point without figures had no cold start, and a probe that missed anyway need not be longer."""
    if notice.code == "warmup_failed":
        return bool(point.metrics.requests_ok)
    return notice.code != "steady_window_short" or why_missed(point) in TOO_SHORT


def _in_brief(warnings: dict[str, str]) -> list[str]:
    """Each warning as its declaration words it. A plug-in's own has none, and stays whole."""
    lines = [
        f"{code}: {known.meaning}; {known.remedy.replace('`', '')}" if (known := WARNINGS.get(code)) else text
        for code, text in warnings.items()
    ]
    return ["Warnings, which report.html has in full:", *lines]


def shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def print_files(run: Run, csv_copy: str | None) -> None:
    folder = Path(run.path)
    names = [
        name for name in ("report.html", RESULTS_FILE, RUN_FILE, "config.yaml") if (folder / name).exists()
    ]
    for point in run.points:
        for repeat in (each for each in point.repeats if each.traces):
            say(f"Torch trace: {shown(repeat_folder(run, point, repeat.index) / repeat.traces[0].file)}", 2)
    say(f"Saved in {shown(folder)}: {', '.join(names)}, points/", hang=2)
    if csv_copy and Path(csv_copy).is_file():
        say(f"CSV: {csv_copy}", hang=2)
