"""The engine's own account of queueing, its prefix cache and speculative decoding."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise, repeat
from typing import Any

from profile_generation.report.table import (
    Column,
    Table,
    at,
    count,
    figure,
    label,
    marked,
    row_name,
    titled,
)
from profile_generation.store.schema.engine import Histogram
from profile_generation.store.schema.run import Point, Run, has_warning
from profile_generation.worker.engines.options import UNLIKE_OWN_SERVER


def _unlike_own_server(point: Point) -> str | None:
    listed = point.engine.settings.get(UNLIKE_OWN_SERVER) if point.engine else None
    return "; ".join(map(str, listed)) if isinstance(listed, list) else None


COLUMNS = [
    Column("queue_p50_ms", at("engine_facts.queue_ms.p50")),
    Column("queue_p99_ms", at("engine_facts.queue_ms.p99")),
    Column("cached_tokens", at("engine_facts.cached_tokens")),
    Column("draft_acceptance", at("engine_facts.draft_acceptance"), 4),
    Column("unlike_own_server", _unlike_own_server, since=(0, 2)),
    Column("queue_mean_ms", at("engine_facts.queue_ms.mean"), since=(0, 2)),
    Column("engine_ttft_mean_ms", at("engine_facts.first_token.engine.mean_ms"), since=(0, 2)),
    Column("outside_engine_ms", at("engine_facts.first_token.outside_engine_ms"), since=(0, 2)),
]
#: For each header, the figure and how it is written.
_SHOWN: dict[str, tuple[Callable[[Point], Any], Callable[[Any], str]]] = {
    "queue mean\nms": (at("engine_facts.queue_ms.mean"), figure),
    "queue p50\nms": (at("engine_facts.queue_ms.p50"), figure),
    "queue p99\nms": (at("engine_facts.queue_ms.p99"), figure),
    "most\nrunning": (at("engine_facts.peak_running_requests"), count),
    "most\nwaiting": (at("engine_facts.peak_waiting_requests"), count),
    "cached\ntokens": (at("engine_facts.cached_tokens"), count),
    "of the\nprompts": (at("engine_facts.cached_fraction"), "{:.1%}".format),
    "drafts\naccepted": (at("engine_facts.draft_acceptance"), "{:.1%}".format),
    "preemptions": (at("engine_facts.preemptions"), count),
}


def _is_notable(point: Point) -> bool:
    facts = point.engine_facts
    queued = has_warning(point, "engine_queued")
    return bool(queued or (facts and (facts.cached_tokens or facts.draft_tokens or facts.preemptions)))


def tables(run: Run) -> list[Table]:
    return [*_facts_table(run), *_settings_table(run)]


def _settings_table(run: Run) -> list[Table]:
    """One row for each set of differences, since the points of a variant share theirs."""
    labels: dict[str, list[str]] = {}
    for point in run.points:
        if differences := _unlike_own_server(point):
            labels.setdefault(differences, []).append(label(point))
    rows = [
        ["all" if len(names) == len(run.points) else ", ".join(names), text] for text, names in labels.items()
    ]
    note = "With its default settings, the engine's own server may schedule these requests differently."
    title = "Settings unlike the engine's own server"
    return [Table(title, ["points", "settings"], rows, [note], detail=True)] if rows else []


def _facts_table(run: Run) -> list[Table]:
    points = [point for point in run.points if point.engine_facts]
    known = {name: each for name, each in _SHOWN.items() if any(each[0](p) is not None for p in points)}
    rows = [[row_name(p), *(marked(read(p), "", show) for read, show in known.values())] for p in points]
    title, minor = titled("As the engine reports it", points), not any(map(_is_notable, points))
    found = [Table(title, ["point", *known], rows, detail=minor)] if rows else []
    return found + _first_token_tables(points)


def _first_token_tables(points: list[Point]) -> list[Table]:
    """The server's histogram over ours, in the buckets where either has a request."""
    told = [(p, p.engine_facts.first_token) for p in points if p.engine_facts and p.engine_facts.first_token]
    means, buckets = [], []
    for point, first in told:
        theirs, ours = first.engine, first.client
        cells = (theirs.mean_ms, ours.mean_ms if ours else None, first.outside_engine_ms)
        means.append([row_name(point), *(marked(cell, "", figure) for cell in cells)])
        names = [f"up to {bound_ms:,g}" for bound_ms in theirs.bounds_ms] + ["more"]
        for name, engine, client in zip(
            names, _in_buckets(theirs), _in_buckets(ours) if ours else repeat(None)
        ):
            if engine or client:
                buckets.append([row_name(point), name, count(engine), marked(client, "", count)])
    headers = ["point", "engine mean\nms", "client mean\nms", "API server and\nnetwork ms"]
    found = [
        Table("First token: the engine's clock and ours", headers, means, detail=True),
        Table(
            "First tokens in the engine's buckets", ["point", "ms", "engine", "client"], buckets, detail=True
        ),
    ]
    return found if told else []


def _in_buckets(histogram: Histogram) -> list[int]:
    return [high - low for low, high in pairwise([0, *histogram.at_most, histogram.count])]
