"""From a measuring command's settings to its finished run."""

from __future__ import annotations

import dataclasses

from profile_generation.plan.points import plan_points
from profile_generation.plan.spec import PointSpec, Variant
from profile_generation.report.console import note
from profile_generation.report.table import Table
from profile_generation.runner import interrupts
from profile_generation.runner.backends import resolve
from profile_generation.runner.outputs import check_csv
from profile_generation.runner.resume import check_same_settings, saved_run, with_seed
from profile_generation.runner.sweep import open_sweep
from profile_generation.settings.checks import check_settings
from profile_generation.settings.settings import Settings
from profile_generation.settings.variants import expand
from profile_generation.store.schema.run import Run


def measure(settings: Settings) -> Run:
    with interrupts.handling_signals():
        check_csv(settings)
        settings, variants = _prepare(settings)
        if settings.command == "capacity":
            from profile_generation.runner.capacity import search

            return search(variants[0])
        specs = plan_points(variants)
        with open_sweep(settings, specs) as sweep:
            jobs = sweep.jobs(specs)
            sweep.display.expect(len(jobs))
            sweep.run_here(jobs)
        return sweep.run


def predict(settings: Settings) -> list[Table]:
    from profile_generation.runner.capacity import bounding_specs
    from profile_generation.runner.dry_run import dry_run

    settings, variants = _prepare(settings)
    specs: list[PointSpec] = (
        bounding_specs(variants[0]) if settings.command == "capacity" else plan_points(variants)
    )
    for message in dict.fromkeys(message for spec in specs for _, message in spec.warnings):
        note(f"warning: {message}")
    return dry_run(settings, specs)


def _prepare(settings: Settings) -> tuple[Settings, list[Variant]]:
    """Every check that needs no engine."""
    combinations = expand(settings)
    for each, _ in combinations:
        check_settings(each)
    saved = None if settings.dry_run else saved_run(settings)
    settings = with_seed(settings, saved, any(each.url for each, _ in combinations))
    if saved:
        check_same_settings(saved, settings)
    variants = [resolve(Variant(each, varied)) for each, varied in expand(settings)]
    for message in dict.fromkeys(
        m for variant in variants for code, m in variant.warnings if code == "backend_auto"
    ):
        note(message)
    return settings, [
        dataclasses.replace(variant, warnings=tuple(w for w in variant.warnings if w[0] != "backend_auto"))
        for variant in variants
    ]
