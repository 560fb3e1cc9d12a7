"""What a user reads after each point and at the end."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.nodes import engine_text
from profile_generation.protocol.scrubbing import plain
from profile_generation.report import sections
from profile_generation.report.console import say, write
from profile_generation.report.sections.latency import SIMULATED, failures_text, gib_per_gpu
from profile_generation.report.table import ABSENT, Table, label, numeric_columns, some
from profile_generation.store.folder import RESULTS_FILE, RUN_FILE
from profile_generation.store.schema.latency import Distribution, Metrics
from profile_generation.store.schema.run import Point, Repeat, Run


def print_tables(tables: Iterable[Table]) -> None:
    for table in sorted(tables, key=lambda table: table.width is not None):
        if not table.detail:
            write(sys.stdout, _rendered(table))


def _rendered(table: Table) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    grid = RichTable(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0)
    )
    for index, (header, numeric) in enumerate(zip(table.headers, numeric_columns(table))):
        grid.add_column(
            Text(plain(header)),
            justify="right" if numeric else "left",
            overflow="fold",
            no_wrap=numeric and table.width is not None,
            max_width=None if index == 0 else 80,
        )
    for row in table.rows:
        grid.add_row(*(Text(plain(text)) for text in row))
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    text = io.StringIO()
    # Wide enough that no figure is ever cut or folded; the terminal wraps what does not fit.
    console = Console(file=text, width=table.width or 1000, force_terminal=is_terminal, highlight=False)
    console.print(Text("\n" + plain(table.title), style="bold"))
    if table.rows:
        console.print(grid)
    width = table.width or shutil.get_terminal_size((120, 24)).columns
    for line in table.notes:
        console.print(Text(plain(line), style="dim"), width=width)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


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


def print_point(run: Run, point: Point, repeat: Repeat, log: Path, said: set[str]) -> None:
    """Print a finished repeat. `said` holds the warnings so far, which are not printed again."""
    which = f", repeat {repeat.index + 1} of {len(point.repeats)}" if len(point.repeats) > 1 else ""
    heading = label(point) + which
    engine = engine_text(repeat) or point.backend
    lines = []
    if repeat.metrics.duration_s:
        lines += _summary(run, point, repeat.metrics)
    if repeat.metrics.requests_failed:
        ok, failed = repeat.metrics.requests_ok, repeat.metrics.requests_failed
        lines.append(f"requests: {ok} succeeded, {failed} failed ({failures_text(repeat.metrics)})")
    if repeat.error:
        lines += [*f"error: {repeat.error}".splitlines(), f"log: {_shown(log)}"]
    once = [f"warning ({warning.code}): {warning.message}" for warning in point.warnings]
    if (gib := gib_per_gpu(repeat.memory)) is not None:
        source = point.sources.get("memory.gpu_peak_bytes", "")
        lines.append(f"mem(GB): {gib:.2f}" + (f" ({source})" if source.startswith("estimated") else ""))
    elif repeat.engine and (why := point.sources.get("memory.gpu_peak_bytes")):
        once.insert(0, f"mem(GB) is empty: {why.removeprefix('absent: ')}")
    lines += [line for line in once if line not in said]
    said.update(once)
    say("\n  ".join([f"{heading}: {repeat.status} [{SIMULATED if point.simulated else engine}]", *lines]))


def _shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def print_run(run: Run, csv_copy: str | None = None) -> None:
    tables = sections.tables(run)
    print_tables(table for table in tables if not table.width)
    problems: dict[str, list[str]] = {}
    for point in run.points:
        found = [f"{point.status}: {point.error.splitlines()[0]}"] if point.error else []
        for problem in dict.fromkeys(found + [f"warning {warning.code}" for warning in point.warnings]):
            problems.setdefault(problem, []).append(label(point))
    if problems:
        say("")
    for problem, labels in problems.items():
        where = "every point" if len(labels) == len(run.points) > 1 else some(labels, 6)
        say(f"{where}: {problem}")
    folder = Path(run.path)
    names = ("report.html", RESULTS_FILE, RUN_FILE, "config.yaml")
    files = [name for name in names if (folder / name).exists()]
    say(f"\nSaved in {_shown(folder)}: {', '.join(files)}, and logs and recordings under points/")
    if csv_copy and Path(csv_copy).is_file():
        say(f"CSV: {csv_copy}")
    print_tables(table for table in tables if table.width)
