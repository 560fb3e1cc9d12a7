"""From a measuring command's settings to its finished run."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from profile_generation.backends.resolve import resolve
from profile_generation.backends.table import spelled
from profile_generation.errors import UsageError
from profile_generation.placement.gpus import gpu_pool, local_gpus
from profile_generation.placement.parallel import Lanes
from profile_generation.placement.serial import Place, run_serially
from profile_generation.report.console import note
from profile_generation.report.table import Table
from profile_generation.settings.checks import check_variants
from profile_generation.settings.settings import Settings
from profile_generation.settings.variants import Variant, expand
from profile_generation.store.schema.run import Run
from profile_generation.supervise.job import Following, Job
from profile_generation.sweep.outputs import check_csv
from profile_generation.sweep.resume import check_same_settings, saved_run, with_seed
from profile_generation.sweep.searches import Searches, bounds, plan_searches
from profile_generation.sweep.sweep import Sweep, open_sweep
from profile_generation.system import interrupts
from profile_generation.workload.mode import with_mode
from profile_generation.workload.points import plan_points, speed_of
from profile_generation.workload.replay import summary
from profile_generation.workload.spec import PointSpec


def measure(settings: Settings) -> Run:
    with interrupts.handling_signals():
        check_csv(settings)
        settings, variants = _prepare(settings)
        if settings.command == "capacity":
            return _search_capacity(settings, variants)
        specs = plan_points(variants)
        announced = _announce(specs)
        with (
            _placement(settings, specs) as run_jobs,
            open_sweep(settings, specs, announced=announced) as sweep,
        ):
            jobs = sweep.jobs(specs)
            sweep.display.expect(len(jobs))
            run_jobs(sweep, jobs, None)
        return sweep.run


def _search_capacity(settings: Settings, variants: Sequence[Variant]) -> Run:
    planned = plan_searches(variants)
    ends = bounds(planned)
    announced = _announce([spec for spec in ends if spec.most_sessions == 1 or spec.dataset.timed])
    with _placement(settings, ends) as run_jobs, open_sweep(settings, [], ends, announced) as sweep:
        searches = Searches(sweep, planned)
        run_jobs(sweep, searches.first_jobs(), searches.following)
    return sweep.run


@contextlib.contextmanager
def _placement(
    settings: Settings, specs: Sequence[PointSpec]
) -> Iterator[Callable[[Sweep, Iterable[Job], Following | None], None]]:
    """Gives the function that runs the jobs. A grid that does not fit is refused here, before there is a run folder."""
    if settings.ray and not settings.client_nodes:
        with _cluster(settings, settings.ray):
            from profile_generation.placement.ray.connection import living_nodes, reservations
            from profile_generation.placement.ray.driver import RayDriver

            reservations(specs, living_nodes())
            yield lambda sweep, jobs, following: RayDriver(sweep, list(jobs), following).run()
    elif settings.parallel > 1:
        pool = gpu_pool(settings, specs)
        yield lambda sweep, jobs, following: Lanes(sweep, jobs, following, pool).run()
    else:
        with _serial_place(settings, specs) as place:
            yield partial(run_serially, place=place)


@contextlib.contextmanager
def _serial_place(settings: Settings, specs: Sequence[PointSpec]) -> Iterator[Place]:
    """For jobs that run here, one after another. Only their streams may come from a cluster."""
    gpus = local_gpus(settings)
    if not settings.ray:
        yield lambda job: dataclasses.replace(job, gpus=gpus)
        return
    with _cluster(settings, settings.ray):
        from profile_generation.placement.ray.clients import ClientNodes

        with contextlib.closing(ClientNodes(specs)) as nodes:
            nodes.open()
            yield lambda job: dataclasses.replace(job, gpus=gpus, client_nodes=nodes.for_next_point())


@contextlib.contextmanager
def _cluster(settings: Settings, address: str) -> Iterator[None]:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(f"--ray needs Ray. Run: {sys.executable} -m pip install 'ray>=2.40'")
    from profile_generation.placement.ray.connection import connected

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected(address))
        except UsageError as error:
            if not settings.resume or settings.url:
                raise
            way_out = "To resume on this machine instead, give --parallel 1 in place of --ray."
            raise UsageError(f"{error} {way_out}") from None
        yield


def preview(settings: Settings) -> list[Table]:
    """The tables of `--dry-run`."""
    from profile_generation.diagnostics.dry_run import dry_run

    settings, variants = _prepare(settings)
    specs = bounds(plan_searches(variants)) if settings.command == "capacity" else plan_points(variants)
    _announce(specs)
    if settings.resume:
        note("A dry run shows the whole grid, with the points that --resume would skip.")
    if settings.ray or settings.parallel > 1:
        note("A dry run does not look whether the cluster or the GPUs can hold these points side by side.")
    if settings.parallel > 1 and settings.reuse_engine and settings.command != "capacity":
        note(
            f"With --parallel, each engine below may load up to {settings.parallel} times, on different GPUs."
        )
    return dry_run(settings, specs)


def _announce(specs: Sequence[PointSpec]) -> set[str]:
    """Say what was understood of a trace, and the warnings that are known before anything loads. Returns those."""
    traced = [spec for spec in specs if spec.dataset.trace]
    for line in dict.fromkeys(
        summary(s.dataset, str(s.settings.dataset), speed_of(s.settings, s)) for s in traced
    ):
        note(line)
    codes = {message: code for spec in specs for code, message in spec.warnings}
    for message, code in codes.items():
        note(f"warning ({code}): {message}")
    return set(codes)


def _prepare(settings: Settings) -> tuple[Settings, list[Variant]]:
    """Make every check that needs no engine, then settle the mode, the seed and each variant's backend."""
    settings = dataclasses.replace(settings, backend=spelled(settings.backend))
    combinations = expand(settings)
    check_variants(settings, [each for each, _ in combinations])
    saved = None if settings.dry_run else saved_run(settings)
    settings = with_mode(settings, saved.settings.get("dataset_name") if saved else None)
    if settings.whole_requests:  # the checks that the mode and its API bring
        check_variants(settings, [each for each, _ in expand(settings)])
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
