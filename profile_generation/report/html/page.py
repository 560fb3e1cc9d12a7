"""report.html: its headline figures, set-up and settings, with the findings, charts and tables."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profile_generation.report.curves import curves
from profile_generation.report.findings import findings, simulated_notice, tables_beside
from profile_generation.report.headline import Headline, headline
from profile_generation.report.html.run_charts import plotly_js, run_charts
from profile_generation.report.html.tiles import tiles
from profile_generation.report.reproduce import distinct, recipe, setup
from profile_generation.report.standing import fastest_of
from profile_generation.report.table import Table, numeric_columns
from profile_generation.settings.option import flag
from profile_generation.store.files import write_text
from profile_generation.store.schema.run import Run

if TYPE_CHECKING:
    import jinja2

HTML_FILE = "report.html"


def write_html(run: Run, predicting: bool = False) -> list[str]:
    """Write RUN/report.html, and return a sentence for each recording that could not be read.

    `predicting` adds predicted curves, which take a fit and many simulations, so a sweep does not wait for them.
    """
    answer = headline(run)
    fastest = fastest_of(run.points)
    first = answer.points[0] if answer.points else fastest.point if fastest else None
    charts = run_charts(run, first, predicting)
    page = _render(
        "report.html",
        title=run.settings.get("model") or "Profile",
        run=run,
        curves=curves(run),
        simulated=simulated_notice(run),
        setup=setup(run),
        tiles=tiles(run, answer),
        answer=answer,
        findings=findings(run, charts.damaged, charts.failed),
        chapters=charts.chapters,
        timelines=charts.timelines,
        left_out=charts.left_out,
        tables=tables_beside(answer, run),
        recipe=recipe(run),
        settings=_settings_tables(run),
        data=charts.data,
        plotly=plotly_js(),
    )
    write_text(Path(run.path, HTML_FILE), page)
    return charts.damaged


def comparison_page(paragraphs: Sequence[str], answer: Headline, tables: Sequence[Table]) -> str:
    return _render("comparison.html", title="Comparison", paragraphs=paragraphs, answer=answer, tables=tables)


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
