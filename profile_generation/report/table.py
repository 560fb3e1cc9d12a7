"""The columns and tables that a topic offers, and how a figure is written in them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from profile_generation.store.schema.run import Point, has_warning
from profile_generation.store.schema.traffic import Objective
from profile_generation.workload.key import name_of

ABSENT = "–"
GIB = 2**30
#: The most points that one sentence names.
MOST_NAMED = 3
#: The sign before a figure, by the kind of its source.
_MARKS = {"estimated": "~", "engine": "†"}
_NUMERIC = re.compile(r"[-+−–±~†≈≥≤]?$|[-+−±~†≈≥≤]?\s?\d[\d,.]*(?![\d,.]*[→\w])")


@dataclass(frozen=True)
class Column:
    """A CSV column. Its name is public. None is an empty cell."""

    name: str
    value: Callable[[Point], object]
    #: None leaves it unrounded, for a value that tells rows apart.
    decimals: int | None = 3
    #: The release that added it. Later releases' columns come last, so that no released column moves.
    since: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class Table:
    """Plain text, shown in the terminal, Markdown and HTML alike. A header may hold one line break."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    #: Shown in the reports, and left out of the terminal to keep that short.
    detail: bool = False
    #: The cells that a page colours as "good" or "bad", by row and column.
    tones: dict[tuple[int, int], str] = field(default_factory=dict)


class RowName(str):
    """The first cell of a point's row. It carries the id, since two probes of a search may share a label."""

    point_id: str


def trimmed(table: Table) -> Table:
    """The table without its empty columns, and without rows if only their names are left. The notes say why."""
    kept = [n for n in range(len(table.headers)) if any(row[n] not in ("", ABSENT) for row in table.rows)]
    if len(kept) == len(table.headers):
        return table
    if kept in ([], [0]):
        return replace(table, headers=[], rows=[], tones={})
    return replace(
        table,
        headers=[table.headers[n] for n in kept],
        rows=[[row[n] for n in kept] for row in table.rows],
        tones={(row, kept.index(n)): tone for (row, n), tone in table.tones.items() if n in kept},
    )


def tidied(tables: Iterable[Table], title: str = "Not measured") -> list[Table]:
    """The tables, trimmed. One last table has the reasons of those that had nothing in them."""
    kept, reasons = [], []
    for table in tables:
        if (shown := trimmed(table)).rows or not table.rows:
            kept.append(shown)
        else:
            reasons += [f"{table.title}. {note.removeprefix(ABSENT).strip()}" for note in table.notes]
    return [*kept, Table(title, [], [], reasons)] if reasons else kept


def at(path: str) -> Callable[[Point], Any]:
    """Reads a figure by its dotted name. It is None where a part on the way is absent."""

    def read(part: Any) -> Any:
        for name in path.split("."):
            part = None if part is None else getattr(part, name)
        return part

    return read


def numeric_columns(table: Table) -> list[bool]:
    """The columns to align right: those after the first whose cells are empty or begin with a number."""
    return [i > 0 and all(_NUMERIC.match(row[i]) for row in table.rows) for i in range(len(table.headers))]


def figure(value: float | None) -> str:
    """A number with at least three significant digits, without an exponent."""
    if value is None:
        return ABSENT
    size = abs(value)
    decimals = (
        0 if size >= 100 or size == 0 else 1 if size >= 10 else 2 if size >= 1 else 3 if size >= 0.01 else 6
    )
    return f"{value:,.{decimals}f}"


def objective_figure(objective: Objective) -> str:
    """Its value, with more decimals where rounding would put it on the wrong side of its limit."""
    value_ms, limit_ms, text = objective.value_ms, objective.limit_ms, figure(objective.value_ms)
    for decimals in range(len(text.partition(".")[2]) + 1, 7):
        if value_ms is None or (float(text.replace(",", "")) <= limit_ms) == (value_ms <= limit_ms):
            break
        text = f"{value_ms:,.{decimals}f}"
    return text


def count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def size_unit(value_bytes: float) -> tuple[str, int]:
    """The unit to show a size in, and the bytes in one of it."""
    return next(((u, s) for u, s in (("GiB", GIB), ("MiB", 2**20)) if abs(value_bytes) >= s), ("KiB", 1024))


def size(value_bytes: float | None) -> str:
    unit, scale = size_unit(value_bytes or 0)
    return ABSENT if value_bytes is None else f"{figure(value_bytes / scale)} {unit}"


def marked(value: float | None, source: str, show: Callable[[Any], str] = figure) -> str:
    """A figure, with a sign if it is an estimate or the engine's word. `source` is as in `Point.sources`."""
    return ABSENT if value is None else _MARKS.get(source.partition(":")[0], "") + show(value)


def qualified(text: str, estimate: bool, thin: bool = False) -> str:
    """A cell, with `~` for an estimate and `*` for a percentile of too few samples."""
    return f"{'~' if estimate else ''}{text}{'*' if thin else ''}"


def titled(title: str, points: list[Point]) -> str:
    return f"{title} (simulated)" if any(point.simulated for point in points) else title


def source_notes(points: list[Point], names: dict[str, str]) -> list[str]:
    """One line for each distinct estimate or absence. `names` has the words for each key of `sources`."""
    found: dict[tuple[str, str], dict[str, None]] = {}
    for key, words in names.items():
        for point in points:
            kind, _, why = point.sources.get(key, "").partition(": ")
            if why:
                found.setdefault((kind, why), {})[words] = None
    return [f"{_MARKS.get(kind, ABSENT)} {', '.join(named)}: {why}." for (kind, why), named in found.items()]


def label(point: Point) -> str:
    """The point's name in every table and chart. It says so if the point did not run as it is named."""
    if point.incomplete:
        return f"{name_of(point)} (incomplete)"
    if has_warning(point, "concurrency_not_reached") and (peak := point.metrics.peak_concurrency):
        return f"{name_of(point)} (only {peak:,} in flight)"
    return name_of(point)


def row_name(point: Point, suffix: str = "") -> RowName:
    name = RowName(label(point) + suffix)
    name.point_id = point.id
    return name


def some(items: Sequence[str], most: int) -> str:
    """A short list in words, such as `a, b and 5 more`."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def names(points: Sequence[Point]) -> str:
    return some([label(point) for point in points], MOST_NAMED)
