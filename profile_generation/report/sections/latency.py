"""Upstream's columns, each point's status, and latency and throughput."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import SAMPLES, too_few
from profile_generation.report.marks import marked
from profile_generation.report.table import ABSENT, GIB, Column, Table, figure, label
from profile_generation.store.schema.latency import Distribution, Metrics
from profile_generation.store.schema.memory import Memory
from profile_generation.store.schema.run import Point, Run

SIMULATED = "SIMULATED: no model ran"


def _upstream(
    name: str, value: Callable[[Point], float | None], scale: float = 1, decimals: int = 2
) -> Column:
    """Empty unless the point is ok, for readers who know nothing of `status`."""

    def scaled(point: Point) -> float | None:
        found = value(point) if point.status == "ok" else None
        return None if found is None else found * scale

    return Column(name, scaled, decimals)


def _seconds(name: str, metric: str) -> Column:
    return _upstream(name, attrgetter(f"metrics.{metric}"), 1e-3, 6)


def gib_per_gpu(memory: Memory) -> float | None:
    peak_bytes, gpus = memory.gpu_peak_bytes, len(memory.gpus)
    return peak_bytes / gpus / GIB if peak_bytes is not None and gpus else None


def _metric(name: str, decimals: int = 3) -> Column:
    return Column(
        name.replace("_ms.", "_") + ("_ms" if "_ms." in name else ""), attrgetter(f"metrics.{name}"), decimals
    )


def _mean_tokens(total: int | None, point: Point) -> float | None:
    return total / point.metrics.requests_ok if total is not None and point.metrics.requests_ok else None


def failures_text(metrics: Metrics) -> str:
    return "; ".join(f"{count} {cause}" for cause, count in metrics.failures.items())


COLUMNS = [
    Column("batch", attrgetter("concurrency")),
    Column("prompt_tokens", attrgetter("prompt_tokens")),
    Column("completion_tokens", attrgetter("completion_tokens")),
    _upstream("throughput(total tok/s)", attrgetter("metrics.total_tok_per_s")),
    _upstream("throughput(out tok/s)", attrgetter("metrics.output_tok_per_s")),
    _upstream("mem(GB)", lambda point: gib_per_gpu(point.memory)),
    _seconds("FTL(ave)(s)", "ttft_ms.mean"),
    _seconds("FTL(min)(s)", "ttft_ms.min"),
    _seconds("FTL(max)(s)", "ttft_ms.max"),
    *(_seconds(f"{percent}%(s)", f"itl_ms.p{percent}") for percent in (50, 75, 95, 99)),
    *(Column(name, attrgetter(name)) for name in ("status", "error")),
    Column("warnings", lambda point: " ".join(dict.fromkeys(warning.code for warning in point.warnings))),
    _metric("requests_ok"),
    _metric("requests_failed"),
    Column("failures", lambda point: failures_text(point.metrics)),
    # In full, since it tells rows apart.
    Column("rate", lambda point: None if point.rate is None else repr(point.rate)),
    *(
        Column(name, attrgetter(name))
        for name in ("id", "backend", "simulated", "max_batch_size", "session_len")
    ),
    Column("engine", lambda point: point.engine and point.engine.name),
    Column("engine_version", lambda point: point.engine and point.engine.version),
    Column("reused_engine", lambda point: any(repeat.reused_engine for repeat in point.repeats)),
    Column(
        "estimates",
        lambda point: " ".join(
            name for name, source in point.sources.items() if source.startswith("estimated")
        ),
    ),
    *(_metric(f"{name}.{statistic}") for name in SAMPLES for statistic in ("mean", "p50", "p99", "max")),
    *map(
        _metric,
        ("output_tok_per_s", "total_tok_per_s", "requests_per_s", "tokens_per_chunk", "peak_concurrency"),
    ),
    Column("mean_input_tokens", lambda point: _mean_tokens(point.metrics.input_tokens, point), 1),
    Column("mean_output_tokens", lambda point: _mean_tokens(point.metrics.output_tokens, point), 1),
]


def _percentile(point: Point, name: str, percent: int) -> str:
    found: Distribution = getattr(point.metrics, name)
    value = getattr(found, f"p{percent}")
    if value is None:
        return ABSENT
    return (
        ("~" if estimated(point, "metrics", name) else "")
        + figure(value)
        + ("*" if too_few(found, percent) else "")
    )


def _requests(point: Point) -> str:
    ok, failed = point.metrics.requests_ok, point.metrics.requests_failed
    return ABSENT if ok is None else f"{ok:,}/{ok + (failed or 0):,}"


def _notes(run: Run, rows: list[list[str]]) -> list[str]:
    marks = "".join(text for row in rows for text in row[1:])
    notes = ["* too few samples for this percentile; measure more requests."] if "*" in marks else []
    sources = [
        point.sources.get(key, "")
        for point in run.points
        for key in ("metrics.output_tok_per_s", "metrics.itl_ms", "memory.gpu_peak_bytes")
    ]
    return notes + [f"~ {source}." for source in dict.fromkeys(sources) if source.startswith("estimated")]


def _overview(run: Run, suffix: str) -> Table:
    headers = [
        "point",
        "status",
        "requests\nok",
        "output\ntok/s",
        "total\ntok/s",
        "TTFT\np50 ms",
        "TTFT\np99 ms",
    ]
    headers += ["ITL\np50 ms", "ITL\np95 ms", "ITL\np99 ms", "worst\ngap ms", "tokens\n/chunk", "GiB\n/GPU"]
    rows = [
        [
            label(point),
            point.status,
            _requests(point),
            *(
                "~" * estimated(point, "metrics", name) + figure(getattr(point.metrics, name))
                for name in ("output_tok_per_s", "total_tok_per_s")
            ),
            *(_percentile(point, "ttft_ms", percent) for percent in (50, 99)),
            *(_percentile(point, "itl_ms", percent) for percent in (50, 95, 99)),
            figure(point.metrics.chunk_gap_ms.max),
            figure(point.metrics.tokens_per_chunk),
            marked(figure(gib_per_gpu(point.memory)), point.sources.get("memory.gpu_peak_bytes", "")),
        ]
        for point in run.points
    ]
    notes = ["TTFT: time to first token. ITL: latency of each later token. Gap: the wait between two chunks."]
    return Table(f"Latency and throughput{suffix}", headers, rows, notes + _notes(run, rows))


def _distributions(run: Run, suffix: str) -> Table:
    rows = []
    for point in run.points:
        for name in SAMPLES:
            found: Distribution = getattr(point.metrics, name)
            if found.count:
                percentiles = [_percentile(point, name, percent) for percent in (50, 75, 90, 95, 99)]
                rows.append(
                    [
                        label(point),
                        name,
                        f"{found.count:,}",
                        figure(found.mean),
                        figure(found.min),
                        *percentiles,
                        figure(found.max),
                    ]
                )
    headers = ["point", "metric", "samples", "mean", "min", "p50", "p75", "p90", "p95", "p99", "max"]
    return Table(f"Distributions{suffix}", headers, rows, _notes(run, rows), detail=True)


def tables(run: Run) -> list[Table]:
    simulated = [point.simulated for point in run.points]
    suffix = (
        "" if not any(simulated) else f" ({SIMULATED}{'' if all(simulated) else ' for backend simulated'})"
    )
    return [table for table in (_overview(run, suffix), _distributions(run, suffix)) if table.rows]
