"""One module a topic: its CSV columns and its tables."""

from __future__ import annotations

from profile_generation.report.guard import costing_only
from profile_generation.report.sections import (
    answer,
    capacities,
    capacity,
    client,
    cost,
    energy,
    engine,
    explain,
    first_token,
    groups,
    images,
    latency,
    memory,
    placement,
    repeats,
    trace,
    traffic,
)
from profile_generation.report.table import Column, Table
from profile_generation.store.schema.run import Run

_TOPICS = (
    latency,
    answer,
    memory,
    energy,
    engine,
    client,
    images,
    traffic,
    groups,
    cost,
    capacity,
    capacities,
    repeats,
    first_token,
    explain,
    trace,
    placement,
)
COLUMNS: list[Column] = [column for topic in _TOPICS for column in topic.COLUMNS]


def tables(run: Run) -> list[Table]:
    found: list[Table] = []
    left_out: list[str] = []
    for topic in _TOPICS:
        with costing_only(f"the tables on {topic.__name__.rpartition('.')[2]}", left_out):
            found += topic.tables(run)
    return [*found, Table("Missing tables", [], [], left_out)] if left_out else found
