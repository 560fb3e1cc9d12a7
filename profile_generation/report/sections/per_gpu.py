"""Throughput per process, per GPU and per node."""

from __future__ import annotations

from profile_generation.report.marks import titled
from profile_generation.report.table import ABSENT, Column, Table, figure, label
from profile_generation.store.schema.run import Point, Run


def gpu_count(point: Point) -> int:
    """The GPUs that the engine used, or 0. Without NVML the engine may still say."""
    if point.memory.gpus or point.engine is None:
        return len(point.memory.gpus)
    said = point.engine.settings.get("gpu_count")
    return len(point.engine.gpu_uuids or ()) or (said if isinstance(said, int) else 0)


def _per_gpu(point: Point) -> float | None:
    rate, gpus = point.metrics.output_tok_per_s, gpu_count(point)
    return rate / gpus if rate is not None and gpus else None


COLUMNS = [
    Column("gpu_count", lambda point: gpu_count(point) or None),
    Column("output_tok_per_s_per_gpu", _per_gpu),
]


def tables(run: Run) -> list[Table]:
    points, rows = [point for point in run.points if point.status == "ok"], []
    for point in points:
        if (per_gpu := _per_gpu(point)) is not None:
            node_gpus = len((point.repeats[0].hardware or run.environment.hardware).gpus)
            per_node = figure(per_gpu * node_gpus) if node_gpus else ABSENT
            rows.append(
                [
                    label(point),
                    str(gpu_count(point)),
                    figure(point.metrics.output_tok_per_s),
                    figure(per_gpu),
                    per_node,
                ]
            )
    headers = ["point", "GPUs", "per\nprocess", "per\nGPU", "per node\n(extrapolated)"]
    notes = ["Per node is an extrapolation: per GPU × the node's GPUs, as if engines shared no CPU or bus."]
    repetitive = all(gpus == "1" and per_node in (ABSENT, per_gpu) for _, gpus, _, per_gpu, per_node in rows)
    return [Table(titled("Output tokens a second", points), headers, rows, notes, repetitive)] if rows else []
