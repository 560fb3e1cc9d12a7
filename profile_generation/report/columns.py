"""The table of results.csv as plain columns, unrounded."""

from __future__ import annotations

import json
import math
from typing import Any

from profile_generation.report.csv_file import columns_of
from profile_generation.store.schema.run import Run

_INT64 = range(-(2**63), 2**63)


def result_columns(run: Run) -> dict[str, list[Any]]:
    return {
        column.name: _of_one_type([_plain(column.value(point)) for point in run.points])
        for column in columns_of(run)
    }


def _plain(value: object) -> object:
    """None for what is an empty cell in the CSV."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):  # a file name that is not UTF-8 has lone surrogates, which polars refuses
        return value.encode(errors="replace").decode() or None
    return value


def _of_one_type(values: list[Any]) -> list[Any]:
    """polars refuses a mixed column, and a varied setting may be 1, 0.5, "auto" or a mapping."""
    kinds = {
        object if isinstance(value, int) and value not in _INT64 else type(value)
        for value in values
        if value is not None
    }
    if len(kinds) <= 1 and kinds <= {bool, int, float, str}:
        return values
    if kinds == {int, float}:
        return [None if value is None else float(value) for value in values]
    return [v if v is None or isinstance(v, str) else json.dumps(v, default=str) for v in values]
