"""Energy and the GPUs' sensors."""

from __future__ import annotations

from profile_generation.report.marks import marked, source_notes, titled
from profile_generation.report.table import Column, Table, figure, label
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


def _column(name: str) -> Column:
    decimals = 6 if name == "joules_per_output_token" else 1
    return Column(name, lambda point: getattr(point.energy, name) if point.energy else None, decimals)


COLUMNS = [_column(name) for name in _HEADERS]


def _cell(point: Point, name: str) -> str:
    return marked(figure(getattr(point.energy, name)), point.sources.get(f"energy.{name}", ""))


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if point.energy]
    if not points:
        return []
    rows = [[label(point), *(_cell(point, name) for name in _HEADERS)] for point in points]
    notes = [
        "Over the measured window. Energy and power are the whole boards', summed over the engine's GPUs."
    ]
    notes += source_notes(
        points, {f"energy.{name}": text.replace("\n", " ") for name, text in _HEADERS.items()}
    )
    return [Table(titled("Energy and GPU health", points), ["point", *_HEADERS.values()], rows, notes)]
