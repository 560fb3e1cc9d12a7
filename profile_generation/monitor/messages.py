"""The parent's messages to the monitor, and the readings that come back.

Every message but `Trees` has one answer. Times are monotonic ns; in an array, NaN is unknown.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from profile_generation.system.tree import Tree
from profile_generation.system.visible import GpuIdentity

if TYPE_CHECKING:  # its TLS and HTTP would slow every monitor's start
    from profile_generation.protocol.endpoint import Endpoint

#: A Prometheus sample's labels, as sorted pairs.
Labels = tuple[tuple[str, str], ...]
SENSORS = (
    "energy_j",
    "power_w",
    "utilization_percent",
    "temperature_c",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "throttle_reasons",
)
#: The cumulative series of the waits for a CPU. docs/files.md says what each means.
WAITS = (
    "engine_wait_ms",
    "engine_held_ms",
    "client_wait_ms",
    "client_held_ms",
    "cpu_steal_ms",
    "cpu_pressure_ms",
)


def _times() -> array[int]:
    return array("q")


def _values() -> array[float]:
    return array("d")


@dataclass
class Start:
    """Take the baseline, then answer True."""

    trees: list[Tree]
    gpus: tuple[str, ...] | None
    external: bool
    #: By UUID, the levels to which an earlier worker's memory did not fall back.
    owed_levels: dict[str, int]
    nvml_deadline_s: float


@dataclass
class Trees:
    """The process trees, once their roots have started."""

    trees: list[Tree]


@dataclass
class Loaded:
    """The engine is ready, on these GPUs if it names any."""

    gpu_uuids: list[str] | None
    #: The host and port of a server that we did not start.
    server_address: tuple[str, int] | None = None


@dataclass
class Begin:
    """A point's warm-up starts."""


@dataclass(frozen=True)
class MetricsPage:
    """Where one replica's Prometheus page is, or may be."""

    endpoint: Endpoint
    #: The paths to try, in order.
    routes: tuple[str, ...]
    #: The server's name, where it is known from elsewhere.
    server: str | None = None


@dataclass
class Scrape:
    """The measured requests are about to start. Read these pages, answer True, and go on reading them."""

    pages: list[MetricsPage]


@dataclass
class EndScrape:
    """The measured requests have ended. Read the pages once more, and answer with the `Scrapes`."""


@dataclass
class Collect:
    """A point has ended: answer with its `Readings`."""


@dataclass
class Goodbye:
    """Wait for the dead engine's memory. Answer with the level that each GPU has yet to fall to, or None."""

    deadline_s: float


@dataclass
class GpuTrack:
    """One GPU's part of the readings."""

    identity: GpuIdentity
    #: The GPU's level before the worker started. None for a server that was running already.
    baseline_bytes: int | None = None
    loaded_bytes: int | None = None
    used_bytes: array[float] = field(default_factory=_values)
    sensors: dict[str, array[float]] = field(default_factory=lambda: {name: _values() for name in SENSORS})
    #: What the driver lists for the engine's processes, where it lists them.
    own_loaded_bytes: int | None = None
    own_peak_bytes: int | None = None
    #: What shows that the engine did not have the GPU to itself. Empty if nothing does.
    shared: str = ""
    #: Others took or gave back memory, so the GPU's level says nothing about the engine.
    disturbed: bool = False
    memory_error: str = ""


@dataclass
class GpuReadings:
    #: The GPUs that the engine used.
    tracks: list[GpuTrack] = field(default_factory=list)
    #: Why there are no tracks.
    absent: str = ""
    #: The times of the memory samples. Of a run of equal ones, only the first and the last are kept.
    memory_ns: array[int] = field(default_factory=_times)
    sensor_ns: array[int] = field(default_factory=_times)


@dataclass
class HostReadings:
    host_ns: array[int] = field(default_factory=_times)
    host_bytes: array[float] = field(default_factory=_values)
    cpu_throttled_ms: array[float] = field(default_factory=_values)
    loaded_bytes: int | None = None
    waits: dict[str, array[float]] = field(default_factory=lambda: {name: _values() for name in WAITS})
    #: Why the engine's waits were not sampled.
    waits_absent: str = ""


@dataclass
class Readings:
    gpu: GpuReadings
    host: HostReadings
    #: When the point's warm-up started. None if it never did.
    begin_ns: int | None = None


@dataclass
class PageTrack:
    """One page's part of the scrapes."""

    url: str = ""
    #: Why the last reading that failed did so.
    problem: str = ""
    #: For each scrape, whether the page was read.
    answered: list[bool] = field(default_factory=list)
    #: By a sample's name and labels, the scrapes in which its value changed and what it became.
    series: dict[tuple[str, Labels], tuple[array[int], array[float]]] = field(default_factory=dict)


@dataclass
class Scrapes:
    """A server's pages, read again and again. The first scrape is before the measured requests and the last after them."""

    pages: list[PageTrack]
    times_ns: array[int] = field(default_factory=_times)
