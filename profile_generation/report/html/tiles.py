"""The large figures under a report's headline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

from profile_generation.analysis.cost import sustained
from profile_generation.analysis.figures import estimated
from profile_generation.report.curves import load_axis, load_of
from profile_generation.report.headline import Headline
from profile_generation.report.sections.capacity import basis
from profile_generation.report.standing import passes
from profile_generation.report.table import figure, label, size_unit
from profile_generation.store.schema.run import Point, Run

_LOAD_UNITS = {"concurrency": "sessions", "rate": "arrivals/s", "replay_speed": "× the trace"}


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    unit: str
    #: Where the figure comes from, or what qualifies it.
    note: str


def tiles(run: Run, answer: Headline) -> list[Tile]:
    """There are none without an answer, or where each curve or search has its own."""
    if answer.table or not answer.points:
        return []
    best = answer.points[0]
    if run.capacity or best.slo:
        return [*_at_answer(run, best), *_count(run)]
    ok = [point for point in run.points if point.status == "ok"] or [best]
    several = len(run.points) > 1
    tie = ", no clear winner" if len(answer.points) > 1 else ""
    where = _where(best, "metrics", "output_tok_per_s") + tie
    rate = figure(best.metrics.output_tok_per_s)
    first = Tile("Best throughput" if several else "Throughput", rate, "tokens/s", where)
    return [first, *_latencies(ok, several), *_memory(ok), *_count(run)]


def _at_answer(run: Run, best: Point) -> Iterator[Tile]:
    """Every figure is the answer's own, so that none comes from a load that misses the objectives."""
    if load := load_of(best):
        bounded = run.capacity and run.capacity.outcome == "upper_bound"
        title = "Capacity" if run.capacity else "Best load" if len(run.points) > 1 else "Load"
        yield Tile(title, f"{'≥' if bounded else ''}{load:g}", _LOAD_UNITS[load_axis(best)], label(best))
    rate = (sustained(best) if run.capacity else best.metrics).output_tok_per_s
    note = basis(best) if run.capacity else "over the whole point"
    hedge = " (estimated)" if estimated(best, "metrics", "output_tok_per_s") else ""
    yield Tile("Throughput there", figure(rate), "tokens/s", note + hedge)
    for each in best.slo.objectives if best.slo else ():
        hedge = " (estimated)" if estimated(best, "metrics", each.metric) else ""
        name = f"{each.metric.removesuffix('_ms')}.{each.statistic}"
        yield Tile(f"{name} there", figure(each.value_ms), "ms", f"limit {each.limit_ms:,.12g} ms{hedge}")
    if best.cost and best.cost.cost_per_million_output_tokens:
        yield Tile(
            "Cost there", figure(best.cost.cost_per_million_output_tokens), "", "a million output tokens"
        )
    yield from _memory([best])


def _latencies(points: Sequence[Point], several: bool) -> Iterator[Tile]:
    for title, name, unit in (("first token", "ttft_ms", "ms"), ("decode", "tpot_ms", "ms/token")):
        if known := [(d.p50, p) for p in points if (d := getattr(p.metrics, name)).count]:
            value_ms, point = min(known, key=itemgetter(0))
            title = f"Quickest {title}" if several else title.capitalize()
            yield Tile(title, figure(value_ms), unit, f"median, {_where(point, 'metrics', name)}")


def _memory(points: Sequence[Point]) -> Iterator[Tile]:
    for title, name in (("Peak GPU memory", "gpu_peak_bytes"), ("Peak host memory", "host_peak_bytes")):
        if known := [(peak, p) for p in points if (peak := getattr(p.memory, name))]:
            peak_bytes, point = max(known, key=itemgetter(0))
            unit, scale = size_unit(peak_bytes)
            yield Tile(title, figure(peak_bytes / scale), unit, _where(point, "memory", name))
            return


def _count(run: Run) -> Iterator[Tile]:
    """A search's probes are meant to miss, so they are not counted."""
    if run.capacity or len(run.points) == 1:
        return
    judged = any(point.slo for point in run.points)
    bad = [point for point in run.points if not (passes(point) if judged else point.status == "ok")]
    others = Counter("missed" if point.status == "ok" else point.status.replace("_", " ") for point in bad)
    rest = ", ".join(f"{count} {status}" for status, count in others.items())
    title, none = ("Within the objectives", "none missed") if judged else ("Points ok", "none failed")
    yield Tile(title, str(len(run.points) - len(bad)), f"of {len(run.points)}", rest or none)


def _where(point: Point, *path: str) -> str:
    return f"{label(point)} (estimated)" if estimated(point, *path) else label(point)
