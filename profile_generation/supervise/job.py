"""A job, which is one repeat of one point, and the events that tell how it is getting on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from profile_generation.protocol.nodes import ClientNode
from profile_generation.report.progress import Pulse
from profile_generation.store.schema.placement import Placement
from profile_generation.store.schema.run import Hardware, Repeat
from profile_generation.workload.spec import PointSpec


@dataclass(frozen=True)
class Job:
    """All that a `PointRunner` needs, here or on another machine, to measure one repeat."""

    spec: PointSpec
    repeat: int
    #: What the engine is loaded with.
    options: dict[str, Any]
    #: Where its files go.
    folder: Path
    resumes: int = 0
    #: UUIDs of the GPUs that the engine may use. None leaves CUDA_VISIBLE_DEVICES as it is.
    gpus: tuple[str, ...] | None = None
    #: The nodes that send its streams, with --client-nodes.
    client_nodes: tuple[ClientNode, ...] = ()

    @property
    def key(self) -> tuple[str, int]:
        return self.spec.id, self.repeat

    @property
    def engine_key(self) -> str:
        """Jobs with one key can share a worker. Repeats never do: each is a fresh process."""
        return repr((self.spec.varied, self.repeat, self.gpus, self.client_nodes))


@dataclass(frozen=True)
class Outcome:
    repeat: Repeat
    load_failed: bool = False
    #: No point can work before the user mends something.
    bad_input: bool = False


@dataclass(frozen=True)
class Started:
    """The job has a place to run. Nothing has been written or loaded yet."""

    placement: Placement | None = None
    #: Given by a remote node, so that a job that is lost there can still say where it ran.
    hardware: Hardware | None = None
    #: The same for all nodes and containers on one kernel.
    machine: str = ""


@dataclass(frozen=True)
class Phase:
    name: str
    total_tokens: int | None = None
    #: Then `name` is a sentence that says what for.
    is_wait: bool = False


@dataclass(frozen=True)
class Advanced:
    #: How many have arrived in this phase.
    tokens: int
    pulse: Pulse | None = None


@dataclass(frozen=True)
class Measured:
    """The measurement is done, and is saved now, since the torch trace that follows may fail or hang."""

    outcome: Outcome


@dataclass(frozen=True)
class Finished:
    outcome: Outcome


@dataclass(frozen=True)
class Released:
    """The job's processes have ended, or stand idle for the next job."""


Event = Started | Phase | Advanced | Measured | Finished | Released
#: Events that are only shown. A job never waits for them, or a slow save would look like a stalled engine.
PROGRESS = (Phase, Advanced)
#: Delivers an event, and returns once it is dealt with. The answer to `Started` is whether to run the job.
Emit = Callable[[Event], bool]
#: Chooses the job that takes the place and the engine of one that has ended, as a search's next probe does.
Following = Callable[[Job], Job | None]
