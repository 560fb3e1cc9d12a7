"""Stacked bars, one a point: memory, and stalls by cause."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from profile_generation.analysis.figures import estimated
from profile_generation.report.html import plot
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.sections.explain import CAUSE_NAMES, INFERRED, cause_share, stalls_of
from profile_generation.report.table import GIB
from profile_generation.store.schema.run import Point

_MEMORY_COLOURS = {
    "weights": plot.colour(0),
    "KV in use": plot.colour(1),
    "KV reserved": "--reserved",
    "other": "--neutral",
    "total": "--muted",
}
_MEMORY_FIGURES = {
    "weights": "weights_bytes",
    "KV in use": "kv_used_peak_bytes",
    "KV reserved": "kv_pool_bytes",
}
_CAUSE_COLOURS = {name: f"--stall-{cause}" for cause, name in CAUSE_NAMES.items()}

Stack = tuple[Point, Mapping[str, float | None]]


def stall_charts(points: Sequence[Point]) -> list[Chart]:
    stacks: list[Stack] = []
    for point in points:
        if stalls := stalls_of(point):
            shares = {name: cause_share(point, cause) for cause, name in CAUSE_NAMES.items()}
            scale = 100 * stalls.share_of_decode
            stacks.append((point, {name: share and share * scale for name, share in shares.items()}))
    title, measure = "Stalls by cause", "decode time lost in slow gaps"
    return _chart("stalls", title, INFERRED, stacks, _CAUSE_COLOURS, measure, "%")


def memory_charts(points: Sequence[Point]) -> list[Chart]:
    on_gpu: list[tuple[Point, dict[str, int | None]]] = []
    on_host, reported = on_gpu.copy(), on_gpu.copy()
    for point in points:
        memory = point.memory
        if memory.gpu_peak_bytes is None and memory.host_peak_bytes is None and not point.metrics.requests_ok:
            continue
        model_on_host = bool(point.engine and point.engine.gpu_uuids == [] and not point.simulated)
        if memory.gpu_peak_bytes is not None:
            on_gpu.append((point, _parts(point, memory.gpu_peak_bytes)))
        elif not (model_on_host and memory.host_peak_bytes) and any(_parts(point, None).values()):
            reported.append((point, _parts(point, None)))
        if memory.host_peak_bytes is not None:
            whole: dict[str, int | None] = {"total": memory.host_peak_bytes}
            on_host.append((point, _parts(point, memory.host_peak_bytes) if model_on_host else whole))
    gpu_caption = "Peak, summed over the GPUs in use. An engine reserves its KV pool whatever the load."
    sources = dict.fromkeys(point.sources.get("memory.gpu_peak_bytes", "") for point, _ in on_gpu)
    gpu_caption += "".join(f" The total is {each}." for each in sources if each.startswith("estimated"))
    host_caption = (
        "Peak of the engine's processes. Memory that is reserved and never touched is not resident."
    )
    parts_caption = "The parts that are known; no total was measured."
    return [
        *_memory("gpu-memory", "GPU memory", gpu_caption, on_gpu),
        *_memory("engine-memory", "Engine memory", parts_caption, reported),
        *_memory("host-memory", "Host memory", host_caption, on_host),
    ]


def _parts(point: Point, total_bytes: int | None) -> dict[str, int | None]:
    memory = point.memory
    used_bytes = memory.kv_used_peak_bytes
    parts = {"weights": memory.weights_bytes, "KV in use": used_bytes}
    if memory.kv_pool_bytes is not None:
        parts["KV reserved"] = max(memory.kv_pool_bytes - (used_bytes or 0), 0)
    if total_bytes is None:
        return parts
    if sum(filter(None, parts.values())) > total_bytes:  # a pool that is mapped, but not all resident
        parts.pop("KV reserved", None)
    known_bytes = sum(filter(None, parts.values()))
    if not 0 < known_bytes <= total_bytes:
        return {"total": total_bytes}
    return parts | {"other": total_bytes - known_bytes}


def _memory(chart_id: str, title: str, caption: str, stacks: Sequence[Stack]) -> list[Chart]:
    largest_bytes = max((sum(filter(None, parts.values())) for _, parts in stacks), default=0)
    unit, scale = ("GiB", GIB) if largest_bytes >= GIB else ("MiB", 2**20)
    scaled = [(p, {name: size / scale for name, size in parts.items() if size}) for p, parts in stacks]
    guessed = [
        part
        for part, name in _MEMORY_FIGURES.items()
        if any(parts.get(part) and estimated(point, "memory", name) for point, parts in stacks)
    ]
    if guessed:
        caption += f" Estimated: {', '.join(guessed)}."
    return _chart(chart_id, title, caption, scaled, _MEMORY_COLOURS, "memory", unit)


def _chart(
    chart_id: str,
    title: str,
    caption: str,
    stacks: Sequence[Stack],
    colours: dict[str, str],
    measure: str,
    unit: str,
) -> list[Chart]:
    traces: list[Json] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": plot.rounded([parts.get(part) for _, parts in stacks]),
            "hovertemplate": f"<b>%{{hovertext}}</b><br>{part}: %{{x:,.3~r}} {unit}<extra></extra>",
            "marker": {"color": colour},
        }
        for part, colour in colours.items()
        if any(parts.get(part) for _, parts in stacks)
    ]
    layout = {
        "barmode": "stack",
        "bargap": 0.3,
        "xaxis": plot.axis(f"{measure} ({unit})", rangemode="tozero"),
    }
    rows = [point.id for point, _ in stacks]
    return [Chart(chart_id, title, caption, traces, layout, rows=rows)] if traces else []
