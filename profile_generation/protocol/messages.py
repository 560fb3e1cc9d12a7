"""The messages between parent and worker.

Hello ← ; LoadEngine → ; Ready | Failed ← ; then, any number of times, Plan → ;
(Recorded | Progress)… Result | Failed ← ; Close → ; Close ←
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from profile_generation.protocol.nodes import ClientNode
from profile_generation.protocol.plan import Plan
from profile_generation.protocol.recorder import Pace, Recorder, RequestRecord, Series


@dataclass
class Hello:
    """Under `--worker-prefix` the worker is not the process that the parent started."""

    pid: int


@dataclass
class LoadEngine:
    backend: str
    model: str
    #: The engine flags that the user set, each `--engine-option`, `max_batch_size` and `session_len`.
    #: For a server: how to reach the server.
    options: dict[str, Any]
    top_k: int = 1
    top_p: float = 0.8
    temperature: float = 0.8
    stall_timeout_s: float = 900.0
    allow_short_output: bool = False
    use_uvloop: bool = False
    #: Set only for the separate worker of `--torch-trace`.
    trace_dir: str | None = None
    #: Where a built-in engine is, and whether the HTTP client runs instead. `WorkerProcess` fills them in.
    target: str = ""
    over_http: bool = False
    #: Where the HTTP client's processes run. Without any, they run beside the worker.
    client_nodes: tuple[ClientNode, ...] = ()


@dataclass
class Ready:
    """What loaded. An engine's `info()` fills the fields of the same names."""

    name: str
    version: str | None = None
    #: The backend that really runs, where the engine knows better than the flag.
    backend: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: The engine's GPUs. Empty if it uses none, and None if it does not say.
    gpu_uuids: list[str] | None = None
    #: The most tokens, prompt and output together, that a request may have.
    context_limit: int | None = None
    vocab_size: int | None = None
    #: Ids that synthetic prompts must leave out.
    special_ids: list[int] = field(default_factory=list)
    #: Pairs of code and message.
    warnings: list[tuple[str, str]] = field(default_factory=list)
    simulated: bool = False
    #: It has `encode` and `decode`, so text can be tokenized inside the timed request.
    tokenizes: bool = False
    #: The worker's interpreter, its kind of sessions and what it changed in the process.
    process: dict[str, Any] = field(default_factory=dict)
    #: The models and adapters that a server lists. They are not saved.
    models: list[str] = field(default_factory=list)


@dataclass
class Progress:
    tokens: int
    requests_done: int
    requests_in_flight: int
    paces: list[Pace] = field(default_factory=list)


@dataclass
class Recorded:
    """The requests that have ended and the readings that were taken since the last such message."""

    requests: list[RequestRecord]
    series: Series


@dataclass
class Result:
    """A plan has ended. It holds what no `Recorded` has brought."""

    start_ns: int
    requests: list[RequestRecord]
    series: Series


@dataclass
class Failed:
    #: "input" (see `InputError`), "out_of_memory" or "error".
    kind: str
    message: str


@dataclass
class Close:
    """Asks the worker to shut its engine down, and comes back once it has."""


class Driver(Protocol):
    """Runs plans: on threads, on an event loop or over HTTP."""

    def ready(self) -> Ready: ...

    def run(self, plan: Plan, recorder: Recorder) -> int:
        """Run the plan to its end, and return the time at which it started."""

    def close(self) -> None: ...
