"""Charts with a line for each point, from every token's time: tails, and latency along the sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import latency
from profile_generation.report.html import plot
from profile_generation.report.html.load_charts import LATENCIES, estimate_note
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.html.thinning import NAMED_ONE_IN, tail_curve
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.schema.run import Point

#: Medians by position come from at most about this many tokens for each step of the line.
_SAMPLE_PER_STEP = 500


@dataclass(frozen=True)
class Lines:
    """All that these charts keep of a point's recordings, as x and y by chart."""

    point: Point
    tails: dict[str, tuple[Floats, Floats]]
    median_by_position: tuple[Floats, Floats]
    slowest_by_position: tuple[Floats, Floats]


def lines_of(point: Point, recordings: Sequence[Recording], names: Sequence[str], steps: int) -> Lines:
    samples = {name: latency.pooled(name, recordings) for name in {*names, "itl_ms"}}
    positions = [_positions(recording) for recording in recordings]
    joined = np.concatenate(positions) if len(positions) > 1 else positions[0]
    tails = {name: tail_curve(samples[name], steps) for name in names}
    return Lines(point, tails, *_by_position(joined, samples["itl_ms"], steps // 2))


def _positions(recording: Recording) -> Ints:
    """For each value of `itl_ms`, which token of its reply it is, from 1."""
    which = latency.timed_by_token(recording)
    unseen = recording.chunk_tokens[recording.first_chunk[which]]
    counts = recording.request_output_tokens[which] - unseen
    positions = np.repeat(unseen + 1 - (np.cumsum(counts) - counts), counts)
    positions += np.arange(len(positions))
    return positions


def _by_position(positions: Ints, itl_ms: Floats, steps: int) -> tuple[tuple[Floats, Floats], ...]:
    if not len(positions):
        return ((np.empty(0), np.empty(0)),) * 2
    slowest_ms = np.full(positions.max() + 1, -np.inf)
    np.maximum.at(slowest_ms, positions, itl_ms)
    seen = np.flatnonzero(np.isfinite(slowest_ms))
    stretches = np.array_split(seen, min(steps, len(seen)))
    worst = np.array([stretch[slowest_ms[stretch].argmax()] for stretch in stretches])
    if len(positions) > steps * _SAMPLE_PER_STEP:
        drawn = np.random.default_rng(0).integers(len(positions), size=steps * _SAMPLE_PER_STEP)
        positions, itl_ms = positions[drawn], itl_ms[drawn]
    stretch_of = np.searchsorted([stretch[-1] for stretch in stretches], positions)
    ordered_ms = itl_ms[np.lexsort((itl_ms, stretch_of))]
    counts = np.bincount(stretch_of, minlength=len(stretches))
    starts, filled = np.cumsum(counts) - counts, counts > 0
    low, high = (starts + (counts - 1) // 2)[filled], (starts + counts // 2)[filled]
    middles = np.array([(stretch[0] + stretch[-1]) / 2 for stretch in stretches])
    return (middles[filled], (ordered_ms[low] + ordered_ms[high]) / 2), (worst, slowest_ms[worst])


def tail_charts(all_lines: list[Lines], names: Sequence[str]) -> list[Chart]:
    charts = []
    for name in names:
        lines = [(each.point, each.tails[name]) for each in all_lines if len(each.tails[name][0])]
        traces = line_traces(lines, "%{text}: %{y:,.4~r} ms")
        for trace, (_, (one_in, values_ms)) in zip(traces, lines):
            trace["text"] = [*map(_percentile_name, one_in[:-1]), "slowest"]
            trace["meta"]["floor"] = plot.rounded([np.interp(2, one_in, values_ms)])[0]
        if traces:
            # A long axis has room only for the median and the nines.
            long = max(plot.values_of(traces, "x")) > 200
            named = [each for each in NAMED_ONE_IN if not (long and each in (4, 20))]
            ticks = {"tickvals": named, "ticktext": list(map(_percentile_name, named))}
            layout = {
                "xaxis": plot.axis("percentile (%), tail stretched", type="log", **ticks),
                "yaxis": plot.value_axis(f"{LATENCIES[name]} (ms)"),
            }
            title = f"Distribution of {LATENCIES[name]}"
            caption = "A line's last piece rises to its slowest sample, so a short line has few samples."
            caption += estimate_note([each.point for each in all_lines], name)
            charts.append(Chart(f"tail-{name}", title, caption, traces, layout))
    return charts


def _percentile_name(one_in: float) -> str:
    """Such as `p99.9`, with enough digits to tell it from 100."""
    return f"p{100 - 100 / one_in:.{2 + int(np.log10(one_in))}g}"


def position_charts(all_lines: list[Lines]) -> list[Chart]:
    charts = []
    for word, caption, lines in (
        ("median", "A slope is the cost of a growing context.", [x.median_by_position for x in all_lines]),
        ("slowest", "The worst token of each stretch.", [x.slowest_by_position for x in all_lines]),
    ):
        hover = f"{word} %{{y:,.4~r}} ms at position %{{x:,.0f}}"
        if traces := line_traces(list(zip((each.point for each in all_lines), lines)), hover):
            layout = {
                "xaxis": plot.axis("position in the output sequence (tokens)"),
                "yaxis": plot.value_axis(f"{word} token latency (ms)"),
            }
            title = f"{word.capitalize()} token latency against position"
            notes = estimate_note([each.point for each in all_lines], "itl_ms")
            charts.append(Chart(f"position-{word}", title, caption + notes, traces, layout))
    return charts


def line_traces(lines: list[tuple[Point, tuple[Floats, Floats]]], hover: str) -> list[Json]:
    """A line for each point. The page colours and names them, by point or by curve as the selection allows."""
    return [
        {
            "mode": "lines" if len(x) > 1 else "markers",
            "meta": {"point": point.id, "floor": _floor(y)},
            "x": plot.rounded(x, 6),
            "y": plot.rounded(y),
            "hovertemplate": f"<b>%{{meta.name}}</b><br>{hover}<extra></extra>",
        }
        for point, (x, y) in lines
        if len(x)
    ]


def _floor(values: Floats) -> float:
    """The least value that the axis must show. A few tiny values may fall below it, but a zero may not."""
    known = values[~np.isnan(values)]
    return plot.rounded([np.percentile(known, 5, method="higher") if known.min() > 0 else 0.0])[0]
