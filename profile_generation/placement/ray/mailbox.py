"""How a running task gets its next job. Ray streams only from a task, so the way back is a small actor."""

from __future__ import annotations

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from profile_generation.supervise.job import Job
from profile_generation.system import interrupts

_POLL_S = 0.05


class _PostOffice:
    def __init__(self) -> None:
        self._letters: dict[str, list[Job | None]] = {}

    def put(self, name: str, job: Job | None) -> None:
        self._letters[name] = [job]

    def take(self, name: str) -> list[Job | None]:
        return self._letters.pop(name, [])


def open_post_office() -> Any:
    """On the driver's node, so that it is lost with no other. It ends when its last handle goes."""
    # Ray ignores a soft affinity for an actor that reserves nothing, and puts it on any node.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(_PostOffice).remote()


@dataclass(frozen=True)
class Mailbox:
    """One task's place in the post office."""

    office: Any
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def send(self, job: Job | None) -> None:
        """None ends the task."""
        self.office.put.remote(self.name, job)

    def receive(self) -> Job | None:
        """Not for a task's main thread: while that one waits, Ray lends its CPUs to another task."""
        while not (letters := ray.get(self.office.take.remote(self.name))):
            interrupts.check()
            time.sleep(_POLL_S)
        job: Job | None = letters[0]
        return job
