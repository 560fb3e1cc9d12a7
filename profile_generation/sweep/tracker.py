"""The one consumer of jobs' events, wherever the jobs run."""

from __future__ import annotations

from collections.abc import Sequence

from profile_generation.report.progress import PointProgress
from profile_generation.supervise.job import (
    Advanced,
    Event,
    Finished,
    Following,
    Job,
    Measured,
    Outcome,
    Phase,
    Released,
    Started,
)
from profile_generation.sweep.sweep import Sweep
from profile_generation.system import interrupts

_Key = tuple[str, int]


class JobTracker:
    """Shows progress, and hands outcomes to the sweep in an order that it can use. For the main thread only."""

    def __init__(self, sweep: Sweep, jobs: Sequence[Job], following: Following | None = None) -> None:
        self._sweep, self.following = sweep, following
        #: The jobs that the sweep has not finished, in grid order, with the outcome of each that waits its turn.
        self._open: dict[_Key, tuple[Job, Outcome] | None] = dict.fromkeys(job.key for job in jobs)
        #: The machine and the live line of each job between `Started` and `Released`.
        self._running: dict[_Key, tuple[str, PointProgress]] = {}
        #: The jobs that have run beside another on one machine.
        self._shared: set[_Key] = set()

    def handle(self, job: Job, event: Event) -> bool:
        """False if the job is not worth running."""
        match event:
            case Started(machine=machine):
                return self._begin(job, machine)
            case Phase(name, total_tokens, is_wait):
                self._running[job.key][1].phase(name, total_tokens, is_wait)
            case Advanced(tokens, pulse):
                self._running[job.key][1].advance(tokens, pulse)
            case Measured(outcome):
                outcome.repeat.host_shared = job.key in self._shared
                self._sweep.record(job, outcome)
            case Finished(outcome):
                outcome.repeat.host_shared = job.key in self._shared
                self._finish(job, outcome)
            case Released() if job.key in self._running:
                self._running.pop(job.key)[1].close()
        return True

    def expect(self, job: Job) -> None:
        self._open[job.key] = None

    def after(self, done: Job) -> Job | None:
        """The job that is to run in the place of `done`."""
        if job := self.following(done) if self.following else None:
            self.expect(job)
        return job

    def close(self) -> None:
        """After an interruption, the saved points that still wait their turn get their rows."""
        with interrupts.shielded():
            for _, progress in self._running.values():
                progress.close()
            for waiting in self._open.values():
                if waiting and not waiting[1].bad_input:
                    self._sweep.finish(*waiting)

    def _begin(self, job: Job, machine: str) -> bool:
        if not self._sweep.begin(job):
            del self._open[job.key]
            self._finish_those_due()
            return False
        self._shared.discard(job.key)  # a job that runs again after a lost node is judged afresh
        if neighbours := {key for key, (other, _) in self._running.items() if other == machine}:
            self._shared |= {*neighbours, job.key}
        self._running[job.key] = machine, self._sweep.display.watch(self._sweep.add(job.spec), job.repeat)
        return True

    def _finish(self, job: Job, outcome: Outcome) -> None:
        """An outcome is saved and shown at once, but for two cases that wait until all earlier jobs have ended.

        Bad input ends a sweep only if nothing before it has loaded, and `throughput` appends its rows in order.
        """
        with interrupts.shielded():
            if job.key in self._running:
                self._running[job.key][1].close()
            overtook = job.key != next(iter(self._open))
            waits = overtook and outcome.bad_input and not self.following
            if overtook and not waits and self._sweep.run.command == "throughput":
                self._sweep.record(job, outcome)
                waits = self._sweep.add(job.spec).status == "ok"
            if waits:
                self._open[job.key] = job, outcome
            else:
                del self._open[job.key]
                self._sweep.finish(job, outcome)
            self._finish_those_due()

    def _finish_those_due(self) -> None:
        while waiting := next(iter(self._open.values()), None):
            del self._open[waiting[0].key]
            self._sweep.finish(*waiting)
