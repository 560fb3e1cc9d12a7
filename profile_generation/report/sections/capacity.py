"""The answer of a capacity search, in words."""

from __future__ import annotations

from profile_generation.analysis.capacity import TOO_SHORT, is_lost, why_missed
from profile_generation.analysis.cost import sustained
from profile_generation.analysis.figures import estimated
from profile_generation.report.doubts import DOUBTS
from profile_generation.report.sections.capacities import (
    deciding,
    has_several,
    replicas_cell,
    replicas_note,
    wavering,
)
from profile_generation.report.table import Column, Table, figure, label, objective_figure, titled
from profile_generation.store.schema.run import Point, Run, has_warning
from profile_generation.store.schema.traffic import Capacity

_CAUSES = {
    "queue_growing": "the queue only grows",
    "failed_requests": "some requests fail",
    "concurrency_not_reached": "the probe was too short to start every session (--duration)",
    "steady_window_short": "too few requests ran under the full load",
    "out_of_memory": "out of memory",
}
_BUSY = (
    "Other programs held up the deciding probes, so the engine may well do more. "
    "On a quiet host, go on with --resume --redo host_busy."
)
COLUMNS: list[Column] = []


def tables(run: Run) -> list[Table]:
    if (capacity := run.capacity) is None or has_several(run):
        return []
    rows = [["answer", answer(run, capacity)], *map(list, _details(run, capacity).items())]
    notes = doubts(run, capacity) + replicas_note([capacity])
    return [Table(titled("Capacity", run.points), ["", "result"], rows, notes)]


def doubts(run: Run, capacity: Capacity) -> list[str]:
    """Each warning of the deciding probes once. The limit and a busy host have words of their own."""
    notes: dict[str, str] = {}
    for notice in (notice for point in deciding(run, capacity) for notice in point.warnings):
        if notice.code in DOUBTS and notice.code not in ("host_busy", capacity.binding):
            notes.setdefault(notice.code, notice.message)
    return [
        *notes.values(),
        *([_BUSY] if "host_busy" in capacity.disturbed_by else []),
        *wavering(run.points),
    ]


def _point(run: Run, point_id: str | None) -> Point | None:
    return next((point for point in run.points if point.id == point_id), None)


def answer(run: Run, capacity: Capacity) -> str:
    by_rate = capacity.rate is not None
    load = f"{capacity.rate:g} arrivals a second" if by_rate else f"concurrency {capacity.concurrency}"
    if capacity.replay_speed is not None:
        load = f"replay speed {capacity.replay_speed:g}, which is {figure(capacity.rate)} arrivals a second"
    if capacity.outcome == "found":
        return load
    if capacity.outcome == "upper_bound":
        bound = "--max-rate" if by_rate else "--max-concurrency"
        longer = ", or replay a longer stretch" if capacity.replay_speed is not None else ""
        return f"at least {load}: the upper bound still passes. Raise {bound}{longer}"
    if capacity.load_error:
        return "none: the engine did not load"
    if capacity.outcome == "unfinished":
        last = _point(run, capacity.probes[-1]) if capacity.probes else None
        if last and is_lost(last):
            return f"unknown: {label(last)} failed, but not from its load. Mend that, then use --resume"
        return "unknown: the search did not finish. Go on with --resume"
    if (missed := _point(run, capacity.missed_point)) and missed.rate is not None:
        return f"none: even {missed.rate:g} arrivals a second fail"
    if missed and missed.replay_speed is not None:
        return f"none: even replay speed {missed.replay_speed:g} fails"
    return "none: even one session fails"


def limit(run: Run, capacity: Capacity) -> str | None:
    missed = None if capacity.load_error else _point(run, capacity.missed_point)
    return f"{_cause(capacity.binding or '', missed)} at {label(missed)}" if missed else None


def basis(point: Point) -> str:
    return "with ramp and drain" if sustained(point) is point.metrics else "in the steady state"


def throughput(point: Point) -> str:
    """The throughput that a point could keep up, with its basis."""
    hedge = "an estimated " if estimated(point, "metrics", "output_tok_per_s") else ""
    return f"{hedge}{figure(sustained(point).output_tok_per_s)} output tokens/s {basis(point)}"


def _details(run: Run, capacity: Capacity) -> dict[str, str]:
    """What limits the answer, and the figures at it, by their headings."""
    found = {"limited by": cause} if (cause := limit(run, capacity)) else {}
    if best := _point(run, capacity.point):
        rates = sustained(best)
        tokens, requests = figure(rates.output_tok_per_s), figure(rates.requests_per_s)
        found["throughput"] = f"{tokens} output tok/s, {requests} requests/s, {basis(best)}"
        found |= {str(o): f"{objective_figure(o)} ms" for o in (best.slo.objectives if best.slo else ())}
    if capacity.gpus and capacity.cost_per_million_tokens:
        stated = capacity.gpus_source == "stated"
        seen = stated or (best and (best.memory.gpus or (best.engine and best.engine.gpu_uuids)))
        gpus = f"{capacity.gpus} {'GPUs' if capacity.gpus > 1 else 'GPU'}{'' if seen else ' (assumed)'}"
        if not seen and run.settings.get("url"):
            gpus = "the whole server, at --gpu-hour-price an hour"
        found["cost of a million output tokens"] = (
            f"{figure(capacity.cost_per_million_output_tokens)} on {gpus}"
        )
        found["cost of a million tokens, prompts included"] = figure(capacity.cost_per_million_tokens)
    if capacity.replicas:
        found[f"replicas for {run.settings.get('target_rate'):g} arrivals a second"] = replicas_cell(capacity)
    return found | {"probes": str(len(run.points))}


def _cause(binding: str, missed: Point) -> str:
    for objective in missed.slo.objectives if missed.slo else ():
        if str(objective) == binding:
            return f"{objective}: {objective_figure(objective)} ms"
    return _CAUSES.get(binding, f"a probe that {binding.replace('_', ' ')}")


def probe_verdict(point: Point) -> str:
    binding = why_missed(point)
    if not binding:
        return f"{label(point)} passes"
    if is_lost(point):
        return f"{label(point)} is lost, which says nothing of its load"
    verb = (
        "is too short"
        if binding in TOO_SHORT
        else "misses on a busy host"
        if has_warning(point, "host_busy")
        else "misses"
    )
    return f"{label(point)} {verb}: {_cause(binding, point)}"
