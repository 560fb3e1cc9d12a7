"""Throughput and latency as the load rises. These need run.json alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from profile_generation.analysis.figures import estimated
from profile_generation.analysis.latency import too_few
from profile_generation.report.curves import Curve, frontier, load_axis, load_of
from profile_generation.report.html import plot
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.standing import passes, unsustained
from profile_generation.report.table import at
from profile_generation.store.schema.run import Point
from profile_generation.store.schema.traffic import Objective
from profile_generation.workload.key import identity

LATENCIES = {
    "ttft_ms": "time to first token",
    "itl_ms": "token latency",
    "chunk_gap_ms": "gap between chunks",
    "tpot_ms": "time per output token",
    "e2e_ms": "request latency",
}
_throughput = at("metrics.output_tok_per_s")
_THROUGHPUT = "output, all users (tokens/s)"
_HOLLOW = " Hollow markers: failed requests, an incomplete point, or a load that does not pass."


def shown_latencies(points: Sequence[Point]) -> list[str]:
    """The latencies to chart. Where chunks hold several tokens, only the gaps would show a freeze."""
    names = ["ttft_ms", "itl_ms"]
    if any((point.metrics.tokens_per_chunk or 1) > 1 for point in points):
        names.append("chunk_gap_ms")
    names = [name for name in names if any(getattr(point.metrics, name).count for point in points)]
    judged = any(objective.metric == "e2e_ms" for objective in _objectives(points))
    return [*names, "e2e_ms"] if judged or len(names) % 2 or not names else names


def estimate_note(points: Sequence[Point], name: str) -> str:
    counted = "replies" if name == "output_tok_per_s" else "each chunk"
    note = f" Estimated: the server gave no token count for {counted}."
    return note if any(estimated(point, "metrics", name) for point in points) else ""


def throughput_charts(curves: list[Curve]) -> list[Chart]:
    points = _points(curves)
    if not points:
        return []
    traces = [
        _line(index, curve, load_of, _throughput, "%{y:,.4~r} tokens/s", "output_tok_per_s")
        for index, curve in enumerate(curves)
    ]
    layout = {"xaxis": _load_axis(points), "yaxis": plot.value_axis(_THROUGHPUT)}
    caption = "Tokens really produced, from the first request's start to the last token." + _marks(traces)
    caption += estimate_note(points, "output_tok_per_s")
    return [_trade_off(curves), Chart("throughput", "Throughput against load", caption, traces, layout)]


def latency_charts(curves: list[Curve]) -> list[Chart]:
    return [_latency(curves, name) for name in shown_latencies(_points(curves))] if curves else []


def _points(curves: list[Curve]) -> list[Point]:
    return [point for curve in curves for point in curve.points]


def _objectives(points: Sequence[Point]) -> list[Objective]:
    return next((point.slo.objectives for point in points if point.slo), [])


def _flawed(point: Point) -> bool:
    return point.status != "ok" or bool(point.slo and not passes(point))


def _hover_note(point: Point) -> str:
    """What follows the point's name, which the page puts first."""
    words = ""
    if point.metrics.requests_failed:
        words += f" ({point.metrics.requests_failed} requests failed)"
    if (
        point.slo
        and not point.incomplete
        and (why := unsustained(point) if point.slo.met else "objective missed")
    ):
        words += f" ({why})"
    return words


def _line(
    index: int,
    curve: Curve,
    x: Callable[[Point], float | None],
    y: Callable[[Point], float | None],
    hover: str,
    figure_name: str,
) -> Json:
    colour = plot.colour(index)
    outline = {"color": colour, "width": 1.5}
    trace: Json = {
        "mode": "lines+markers",
        "name": plot.text(curve.name or "all points"),
        "meta": {"curve": index},
        "x": plot.rounded([x(point) for point in curve.points], 6),
        "y": plot.rounded([y(point) for point in curve.points], 6),
        "hovertext": [_hover_note(point) for point in curve.points],
        "customdata": [point.id for point in curve.points],
        "hovertemplate": f"<b>%{{hovertext}}</b><br>{hover}<extra></extra>",
        "line": {"color": colour, "width": 2},
        "marker": {"color": colour, "symbol": plot.symbol(index), "size": 7, "line": outline},
        "cliponaxis": False,
    }
    intervals = [point.intervals.get(figure_name) for point in curve.points]
    if any(intervals):
        # An interval is about the mean of the repeats, and the marker about their pool: the ends are exact.
        pairs = [(found, y(point) or 0) for found, point in zip(intervals, curve.points)]
        trace["error_y"] = {
            "array": plot.rounded([max(ci.high - y, 0) if ci else None for ci, y in pairs]),
            "arrayminus": plot.rounded([min(max(y - ci.low, 0), y) if ci else None for ci, y in pairs]),
            "symmetric": False,
            "color": colour,
            "thickness": 1,
            "width": 3,
        }
    if any(map(_flawed, curve.points)):
        trace["marker"]["color"] = ["--card" if _flawed(point) else colour for point in curve.points]
    return trace


def _marks(traces: list[Json]) -> str:
    hollow = any(isinstance(trace["marker"]["color"], list) for trace in traces)
    bars = any("error_y" in trace for trace in traces)
    return (_HOLLOW if hollow else "") + (
        " Bars: the 95% interval over repeats, cut at the chart's edge." if bars else ""
    )


def _load_axis(points: list[Point]) -> Json:
    titles = {"concurrency": "concurrency (sessions)", "rate": "offered rate (requests/s)"}
    title = titles.get(load_axis(points[0]), "replay speed")
    loads = sorted({load_of(point) for point in points})
    if loads == [0]:  # a replay at one speed and without a cap has no number for its load
        return plot.axis("load (the trace's arrivals)", tickvals=loads, ticktext=["replay"])
    if len(loads) > 2 and loads[0] > 0 and loads[-1] / loads[0] >= 8:
        ticks = loads[:1]
        for load in loads:
            if load / ticks[-1] > (loads[-1] / loads[0]) ** (1 / 14):
                ticks.append(load)
        return plot.log_axis(f"{title}, log scale", ticks)
    return plot.axis(title, **({"tickvals": loads} if len(loads) <= 8 else {}))


def _trade_off(curves: list[Curve]) -> Chart:
    points = _points(curves)
    # Under an objective on token time, speed is taken from the same statistic, so that its line is exact.
    pace = next((o for o in _objectives(points) if o.metric in ("itl_ms", "tpot_ms")), None)
    metric, statistic = (pace.metric, pace.statistic) if pace else ("tpot_ms", "p50")
    streamed = any(getattr(point.metrics, metric).count for point in points)

    def speed(point: Point) -> float | None:
        if not streamed:
            return point.metrics.request_output_tok_per_s
        judged = (o.value_ms for o in _objectives([point]) if (o.metric, o.statistic) == (metric, statistic))
        token_ms = next(judged, None) if pace else point.metrics.tpot_ms.p50
        return 1e3 / token_ms if token_ms else None

    hover = "%{y:,.4~r} tokens/s in all<br>%{x:,.3~r} tokens/s a user"
    traces = [
        _line(i, curve, speed, _throughput, hover, "output_tok_per_s") for i, curve in enumerate(curves)
    ]
    basis = f"1 ÷ the {statistic} {LATENCIES[metric]}" if streamed else "a request's tokens ÷ its latency"
    caption = f"Up and to the right is better. Speed is {basis}." + _marks(traces)
    caption += estimate_note(points, "output_tok_per_s") or estimate_note(points, metric)
    limits = [(1e3 / pace.limit_ms, str(pace))] if pace and streamed else []
    layout = {
        "xaxis": plot.value_axis("speed for one user (tokens/s)"),
        "yaxis": plot.value_axis(_THROUGHPUT),
        "shapes": [plot.limit_line("x", value, words) for value, words in limits],
    }
    for trace, curve in zip(traces, curves):
        trace |= {"text": list(map(_short_load, curve.points)), "textposition": "top right"}
    if len(points) > 1:
        traces.insert(0, _frontier(points, speed))
        caption += " The frontier joins the points that none of the same lengths beats on both."
    return Chart("trade-off", "Throughput against per-user speed", caption, traces, layout)


def _short_load(point: Point) -> str:
    form = {"concurrency": "c{}", "rate": "{:g}/s"}.get(load_axis(point), "{:g}×")
    return form.format(load_of(point)) if load_of(point) else ""


def _frontier(points: list[Point], speed: Callable[[Point], float | None]) -> Json:
    workloads: dict[object, list[tuple[float, float]]] = {}
    for point in points:
        if point.status == "ok" and (x := speed(point)) and (y := _throughput(point)):
            workloads.setdefault(identity(point, load_axis(point), "concurrency", "varied"), []).append(
                (x, y)
            )
    # A frontier of one point is drawn twice, which the round line ends turn into a dot.
    lines = [[*best, best[-1], (None, None)] for best in map(frontier, workloads.values())]
    return {
        "mode": "lines+markers",
        "name": "frontier",
        "meta": {"curve": None},
        "x": plot.rounded([x for line in lines for x, _ in line], 6),
        "y": plot.rounded([y for line in lines for _, y in line], 6),
        "line": {"color": "--halo", "width": 9},
        "marker": {"color": "--halo", "size": 16},
        "hoverinfo": "skip",
    }


def _latency(curves: list[Curve], name: str) -> Chart:
    points = _points(curves)
    traces = [trace for index, curve in enumerate(curves) for trace in _percentiles(index, curve, name)]
    limits = [objective for objective in _objectives(points) if objective.metric == name]
    layout = {
        "xaxis": _load_axis(points),
        "yaxis": plot.value_axis(f"{LATENCIES[name]} (ms)"),
        "shapes": [plot.limit_line("y", limit.limit_ms, str(limit)) for limit in limits],
    }
    caption = "Solid: median. Dotted: p99." + _marks(traces)
    if any(too_few(getattr(point.metrics, name), 99) for point in points):
        caption += " ×: too few samples for a p99."
    caption += estimate_note(points, name)
    title = f"{LATENCIES[name].capitalize()} against load"
    return Chart(f"load-{name}", title, caption, traces, layout)


def _percentiles(index: int, curve: Curve, name: str) -> Iterator[Json]:
    def line(statistic: str) -> Json:
        value = at(f"metrics.{name}.{statistic}")
        figure_name = f"{name.removesuffix('_ms')}.{statistic}"
        return _line(index, curve, load_of, value, f"{statistic} %{{y:,.4~r}} ms", figure_name)

    yield line("p50")
    tail = line("p99")
    tail["showlegend"] = False
    tail["line"] |= {"dash": "dot", "width": 1.5}
    counts = [getattr(point.metrics, name) for point in curve.points]
    tail["hovertext"] = [f"{words}, {each.count:,} samples" for words, each in zip(tail["hovertext"], counts)]
    tail["marker"] |= {
        "size": [7 if too_few(each, 99) else 4 for each in counts],
        "symbol": ["x-thin" if too_few(each, 99) else plot.symbol(index) for each in counts],
        "opacity": 1,
    }
    yield tail
