"""report.html: its headline figures, set-up and settings, with the findings, charts and tables."""

from __future__ import annotations

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from profile_generation.analysis.point import load_point_data
from profile_generation.errors import UsageError
from profile_generation.report.curves import curves
from profile_generation.report.findings import fastest, findings, simulated_notice, tables_beside
from profile_generation.report.guard import costing_only
from profile_generation.report.headline import Headline, headline
from profile_generation.report.html import bar_charts, length_chart, load_charts, time_charts, token_charts
from profile_generation.report.html.plot import Chart
from profile_generation.report.html.tiles import tiles
from profile_generation.report.html.timeline import timeline
from profile_generation.report.reproduce import distinct, recipe, setup
from profile_generation.report.table import (
    Table,
    label,
    numeric_columns,
)
from profile_generation.settings.option import flag
from profile_generation.store.files import write_text
from profile_generation.store.schema.run import Run

if TYPE_CHECKING:
    import jinja2

HTML_FILE = "report.html"
#: The allowances that all points share. With plotly's 5 MB, these keep a page of 200 points under 10 MB.
_TIMELINE_BARS = 30_000
_LINE_STEPS = 8_000
_DOTS = 6_000
_MOST_DETAILED_POINTS = 256


def write_html(run: Run, predicting: bool = False) -> list[str]:
    """Write RUN/report.html, and return a sentence for each recording that could not be read.

    `predicting` adds predicted curves, which take a fit and many simulations, so a sweep does not wait for them.
    """
    all_curves = curves(run)
    latencies = load_charts.shown_latencies(run.points)
    failed: list[str] = []
    lines, dots, courses, timelines, damaged, left_out = _from_recordings(run, latencies, failed)
    drawers: dict[str, Callable[[], list[Chart]]] = {
        "Throughput": lambda: load_charts.throughput_charts(all_curves),
        "Latency": lambda: (
            load_charts.latency_charts(all_curves)
            + token_charts.tail_charts(lines, all_curves, latencies)
            + length_chart.length_charts(dots, all_curves)
            + token_charts.position_charts(lines, all_curves)
        ),
        "Trends": lambda: time_charts.time_charts(courses, all_curves),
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
    charts = [chart for chapter in chapters.values() for chart in chapter]
    best, answer = fastest(run), headline(run)
    simulated = simulated_notice(run)
    data = {"charts": charts, "timelines": timelines, "first": best and best.id, "simulated": bool(simulated)}
    page = _render(
        "report.html",
        title=run.settings.get("model") or "Profile",
        run=run,
        curves=all_curves,
        simulated=simulated,
        setup=setup(run),
        tiles=tiles(run, answer),
        answer=answer,
        findings=findings(run, damaged, failed),
        chapters={
            name: each for name, each in chapters.items() if each or (name == "Timeline" and timelines)
        },
        timelines=timelines,
        left_out=left_out,
        tables=tables_beside(answer, run),
        recipe=recipe(run),
        settings=_settings_tables(run),
        # Inside a script element only "<" can end the data.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
        plotly=_plotly_js(),
    )
    write_text(Path(run.path, HTML_FILE), page)
    return damaged


def comparison_page(paragraphs: Sequence[str], answer: Headline, tables: Sequence[Table]) -> str:
    return _render("comparison.html", title="Comparison", paragraphs=paragraphs, answer=answer, tables=tables)


def _from_recordings(
    run: Run, latencies: list[str], failed: list[str]
) -> tuple[
    list[token_charts.Lines], list[length_chart.Dots], list[time_charts.Course], list[Chart], list[str], int
]:
    """Reads one point at a time, so that memory holds no more than its recordings."""
    measured = [point for point in run.points if point.repeats]
    chosen = measured[:: -(-len(measured) // _MOST_DETAILED_POINTS) or 1]
    detailed = {point.id for point in [*chosen, fastest(run)] if point}
    lines, dots, courses, timelines, damaged = [], [], [], [], []
    for point in measured:
        point_data, unreadable = load_point_data(run, point)
        damaged += unreadable
        with costing_only(f"the charts of {label(point)}", failed):
            if course := time_charts.course_of(point, point_data.recordings, _LINE_STEPS // len(measured)):
                courses.append(course)
            if point.id not in detailed or not point_data.recordings:
                continue
            steps = min(_LINE_STEPS // len(detailed), 120)
            lines.append(token_charts.lines_of(point, point_data.recordings, latencies, steps))
            if found := length_chart.dots_of(point, point_data.recordings, min(_DOTS // len(detailed), 2000)):
                dots.append(found)
            for each in point_data.measured:
                if each.recording is not None and len(each.recording.ok):
                    bars = min(_TIMELINE_BARS // len(detailed), 2500)
                    timelines.append(timeline(point, each.repeat.index, each.recording, each.samples, bars))
                    break
    return lines, dots, courses, timelines, damaged, len(measured) - len(detailed)


def _settings_tables(run: Run) -> list[Table]:
    rows = [
        [flag(name)[2:], _value(value), "set" if name in run.given else "default"]
        for name, value in sorted(run.settings.items(), key=lambda item: item[0] not in run.given)
        if value not in (None, [], {})
    ]
    resolved: dict[str, list[str]] = {}
    for point in run.points:
        for name, value in (point.engine.settings if point.engine else {}).items():
            resolved.setdefault(name, []).append(_value(value))
    engine_rows = [[name, " | ".join(distinct(values))] for name, values in resolved.items()]
    tables = [
        Table(
            "Settings", ["setting", "value", "from"], rows, ["An engine flag reaches the engine only if set."]
        ),
        Table("Settings as the engine resolved them", ["setting", "values"], engine_rows),
    ]
    return [table for table in tables if table.rows]


def _value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _plotly_js() -> str:
    """Plotly's script, found without importing plotly, which takes longer than the whole page."""
    spec = importlib.util.find_spec("plotly")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js" if spec and spec.origin else None
    if script is None or not script.is_file():
        raise UsageError(
            "report.html needs plotly's JavaScript, which is missing. Run: pip install 'plotly>=6'"
        )
    return script.read_text(encoding="utf-8")


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@functools.cache
def _templates() -> jinja2.Environment:
    """Kept, since compiling the templates is most of what a small page costs."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("assets")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["numeric_columns"] = numeric_columns
    return environment
