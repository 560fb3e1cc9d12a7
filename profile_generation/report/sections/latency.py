"""Upstream's columns, each point's status, its latency, and its throughput in all and per GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import SAMPLES, too_few
from profile_generation.report.table import (
    ABSENT,
    GIB,
    Column,
    Table,
    at,
    count,
    figure,
    marked,
    qualified,
    row_name,
    titled,
)
from profile_generation.store.schema.latency import Distribution, Metrics
from profile_generation.store.schema.memory import Memory
from profile_generation.store.schema.run import Point, Run

SIMULATED = "SIMULATED: no model ran"
#: The percentiles that each table shows, as pairs of latency and percent.
_IN_OVERVIEW = [("ttft_ms", 50), ("ttft_ms", 99), ("itl_ms", 50), ("itl_ms", 95), ("itl_ms", 99)]
_PERCENTS = (50, 75, 90, 95, 99)
DISTRIBUTION_HEADERS = ["metric", "samples", "mean", "min", *(f"p{n}" for n in _PERCENTS), "max"]


def _upstream(name: str, value: Callable[[Point], Any], scale: float = 1, decimals: int = 2) -> Column:
    """A column of upstream's. It is empty unless the point is ok, for readers who know nothing of `status`."""

    def scaled(point: Point) -> float | None:
        found = value(point) if point.status == "ok" else None
        return None if found is None else found * scale

    return Column(name, scaled, decimals)


def _seconds(name: str, metric: str) -> Column:
    return _upstream(name, at(f"metrics.{metric}"), 1e-3, 6)


def gib_per_gpu(memory: Memory) -> float | None:
    peak_bytes, gpus = memory.gpu_peak_bytes, len(memory.gpus)
    return peak_bytes / gpus / GIB if peak_bytes is not None and gpus else None


def _metric(name: str) -> Column:
    return Column(name.replace("_ms.", "_") + ("_ms" if "_ms." in name else ""), at(f"metrics.{name}"))


def _mean_tokens(total: int | None, point: Point) -> float | None:
    return total / point.metrics.requests_ok if total is not None and point.metrics.requests_ok else None


def _gpu_count(point: Point) -> int:
    """The GPUs that the engine used, or 0. Without NVML the engine may still say."""
    if point.memory.gpus or point.engine is None:
        return len(point.memory.gpus)
    said = point.engine.settings.get("gpu_count")
    return len(point.engine.gpu_uuids or ()) or (said if isinstance(said, int) else 0)


def _per_gpu(point: Point) -> float | None:
    rate, gpus = point.metrics.output_tok_per_s, _gpu_count(point)
    return rate / gpus if rate is not None and gpus else None


def failures_text(metrics: Metrics) -> str:
    return "; ".join(f"{count} {cause}" for cause, count in metrics.failures.items())


def _estimates(point: Point) -> str:
    """The parts of a first token are left out: they have no columns, and nearly every row would list them."""
    names = (name for name in point.sources if not name.startswith("explanation.first_token."))
    return " ".join(name for name in names if estimated(point, name))


COLUMNS = [
    Column("batch", at("concurrency")),
    Column("prompt_tokens", at("prompt_tokens")),
    Column("completion_tokens", at("completion_tokens")),
    _upstream("throughput(total tok/s)", at("metrics.total_tok_per_s")),
    _upstream("throughput(out tok/s)", at("metrics.output_tok_per_s")),
    _upstream("mem(GB)", lambda point: gib_per_gpu(point.memory)),
    _seconds("FTL(ave)(s)", "ttft_ms.mean"),
    _seconds("FTL(min)(s)", "ttft_ms.min"),
    _seconds("FTL(max)(s)", "ttft_ms.max"),
    *(_seconds(f"{percent}%(s)", f"itl_ms.p{percent}") for percent in (50, 75, 95, 99)),
    *(Column(name, at(name)) for name in ("status", "error")),
    Column("warnings", lambda point: " ".join(dict.fromkeys(warning.code for warning in point.warnings))),
    _metric("requests_ok"),
    _metric("requests_failed"),
    Column("failures", lambda point: failures_text(point.metrics)),
    Column("rate", at("rate"), None),
    *(Column(name, at(name)) for name in ("id", "backend", "simulated", "max_batch_size", "session_len")),
    Column("engine", at("engine.name")),
    Column("engine_version", at("engine.version")),
    Column("reused_engine", lambda point: any(repeat.reused_engine for repeat in point.repeats)),
    Column("estimates", _estimates),
    *(_metric(f"{name}.{statistic}") for name in SAMPLES for statistic in ("mean", "p50", "p99", "max")),
    *map(_metric, ("output_tok_per_s", "total_tok_per_s", "requests_per_s")),
    *map(_metric, ("tokens_per_chunk", "peak_concurrency")),
    Column("mean_input_tokens", lambda point: _mean_tokens(point.metrics.input_tokens, point), 1),
    Column("mean_output_tokens", lambda point: _mean_tokens(point.metrics.output_tokens, point), 1),
    Column("gpu_count", lambda point: _gpu_count(point) or None),
    Column("output_tok_per_s_per_gpu", _per_gpu),
    Column("incomplete", at("incomplete"), since=(0, 2)),
]


def percentile_cell(point: Point, metrics: Metrics, name: str, percent: int) -> str:
    """`metrics` are the point's own, or those of one of its groups."""
    found: Distribution = getattr(metrics, name)
    value = getattr(found, f"p{percent}")
    estimate = estimated(point, "metrics", name)
    return ABSENT if value is None else qualified(figure(value), estimate, too_few(found, percent))


def distribution_cells(point: Point, metrics: Metrics, name: str) -> list[str]:
    """The cells under `DISTRIBUTION_HEADERS`."""
    found: Distribution = getattr(metrics, name)
    percentiles = [percentile_cell(point, metrics, name, percent) for percent in _PERCENTS]
    return [name, count(found.count), figure(found.mean), figure(found.min), *percentiles, figure(found.max)]


def _requests(point: Point) -> str:
    ok, failed = point.metrics.requests_ok, point.metrics.requests_failed
    return ABSENT if ok is None else f"{ok:,}/{ok + (failed or 0):,}"


def _notes(run: Run, percentiles: list[tuple[str, int]], *keys: str) -> list[str]:
    """`keys` names the sources of the table's figures, other than its latencies."""
    thin = any(too_few(getattr(p.metrics, name), n) for p in run.points for name, n in percentiles)
    notes = ["* too few samples for this percentile; measure more requests."] if thin else []
    if any(point.incomplete for point in run.points):
        notes.append("Incomplete: cut short, so the figures cover only the requests that had ended.")
    sources = [
        point.sources.get(key, "")
        for point in run.points
        for key in ("metrics.ttft_ms", "metrics.itl_ms", *keys)
    ]
    return notes + [f"~ {source}." for source in dict.fromkeys(sources) if source.startswith("estimated")]


def _overview(run: Run, suffix: str) -> Table:
    headers = ["point", "status", "requests\nok", "output\ntok/s", "total\ntok/s"]
    headers += ["TTFT\np50 ms", "TTFT\np99 ms"]
    headers += ["ITL\np50 ms", "ITL\np95 ms", "ITL\np99 ms", "worst\ngap ms", "tokens\n/chunk", "GiB\n/GPU"]
    rows = [
        [
            row_name(point),
            point.status,
            _requests(point),
            *(
                qualified(figure(getattr(point.metrics, name)), estimated(point, "metrics", name))
                for name in ("output_tok_per_s", "total_tok_per_s")
            ),
            *(percentile_cell(point, point.metrics, *each) for each in _IN_OVERVIEW),
            qualified(figure(point.metrics.chunk_gap_ms.max), estimated(point, "metrics.chunk_gap_ms")),
            figure(point.metrics.tokens_per_chunk),
            marked(gib_per_gpu(point.memory), point.sources.get("memory.gpu_peak_bytes", "")),
        ]
        for point in run.points
    ]
    notes = ["TTFT: time to first token. ITL: latency of each later token. Gap: the wait between two chunks."]
    notes += _notes(run, _IN_OVERVIEW, "metrics.output_tok_per_s", "memory.gpu_peak_bytes")
    tones = {(row, 1): "bad" for row, point in enumerate(run.points) if point.status not in ("ok", "pending")}
    return Table(f"Latency and throughput{suffix}", headers, rows, notes, tones=tones)


def _distributions(run: Run, suffix: str) -> Table:
    rows = [
        [row_name(point), *distribution_cells(point, point.metrics, name)]
        for point in run.points
        for name in SAMPLES
        if getattr(point.metrics, name).count
    ]
    notes = _notes(run, [(name, percent) for name in SAMPLES for percent in _PERCENTS])
    return Table(f"Distributions{suffix}", ["point", *DISTRIBUTION_HEADERS], rows, notes, detail=True)


def _by_gpu(run: Run) -> Table:
    points, rows, repetitive = [point for point in run.points if point.status == "ok"], [], True
    for point in points:
        if (per_gpu := _per_gpu(point)) is not None:
            gpus, in_node = (
                _gpu_count(point),
                len((point.repeats[0].hardware or run.environment.hardware).gpus),
            )
            rates = point.metrics.output_tok_per_s, per_gpu, per_gpu * in_node if in_node else None
            rows.append([row_name(point), str(gpus), *map(figure, rates)])
            repetitive &= gpus == 1 and in_node <= 1
    headers = ["point", "GPUs", "per\nprocess", "per\nGPU", "per node\n(extrapolated)"]
    notes = ["Per node is an extrapolation: per GPU × the node's GPUs, as if engines shared no CPU or bus."]
    return Table(titled("Output tokens a second", points), headers, rows, notes, detail=repetitive)


def tables(run: Run) -> list[Table]:
    simulated = [point.simulated for point in run.points]
    suffix = (
        "" if not any(simulated) else f" ({SIMULATED}{'' if all(simulated) else ' for backend simulated'})"
    )
    return [
        table for table in (_overview(run, suffix), _distributions(run, suffix), _by_gpu(run)) if table.rows
    ]
