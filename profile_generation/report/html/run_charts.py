"""All the charts of a run, and the data from which the page draws them."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from profile_generation.analysis.point import load_point_data
from profile_generation.errors import UsageError
from profile_generation.report.curves import Curve, curve_identity, curves
from profile_generation.report.guard import costing_only
from profile_generation.report.html import bar_charts, length_chart, load_charts, time_charts, token_charts
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.html.timeline import Timeline, timelines
from profile_generation.report.table import label
from profile_generation.store.schema.run import Point, Run

#: The allowances that all points share. With plotly's 5 MB, these keep a page of 200 points under 10 MB.
_TIMELINE_BARS = 30_000
_LINE_STEPS = 8_000
_DOTS = 6_000
_MOST_DETAILED_POINTS = 256


@dataclass(frozen=True)
class RunCharts:
    #: The charts under each heading of the page. A heading with nothing to show is left out.
    chapters: dict[str, list[Chart]]
    timelines: list[Timeline]
    #: A sentence for each recording that could not be read, and for each chart that could not be made.
    damaged: list[str]
    failed: list[str]
    #: How many points have no distributions and no timeline, to keep the page small.
    left_out: int
    #: The JSON that `assets/charts.js` reads, safe inside a script element.
    data: str


@dataclass
class _Kept:
    """All that the charts keep of the recordings."""

    lines: list[token_charts.Lines] = field(default_factory=list)
    dots: list[length_chart.Dots] = field(default_factory=list)
    courses: list[time_charts.Course] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    left_out: int = 0


def run_charts(run: Run, first: Point | None, predicting: bool) -> RunCharts:
    """`first` is the point whose timeline is shown until the reader selects one."""
    all_curves = curves(run)
    latencies = load_charts.shown_latencies(run.points)
    failed: list[str] = []
    kept = _from_recordings(run, first, latencies, failed)
    drawers: dict[str, Callable[[], list[Chart]]] = {
        "Throughput": lambda: load_charts.throughput_charts(all_curves),
        "Latency": lambda: (
            load_charts.latency_charts(all_curves)
            + token_charts.tail_charts(kept.lines, latencies)
            + length_chart.length_charts(kept.dots)
            + token_charts.position_charts(kept.lines)
        ),
        "Trends": lambda: time_charts.time_charts(kept.courses),
        "Timeline": lambda: bar_charts.stall_charts(run.points),
        "Memory": lambda: bar_charts.memory_charts(run.points),
    }
    chapters: dict[str, list[Chart]] = {name: [] for name in drawers}
    for name, draw in drawers.items():
        with costing_only(f"the charts under {name}", failed):
            chapters[name] = draw()
    if predicting:
        from profile_generation.report.html.predicted import predicted_curves, with_predictions

        with costing_only("the predicted curves", failed):
            predicted = predicted_curves(run, all_curves)
            chapters = {
                name: [with_predictions(c, predicted) for c in each] for name, each in chapters.items()
            }
    data = {
        "charts": [chart for chapter in chapters.values() for chart in chapter],
        "timelines": kept.timelines,
        "first": first and first.id,
        "model": run.settings.get("model") or "",
        "curves": [curve.name or "all points" for curve in all_curves],
        "points": _points(run, all_curves),
    }
    shown = {name: each for name, each in chapters.items() if each or (name == "Timeline" and kept.timelines)}
    # Inside a script element only "<" can end the data.
    text = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    return RunCharts(shown, kept.timelines, kept.damaged, failed, kept.left_out, text)


def _points(run: Run, all_curves: list[Curve]) -> dict[str, Json]:
    """What the page knows of each point. One that failed still belongs to the curve of its like."""
    indices = {curve_identity(curve.points[0]): index for index, curve in enumerate(all_curves)}
    names = _names(run)
    depths = {p.id: (n + 1) / len(curve.points) for curve in all_curves for n, p in enumerate(curve.points)}
    return {
        point.id: {
            "name": names[point.id],
            "number": names[point.id].removeprefix(label(point)),
            "curve": indices.get(curve_identity(point)),
            "depth": round(depths.get(point.id, 1), 2),
            "simulated": point.simulated,
            "setup": _setup(point),
        }
        for point in run.points
    }


def _names(run: Run) -> dict[str, str]:
    """Each point's label by its id. A search probes a load more than once, so later ones are numbered."""
    seen: Counter[str] = Counter()
    names = {}
    for point in run.points:
        name = label(point)
        seen[name] += 1
        names[point.id] = name if seen[name] == 1 else f"{name} #{seen[name]}"
    return names


def _setup(point: Point) -> list[str]:
    """The engine and the GPUs, which a saved chart names under its title."""
    names = [gpu.name or "GPU" for gpu in point.memory.gpus]
    engine = point.engine.name if point.engine else point.backend
    return [*filter(None, [engine]), *(f"{names.count(name)}× {name}" for name in dict.fromkeys(names))]


def _from_recordings(run: Run, first: Point | None, latencies: list[str], failed: list[str]) -> _Kept:
    """Reads one point at a time, so that memory holds no more than its recordings."""
    measured = [point for point in run.points if point.repeats]
    chosen = measured[:: -(-len(measured) // _MOST_DETAILED_POINTS) or 1]
    detailed = {point.id for point in [*chosen, first] if point}
    kept = _Kept(left_out=len(measured) - len(detailed))
    names = _names(run)
    for point in measured:
        point_data, unreadable = load_point_data(run, point)
        recordings = point_data.recordings
        kept.damaged += unreadable
        with costing_only(f"the charts of {label(point)}", failed):
            if course := time_charts.course_of(point, recordings, _LINE_STEPS // len(measured)):
                kept.courses.append(course)
            if point.id not in detailed or not recordings:
                continue
            steps = min(_LINE_STEPS // len(detailed), 120)
            kept.lines.append(token_charts.lines_of(point, recordings, latencies, steps))
            if dots := length_chart.dots_of(point, recordings, min(_DOTS // len(detailed), 2000)):
                kept.dots.append(dots)
            bars = min(_TIMELINE_BARS // len(detailed), 2500)
            kept.timelines += timelines(point, names[point.id], point_data.measured, bars)
    return kept


def plotly_js() -> str:
    """Plotly's script, found without importing plotly, which takes longer than the whole page."""
    spec = importlib.util.find_spec("plotly")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if script is None or not script.is_file():
        raise UsageError(
            "report.html needs plotly's JavaScript, which is missing. Run: pip install 'plotly>=6'"
        )
    return script.read_text(encoding="utf-8")
