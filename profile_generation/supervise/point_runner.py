"""The life cycle of a job, on the machine where it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
import traceback
from collections.abc import Iterator

from profile_generation.backends.table import backend_of
from profile_generation.errors import UsageError
from profile_generation.protocol.failures import describe
from profile_generation.protocol.messages import Progress, Ready, Recorded
from profile_generation.protocol.plan import Conversation, Plan
from profile_generation.protocol.recorder import OK, RequestRecord
from profile_generation.settings.checks import may_use_gpus
from profile_generation.settings.secrets import scrub, secrets_of
from profile_generation.store.folder import LOG_FILE
from profile_generation.store.journal import JOURNAL_FILE, Journal, read_journal
from profile_generation.store.recording import save_recording
from profile_generation.store.samples import from_readings, save_samples
from profile_generation.store.schema.run import Notice, Repeat, has_warning
from profile_generation.supervise.failures import Tally, WorkerFailed, judge
from profile_generation.supervise.hardware import hardware
from profile_generation.supervise.idle_gpus import wait_for_idle
from profile_generation.supervise.job import (
    Advanced,
    Emit,
    Finished,
    Job,
    Measured,
    Outcome,
    Phase,
    Released,
    Started,
)
from profile_generation.supervise.loaded_engine import LoadedEngine
from profile_generation.supervise.pulse import PulseMeter
from profile_generation.supervise.server import honour_retry_after
from profile_generation.supervise.server_metrics import begin_scraping, end_scraping
from profile_generation.supervise.torch_trace import summarize
from profile_generation.system import interrupts
from profile_generation.workload.plans import phases
from profile_generation.workload.spec import Phases, PointSpec, origins_of

#: The output length in a torch trace, which grows by megabytes a step. A few steps show what they all do.
TORCH_TRACE_TOKENS = 16
#: Ends a timed closed loop whose engine or server is gone, which would else fill the disk with instant failures.
MOST_FAILURES_IN_A_ROW = 100_000


class PointRunner:
    """Runs jobs one after another, and keeps an engine loaded between them if it may be reused."""

    def __init__(self) -> None:
        self._engine: LoadedEngine | None = None

    def run(self, job: Job, started: Started, emit: Emit) -> None:
        """Begin, load, measure, save, take a torch trace, finish and release. Every placement carries these same events."""
        if not emit(started):
            return
        settings, outcome = job.spec.settings, self._outcome(job, emit)
        repeat = outcome.repeat
        repeat.placement = started.placement
        if settings.torch_trace and job.repeat == 0 and repeat.status in ("ok", "partial"):
            emit(Measured(outcome))
            self._add_torch_trace(job, repeat, emit)
        # Shutting an engine down can take minutes or hang, so the outcome is made safe first.
        emit(Finished(outcome))
        monitored = self._engine and self._engine.monitor and self._engine.monitor.alive
        if not (settings.reuse_engine and repeat.status == "ok" and monitored):
            self.close()
        emit(Released())

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def _outcome(self, job: Job, emit: Emit) -> Outcome:
        """Load and measure, leaving the job's files in its folder. Every failure becomes an outcome."""
        settings = job.spec.settings
        repeat = Repeat(
            index=job.repeat, hardware=hardware(), warnings=[Notice(*each) for each in job.spec.warnings]
        )
        bad_input = False
        try:
            job.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._measure(job, self._loaded(job, repeat, emit), repeat, emit)
            finally:
                self._save_samples(job, repeat)
        except WorkerFailed as failure:
            repeat.status, repeat.error, bad_input = failure.status, str(failure), failure.bad_input
        except UsageError as error:
            repeat.status, repeat.error, bad_input = "failed", str(error), True
        except OSError as error:
            repeat.status = "failed"
            repeat.error = (
                f"{error.strerror or error} ({error.filename or job.folder}). Mend that, then use --resume."
            )
        except Exception as error:  # whatever an engine or server provokes costs only this row
            repeat.status = "failed"
            repeat.error = (
                f"the profiler failed on this point: {describe(error)}. Report it with the point's log."
            )
            with contextlib.suppress(OSError), open(job.folder / LOG_FILE, "a", encoding="utf-8") as log:
                log.write(scrub(traceback.format_exc(), settings))
        return Outcome(repeat, load_failed=repeat.engine is None, bad_input=bad_input)

    def _add_torch_trace(self, job: Job, repeat: Repeat, emit: Emit) -> None:
        """Add a torch trace to `repeat`, from a worker of its own."""
        self.close()
        emit(Phase("tracing"))
        try:
            self._engine = engine = LoadedEngine(job, torch_trace_dir=job.folder.absolute())
            engine.open()
            # The first pass warms the engine up. The second has the next resume's prompts, which no cache holds.
            for resumes, traced in [(job.resumes, False), (job.resumes + 1, True)]:
                plan = _short(phases(job.spec, job.repeat, engine.ready, resumes).measured)
                engine.worker.run(dataclasses.replace(plan, traced=traced))
        except WorkerFailed as failure:
            repeat.warnings.append(Notice("trace_failed", f"no torch trace: {failure}"))
            return
        finally:
            self.close()
        repeat.traces, notices = summarize(job.folder)
        repeat.warnings += notices

    def _loaded(self, job: Job, repeat: Repeat, emit: Emit) -> LoadedEngine:
        if self._engine is not None and self._engine.key == job.engine_key:
            repeat.reused_engine = True
            self._engine.log_to(job.folder)
        else:
            self.close()
            if job.spec.settings.wait_for_idle and may_use_gpus(job.spec.settings):
                wait_for_idle(job.gpus, lambda text: emit(Phase(text, is_wait=True)))
            emit(Phase("loading"))
            self._engine = LoadedEngine(job)
            self._engine.open()
            repeat.load_s = self._engine.load_s
        ready = self._engine.ready
        repeat.engine, repeat.backend = self._engine.engine_info(), ready.backend or job.spec.settings.backend
        repeat.warnings += [Notice(*each) for each in ready.warnings]
        return self._engine

    def _measure(self, job: Job, engine: LoadedEngine, repeat: Repeat, emit: Emit) -> None:
        advice = backend_of(job.spec.settings.backend).advice_for(engine.ready.name)
        _check_context(job.spec, engine.ready, advice.more_context)
        planned = phases(job.spec, job.repeat, engine.ready, job.resumes)
        repeat.warnings += [Notice(*each) for each in planned.warnings]
        if engine.monitor:
            engine.monitor.begin()
        warmup: list[RequestRecord] = []
        for plan in planned.warmup:
            with _phase(engine, plan, "warming up", emit):
                warmup = engine.worker.run(plan, lambda progress: emit(Advanced(progress.tokens))).requests
            status, error = judge(Tally(warmup), advice)
            if status in ("out_of_memory", "timed_out"):
                raise WorkerFailed(status, f"in warm-up, {error}")
            if warmup and error:
                repeat.warnings.append(
                    Notice("warmup_failed", f"the figures may include a cold start: in warm-up, {error}")
                )
        honour_retry_after(warmup, lambda text: emit(Phase(text, is_wait=True)))
        tally = _record(job, engine, _staggered(planned, warmup), repeat, emit)
        repeat.status, repeat.error = judge(tally, advice, Tally(warmup))
        repeat.warnings += _rows_reused(job.spec, tally, repeat)

    def _save_samples(self, job: Job, repeat: Repeat) -> None:
        if self._engine is None or self._engine.monitor is None:
            return
        if interrupts.stopping.is_set() and not repeat.incomplete:
            return
        if readings := self._engine.monitor.collect():
            save_samples(job.folder, from_readings(readings))
        else:
            message = "the monitor process died, so this point has no memory figures. To get them: --resume --redo monitor_died."
            repeat.warnings.append(Notice("monitor_died", message))


@contextlib.contextmanager
def _phase(engine: LoadedEngine, plan: Plan, name: str, emit: Emit) -> Iterator[None]:
    """Announces a plan's phase. A server that dies meanwhile is the failure."""
    is_timed = plan.duration_s or plan.sequel
    emit(Phase(name, None if is_timed else sum(turn.max_new_tokens for turn in plan.turns)))
    try:
        yield
    finally:
        if engine.server:
            engine.server.check_alive()


def _record(job: Job, engine: LoadedEngine, plan: Plan, repeat: Repeat, emit: Emit) -> Tally:
    """Run the measured plan into a journal, and make that the recording. Until then the repeat is incomplete."""
    tally, origins = Tally(), origins_of(job.spec, job.repeat)
    settings = job.spec.settings
    with Journal(job.folder, scrub(repeat, settings), plan.stream, origins, secrets_of(settings)) as journal:

        def keep(part: Recorded) -> None:
            tally.add(part.requests)
            meter.add(part.requests)
            journal.add(part)
            if plan.duration_s and tally.failed_in_a_row >= MOST_FAILURES_IN_A_ROW:
                why = judge(tally, engine.worker.advice)[1]
                raise WorkerFailed(
                    "failed", f"given up after {tally.failed_in_a_row:,} failures in a row. {why}"
                )

        def show(progress: Progress) -> None:
            emit(Advanced(progress.tokens, meter.read(progress, time.monotonic())))

        repeat.incomplete = True
        begin_scraping(job, engine)
        meter = PulseMeter(plan.stream, time.monotonic())
        try:
            with _phase(engine, plan, "measuring", emit):
                start_ns = engine.worker.stream(plan, keep, show)
        finally:
            journal.add(Recorded([], end_scraping(job, engine, repeat, tally)))
    recording = read_journal(job.folder, start_ns)[1]
    if len(recording.request_outcome) != tally.requests:
        raise WorkerFailed(
            "failed", f"{JOURNAL_FILE} was damaged on disk. Check the disk, then use --resume."
        )
    save_recording(job.folder, recording)
    repeat.incomplete = False
    return tally


def _rows_reused(spec: PointSpec, tally: Tally, repeat: Repeat) -> list[Notice]:
    """How far a timed point gets through a data set shows only now."""
    said = has_warning(repeat, "prompts_reused")
    if said or not spec.dataset.rows or tally.highest_conversation < spec.conversations:
        return []
    message = (
        f"The point went round the {spec.conversations:,} rows that were drawn for it, so a prefix cache "
        "would flatter the result. Draw more with -n, or turn that cache off."
    )
    return [Notice("prompts_reused", message)]


def _check_context(spec: PointSpec, ready: Ready, remedy: str) -> None:
    if ready.context_limit is None or spec.prompt_tokens is None or spec.completion_tokens is None:
        return
    needed = spec.prompt_tokens + (1 if spec.settings.allow_short_output else spec.completion_tokens)
    if needed > ready.context_limit:
        raise WorkerFailed(
            "failed",
            f"{spec.prompt_tokens} prompt and {spec.completion_tokens} output tokens exceed the engine's context of "
            f"{ready.context_limit}. Use shorter lengths, or {remedy} if the model allows.",
        )


def _staggered(planned: Phases, warmup: list[RequestRecord]) -> Plan:
    durations_ns = [record.end_ns - record.sent_ns for record in warmup if record.outcome == OK]
    if not (planned.stagger_from_warmup and durations_ns):
        return planned.measured
    return dataclasses.replace(planned.measured, stagger_s=statistics.median(durations_ns) / 1e9)


def _short(plan: Plan) -> Plan:
    """One round of the plan's own prompts, a few tokens each."""
    turns = [conversation.turns[0] for conversation in plan.conversations[: plan.sessions]]
    short = [
        dataclasses.replace(
            t, max_new_tokens=min(t.max_new_tokens, TORCH_TRACE_TOKENS), cancel_after_tokens=None
        )
        for t in turns
    ]
    return Plan([Conversation([turn]) for turn in short], plan.concurrency)
