"""What a user reads when a point ends: one line, or the block that scripts read from upstream's."""

from __future__ import annotations

import sys
from pathlib import Path

from rich.cells import cell_len

from profile_generation.analysis.capacity import why_missed
from profile_generation.analysis.cost import sustained
from profile_generation.analysis.figures import estimated
from profile_generation.analysis.nodes import engine_text
from profile_generation.protocol.scrubbing import plain
from profile_generation.report.console import cut, is_terminal, say, width, write
from profile_generation.report.ending import shown
from profile_generation.report.sections.capacity import probe_verdict
from profile_generation.report.sections.latency import SIMULATED, failures_text, gib_per_gpu
from profile_generation.report.table import ABSENT, figure, label, objective_figure, qualified
from profile_generation.store.schema.latency import Distribution, Metrics
from profile_generation.store.schema.run import Point, Repeat, Run

#: An error's words are cut before a name is made shorter than this.
_SHORTEST_NAME = 20


def print_point(run: Run, point: Point, repeat: Repeat, log: Path, verbose: bool, said: set[str]) -> None:
    """Print a finished repeat. `said` holds the lines that a run's blocks have only once."""
    is_piped = not is_terminal(sys.stdout)
    has_block = verbose or (is_piped and run.command == "sweep")
    if has_block and is_piped:  # Scripts read these lines, so they are never folded.
        write(sys.stdout, plain(_block(run, point, repeat, log, said)))
    elif has_block:
        say(_block(run, point, repeat, log, said), hang=2)
    if run.command == "capacity" or not has_block:
        parts = _probe_parts(point) if run.command == "capacity" else _parts(point, repeat)
        mark = " (simulated)" if point.simulated else ""
        say(_fitted(label(point), parts, width() - len(mark)) + mark)


def _fitted(name: str, parts: list[str], room: int) -> str:
    """One line, with no figure cut in two. The last parts go first, and then the end of the name."""
    while parts[1:] and cell_len(name + ", ".join(parts)) > room:
        parts = parts[:-1]
    rest = ", ".join(parts)
    return cut(cut(name, max(room - cell_len(rest), _SHORTEST_NAME)) + rest, room)


def _heading(point: Point, repeat: Repeat) -> str:
    which = f", repeat {repeat.index + 1} of {len(point.repeats)}" if len(point.repeats) > 1 else ""
    return f"{label(point)}{which}: {repeat.status}"


def _parts(point: Point, repeat: Repeat) -> list[str]:
    """What follows the point's name, the most telling first."""
    metrics, which = repeat.metrics, f" #{repeat.index + 1}" if len(point.repeats) > 1 else ""
    parts: list[str] = [] if repeat.status == "ok" else [repeat.status]
    if repeat.error and not metrics.requests_ok:
        return [f"{which}: {repeat.status}: {repeat.error.splitlines()[0]}"]
    if metrics.requests_failed:
        parts.append(f"{metrics.requests_failed:,} failed")
    for name, value, words in (
        ("output_tok_per_s", metrics.output_tok_per_s, "{} tok/s"),
        ("ttft_ms", metrics.ttft_ms.p50, "TTFT p50 {} ms"),
        ("itl_ms", metrics.itl_ms.p50, "ITL p50 {} ms"),
    ):
        if value is not None:
            parts.append(words.format(qualified(figure(value), estimated(point, "metrics", name))))
    return [f"{which}: {''.join(parts[:1])}", *parts[1:]]


def _probe_parts(point: Point) -> list[str]:
    verdict = probe_verdict(point).removeprefix(label(point))
    if why_missed(point) or not point.slo:
        return [verdict]
    rate = qualified(
        figure(sustained(point).output_tok_per_s), estimated(point, "metrics", "output_tok_per_s")
    )
    parts = [f"{str(each).partition('<=')[0]} {objective_figure(each)} ms" for each in point.slo.objectives]
    first, *others = *parts, f"{rate} tok/s"
    return [f"{verdict}: {first}", *others]


def _seconds(*values_ms: float | None) -> str:
    return ", ".join(ABSENT if value is None else f"{value / 1e3:.6f}s" for value in values_ms)


def _range(found: Distribution) -> str:
    return _seconds(found.min, found.max, found.mean)


def _summary(run: Run, point: Point, metrics: Metrics) -> list[str]:
    """A repeat's figures, under the names that upstream's script prints."""
    itl, ok = metrics.itl_ms, metrics.requests_ok or 1
    is_open_ended = point.rate or run.settings.get("num_prompts") or run.settings.get("duration")
    has_rounds = run.command == "sweep" and not is_open_ended
    rounds = f", test_round: {run.settings['test_round']}" if has_rounds else ""
    estimate = " (estimated)" if estimated(point, "metrics.itl_ms") else ""
    rates = " (estimated)" if estimated(point, "metrics.output_tok_per_s") else ""
    mean_in, mean_out = (round((n or 0) / ok, 1) for n in (metrics.input_tokens, metrics.output_tokens))
    return [
        f"total time: {metrics.duration_s:.3f}s",
        f"concurrency: {point.concurrency or metrics.peak_concurrency}{rounds}",
        f"input_tokens: {mean_in:.10g}, output_tokens: {mean_out:.10g}",
        f"first_token latency(min, max, ave): {_range(metrics.ttft_ms)}",
        f"total_token latency(min, max, ave): {_range(metrics.e2e_ms)}",
        f"token_latency percentiles(50%,75%,95%,99%)(s): {_seconds(itl.p50, itl.p75, itl.p95, itl.p99)}{estimate}",
        f"throughput(output): {metrics.output_tok_per_s:.2f} token/s, "
        f"throughput(total): {metrics.total_tok_per_s:.2f} token/s{rates}",
    ]


def _block(run: Run, point: Point, repeat: Repeat, log: Path, said: set[str]) -> str:
    lines = _summary(run, point, repeat.metrics) if repeat.metrics.duration_s else []
    if repeat.metrics.requests_failed:
        ok, failed = repeat.metrics.requests_ok, repeat.metrics.requests_failed
        lines.append(f"requests: {ok} succeeded, {failed} failed ({failures_text(repeat.metrics)})")
    if repeat.error:
        lines += [f"error: {repeat.error.splitlines()[0]}", f"log: {shown(log)}"]
    source = point.sources.get("memory.gpu_peak_bytes", "")
    if (gib := gib_per_gpu(repeat.memory)) is not None:
        lines.append(f"mem(GB): {gib:.2f}" + (f" ({source})" if source.startswith("estimated") else ""))
    elif repeat.engine and source and source not in said:
        lines.append(f"mem(GB) is empty: {source.removeprefix('absent: ')}")
        said.add(source)
    engine = SIMULATED if point.simulated else engine_text(repeat) or point.backend
    return "\n  ".join([f"{_heading(point, repeat)} [{engine}]", *lines])
