"""Energy and the GPUs' sensors."""

from __future__ import annotations

from profile_generation.report.table import (
    Column,
    Table,
    at,
    marked,
    row_name,
    source_notes,
    titled,
)
from profile_generation.store.schema.run import Point, Run

_HEADERS = {
    "joules_per_output_token": "J per\noutput token",
    "mean_power_w": "mean\npower W",
    "mean_utilization_percent": "mean\nutilization %",
    "max_temperature_c": "highest\n°C",
    "mean_sm_clock_mhz": "mean\nSM MHz",
    "min_sm_clock_mhz": "lowest\nSM MHz",
    "mean_memory_clock_mhz": "mean\nmemory MHz",
}
COLUMNS = [Column(name, at(f"energy.{name}"), 6 if name.startswith("joules") else 1) for name in _HEADERS]


def _cell(point: Point, name: str) -> str:
    return marked(getattr(point.energy, name), point.sources.get(f"energy.{name}", ""))


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if point.energy]
    rows = [[row_name(point), *(_cell(point, name) for name in _HEADERS)] for point in points]
    note = "Over the measured window. Energy and power are the whole boards', summed over the engine's GPUs."
    names = {f"energy.{name}": text.replace("\n", " ") for name, text in _HEADERS.items()}
    title, headers = titled("Energy and GPU health", points), ["point", *_HEADERS.values()]
    return [Table(title, headers, rows, [note, *source_notes(points, names)])] if rows else []
