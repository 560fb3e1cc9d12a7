"""The answer of a capacity search, in words."""

from __future__ import annotations

from profile_generation.analysis.capacity import sustained, why_missed
from profile_generation.report.marks import titled
from profile_generation.report.table import Table, figure, label
from profile_generation.store.schema.run import Point, Run
from profile_generation.store.schema.traffic import Capacity

_CAUSES = {
    "queue_growing": "the queue only grows",
    "failed_requests": "some requests fail",
    "concurrency_not_reached": "the probe was too short to start every session (--duration)",
    "out_of_memory": "out of memory",
}


def capacity_tables(run: Run) -> list[Table]:
    capacity = run.capacity
    if capacity is None:
        return []
    points = {point.id: point for point in run.points}
    best, missed = points.get(capacity.point or ""), points.get(capacity.missed_point or "")
    rows = [["answer", _answer(capacity, missed)]]
    if missed:
        rows.append(["limited by", f"{_cause(capacity.binding or '', missed)} at {label(missed)}"])
    if best:
        rates = sustained(best)
        tokens, requests = figure(rates.output_tok_per_s), figure(rates.requests_per_s)
        window = "with ramp and drain" if rates is best.metrics else "in the steady state"
        rows.append(["throughput", f"{tokens} output tok/s, {requests} requests/s, {window}"])
        rows += [
            [str(each), f"{figure(each.value_ms)} ms"] for each in (best.slo.objectives if best.slo else ())
        ]
    if capacity.gpus:
        output, total = (
            figure(capacity.cost_per_million_output_tokens),
            figure(capacity.cost_per_million_tokens),
        )
        gpus = f"{capacity.gpus} GPU" + "s" * (capacity.gpus > 1)
        seen = best and (best.memory.gpus or (best.engine and best.engine.gpu_uuids))
        rows.append(
            ["cost of a million output tokens", f"{output} on {gpus}" + ("" if seen else " (assumed)")]
        )
        rows.append(["cost of a million tokens, prompts included", total])
    rows.append(["probes", str(len(run.points))])
    doubts = ("slo_few_samples", "slo_unmeasured", "prompts_reused")
    notes = [notice.message for notice in (best or missed or Point(id="")).warnings if notice.code in doubts]
    return [Table(titled("Capacity", run.points), ["", "result"], rows, notes + _wavering(run))]


def _wavering(run: Run) -> list[str]:
    measured = [point for point in run.points if point.status == "ok"]
    passed = {label(point) for point in measured if not why_missed(point)}
    both = [label(point) for point in measured if why_missed(point) and label(point) in passed]
    remedy = "Longer probes (-n) or a quieter machine make the answer firmer."
    return [f"Passed, then missed when measured again: {', '.join(both)}. {remedy}"] if both else []


def _answer(capacity: Capacity, missed: Point | None) -> str:
    by_rate = capacity.rate is not None
    load = f"{capacity.rate:g} arrivals a second" if by_rate else f"concurrency {capacity.concurrency}"
    if capacity.outcome == "found":
        return load
    if capacity.outcome == "upper_bound":
        bound = "--max-rate" if by_rate else "--max-concurrency"
        return f"at least {load}: the upper bound still passes. Raise {bound}"
    if capacity.outcome == "unfinished":
        return "unknown: the search did not finish. Go on with --resume"
    if missed and missed.rate is not None:
        return f"none: even {missed.rate:g} arrivals a second fail"
    return "none: even one session fails"


def _cause(binding: str, missed: Point) -> str:
    for objective in missed.slo.objectives if missed.slo else ():
        if str(objective) == binding:
            return f"{objective}: {figure(objective.value_ms)} ms"
    return _CAUSES.get(binding, f"a probe that {binding.replace('_', ' ')}")


def probe_verdict(point: Point) -> str:
    binding = why_missed(point)
    return f"{label(point)} misses: {_cause(binding, point)}" if binding else f"{label(point)} passes"


def last_word(run: Run) -> str:
    """The answer once more, since the tables of many probes scroll it away."""
    (table,) = capacity_tables(run)
    said = {row[0]: row[1] for row in table.rows}
    limit = f". Limited by {said['limited by']}" if "limited by" in said else ""
    return f"{table.title}: {said['answer']}{limit}."
