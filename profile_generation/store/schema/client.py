"""What the HTTP client knows of its own part in the figures. docs/files.md defines each."""

from __future__ import annotations

from msgspec import Struct, field

from profile_generation.store.schema.latency import Distribution


class NodeClock(Struct, kw_only=True):
    """One node of `--client-nodes`, in one repeat."""

    repeat: int
    name: str
    requests: int
    lost_requests: int
    #: Its clock less that of the machine that ran the command. A lost node has none after.
    offset_before_ms: float
    offset_after_ms: float | None
    #: The most by which its requests can be misplaced in time, drift included.
    uncertainty_ms: float


class Client(Struct, kw_only=True):
    #: "kernel" if the kernel stamped at least 99% of the reads, else "process".
    clock: str | None = None
    clock_steps: int = 0
    #: Each request's longest delay from a chunk's stamp to our reading it.
    lag_ms: Distribution = field(default_factory=Distribution)
    #: The delay from when a request could have gone out to when it did.
    send_delay_ms: Distribution = field(default_factory=Distribution)
    #: The time to open each connection that was used: TCP, a proxy's tunnel and TLS.
    connect_ms: Distribution = field(default_factory=Distribution)
    #: Of large requests alone: the size, and the time until the last byte had left this machine.
    upload_bytes: Distribution = field(default_factory=Distribution)
    upload_ms: Distribution = field(default_factory=Distribution)
    #: Stream events that held a token, and those of them that shared a stamp with the one before.
    events: int = 0
    merged_events: int = 0
    resent_requests: int = 0
    nodes: list[NodeClock] = []
    #: With nodes: the largest of their uncertainties, and the share by which those can move a rate.
    timeline_uncertainty_ms: float | None = None
    throughput_uncertainty: float | None = None
