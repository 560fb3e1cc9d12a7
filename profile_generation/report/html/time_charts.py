"""Throughput and latency over time, for points long enough to drift, leak or heat up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.latency import NS_PER_S
from profile_generation.report.html import plot
from profile_generation.report.html.load_charts import LATENCIES, estimate_note
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.html.token_charts import line_traces
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.schema.run import Point

LONG_S = 60
_MOST_STEPS, _FEWEST_STEPS = 120, 12
_THROUGHPUT = "output_tok_per_s"
#: The latencies that are drawn, and the percentiles of each.
_DRAWN, _PERCENTS = ("ttft_ms", "itl_ms", "e2e_ms"), (50, 99)


@dataclass(frozen=True)
class Course:
    """A point's figures in equal stretches of time. A NaN parts one repeat from the next."""

    point: Point
    times_s: Floats
    #: By name: the throughput as one row, and each latency as a row for each of `_PERCENTS`.
    values: dict[str, Floats]


def course_of(point: Point, recordings: Sequence[Recording], steps: int) -> Course | None:
    """The course of the repeats that lasted over a minute, in about `steps` stretches in all."""
    long = [r for r in recordings if _span_ns(r) > LONG_S * NS_PER_S]
    if not long:
        return None
    steps = max(_FEWEST_STEPS, min(steps // len(long), _MOST_STEPS))
    parts = [_stretches(recording, steps) for recording in long]

    def joined(arrays: list[Floats]) -> Floats:
        return np.hstack([np.pad(each, ((0, 0), (0, 1)), constant_values=np.nan) for each in arrays])[:, :-1]

    values = {name: joined([figures[name] for _, figures in parts]) for name in (_THROUGHPUT, *_DRAWN)}
    return Course(point, joined([times_s[None] for times_s, _ in parts])[0], values)


def _span_ns(r: Recording) -> int:
    return int(r.request_end_ns.max(initial=r.start_ns)) - r.start_ns


def _stretches(r: Recording, steps: int) -> tuple[Floats, dict[str, Floats]]:
    """The middle of each stretch, and its figures. A sample counts in the stretch in which it ended."""
    # In a stretch of a second or less, the rate would show the beat of the batches and hide the trend.
    steps = min(steps, int(_span_ns(r) / (2 * NS_PER_S)))
    step_ns = _span_ns(r) / steps

    def stretch_of(times_ns: Ints) -> Ints:
        return np.clip((times_ns - r.start_ns) / step_ns, 0, steps - 1).astype(np.int16)

    chunk_stretch, counted = stretch_of(r.chunk_ns), np.repeat(r.ok, r.request_chunks)
    tokens = np.bincount(chunk_stretch[counted], r.chunk_tokens[counted], steps)
    timed, gaps = latency.timed_by_token(r), latency.chunks_with_gap(r)
    samples = {
        "ttft_ms": (chunk_stretch[r.first_chunk[timed]], latency.request_ttft_ms(r)[timed]),
        "itl_ms": (np.repeat(chunk_stretch[gaps], r.chunk_tokens[gaps]), latency.itl_ms(r)),
        "e2e_ms": (chunk_stretch[r.last_chunk[r.ok]], latency.request_e2e_ms(r)[r.ok]),
    }
    figures = {name: _percentiles(*each, steps) for name, each in samples.items()}
    figures[_THROUGHPUT] = tokens[None] / (step_ns / NS_PER_S)
    return (np.arange(steps) + 0.5) * (step_ns / NS_PER_S), figures


def _percentiles(stretch: Ints, values: Floats, steps: int) -> Floats:
    ends = np.cumsum(np.bincount(stretch, minlength=steps))
    groups = np.split(values[np.argsort(stretch, kind="stable")], ends[:-1])
    return np.array([np.percentile(g, _PERCENTS) if len(g) else [np.nan] * len(_PERCENTS) for g in groups]).T


def time_charts(courses: list[Course]) -> list[Chart]:
    points = [course.point for course in courses]
    repeats = " Each repeat has its own line." if any(len(point.repeats) > 1 for point in points) else ""
    charts = []
    for name in (_THROUGHPUT, *_DRAWN):
        if name == _THROUGHPUT:
            words, unit = "output throughput", "tokens/s"
            caption = "The tokens of the requests that succeeded, in equal stretches of time."
            traces = _traces(courses, name, 0, unit)
        else:
            words, unit = LATENCIES[name], "ms"
            caption = "The median (solid) and p99 (dotted) of the samples that ended in each stretch."
            caption += " With under 100 samples in a stretch, its p99 is little more than its slowest."
            traces = _traces(courses, name, 0, "ms median")
            for trace in _traces(courses, name, 1, "ms p99"):
                traces.append(trace | {"showlegend": False, "line": {"dash": "dot", "width": 1}})
        if traces:
            layout = {
                "xaxis": plot.axis("time since the point began (s)", rangemode="tozero"),
                "yaxis": plot.value_axis(f"{words} ({unit})"),
            }
            caption += repeats + estimate_note(points, name)
            charts.append(Chart(f"time-{name}", f"{words.capitalize()} over time", caption, traces, layout))
    return charts


def _traces(courses: list[Course], name: str, row: int, unit: str) -> list[Json]:
    lines = []
    for course in courses:
        values = course.values[name][row]
        # A stretch without a sample is skipped, so that sparse requests still make a line.
        kept = (~np.isnan(values) | np.isnan(course.times_s)) & ~np.isnan(values).all()
        lines.append((course.point, (course.times_s[kept], values[kept])))
    return line_traces(lines, f"%{{y:,.4~r}} {unit} at %{{x:,.0f}} s")
