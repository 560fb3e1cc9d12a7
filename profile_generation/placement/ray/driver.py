"""Submits the jobs as tasks, and passes on the events that they stream back. Ray decides where and when each runs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import ray
from ray import exceptions

from profile_generation.placement.ray.connection import (
    NORMAL_PRIORITY,
    first_line,
    fits,
    living_nodes,
    reservations,
)
from profile_generation.placement.ray.mailbox import Mailbox, open_post_office
from profile_generation.placement.ray.pieces import Piece
from profile_generation.placement.ray.task import Origin, measure_point
from profile_generation.report.console import note
from profile_generation.store.journal import JOURNAL_FILE
from profile_generation.store.schema.run import Notice, Repeat, Status
from profile_generation.supervise.job import (
    Event,
    Finished,
    Following,
    Job,
    Measured,
    Outcome,
    Released,
    Started,
)
from profile_generation.sweep.sweep import Sweep
from profile_generation.sweep.tracker import JobTracker
from profile_generation.system import interrupts
from profile_generation.version import __version__
from profile_generation.workload.dataset import Dataset

#: The most tasks that are submitted and have not started: enough to fill any free node, and few enough to poll.
MOST_WAITING = 64
POLL_S = 0.2
NODE_CHECK_S = 2.0
CANCEL_S = 20.0
#: A job runs once more after losing its node. A task that was sent to a dead node and never started
#: does not use up that chance, so the submissions have a limit of their own.
MOST_SUBMISSIONS = 5
_TASK_VARIABLES = {
    # A dying task would kill its children, among them the monitor, whose job it then is to end the whole engine.
    "RAY_kill_child_processes_on_worker_exit": "0",
    **NORMAL_PRIORITY,
}
TASK_OPTIONS = {
    # Ray's own retries would replay a stream half-way. A task's process holds no GPU, so it can serve again.
    "max_retries": 0,
    "max_calls": 0,
    "runtime_env": {"env_vars": _TASK_VARIABLES},
    # A task waits once this many messages are unread, or its files would fill the object store and spill to disk.
    "_generator_backpressure_num_objects": 4,
}
_LOSSES = (
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.LocalRayletDiedError,
    exceptions.ObjectLostError,
)


@dataclass
class _Task:
    """One attempt at a job, and how far it has come."""

    job: Job
    submissions: int = 0
    #: The host that was lost while an earlier attempt ran on it.
    lost_on: str | None = None
    started: Started | None = None
    #: The measurement, once it is saved and the torch trace has begun.
    measured: Outcome | None = None
    finished: bool = False
    #: Where the task waits for the next probe of its search, and whether that probe has been chosen.
    mailbox: Mailbox | None = None
    followed: bool = False


class RayDriver:
    """Keeps Ray supplied with tasks. Where a task breaks, it makes the job's last events in the task's place."""

    def __init__(self, sweep: Sweep, jobs: Sequence[Job], following: Following | None) -> None:
        self._reserved = reservations([job.spec for job in jobs], living_nodes())
        self._tracker = JobTracker(sweep, jobs, following)
        self._post_office = open_post_office() if following and jobs else None
        self._queue = collections.deque(map(_Task, jobs))
        #: The submitted tasks, by Ray's stream of their messages.
        self._tasks: dict[Any, _Task] = {}
        self._cancelled: list[Any] = []
        self._datasets: dict[int, Any] = {}
        self._remote = ray.remote(**TASK_OPTIONS)(measure_point)
        self._said_waiting = False

    def run(self) -> None:
        checked_s = heard_s = time.monotonic()
        try:
            while self._queue or self._tasks:
                interrupts.check()
                self._submit()
                if ray.wait(list(self._tasks), timeout=POLL_S)[0]:
                    heard_s = time.monotonic()
                    self._read_all()
                if time.monotonic() - checked_s > NODE_CHECK_S:
                    self._check_waiting(time.monotonic() - heard_s)
                    checked_s = time.monotonic()
        finally:
            with interrupts.shielded(), contextlib.closing(self._tracker):
                self._cancel_all()

    def _submit(self) -> None:
        room = MOST_WAITING - sum(task.started is None for task in self._tasks.values())
        for _ in range(min(room, len(self._queue))):
            task = self._queue.popleft()
            spec, wanted = task.job.spec, self._reserved[task.job.spec.id]
            if id(spec.dataset) not in self._datasets:
                self._datasets[id(spec.dataset)] = ray.put(spec.dataset)
            bare = dataclasses.replace(task.job, spec=msgspec.structs.replace(spec, dataset=Dataset()))
            remote = self._remote.options(name=spec.id, num_gpus=wanted["GPU"], num_cpus=wanted["CPU"])
            task.submissions += 1
            task.mailbox = Mailbox(self._post_office) if self._post_office else None
            with interrupts.shielded():
                self._tasks[remote.remote(bare, self._datasets[id(spec.dataset)], Origin(), task.mailbox)] = (
                    task
                )

    def _read_all(self) -> None:
        """Running tasks are read first, or a new one would seem to share its host with the one whose place it took."""
        starting = _ready([stream for stream, task in self._tasks.items() if not task.started])
        running = [stream for stream, task in self._tasks.items() if task.started]
        while running := _ready([stream for stream in running if stream in self._tasks]):
            for stream in running:
                self._read(stream)
        for stream in starting:
            self._read(stream)

    def _read(self, stream: Any) -> None:
        task = self._tasks[stream]
        try:
            message = ray.get(next(stream))
        except (exceptions.RayError, StopIteration) as error:
            interrupts.check()
            self._cancel(stream)
            if not task.finished:
                self._broken(task, error)
            else:
                self._queue_next(task)
            return
        match message:
            case str():  # the engine's output, with --log-level
                note(message)
            case Piece():
                try:
                    message.save(task.job.folder)
                except OSError as error:
                    self._cancel(stream)
                    self._fail(task, "failed", f"{error.strerror} ({task.job.folder}). Mend that")
            case _:
                self._pass_on(stream, message)

    def _pass_on(self, stream: Any, event: Event) -> None:
        task = self._tasks[stream]
        match event:
            case Started():
                task.started = event
            case Measured(outcome):
                task.measured = outcome
            case Finished(outcome):
                task.finished = True
                if task.lost_on:
                    text = (
                        f"this is the point's second run: the first was lost with its node, {task.lost_on}."
                    )
                    outcome.repeat.warnings.append(Notice("node_lost", text))
            case Released() if not task.mailbox:
                del self._tasks[stream]
        if not self._tracker.handle(task.job, event):
            self._cancel(stream)
            self._queue_next(task)
        elif isinstance(event, Released) and task.mailbox:
            # A task without a next job is still read, until it has shut its engine down.
            if job := self._next_job(task):
                self._tasks[stream] = _Task(job, submissions=1, mailbox=task.mailbox)
            task.mailbox.send(job)

    def _next_job(self, task: _Task) -> Job | None:
        job = None if task.followed else self._tracker.after(task.job)
        task.followed = True
        if job:
            self._reserved[job.spec.id] = self._reserved[task.job.spec.id]
        return job

    def _queue_next(self, task: _Task) -> None:
        """A search whose task is gone goes on in a new one."""
        if job := self._next_job(task):
            self._queue.appendleft(_Task(job))

    def _broken(self, task: _Task, error: Exception) -> None:
        """Fail or resubmit a job whose task broke. An engine's failure is no such case: it arrives as an outcome."""
        host = task.started.hardware.host if task.started and task.started.hardware else None
        if isinstance(error, exceptions.OutOfMemoryError):
            self._fail(
                task, "out_of_memory", "Ray ended the task, since its node ran low on memory. Free some"
            )
        elif not isinstance(error, _LOSSES):
            cause = (str(getattr(error, "cause", error)).strip() or type(error).__name__).splitlines()[-1]
            self._fail(
                task,
                "failed",
                f"the Ray task failed: {cause.rstrip('.')}. "
                f"Check that every node has profile_generation {__version__} in Ray's own Python",
            )
        elif task.measured:
            self._fail(task, "crashed", f"its node was lost ({first_line(error)}). Mend the cluster")
        elif (host and task.lost_on) or task.submissions == MOST_SUBMISSIONS:
            self._fail(task, "crashed", f"its node was lost again ({first_line(error)}). Mend the cluster")
        else:
            if host:
                note(f"The node of {task.job.spec.id}, {host}, was lost. The point will run once more.")
            self._queue.appendleft(_Task(task.job, task.submissions, host or task.lost_on))

    def _check_waiting(self, silent_s: float) -> None:
        """Fail the tasks that no living node can hold, which Ray would keep waiting for ever."""
        waiting = [stream for stream, task in self._tasks.items() if task.started is None]
        nodes = living_nodes() if waiting else []
        for stream in waiting:
            task = self._tasks[stream]
            if not fits(self._reserved[task.job.spec.id], nodes):
                self._cancel(stream)
                self._fail(
                    task, "failed", "a node was lost, and none that is left can hold this point. Add one"
                )
        if waiting and len(waiting) == len(self._tasks) and silent_s > 15 and not self._said_waiting:
            self._said_waiting = True
            note("Waiting for Ray to start a point. `ray status` shows what holds the cluster's GPUs.")

    def _fail(self, task: _Task, status: Status, cause_and_remedy: str) -> None:
        job = task.job
        repeat = Repeat(
            index=job.repeat,
            status=status,
            error=f"{cause_and_remedy}, then use --resume.",
            hardware=task.started.hardware if task.started else None,
            placement=task.started.placement if task.started else None,
        )
        if status == "crashed":  # an engine's own crash arrives as an outcome
            repeat.warnings.append(Notice("node_lost", "the point was lost with its node."))
        with interrupts.shielded():
            if task.measured:
                task.measured.repeat.warnings.append(
                    Notice("trace_failed", f"no torch trace: {repeat.error}")
                )
            else:
                for path in job.folder.glob("*"):  # only the journal is of use without the rest
                    if path.name != JOURNAL_FILE:
                        with contextlib.suppress(OSError):
                            path.unlink()
            self._tracker.handle(job, Finished(task.measured or Outcome(repeat)))
        self._queue_next(task)

    def _cancel(self, stream: Any) -> None:
        self._tracker.handle(self._tasks.pop(stream).job, Released())
        self._cancelled.append(stream)
        with contextlib.suppress(exceptions.RayError):
            ray.cancel(stream)

    def _cancel_all(self) -> None:
        """Cancel every task and wait for its end, so that the engines have let go of their GPUs when the command ends."""
        # Those that wait go first, or they would start on the GPUs that the others free.
        for stream in sorted(self._tasks, key=lambda stream: self._tasks[stream].started is not None):
            self._cancel(stream)
        if self._cancelled:
            with contextlib.suppress(exceptions.RayError):
                ends = [stream.completed() for stream in self._cancelled]
                ray.wait(ends, num_returns=len(ends), timeout=CANCEL_S)


def _ready(streams: list[Any]) -> list[Any]:
    """The streams with a message, even one that has yet to be fetched from its node."""
    return ray.wait(streams, num_returns=len(streams), timeout=0, fetch_local=False)[0] if streams else []
