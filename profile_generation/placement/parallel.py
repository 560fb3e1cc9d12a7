"""`--parallel`: several jobs at once on this machine, each on a thread and GPUs of its own."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from profile_generation.placement.gpus import count_gpus, gpus_for
from profile_generation.placement.relay import Relay
from profile_generation.report.console import note
from profile_generation.store.schema.placement import Placement
from profile_generation.supervise.idle_gpus import POLL_S, idle_gpus
from profile_generation.supervise.job import PROGRESS, Event, Following, Job, Started
from profile_generation.supervise.point_runner import PointRunner
from profile_generation.sweep.sweep import Sweep
from profile_generation.sweep.tracker import JobTracker


class Lanes:
    """A lane is a thread with its GPUs. Only the main thread touches the sweep and the queue: lanes send it calls."""

    def __init__(
        self, sweep: Sweep, jobs: Iterable[Job], following: Following | None, pool: Sequence[str]
    ) -> None:
        self._settings, self._queue, self._pool = sweep.settings, list(jobs), pool
        self._tracker = JobTracker(sweep, self._queue, following)
        self._relay: Relay[Callable[[], object]] = Relay(sweep.settings.parallel)
        self._gpus: dict[Future[None], tuple[str, ...]] = {}
        self._said_waiting = False

    def run(self) -> None:
        with contextlib.closing(self._tracker), self._relay as relay:
            while self._queue or relay.running:
                self._open_lanes()
                for call, answer in relay.receive(POLL_S):
                    answer(call())

    def _open_lanes(self) -> None:
        """Jobs start in grid order: a large engine waits for its GPUs, and smaller ones do not pass it."""
        while self._queue and len(self._relay.running) < self._settings.parallel:
            taken = {gpu for lane in self._relay.running for gpu in self._gpus[lane]}
            free = [gpu for gpu in self._pool if gpu not in taken]
            needed = gpus_for(self._queue[0].spec.settings, bool(self._pool))
            if needed > len(free):
                return
            if self._settings.wait_for_idle and needed > len(free := idle_gpus(free)):
                if not self._said_waiting:
                    note(f"Waiting for {count_gpus(needed - len(free))} to become idle.")
                self._said_waiting = True
                return
            gpus = tuple(free[:needed])
            self._gpus[self._relay.start(partial(self._lane, self._queue.pop(0), gpus))] = gpus

    def _lane(self, job: Job | None, gpus: tuple[str, ...]) -> None:
        with contextlib.closing(PointRunner()) as runner:
            while job:
                started = Started(Placement(gpus=list(gpus)))
                runner.run(dataclasses.replace(job, gpus=gpus), started, partial(self._emit, job))
                job = self._relay.send(partial(self._next_for_engine, job))

    def _emit(self, job: Job, event: Event) -> bool:
        return bool(
            self._relay.send(partial(self._tracker.handle, job, event), not isinstance(event, PROGRESS))
        )

    def _next_for_engine(self, done: Job) -> Job | None:
        """A search's next probe, or with `--reuse-engine` the first job in the queue that the engine can serve."""
        if self._tracker.following:
            return self._tracker.after(done)
        for index, job in enumerate(self._queue if done.spec.settings.reuse_engine else ()):
            if job.engine_key == done.engine_key:
                return self._queue.pop(index)
        return None
