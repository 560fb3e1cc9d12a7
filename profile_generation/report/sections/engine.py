"""The engine's own account of queueing, its prefix cache and speculative decoding."""

from __future__ import annotations

from profile_generation.report.marks import titled
from profile_generation.report.table import ABSENT, Column, Table, figure, label
from profile_generation.store.schema.engine import EngineFacts
from profile_generation.store.schema.latency import Distribution
from profile_generation.store.schema.run import Point, Run


def _facts(point: Point) -> EngineFacts:
    return point.engine_facts or EngineFacts()


def _queue_ms(point: Point) -> Distribution:
    return _facts(point).queue_ms or Distribution()


COLUMNS = [
    Column("queue_p50_ms", lambda point: _queue_ms(point).p50),
    Column("queue_p99_ms", lambda point: _queue_ms(point).p99),
    Column("cached_tokens", lambda point: _facts(point).cached_tokens),
    Column("draft_acceptance", lambda point: _facts(point).draft_acceptance, 4),
]


def _count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def _percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.1%}"


def _cells(point: Point) -> dict[str, str]:
    facts = _facts(point)
    return {
        "point": label(point),
        "queue p50\nms": figure(_queue_ms(point).p50),
        "queue p99\nms": figure(_queue_ms(point).p99),
        "most\nrunning": _count(facts.peak_running_requests),
        "most\nwaiting": _count(facts.peak_waiting_requests),
        "cached\ntokens": _count(facts.cached_tokens),
        "of the\nprompts": _percent(facts.cached_fraction),
        "drafts\naccepted": _percent(facts.draft_acceptance),
        "preemptions": _count(facts.preemptions),
    }


def _is_notable(point: Point) -> bool:
    facts = _facts(point)
    queued = any(warning.code == "engine_queued" for warning in point.warnings)
    return bool(queued or facts.cached_tokens or facts.draft_tokens or facts.preemptions)


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if point.engine_facts]
    if not points:
        return []
    rows = [_cells(point) for point in points]
    headers = [header for header in rows[0] if any(row[header] != ABSENT for row in rows)]
    return [
        Table(
            titled("As the engine reports it", points),
            headers,
            [[row[header] for header in headers] for row in rows],
            detail=not any(map(_is_notable, points)),
        )
    ]
