"""The time to a reasoning model's answer."""

from __future__ import annotations

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import too_few
from profile_generation.report.table import (
    ABSENT,
    Column,
    Table,
    at,
    count,
    figure,
    qualified,
    row_name,
)
from profile_generation.store.schema.run import Point, Run

COLUMNS = [
    Column(f"first_answer_{statistic}_ms", at(f"metrics.first_answer_ms.{statistic}"), since=(0, 2))
    for statistic in ("mean", "p50", "p99", "max")
]
_PERCENTS = (50, 95, 99)


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if point.metrics.requests_reasoned]
    if not points:
        return []
    headers = ["point", "requests\nok", "reasoned", "answered", "TTFT\np50 ms"]
    headers += [f"answer\np{percent} ms" for percent in _PERCENTS]
    notes = ["Answer: time to the first token after the reasoning. TTFT stops at any token that is streamed."]
    if any(too_few(point.metrics.first_answer_ms, percent) for point in points for percent in _PERCENTS):
        notes.append("* too few samples for this percentile; measure more requests.")
    sources = dict.fromkeys(point.sources.get("metrics.first_answer_ms") for point in points)
    notes += [f"{'~' if each.startswith('estimated') else ABSENT} {each}." for each in sources if each]
    return [Table("Reasoning", headers, list(map(_row, points)), notes)]


def _row(point: Point) -> list[str]:
    metrics, found = point.metrics, point.metrics.first_answer_ms
    is_estimate = estimated(point, "metrics.first_answer_ms")
    return [
        row_name(point),
        count(metrics.requests_ok),
        count(metrics.requests_reasoned),
        count(found.count) if metrics.ttft_ms.count else ABSENT,
        qualified(figure(metrics.ttft_ms.p50), estimated(point, "metrics.ttft_ms")),
        *(
            qualified(figure(getattr(found, f"p{percent}")), is_estimate, too_few(found, percent))
            for percent in _PERCENTS
        ),
    ]
