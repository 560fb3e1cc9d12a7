"""A run in progress: which jobs are left, and saving each as it ends."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import itertools
import platform
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from profile_generation.analysis.cost import price
from profile_generation.analysis.nodes import nodes_differ
from profile_generation.analysis.point import load_repeat, summarize, summarize_repeat, update_status
from profile_generation.errors import UsageError
from profile_generation.report.console import note
from profile_generation.report.ending import print_ending, print_files
from profile_generation.report.guard import costing_only
from profile_generation.report.html.page import HTML_FILE, write_html
from profile_generation.report.point_lines import print_point
from profile_generation.report.progress import Display
from profile_generation.report.throughput_csv import append_throughput
from profile_generation.settings.config import CONFIG_FILE, config_text, saved_form
from profile_generation.settings.secrets import scrub
from profile_generation.settings.settings import Settings
from profile_generation.store.files import write_text
from profile_generation.store.folder import LOG_FILE, locked, new_folder, repeat_folder
from profile_generation.store.journal import remove_journal
from profile_generation.store.schema.inputs import inputs_of
from profile_generation.store.schema.run import Environment, Point, Repeat, Run, has_warning
from profile_generation.supervise.hardware import hardware
from profile_generation.supervise.job import Job, Outcome
from profile_generation.sweep import outputs, resume
from profile_generation.sweep.input_files import record_input_files
from profile_generation.sweep.salvage import salvage
from profile_generation.sweep.sizing import Sizing, note_engine_sizes
from profile_generation.system import interrupts
from profile_generation.version import __version__
from profile_generation.workload.key import axes
from profile_generation.workload.points import in_pass_order
from profile_generation.workload.spec import PointSpec

#: A good repeat is measured again in a folder with this suffix, and replaced only by another good one.
_CANDIDATE = ".new"


class Sweep:
    """The state of a run. A placement runs its `jobs`, and a `JobTracker` calls `begin`, `record` and `finish`."""

    def __init__(self, settings: Settings, run: Run, sizing: Sequence[PointSpec]) -> None:
        self.settings, self.run = settings, run
        self.display = Display(settings.verbose)
        self._points = {point.id: point for point in run.points}
        self._sizing = Sizing(run, sizing)
        #: By variant: how its last load failed, and why its other points are left out.
        self._last_load_failure: dict[str, str] = {}
        self._given_up: dict[str, str] = {}
        #: The variants that no bad input has yet ruled out. A search goes on while there is one.
        self._hopeful = {repr(spec.varied) for spec in sizing}
        self._under_way: dict[tuple[str, int], Job] = {}
        self._has_loaded = self._has_results = any(point.engine for point in run.points)
        self._said: set[str] = set()
        #: The file of `--csv`, once it holds this run's rows and not only an earlier run's.
        self.csv_copy: str | None = None
        self._files = outputs.RunFiles(run)
        #: The ids of the points whose pooled figures lag behind their repeats.
        self._unpooled: set[str] = set()
        #: The good repeats that have lost a file, and whether their recording is still whole.
        self._damaged: dict[tuple[str, int], bool] = {}

    def take_stock(self) -> None:
        """Read a resumed run's files, to find those that are damaged and the points that a kill left unpooled."""
        for point in self.run.points:
            for repeat in (each for each in point.repeats if each.status == "ok"):
                files, sentences = load_repeat(self.run, point, repeat)
                for sentence in sentences:
                    note(f"{sentence}, so that repeat is measured again.")
                    self._damaged[point.id, repeat.index] = files.recording is not None
            is_stale = has_warning(point, "damaged_file")
            if is_stale or (point.status != "ok" and any(each.status == "ok" for each in point.repeats)):
                self._pool(point)
        present = {warning.code for point in self.run.points for warning in point.warnings}
        present |= {"damaged_file"} if self._damaged else set()
        for code in set(self.settings.redo) - present:
            note(
                f"--redo {code}: no point has that warning. This run's: {', '.join(sorted(present)) or 'none'}."
            )

    def add(self, spec: PointSpec) -> Point:
        """The run's point for `spec`, which is made if it is new."""
        options = spec.settings.engine_flags() if spec.settings.uses_server else self._sizing.options(spec)
        point = Point(
            id=spec.id,
            **axes(spec),
            backend=spec.settings.backend,
            max_batch_size=options.get("max_batch_size"),
            session_len=options.get("session_len"),
            repeats=[Repeat(index=index) for index in range(spec.settings.repeat)],
        )
        if spec.id in self._points:
            resume.check_same_backend(self._points[spec.id], point)
            self._points[spec.id].repeats += point.repeats[len(self._points[spec.id].repeats) :]
        else:
            self._points[spec.id] = point
            self.run.points.append(point)
        # A resumed point gets them too: release 0.1.0 saved none, and --gpus may have changed.
        self._points[spec.id]._inputs = inputs = inputs_of(spec.settings)
        price(self._points[spec.id], inputs)
        self._files.changed(point)
        return self._points[spec.id]

    def jobs(self, specs: Sequence[PointSpec]) -> list[Job]:
        """What is left to do: one pass over the grid for each repeat, so that drift spreads over all points."""
        jobs = []
        points = [(spec, self.add(spec), self._sizing.options(spec)) for spec in specs]
        variants = [list(own) for _, own in itertools.groupby(points, lambda each: repr(each[0].varied))]
        for index in range(max((spec.settings.repeat for spec in specs), default=0)):
            for spec, point, options in itertools.chain(*in_pass_order(variants, index)):
                repeat, folder = point.repeats[index], repeat_folder(self.run, point, index)
                if repeat.status == "ok" and self._damaged.get((point.id, index), True):
                    # Damage is mended repeat by repeat, and not for the whole point as other warnings are.
                    codes = {warning.code for warning in point.warnings} - {"damaged_file"}
                    redone = (point.id, index) in self._damaged or codes.intersection(self.settings.redo)
                    if not (redone or (spec.settings.torch_trace and index == 0 and not repeat.traces)):
                        continue
                    folder = folder.with_suffix(_CANDIDATE)
                jobs.append(Job(spec, index, dict(options), folder, self.run.resumes))
        return jobs

    def begin(self, job: Job) -> bool:
        """Remove what an earlier attempt at the job left. False if the job is not worth trying."""
        point = self._points[job.spec.id]
        with interrupts.shielded():
            if reason := self._given_up.get(repr(job.spec.varied)):
                if point.repeats[job.repeat].status == "pending":
                    point.repeats[job.repeat].error = reason
                    update_status(point)
                    self._files.changed(point)
                return False
            if point.repeats[job.repeat].status != "pending":
                # Saved before its files go, so that run.json never speaks of files that are not there.
                self.record(job, Outcome(Repeat(index=job.repeat)))
            shutil.rmtree(job.folder, ignore_errors=True)
            self._under_way[job.key] = job
        return True

    def record(self, job: Job, outcome: Outcome) -> None:
        """Save an outcome, unless it would replace a good one: only `finish` does that."""
        point, repeat = self._points[job.spec.id], outcome.repeat
        with interrupts.shielded():
            self._under_way.pop(job.key, None)
            is_spent = not _replaces_good(job) and salvage(job.folder, repeat)
            _scrub(repeat, job.spec.settings)
            if not _replaces_good(job):
                point.repeats[job.repeat] = repeat
                note_engine_sizes(point)
                if repeat.status == "ok":
                    # Saved before the analysis, so that a kill during that costs no measurement.
                    point.status = "pending"
                    self._files.changed(point)
                    self._files.save_json()
                self._analyse(point, repeat)
                self._has_results |= repeat.status not in ("pending", "interrupted") and not outcome.bad_input
                self._has_results |= repeat.incomplete
                self.save()
            if is_spent:
                remove_journal(job.folder)

    def finish(self, job: Job, outcome: Outcome) -> None:
        """Save and show a job's outcome. Raises UsageError if no point can work."""
        point, repeat = self._points[job.spec.id], outcome.repeat
        with interrupts.shielded():
            if _replaces_good(job) and repeat.status == "ok":
                place = repeat_folder(self.run, point, job.repeat)
                shutil.rmtree(place, ignore_errors=True)
                job = dataclasses.replace(job, folder=job.folder.rename(place))
            self.record(job, outcome)
            mismatches = resume.changes_since_resume(self.run, point, repeat)
            if warning := nodes_differ(self.run):
                mismatches.append(warning)
            if mismatches:
                repeat.warnings += mismatches
                self.record(job, outcome)
            appended = self.settings.command == "throughput" and point.status == repeat.status == "ok"
            if appended and self.settings.csv:
                self._append_csv(point, Path(self.settings.csv))
        if outcome.bad_input and not self._has_loaded:
            self._hopeful.discard(repr(job.spec.varied))
            if not (self._hopeful and self.settings.command == "capacity"):
                raise UsageError(f"{repeat.error}\nThe log is {job.folder / LOG_FILE}")
        with costing_only(f"the summary of {point.id}"):
            print_point(self.run, point, repeat, job.folder / LOG_FILE, self.settings.verbose, self._said)
        if _replaces_good(job):
            note(f"The point keeps its earlier measurement. The new one's log is {job.folder / LOG_FILE}")
        self._has_loaded |= not outcome.load_failed
        self._count_load_failure(repr(job.spec.varied), repeat.error if outcome.load_failed else None)

    def save(self) -> None:
        # An earlier run's CSV is kept until this run has something to put in its place.
        copy = self.settings.csv if self._has_results and self.settings.command != "throughput" else None
        self.csv_copy = copy or self.csv_copy
        with interrupts.shielded():
            self._files.save_json()
            self._files.save_csvs(copy)

    def pool_all(self) -> None:
        with interrupts.shielded():
            for name in list(self._unpooled):
                self._pool(self._points[name])

    def _analyse(self, point: Point, repeat: Repeat) -> None:
        """Pooling reads every repeat, so while more are to come it is done only when their number has doubled."""
        ended = sum(each.status != "pending" for each in point.repeats)
        if repeat.status == "pending" or ended == len(point.repeats) or ended.bit_count() == 1:
            self._pool(point)
        else:
            summarize_repeat(self.run, point, repeat)
            self._unpooled.add(point.id)
            self._files.changed(point)

    def _pool(self, point: Point) -> None:
        summarize(self.run, point)
        self._unpooled.discard(point.id)
        self._files.changed(point)

    def mark_interrupted(self) -> None:
        for job in list(self._under_way.values()):
            cut = Repeat(
                index=job.repeat, status="interrupted", error="the sweep was stopped. Go on with --resume."
            )
            self.record(job, Outcome(cut))

    def _count_load_failure(self, variant: str, error: str | None) -> None:
        """Give up on an engine that fails to load twice in the same way. `error` is None if it loaded."""
        line = error.splitlines()[0] if error else ""
        # Pids, sizes and addresses differ between two occurrences of one failure.
        failure = re.sub(r"0x[0-9a-f]+|\d+", "#", line)
        if failure and self._last_load_failure.get(variant) == failure and variant not in self._given_up:
            self._given_up[variant] = f"not run, because loading failed twice in the same way: {line}"
            note(
                "The same load failure twice: this engine's other points are left out. Mend it, then use --resume."
            )
        self._last_load_failure[variant] = failure

    def _append_csv(self, point: Point, path: Path) -> None:
        try:
            append_throughput(self.run, [point], path)
            self.csv_copy = self.settings.csv
        except OSError as error:
            note(f"warning: cannot append to {path}: {error.strerror}. The figures are in the run folder.")


def _scrub(repeat: Repeat, settings: Settings) -> None:
    """All words of an engine or server come in a repeat, and pass here before they are saved or shown."""
    words = repeat.error, repeat.backend, repeat.engine, repeat.warnings, repeat.traces
    repeat.error, repeat.backend, repeat.engine, repeat.warnings, repeat.traces = scrub(words, settings)


def _replaces_good(job: Job) -> bool:
    return job.folder.suffix == _CANDIDATE


@contextlib.contextmanager
def open_sweep(
    settings: Settings,
    specs: Sequence[PointSpec],
    largest: Sequence[PointSpec] = (),
    announced: Collection[str] = (),
) -> Iterator[Sweep]:
    """Open the run folder, and save and report the run at the end, even after an interruption.

    `largest` are points that size the engine and need not be measured. `announced` has the warnings
    that have been shown already.
    """
    folder = Path(settings.out) if settings.out else new_folder(settings.model)
    with locked(folder):
        sweep = Sweep(settings, _open_run(settings, folder), [*specs, *largest])
        record_input_files(sweep.run, [*specs, *largest])
        for spec in specs:
            sweep.add(spec)
        if sweep.run.resumes:
            sweep.take_stock()
        try:
            sweep.save()
            write_text(folder / CONFIG_FILE, config_text(settings))
        except (OSError, outputs.CannotSave) as error:
            raise UsageError(
                f"cannot write the run folder {folder}: {error}. Choose another --out."
            ) from None
        replaces_csv = settings.command != "throughput" and not settings.resume
        if replaces_csv and settings.csv and Path(settings.csv).is_file():
            note(f"{settings.csv} will be overwritten; each run's folder keeps a copy.")
        try:
            with contextlib.closing(sweep.display):
                yield sweep
        except KeyboardInterrupt:
            with interrupts.shielded():
                sweep.mark_interrupted()
                _conclude(sweep, announced)
            raise
        _conclude(sweep, announced)


def _open_run(settings: Settings, folder: Path) -> Run:
    if run := resume.saved_run(settings):
        resume.check_same_settings(run, settings)
        run.resumes += 1
        run.given = sorted(settings.given)
        run.settings = saved_form(settings)
        return run
    started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return Run(
        command=settings.command,
        settings=saved_form(settings),
        given=sorted(settings.given),
        environment=Environment(
            version=__version__, python=platform.python_version(), started=started, hardware=hardware()
        ),
        path=str(folder.absolute()),
    )


def _conclude(sweep: Sweep, announced: Collection[str]) -> None:
    sweep.pool_all()
    sweep.save()
    try:
        with costing_only(HTML_FILE):
            write_html(sweep.run)
    except OSError as error:
        note(f"warning: cannot write report.html: {error.strerror}. `report` makes it again.")
    print_ending(sweep.run, sweep.settings.verbose, announced)
    print_files(sweep.run, sweep.csv_copy)
