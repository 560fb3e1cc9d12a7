"""Who was slow: the latencies and objectives of each group of `--group-by`."""

from __future__ import annotations

from profile_generation.analysis.latency import too_few
from profile_generation.report.sections.latency import (
    DISTRIBUTION_HEADERS,
    distribution_cells,
    percentile_cell,
)
from profile_generation.report.sections.traffic import objective_cells, objective_headers
from profile_generation.report.table import (
    Column,
    Table,
    count,
    figure,
    row_name,
    source_notes,
    titled,
)
from profile_generation.store.schema.run import Point, Run

COLUMNS: list[Column] = []
_SHORT_NAMES = {
    "ttft_ms": "TTFT",
    "itl_ms": "ITL",
    "chunk_gap_ms": "gap",
    "tpot_ms": "TPOT",
    "e2e_ms": "e2e",
    "first_answer_ms": "answer",
}


def tables(run: Run) -> list[Table]:
    by_field: dict[str, list[Point]] = {}
    for point in run.points:
        if point._inputs and point._inputs.group_by:
            by_field.setdefault(point._inputs.group_by, []).append(point)
    found = []
    for field, points in by_field.items():
        # A search has many probes, and the terminal shows only the two on either side of its answer.
        answers = run.capacities or filter(None, [run.capacity])
        ends = {end for each in answers for end in (each.point, each.missed_point)}
        chosen = [point for point in points if point.id in ends] or points
        found += [_latencies(field, chosen), _objectives(field, chosen), _distributions(field, points)]
    return [table for table in found if table.rows or (table.notes and not table.detail)]


def _notes(points: list[Point], rows: list[list[str]]) -> list[str]:
    notes = source_notes(points, {"groups": "Groups"})
    if any(cell.endswith("*") for row in rows for cell in row[2:]):
        notes.append("* too few samples for this percentile; measure more requests.")
    if any(cell.startswith("~") for row in rows for cell in row[2:]):
        notes.append("~ an estimate, as for the whole point.")
    return notes


def _latencies(field: str, points: list[Point]) -> Table:
    groups = [(point, group) for point in points for group in point.groups]
    names = [name for name in _SHORT_NAMES if any(getattr(group.metrics, name).count for _, group in groups)]
    shown = [(name, percent) for name in names for percent in (50, 99)]
    rows = []
    for point, group in groups:
        found = group.metrics
        means = (
            tokens and tokens / (found.requests_ok or 1)
            for tokens in (found.input_tokens, found.output_tokens)
        )
        rows.append(
            [
                row_name(point),
                group.name,
                count(found.requests_ok),
                count(found.requests_failed),
                *map(figure, means),
                *(percentile_cell(point, found, *each) for each in shown),
            ]
        )
    headers = ["point", field, "ok", "failed", "mean\nprompt", "mean\noutput"]
    headers += [f"{_SHORT_NAMES[name]}\np{percent} ms" for name, percent in shown]
    return Table(titled(f"Latency by {field}", points), headers, rows, _notes(points, rows))


def _objectives(field: str, points: list[Point]) -> Table:
    judged = [(point, group, group.slo) for point in points for group in point.groups if group.slo]
    rows = [
        [row_name(point), group.name, *objective_cells(slo, group.metrics, point.incomplete)]
        for point, group, slo in judged
    ]
    headers = ["point", field, *(objective_headers(judged[0][2]) if judged else [])]
    thin = any(
        too_few(getattr(group.metrics, each.metric), float(each.statistic[1:]))
        for _, group, slo in judged
        for each in slo.objectives
        if each.statistic.startswith("p")
    )
    notes = ["Some groups have too few samples for an objective's percentile."] if thin else []
    tones = {
        (row, 2): "bad" for row, (point, _, slo) in enumerate(judged) if not (slo.met or point.incomplete)
    }
    return Table(titled(f"Objectives by {field}", points), headers, rows, notes, tones=tones)


def _distributions(field: str, points: list[Point]) -> Table:
    rows = [
        [row_name(point), group.name, *distribution_cells(point, group.metrics, name)]
        for point in points
        for group in point.groups
        for name in _SHORT_NAMES
        if getattr(group.metrics, name).count
    ]
    headers = ["point", field, *DISTRIBUTION_HEADERS]
    return Table(
        titled(f"Distributions by {field}", points), headers, rows, _notes(points, rows), detail=True
    )
