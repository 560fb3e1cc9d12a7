"""results.csv: upstream's columns first, then ours."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from profile_generation.protocol.scrubbing import plain
from profile_generation.report.guard import costing_only
from profile_generation.report.sections import COLUMNS
from profile_generation.report.table import Column
from profile_generation.store.files import write_text
from profile_generation.store.schema.run import Point, Run, model_of
from profile_generation.workload.key import named_axes


def cell(value: object, decimals: int | None = 3) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float):
        return repr(value) if decimals is None else f"{value:.{decimals}f}"
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, default=str)


def _defused(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not text.lstrip().startswith(("=", "+", "-", "@")):
        return text
    try:
        return text if math.isfinite(float(text)) else "'" + text
    except ValueError:
        return "'" + text


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_defused(plain(v) if isinstance(v, str) else cell(v)) for v in row] for row in rows)
    return text.getvalue()


#: Axes whose values a fixed column already shows.
_SHOWN_AXES = ("backend", "model", "max_batch_size", "session_len")


def _axis_column(key: str, taken: set[str]) -> Column:
    name = f"vary_{key}" if key in taken else key
    return Column(name, lambda point: named_axes(point).get(key), None)


def _cell_of(point: Point, column: Column) -> str:
    with costing_only(f"the CSV's {column.name} of {point.id}"):
        return cell(column.value(point), column.decimals)
    return ""


#: By point id: the header under which its row was made, and that row.
KnownRows = dict[str, tuple[str, str]]


def columns_of(run: Run) -> list[Column]:
    columns = [*COLUMNS, Column("model", lambda point: model_of(run, point))]
    taken = {column.name for column in columns}
    axes = dict.fromkeys(key for point in run.points for key in named_axes(point) if key not in _SHOWN_AXES)
    columns += [_axis_column(key, taken) for key in axes]
    return sorted(columns, key=lambda column: column.since)


def write_results(run: Run, path: Path, known: KnownRows | None = None) -> None:
    """`known` keeps rows between calls. Its owner removes each point that changes."""
    known = {} if known is None else known
    columns = columns_of(run)
    header = csv_text([[column.name for column in columns]])
    for point in run.points:
        if point.id not in known or known[point.id][0] != header:
            row = [_cell_of(point, column) for column in columns]
            known[point.id] = header, csv_text([row])
    write_text(path, header + "".join(known[point.id][1] for point in run.points))
