"""The cost of each point's tokens."""

from __future__ import annotations

from collections.abc import Iterable

from profile_generation.analysis.cost import gpus_of
from profile_generation.report.table import (
    ABSENT,
    Column,
    Table,
    at,
    figure,
    marked,
    row_name,
    source_notes,
    titled,
)
from profile_generation.store.schema.run import Point, Run

_COSTS = ("cost_per_million_output_tokens", "cost_per_million_tokens")
COLUMNS = [Column(name, at(f"cost.{name}"), 6, since=(0, 2)) for name in _COSTS]
_GPU_NOTES = {
    "assumed": "~ No GPU was seen, so the count is the one that the settings ask for.",
    "unknown": "? The server's GPUs are unknown, so a price counts for all of it. Give --server-gpus N.",
}


def gpu_cell(gpus: int | None, source: str | None) -> str:
    return ABSENT if gpus is None else {"assumed": f"~{gpus}", "unknown": "?"}.get(source or "", str(gpus))


def gpu_notes(sources: Iterable[str | None]) -> list[str]:
    return [_GPU_NOTES[source] for source in dict.fromkeys(sources) if source in _GPU_NOTES]


def _row(point: Point, gpus: str) -> list[str]:
    costs = (marked(at(f"cost.{name}")(point), point.sources.get("cost", "")) for name in _COSTS)
    return [row_name(point), gpus, figure(at("cost.output_tok_per_s")(point)), *costs]


def tables(run: Run) -> list[Table]:
    priced = [(p, gpus_of(p, p._inputs)) for p in run.points if p._inputs and p._inputs.gpu_hour_price]
    if not priced:
        return []
    points = [point for point, _ in priced]
    headers = ["point", "GPUs", "output\ntok/s", "a million\noutput tokens", "a million tokens,\nprompts too"]
    notes = [
        "--gpu-hour-price × GPUs ÷ the throughput: the steady state's, unless the sessions started together.",
        *gpu_notes(source for _, (_, source) in priced),
        *source_notes(points, {"cost": "Cost"}),
    ]
    rows = [_row(point, gpu_cell(*gpus)) for point, gpus in priced]
    return [Table(titled("Cost", points), headers, rows, notes, detail=run.command == "capacity")]
