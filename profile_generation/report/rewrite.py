"""Every report of a saved run, made again from its recordings."""

from __future__ import annotations

from pathlib import Path

import msgspec

from profile_generation.analysis.point import recompute
from profile_generation.report.csv_file import write_results
from profile_generation.report.findings import findings, simulated_notice, tables_beside
from profile_generation.report.guard import costing_only
from profile_generation.report.headline import headline
from profile_generation.report.html.page import HTML_FILE, write_html
from profile_generation.report.markdown import escape, fenced, headline_blocks, markdown
from profile_generation.report.perfetto import PERFETTO_FILE, write_perfetto
from profile_generation.report.reproduce import recipe, setup
from profile_generation.settings.groups import GROUPS_FILE
from profile_generation.store.files import write_text
from profile_generation.store.folder import RESULTS_FILE
from profile_generation.store.schema.run import Run

MARKDOWN_FILE = "report.md"
FILES = (HTML_FILE, RESULTS_FILE, MARKDOWN_FILE, PERFETTO_FILE)


def rewrite(run: Run) -> list[str]:
    """Write the reports, and return a sentence for each damaged recording.

    run.json is left alone, since it may be all that is left of such a recording.
    """
    damaged = recompute(run)
    write_results(run, Path(run.path, RESULTS_FILE))
    write_text(Path(run.path, MARKDOWN_FILE), _document(run, damaged))
    with costing_only(HTML_FILE):
        write_html(run, predicting=True)
    with costing_only(PERFETTO_FILE):
        write_perfetto(run)
    return damaged


def write_groups(run: Run, field: str) -> None:
    points = [{"id": point.id, "groups": point.groups} for point in run.points]
    data = msgspec.json.encode({"group_by": field, "points": points})
    write_text(Path(run.path, GROUPS_FILE), msgspec.json.format(data, indent=1).decode() + "\n")


def _document(run: Run, damaged: list[str]) -> str:
    blocks = [f"# {escape(run.settings.get('model') or 'Profile')}", simulated_notice(run)]
    answer = headline(run)
    blocks += headline_blocks(answer)
    bullets = []
    for finding in findings(run, damaged):
        bullets.append(f"- **{escape(finding.lead)}** {escape(finding.text)}".rstrip())
        bullets += [f"  - {escape(detail)}" for detail in finding.lines + finding.details]
    blocks += ["## Findings", "\n".join(bullets)] if bullets else []
    blocks.append(markdown(tables_beside(answer, run)).rstrip())
    again = recipe(run)
    blocks += ["## Reproduce", *map(escape, again.notes), again.config and fenced(again.config, "yaml")]
    blocks.append(fenced(again.command, "sh"))
    blocks.append("\n".join(f"- {name}: {escape(value)}" for name, value in setup(run).items()))
    return "\n\n".join(filter(None, blocks)) + "\n"
