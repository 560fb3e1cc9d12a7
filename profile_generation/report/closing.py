"""The one table that a run ends with, in as many columns as fit."""

from __future__ import annotations

from dataclasses import replace

from profile_generation.analysis.capacity import TOO_SHORT, why_missed
from profile_generation.analysis.cost import sustained
from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import too_few
from profile_generation.analysis.nodes import engine_text
from profile_generation.report.layout import sparing
from profile_generation.report.sections import capacities
from profile_generation.report.sections.latency import SIMULATED, gib_per_gpu
from profile_generation.report.table import (
    ABSENT,
    Table,
    at,
    figure,
    label,
    marked,
    objective_figure,
    qualified,
    source_notes,
)
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point, Run
from profile_generation.store.schema.traffic import Slo

#: A row's cells, by their headers.
Row = dict[str, str]
_NAMES = {"ttft_ms": "TTFT", "itl_ms": "ITL", "first_answer_ms": "answer"}
_PERCENTILES = [("ttft_ms", 50), ("ttft_ms", 99), ("itl_ms", 50), ("itl_ms", 95), ("itl_ms", 99)]
_SOURCES = {
    "metrics.output_tok_per_s": "tok/s",
    "metrics.ttft_ms": "TTFT",
    "metrics.itl_ms": "ITL",
    "metrics.first_answer_ms": "answer",
    "metrics.chunk_gap_ms": "gap",
    "memory.gpu_peak_bytes": "GiB",
    "cost": "cost",
}
#: The columns that make room in a narrow terminal, in the order in which they go.
_SPARE = (
    "total\ntok/s",
    "ITL\np95 ms",
    "worst\ngap ms",
    "requests\n/s",
    "requests\nok",
    "ITL\np99 ms",
    "TTFT\np99 ms",
    "sustained\ntok/s",
)


def closing_table(run: Run, width: int) -> Table:
    if capacities.has_several(run):
        return capacities.ranking(run)
    if run.command == "capacity":
        title = "Probes" if telling(run) is run.points else "Deciding probes"
        rows = [_probe_row(point) for point in sorted(telling(run), key=_load)]
    else:
        title, rows = "Latency and throughput", [row for point in run.points for row in _rows(run, point)]
    engines = {engine_text(each) for point in run.points for each in point.repeats if each.engine}
    if any(point.simulated for point in run.points):
        title += f" ({SIMULATED}{'' if all(p.simulated for p in run.points) else ' for backend simulated'})"
    elif len(engines) == 1:
        title += f" of {engines.pop()}"
    headers = list(dict.fromkeys(header for row in rows for header in row))
    if all(point.status == "ok" for point in run.points):
        headers = [header for header in headers if header != "status"]
    cells = [[row.get(header, "") for header in headers] for row in rows]
    table = sparing(Table(title, headers, cells), width, _SPARE)
    if table.headers in ([], ["point", "status"]):  # The failures beneath say all that it would.
        return Table(title, [], [])
    return replace(table, notes=_notes(run, table))


def telling(run: Run) -> list[Point]:
    """The points that matter at the end. In a search, those are the probes on either side of an answer."""
    if not run.capacity or run.capacity.outcome == "unfinished":
        return run.points
    searches = [one for each in run.capacities or [run.capacity] for one in each.repeats or [each]]
    # Among several searches, an engine that cannot load is one of the answer's doubts.
    searches = [each for each in searches if not (each.load_error and capacities.has_several(run))]
    ends = {end for each in searches for end in (each.point, each.missed_point)}
    return [point for point in run.points if point.id in ends]


def _load(point: Point) -> tuple[float, float, int]:
    return point.replay_speed or 0, point.rate or 0, point.concurrency or 0


def _probe_row(point: Point) -> Row:
    """On the basis that the search judged."""
    binding, rate = why_missed(point), sustained(point).output_tok_per_s
    verdict = "pass" if not binding else "too short" if binding in TOO_SHORT else "miss"
    row = {"point": label(point), "verdict": verdict if point.status == "ok" else point.status}
    row["sustained\ntok/s"] = qualified(figure(rate), estimated(point, "metrics", "output_tok_per_s"))
    return row | _objectives(point.slo) | _cost(point)


def _rows(run: Run, point: Point) -> list[Row]:
    """The point's row, and beneath it those of its groups."""
    memory = marked(gib_per_gpu(point.memory), point.sources.get("memory.gpu_peak_bytes", ""))
    own = {"point": label(point), "status": point.status} | _figures(run, point, point.metrics)
    own |= {"GiB\n/GPU": memory} | _objectives(point.slo) | _cost(point)
    groups = [
        {"point": f"  {group.name}"} | _figures(run, point, group.metrics) | _objectives(group.slo)
        for group in point.groups
    ]
    return [own, *groups]


def _figures(run: Run, point: Point, metrics: Metrics) -> Row:
    def cell(name: str, value: float | None, thin: bool = False) -> str:
        return ABSENT if value is None else qualified(figure(value), estimated(point, "metrics", name), thin)

    ok, failed = metrics.requests_ok, metrics.requests_failed or 0
    # Under this header the column is never spared.
    requests = "ok\nof all" if any(each.metrics.requests_failed for each in run.points) else "requests\nok"
    row = {requests: ABSENT if ok is None else f"{ok:,}/{ok + failed:,}"}
    if run.command == "throughput" or any(each.rate for each in run.points):
        row["requests\n/s"] = figure(metrics.requests_per_s)
    row["output\ntok/s"] = cell("output_tok_per_s", metrics.output_tok_per_s)
    row["total\ntok/s"] = cell("total_tok_per_s", metrics.total_tok_per_s)
    reasoned = any(each.metrics.requests_reasoned for each in run.points)
    for name, percent in _PERCENTILES + ([("first_answer_ms", 50)] if reasoned else []):
        found = getattr(metrics, name)
        value = getattr(found, f"p{percent}")
        row[f"{_NAMES[name]}\np{percent} ms"] = cell(name, value, too_few(found, percent))
    return row | {"worst\ngap ms": cell("chunk_gap_ms", metrics.chunk_gap_ms.max)}


def _objectives(slo: Slo | None) -> Row:
    return {
        str(each).replace("<=", "\n<="): objective_figure(each) + ("" if each.met else " miss")
        for each in (slo.objectives if slo else ())
    }


def _cost(point: Point) -> Row:
    cost = at("cost.cost_per_million_output_tokens")(point)
    return {"cost, 1M\noutput": marked(cost, point.sources.get("cost", ""))}


def _notes(run: Run, table: Table) -> list[str]:
    cells = [cell for row in table.rows for cell in row[1:]]
    notes = [line for line in source_notes(run.points, _SOURCES) if not line.startswith(ABSENT)]
    notes = [line for line in notes if any(cell.startswith(line[0]) for cell in cells)]
    if any(cell.endswith("*") for cell in cells):
        notes.append("* too few samples for this percentile; measure more requests.")
    fields = dict.fromkeys(p._inputs.group_by for p in run.points if p.groups and p._inputs)
    if fields and run.command != "capacity":
        notes.append(f"Indented rows are the groups by {' or '.join(map(str, fields))}.")
    if any(repeat.host_shared for point in run.points for repeat in point.repeats):
        notes.append("Host shared: points ran side by side. Measure a close call again alone.")
    return notes
