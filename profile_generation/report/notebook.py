"""How a run and a point show themselves in a Python prompt or a notebook."""

from __future__ import annotations

from collections import Counter
from html import escape

from profile_generation.analysis.figures import estimated
from profile_generation.report.headline import headline
from profile_generation.report.sections import latency
from profile_generation.report.table import figure, label, qualified, some, trimmed
from profile_generation.store.schema.run import Point, Run

#: As in pandas. A longer table would push the next cell off the screen.
_MOST_ROWS = 60
_LONGEST_NAME = 60


def _short(name: object) -> str:
    text = str(name)
    return repr(text if len(text) <= _LONGEST_NAME else "…" + text[-_LONGEST_NAME:])


def _codes(points: list[Point]) -> list[str]:
    return list(dict.fromkeys(warning.code for point in points for warning in point.warnings))


def run_repr(run: Run) -> str:
    statuses = Counter(point.status for point in run.points)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none"
    return (
        f"<Run {run.command} of {_short(run.settings.get('model'))} in {_short(run.path)}; points: {counts}>"
    )


def point_repr(point: Point) -> str:
    metrics = point.metrics
    figures = {
        "metrics.output_tok_per_s": ("{} tok/s", metrics.output_tok_per_s),
        "metrics.ttft_ms": ("TTFT p50 {} ms", metrics.ttft_ms.p50),
        "metrics.itl_ms": ("ITL p50 {} ms", metrics.itl_ms.p50),
    }
    parts = [point.status, *(["simulated"] if point.simulated else [])]
    for name, (words, value) in figures.items():
        if value is not None:
            parts.append(words.format(qualified(figure(value), estimated(point, name))))
    warnings = f"; warnings: {some(codes, 3)}" if (codes := _codes([point])) else ""
    return f"<Point {_short(label(point))}: {', '.join(parts)}{warnings}>"


def run_html(run: Run) -> str:
    """The answer and the main table. The classes keep MathJax from typesetting a name that has dollar signs."""
    found = headline(run)
    answer = "<br>".join(map(escape, [str(found), *found.lines, *found.doubts]))
    body = [f"<p>{escape(run_repr(run)[1:-1])}</p>", f"<p>{answer}</p>"]
    for table in map(trimmed, latency.tables(run)[:1]):
        head, rows = _row("th", table.headers), [_row("td", row) for row in table.rows[:_MOST_ROWS]]
        notes = list(table.notes)
        if len(table.rows) > _MOST_ROWS:
            notes.append(f"The first {_MOST_ROWS} of {len(table.rows):,} points; table() has all.")
        if codes := _codes(run.points):
            notes.append(f"Warnings, whose messages are in each point's warnings: {', '.join(codes)}.")
        body += [
            f"<table><caption>{escape(table.title)}</caption>",
            f"<thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>",
            f"<p><small>{'<br>'.join(map(escape, notes))}</small></p>",
        ]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(body)}</div>'


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
