"""The spread of repeated points."""

from __future__ import annotations

from functools import partial

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import too_few
from profile_generation.analysis.named import METRICS, PER_GPU
from profile_generation.report.table import (
    ABSENT,
    GIB,
    Column,
    Table,
    figure,
    qualified,
    row_name,
    titled,
)
from profile_generation.store.schema.run import Point, Run

_SHOWN = {
    "output_tok_per_s": "output\ntok/s",
    "ttft.p50": "ttft p50\nms",
    "tpot.p50": "tpot p50\nms",
    "itl.p99": "itl p99\nms",
    PER_GPU: "mem\nGiB",
}


def _half_width(name: str, point: Point) -> float | None:
    found = point.intervals.get(name)
    return found.high - found.mean if found and point.status == "ok" else None


COLUMNS = [
    Column("output_tok_per_s_ci95", partial(_half_width, "output_tok_per_s")),
    Column("ttft_p50_ms_ci95", partial(_half_width, "ttft.p50")),
    Column("tpot_p50_ms_ci95", partial(_half_width, "tpot.p50")),
]


def _thin(point: Point, name: str) -> bool:
    metric = METRICS[name]
    return any(metric.percent and too_few(metric.distribution(r), metric.percent) for r in point.repeats)


def _cell(point: Point, name: str) -> str:
    found, metric = point.intervals.get(name), METRICS[name]
    if found is None:
        return ABSENT
    scale = GIB if metric.unit == "bytes" else 1
    text = f"{figure(found.mean / scale)} ± {figure((found.high - found.mean) / scale)}"
    return qualified(text, estimated(point, *metric.path), _thin(point, name))


def _count(point: Point) -> str:
    ok = sum(repeat.status == "ok" for repeat in point.repeats)
    return str(ok) if ok == len(point.repeats) else f"{ok} of {len(point.repeats)}"


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if point.intervals]
    if not points:
        return []
    names = [name for name in _SHOWN if any(name in point.intervals for point in points)]
    rows = [[row_name(point), _count(point), *(_cell(point, name) for name in names)] for point in points]
    notes = ["The mean of the repeats' own figures ± half its 95% interval. Other tables pool the repeats."]
    shown = [(point, name) for point in points for name in names if name in point.intervals]
    if any(_thin(point, name) for point, name in shown):
        notes.append("* A repeat has too few samples for this percentile.")
    if any(estimated(point, *METRICS[name].path) for point, name in shown):
        notes.append("~ An estimate.")
    headers = ["point", "repeats\nok", *(_SHOWN[name] for name in names)]
    return [Table(titled("Repeats", points), headers, rows, notes)]
