"""Arrivals, steady state, prefix hits, turns and objectives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from profile_generation.report.standing import unsustained
from profile_generation.report.table import (
    ABSENT,
    Column,
    Table,
    at,
    count,
    figure,
    objective_figure,
    row_name,
    titled,
)
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.run import Point, Run
from profile_generation.store.schema.traffic import Slo, TurnFigures

#: The table of turns shows these first ones, and about so many of the rest.
_FIRST_TURNS, _MOST_TURNS = 5, 20
#: A point that is incomplete or too short neither passes nor fails.
_TONES = {"pass": "good", "fail": "bad", "queue grows": "bad"}


def _word(path: str, yes: str, no: str) -> Callable[[Point], str | None]:
    return lambda point: {True: yes, False: no}.get(at(path)(point))


def _verdict(slo: Slo, incomplete: bool) -> str:
    return "incomplete" if incomplete else "pass" if slo.met else "fail"


_growing = _word("traffic.queue_growing", "yes", "no")

COLUMNS = [
    Column("offered_rate", at("traffic.offered_rate")),
    Column("achieved_rate", at("traffic.achieved_rate")),
    Column("send_delay_p99_ms", at("traffic.send_delay_ms.p99")),
    Column("queue_growing", _growing),
    Column("steady_output_tok_per_s", at("traffic.steady.output_tok_per_s"), 2),
    Column("intended_hit_rate", at("traffic.intended_hit_rate"), 4),
    Column("observed_hit_rate", at("traffic.observed_hit_rate"), 4),
    Column("conversation_p50_ms", at("traffic.conversations.total_ms.p50"), since=(0, 2)),
    Column("conversation_p99_ms", at("traffic.conversations.total_ms.p99"), since=(0, 2)),
    Column("slo", lambda point: point.slo and _verdict(point.slo, point.incomplete)),
    Column("slo_attainment", at("slo.attainment"), 4),
    Column("goodput_requests_per_s", at("slo.goodput_requests_per_s")),
    Column("goodput_tok_per_s", at("slo.goodput_tok_per_s"), 2),
]


def tables(run: Run) -> list[Table]:
    found = [_requests(run), _arrivals(run), _steady(run), _hits(run), _conversations(run), _turns(run)]
    found.append(_objectives(run))
    return [replace(table, title=titled(table.title, run.points)) for table in found if table.rows]


def _figures(point: Point, *paths: str) -> list[str]:
    return [figure(at(path)(point)) for path in paths]


def _share(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{min(value, 0.999):.1%}" if value < 1 else "100%"


def _reasons(points: list[Point], name: str, subject: str) -> list[str]:
    sources = {point.sources.get(name, "") for point in points}
    return [f"{subject}: {each}." for each in sorted(sources) if each.startswith(("absent", "estimated"))]


def _requests(run: Run) -> Table:
    wanted = run.command == "throughput" or any(point.metrics.requests_cancelled for point in run.points)
    points = [point for point in run.points if wanted and point.metrics.requests_ok is not None]
    counts = ("requests_ok", "requests_failed", "requests_cancelled", "peak_concurrency")
    rows = [
        [
            row_name(point),
            *(count(getattr(point.metrics, name)) for name in (*counts, "input_tokens", "output_tokens")),
            *_figures(point, "metrics.duration_s", "metrics.requests_per_s"),
        ]
        for point in points
    ]
    headers = ["point", "ok", "failed", "cancelled", "most in\nflight", "input\ntokens", "output\ntokens"]
    inside = {point.traffic.tokenized_in_request for point in points if point.traffic}
    notes = ["Prompts were tokenized inside the timed request."] if inside == {True} else []
    notes += ["The profiler tokenized no prompt inside the timed request."] if inside == {False} else []
    return Table("Requests", [*headers, "duration\ns", "requests\n/s"], rows, notes)


def _arrivals(run: Run) -> Table:
    rows = [
        [
            row_name(point),
            *_figures(point, "traffic.offered_rate", "traffic.achieved_rate"),
            *_figures(point, "traffic.send_delay_ms.p50", "traffic.send_delay_ms.p99"),
            count(point.metrics.peak_concurrency),
            _growing(point) or ABSENT,
        ]
        for point in run.points
        if point.traffic and point.traffic.send_delay_ms
    ]
    headers = ["point", "offered\n/s", "achieved\n/s", "send delay\np50 ms", "send delay\np99 ms"]
    notes = ["Latency counts from the scheduled time, so it includes the send delay."]
    notes += _reasons(run.points, "traffic.achieved_rate", "Achieved")
    notes += _reasons(run.points, "traffic.queue_growing", "Queue")
    return Table("Arrivals", [*headers, "most in\nflight", "queue\ngrows"], rows, notes)


def _steady(run: Run) -> Table:
    points = [point for point in run.points if point.traffic]
    names = ("ramp_s", "window_s", "drain_s", "output_tok_per_s", "ttft_ms.p50", "ttft_ms.p99", "itl_ms.p99")
    rows = [[row_name(p), *_figures(p, *(f"traffic.steady.{name}" for name in names))] for p in points]
    headers = ["point", "ramp\ns", "steady\ns", "drain\ns", "output\ntok/s", "TTFT p50\nms", "TTFT p99\nms"]
    burst = any(point.traffic and point.traffic.opening_burst for point in points)
    included = "ramp, drain and the opening burst (see --stagger)" if burst else "ramp and drain"
    notes = [f"Figures in the other tables include {included}."]
    notes += _reasons(points, "traffic.steady", "Window")
    return Table("Steady state", [*headers, "ITL p99\nms"], rows, notes, detail=run.command == "capacity")


def _hits(run: Run) -> Table:
    rows = [
        [row_name(point), _share(point.traffic.intended_hit_rate), _share(point.traffic.observed_hit_rate)]
        for point in run.points
        if point.traffic and point.traffic.intended_hit_rate is not None
    ]
    notes = _reasons(run.points, "traffic.observed_hit_rate", "Observed")
    return Table("Prefix cache hits, of prompt tokens", ["point", "intended", "observed"], rows, notes)


def _conversations(run: Run) -> Table:
    rows = []
    for point in run.points:
        if found := point.traffic and point.traffic.conversations:
            times_ms = (
                found.total_ms.p50,
                found.total_ms.max,
                found.in_requests_ms.p50,
                found.in_requests_ms.max,
            )
            times = [figure(each and each / 1e3) for each in times_ms]
            rows.append([row_name(point), count(found.begun), count(found.completed), *times])
    headers = ["point", "begun", "completed", "total\np50 s", "total\nmax s"]
    headers += ["in requests\np50 s", "in requests\nmax s"]
    notes = [
        "The total includes think time.",
        *_reasons(run.points, "traffic.conversations", "Conversations"),
    ]
    return Table("Whole conversations", headers, rows, notes, detail=run.command == "capacity")


def _shown(turns: list[TurnFigures]) -> list[TurnFigures]:
    """An agent takes hundreds of turns, so the later ones are thinned out."""
    step = math.ceil(len(turns) / _MOST_TURNS)
    return [each for each in turns if each.turn <= _FIRST_TURNS or each.turn % step == 0 or each is turns[-1]]


def _turns(run: Run) -> Table:
    rows = [
        [
            row_name(point),
            *map(count, (turn.turn, turn.requests_ok, turn.requests_failed)),
            *map(figure, (turn.prompt_tokens, turn.output_tokens, turn.ttft_ms.p50, turn.ttft_ms.p99)),
            *map(figure, (turn.tpot_ms.mean, turn.e2e_ms.mean)),
        ]
        for point in run.points
        for turn in _shown(point.traffic.turns if point.traffic else [])
    ]
    headers = ["point", "turn", "ok", "failed", "prompt\ntokens", "output\ntokens", "TTFT p50\nms"]
    headers += ["TTFT p99\nms", "TPOT mean\nms", "e2e mean\nms"]
    notes = _reasons(run.points, "traffic.turns", "History")
    if len(rows) < sum(len(point.traffic.turns) for point in run.points if point.traffic):
        notes.append("Some later turns are left out here. run.json has them all.")
    return Table("Turns", headers, rows, notes, detail=run.command == "capacity")


def objective_headers(slo: Slo) -> list[str]:
    names = [str(objective).replace("<=", "\n<=") for objective in slo.objectives]
    return ["verdict", *names, "failed", "requests\nwithin", "goodput\nreq/s", "goodput\ntok/s"]


def objective_cells(slo: Slo, metrics: Metrics, incomplete: bool) -> list[str]:
    return [
        _verdict(slo, incomplete),
        *(objective_figure(each) + ("" if each.met else " miss") for each in slo.objectives),
        count(metrics.requests_failed),
        _share(slo.attainment),
        *map(figure, (slo.goodput_requests_per_s, slo.goodput_tok_per_s)),
    ]


def _objectives(run: Run) -> Table:
    judged = [(point, point.slo) for point in run.points if point.slo]
    rows, tones = [], {}
    for row, (point, slo) in enumerate(judged):
        verdict, *cells = objective_cells(slo, point.metrics, point.incomplete)
        if verdict == "pass":
            verdict = unsustained(point) or verdict
        rows.append([row_name(point), verdict, *cells])
        if verdict in _TONES:
            tones[row, 1] = _TONES[verdict]
    return Table(
        "Objectives", ["point", *(objective_headers(judged[0][1]) if judged else [])], rows, tones=tones
    )
