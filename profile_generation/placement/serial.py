"""The default placement: one job after another, on the main thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

from profile_generation.supervise.job import Following, Job, Started
from profile_generation.supervise.point_runner import PointRunner
from profile_generation.sweep.sweep import Sweep
from profile_generation.sweep.tracker import JobTracker

#: Gives a job its GPUs and client nodes, just before it runs.
Place = Callable[[Job], Job]


def run_serially(sweep: Sweep, jobs: Iterable[Job], following: Following | None, place: Place) -> None:
    tracker = JobTracker(sweep, [], following)
    with contextlib.closing(PointRunner()) as runner, contextlib.closing(tracker):
        for first in jobs:
            tracker.expect(first)
            job: Job | None = first
            while job:
                runner.run(place(job), Started(), partial(tracker.handle, job))
                job = tracker.after(job)
            if following:  # each search has an engine of its own
                runner.close()
