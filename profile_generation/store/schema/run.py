"""A run, its points and their repeats."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field

from profile_generation.backends.table import backend_of
from profile_generation.store.schema.client import Client
from profile_generation.store.schema.cost import Cost
from profile_generation.store.schema.engine import EngineFacts, EngineInfo, ServerPage
from profile_generation.store.schema.explain import Explanation
from profile_generation.store.schema.groups import Group
from profile_generation.store.schema.images import Images
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.latency import Metrics
from profile_generation.store.schema.memory import Energy, Memory
from profile_generation.store.schema.placement import Placement
from profile_generation.store.schema.repeats import Interval, Noise
from profile_generation.store.schema.trace import Trace
from profile_generation.store.schema.traffic import Capacity, Slo, Traffic
from profile_generation.workload.key import PointKey

FORMAT_VERSION = 1
Status = Literal["ok", "partial", "failed", "crashed", "out_of_memory", "timed_out", "interrupted", "pending"]


class Notice(Struct, frozen=True):
    """A warning: what was seen, and what to do about it."""

    code: str
    message: str


class Gpu(Struct, kw_only=True):
    index: int
    uuid: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    peak_bandwidth_bytes_per_s: float | None = None


class Hardware(Struct, kw_only=True):
    host: str = ""
    platform: str = ""
    cpu: str = ""
    cpu_count: int | None = None
    memory_bytes: int | None = None
    driver: str | None = None
    #: Every GPU of the node, used or not.
    gpus: list[Gpu] = []


class Environment(Struct, kw_only=True):
    version: str = ""
    python: str = ""
    started: str = ""
    hardware: Hardware = field(default_factory=Hardware)


class Repeat(Struct, kw_only=True):
    """One process's measurement of a point. Its files are in `points/ID/INDEX/`."""

    index: int
    status: Status = "pending"
    error: str | None = None
    #: It was cut short, and its figures cover only the requests that had ended.
    incomplete: bool = False
    backend: str | None = None
    engine: EngineInfo | None = None
    hardware: Hardware | None = None
    load_s: float | None = None
    #: The worker had already served another point.
    reused_engine: bool = False
    #: Other points ran on this host meanwhile.
    host_shared: bool = False
    placement: Placement | None = None
    #: What was noticed while it ran. The point adds what the analysis finds.
    warnings: list[Notice] = []
    metrics: Metrics = field(default_factory=Metrics)
    memory: Memory = field(default_factory=Memory)
    traces: list[Trace] = []
    #: A server's Prometheus pages.
    metrics_pages: list[ServerPage] = []

    def __repr__(self) -> str:
        return f"<Repeat {self.index}: {self.status}, {self.metrics.requests_ok or 0:,} requests ok>"


class Point(PointKey, Struct, kw_only=True):
    """One row of the results. Its figures pool those of its repeats that have a recording."""

    id: str
    #: Saved for our own use, and not public. None in a run of release 0.1.0 that has not been resumed since.
    _inputs: Inputs | None = None
    backend: str = ""
    max_batch_size: int | None = None
    session_len: int | None = None
    status: Status = "pending"
    error: str | None = None
    #: Its figures include those of an incomplete repeat.
    incomplete: bool = False
    warnings: list[Notice] = []
    metrics: Metrics = field(default_factory=Metrics)
    memory: Memory = field(default_factory=Memory)
    energy: Energy | None = None
    engine_facts: EngineFacts | None = None
    client: Client | None = None
    images: Images | None = None
    traffic: Traffic | None = None
    slo: Slo | None = None
    cost: Cost | None = None
    #: The parts of its requests, under `--group-by`.
    groups: list[Group] = []
    explanation: Explanation | None = None
    #: By names such as "ttft.p50". Empty with fewer than two repeats that are ok.
    intervals: dict[str, Interval] = {}
    #: Of "output_tok_per_s" and "e2e.p50", on which findings rest. Empty with one round of one repeat.
    noise: dict[str, Noise] = {}
    #: By dotted name: "measured", "engine", "estimated: how" or "absent: why".
    sources: dict[str, str] = {}
    repeats: list[Repeat] = []

    @property
    def engine(self) -> EngineInfo | None:
        return next((repeat.engine for repeat in self.repeats if repeat.engine), None)

    @property
    def simulated(self) -> bool:
        return backend_of(self.backend).simulated or bool(self.engine and self.engine.simulated)


class Run(Struct, kw_only=True):
    """The contents of run.json: the settings, the environment and every point."""

    format_version: int = FORMAT_VERSION
    #: "sweep", "throughput" or "capacity".
    command: str = "sweep"
    #: Every setting, in snake_case, without secrets.
    settings: dict[str, Any] = {}
    #: The names of those that the user set.
    given: list[str] = []
    environment: Environment = field(default_factory=Environment)
    #: How often it was resumed.
    resumes: int = 0
    #: By path, a SHA-256 digest of each data, model and tokenizer file. Empty in a run of release 0.1.0.
    input_files: dict[str, str] = {}
    points: list[Point] = []
    #: The highest of `capacities`, which has one for each variant and shape, best first. Release 0.1.0 saved none.
    capacity: Capacity | None = None
    capacities: list[Capacity] = []
    #: The folder that it was loaded from or saved in. Not a part of run.json.
    path: str = ""


def model_of(run: Run, point: Point) -> Any:
    return point._inputs.model if point._inputs else point.varied.get("model", run.settings.get("model"))


def has_warning(holder: Point | Repeat, *codes: str) -> bool:
    return any(notice.code in codes for notice in holder.warnings)
