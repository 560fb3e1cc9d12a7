"""Where first-token time went, and the sentence that says so."""

from __future__ import annotations

from dataclasses import dataclass

from profile_generation.analysis.explain.first_token import KEY, PARTS
from profile_generation.report.table import (
    Column,
    Table,
    at,
    figure,
    label,
    marked,
    row_name,
    source_notes,
    titled,
)
from profile_generation.store.schema.first_token import FirstTokenSplits, Split
from profile_generation.store.schema.run import Point, Run

#: Each part's heading, and the words that follow a time in a sentence.
_WORDS = {
    "session_wait": ("wait for\na session", "waiting for a free session"),
    "late_send": ("late\nsend", "waiting for the profiler to send"),
    "connection": ("connection,\nupload", "connecting and uploading"),
    "queue": ("engine's\nqueue", "in the engine's queue"),
    "others_prefill": ("others'\nprefill", "behind others' prefill"),
    "own_prefill": ("own\nprefill", "on prefill"),
    "loop_lag": ("blocked\nevent loop", "behind a blocked event loop"),
    "unknown": ("not\nknown", "on something that was not recorded"),
}

COLUMNS = [
    Column("ttft_median_cause", at(f"{KEY}.median.cause"), since=(0, 2)),
    Column("ttft_slowest_cause", at(f"{KEY}.slowest.cause"), since=(0, 2)),
    Column("loop_lag_max_ms", at("explanation.loop_lag.max_ms"), since=(0, 2)),
]


@dataclass(frozen=True)
class Verdict:
    """The point whose slowest first tokens were the slowest of the run, and where their time went."""

    point: Point
    splits: FirstTokenSplits
    #: The run has other points, so a sentence must name this one.
    among_others: bool

    @property
    def slowest(self) -> str:
        count = self.point.metrics.ttft_ms.count
        who = "The slowest 1%" if count >= 100 else f"The slowest of {count}" if count > 1 else "The request"
        return _sentence(who + (f" at {label(self.point)}" if self.among_others else ""), self.splits.slowest)

    @property
    def median(self) -> str:
        return _sentence("The median request", self.splits.median)


def verdict(run: Run) -> Verdict | None:
    found = [Verdict(point, splits, len(run.points) > 1) for point, splits in _split_points(run)]
    return max(found, key=lambda each: each.splits.slowest.ttft_ms, default=None)


def tables(run: Run) -> list[Table]:
    """The terminal shows one point, and the reports all of them."""
    if not (worst := verdict(run)):
        return []
    shown = _table("Where the slowest first token's time went, ms", [(worst.point, worst.splits)], False)
    shown.notes.append(worst.slowest)
    everyone = _split_points(run)
    return [shown, _table("Where first-token time went, ms", everyone, True)] if everyone[1:] else [shown]


def _split_points(run: Run) -> list[tuple[Point, FirstTokenSplits]]:
    return [(point, splits) for point in run.points if (splits := at(KEY)(point))]


def _table(title: str, split_points: list[tuple[Point, FirstTokenSplits]], detail: bool) -> Table:
    points = [point for point, _ in split_points]
    rows = [
        (point, name, split)
        for point, splits in split_points
        for name, split in (("median", splits.median), ("slowest 1%", splits.slowest))
    ]
    # These parts belong to some kinds of run only, and the others need no column for them.
    occasional = ("session_wait", "late_send", "connection", "loop_lag")
    parts = [
        part
        for part in PARTS
        if part not in occasional or any(split.ms_by_part.get(part) for _, _, split in rows)
    ]
    cells = [
        [row_name(point), name, figure(split.ttft_ms)]
        + [_cell(split.ms_by_part.get(part), point.sources.get(f"{KEY}.{part}", "")) for part in parts]
        for point, name, split in rows
    ]
    headers = ["point", "requests", "first\ntoken", *(_WORDS[part][0] for part in parts)]
    notes = source_notes(points, {f"{KEY}.{part}": _WORDS[part][0].replace("\n", " ") for part in parts})
    return Table(titled(title, points), headers, cells, notes, detail=detail)


def _cell(ms: float | None, source: str) -> str:
    return marked(None if ms is None else round(ms, 2), source)


def _sentence(who: str, split: Split) -> str:
    words = _WORDS[split.cause][1]
    if split.cause == "others_prefill" and split.behind_prompt_tokens:
        words = f"behind the prefill of {_about(split.behind_prompt_tokens)}-token prompts"
    elif split.cause == "own_prefill":
        words = f"in the prefill of its {split.prompt_tokens:,.0f} tokens and any batched with them"
    part_ms = split.ms_by_part[split.cause] or 0
    return (
        f"{who} took {_time(split.ttft_ms)} to a first token, {_time(part_ms)} of it {words}; {split.remedy}."
    )


def _about(tokens: float) -> str:
    """Two significant digits, since it is a mean of several prompts."""
    return f"{float(f'{tokens:.2g}'):,.0f}"


def _time(ms: float) -> str:
    return f"{figure(ms / 1e3)} s" if ms >= 1e3 else f"{figure(ms)} ms"
