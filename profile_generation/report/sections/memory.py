"""Peak memory, and the footprint: what that memory holds."""

from __future__ import annotations

from collections.abc import Callable

from profile_generation.report.table import (
    ABSENT,
    GIB,
    Column,
    Table,
    count,
    marked,
    percent,
    row_name,
    size,
    source_notes,
    titled,
)
from profile_generation.store.schema.memory import GpuMemory
from profile_generation.store.schema.run import Point, Run

_PARTS = {
    "weights_bytes": "weights",
    "kv_pool_bytes": "KV pool",
    "kv_used_peak_bytes": "KV in use",
    "other_bytes": "other memory",
    "kv_bytes_per_token": "KV per token",
    "sessions_that_fit": "sessions that fit",
}
#: A GPU's levels are measured. Its parts are an even share of the engine's totals.
_GPU_LEVELS = ("before_load_bytes", "after_load_bytes", "peak_bytes")
_GPU_PARTS = ("weights_bytes", "kv_pool_bytes", "kv_used_peak_bytes", "other_bytes")


def _gib_column(name: str) -> Column:
    def value(point: Point) -> float | None:
        size_bytes: int | None = getattr(point.memory, f"{name}_bytes")
        return None if size_bytes is None else size_bytes / GIB

    return Column(f"{name}_gib", value, 6)


def _per_gpu_column(name: str, cell: Callable[[GpuMemory], object]) -> Column:
    return Column(name, lambda point: " ".join(str(cell(gpu)) for gpu in point.memory.gpus) or None)


def _each_gib_column(name: str) -> Column:
    def value(point: Point) -> str | None:
        sizes = [getattr(gpu, f"{name}_bytes") for gpu in point.memory.gpus]
        return None if None in sizes else " ".join(f"{each / GIB:.3f}" for each in sizes) or None

    return Column(f"each_gpu_{name}_gib", value)


def _kind(point: Point, name: str) -> str:
    return point.sources.get(f"memory.{name}", "").partition(":")[0]


def _named(point: Point, kind: str) -> str | None:
    names = [name for name in point.memory.__struct_fields__ if name != "gpus" and _kind(point, name) == kind]
    return " ".join(name.removesuffix("_bytes") for name in names) or None


COLUMNS = [
    _per_gpu_column("gpu_indices", lambda gpu: gpu.index),
    _per_gpu_column("gpu_memory_scope", lambda gpu: gpu.scope),
    *map(_gib_column, ("gpu_before_load", "gpu_after_load", "gpu_peak")),
    *map(_each_gib_column, ("before_load", "after_load", "peak")),
    *map(_gib_column, ("host_after_load", "host_peak", "weights", "kv_pool", "kv_used_peak")),
    Column("other_memory_gib", _gib_column("other").value, 6),
    Column("kv_bytes_per_token", lambda point: point.memory.kv_bytes_per_token, 1),
    Column("sessions_that_fit", lambda point: point.memory.sessions_that_fit),
    Column("kv_pool_share", lambda point: point.memory.cache_max_entry_count),
    Column("memory_from_engine", lambda point: _named(point, "engine")),
    Column("memory_estimated", lambda point: _named(point, "estimated")),
    Column("state_bytes_per_request", lambda point: point.memory.state_bytes_per_request, 1, since=(0, 2)),
]


def tables(run: Run) -> list[Table]:
    points = [point for point in run.points if "memory.gpu_peak_bytes" in point.sources]
    return [table for table in (_peaks(run, points), _footprint(points), _by_gpu(points)) if table.rows]


def _cell(point: Point, name: str, scale: float = 1) -> str:
    value = getattr(point.memory, name)
    show = count if name == "sessions_that_fit" else size
    return marked(value and value * scale, _kind(point, name), show)


def _peaks(run: Run, points: list[Point]) -> Table:
    points = [point for point in points if point.memory.gpus or point.memory.host_peak_bytes is not None]
    headers = ["point", "host\nloaded", "host\npeak"]
    rows = [[row_name(p), _cell(p, "host_after_load_bytes"), _cell(p, "host_peak_bytes")] for p in points]
    notes = source_notes(points, {"memory.host_peak_bytes": "host"})
    if not any(point.memory.gpus for point in points):
        return Table(titled("Memory", points), headers, rows, notes)
    headers += ["GPUs", "before\nloading", "added by\nloading", "peak per\nprocess", "peak per\nGPU"]
    headers.append("peak per node\n(extrapolated)")
    for point, row in zip(points, rows):
        gpus = point.memory.gpus
        machine = next((r.hardware for r in point.repeats if r.hardware), run.environment.hardware)
        by_process = " (by process)" if any(gpu.scope == "process" for gpu in gpus) else ""
        row.append(",".join(str(gpu.index) for gpu in gpus) + by_process or ABSENT)
        row += [_cell(point, f"gpu_{name}_bytes") for name in ("before_load", "after_load", "peak")]
        row.append(_cell(point, "gpu_peak_bytes", 1 / len(gpus)) if gpus else ABSENT)
        node_gpus = len(machine.gpus)
        row.append(_cell(point, "gpu_peak_bytes", node_gpus / len(gpus)) if gpus and node_gpus else ABSENT)
    if any(point.memory.gpu_before_load_bytes is not None for point in points):
        notes.append("GPU peaks are the GPU's use above its level before loading, unless marked by process.")
    notes.append("A GPU peak includes any reserved KV pool. Per node is per GPU × the node's GPUs.")
    notes += source_notes(points, {"memory.gpu_peak_bytes": "GPU peak"})
    return Table(titled("Memory", points), headers, rows, notes)


def _footprint(points: list[Point]) -> Table:
    points = [point for point in points if any(getattr(point.memory, name) is not None for name in _PARTS)]
    rows = []
    for point in points:
        cells = {name: _cell(point, name) for name in _PARTS}
        if (fraction := point.memory.kv_used_peak_fraction) is not None:
            used, of_pool = cells["kv_used_peak_bytes"], percent(fraction)
            cells["kv_used_peak_bytes"] = of_pool if used == ABSENT else f"{used} ({of_pool})"
        share = point.memory.cache_max_entry_count
        weights, pool, *rest = cells.values()
        rows.append([row_name(point), weights, pool, ABSENT if share is None else f"{share:g}", *rest])
    headers = ["point", "weights", "KV pool\n(reserved)", "cache\nsetting", "KV in use\nat the peak"]
    headers += ["other\nmemory", "KV per\ntoken", "sessions\nthat fit"]
    notes = ["Totals over the engine's GPUs. † is the engine's word, ~ an estimate."]
    if any(point.memory.cache_max_entry_count is not None for point in points):
        notes.append("The cache setting is --cache-max-entry-count.")
    if any(point.memory.other_bytes is not None for point in points):
        notes.append("Other memory is mostly activations, buffers and the runtime.")
    notes += source_notes(points, {f"memory.{name}": words for name, words in _PARTS.items()})
    states = {point.memory.state_bytes_per_request for point in points} - {None}
    if states:
        sizes = " or ".join(sorted(map(size, states)))
        notes.append(f"Each request also holds a state of ~{sizes}, whatever its length.")
    return Table(titled("Footprint", points), headers, rows, notes)


def _by_gpu(points: list[Point]) -> Table:
    rows = []
    for point in points:
        several = len(point.memory.gpus) > 1
        for gpu in point.memory.gpus:
            kinds = {name: _kind(point, f"gpu_{name}") for name in _GPU_LEVELS}
            kinds |= {name: "estimated" if several else _kind(point, name) for name in _GPU_PARTS}
            cells = [marked(getattr(gpu, name), kind, size) for name, kind in kinds.items()]
            rows.append(
                [row_name(point), str(gpu.index), "process" if gpu.scope == "process" else "GPU", *cells]
            )
    headers = ["point", "GPU", "measured\nper", "before\nloading", "added by\nloading", "added at\nthe peak"]
    headers += ["weights", "KV pool\n(reserved)", "KV in use\nat the peak", "other\nmemory"]
    # With one GPU a point, the other two tables already show all this.
    detail = all(len(point.memory.gpus) <= 1 for point in points)
    split = [point for point in points if any(getattr(point.memory, name) for name in _GPU_PARTS)]
    notes = source_notes(points, {"memory.gpu_peak_bytes": "peak"}) + source_notes(
        split, {"memory.gpus": "split"}
    )
    return Table(titled("Footprint by GPU", points), headers, rows, notes, detail)
