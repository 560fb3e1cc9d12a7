"""monitor.npz: what the monitor saw while one repeat ran."""

from __future__ import annotations

from dataclasses import dataclass

from profile_generation.store.recording import Floats, Ints

SAMPLES_FILE = "monitor.npz"


@dataclass(frozen=True)
class Samples:
    """Readings are (samples, GPUs), over the GPUs that the engine used; NaN is unknown."""

    memory_ns: Ints
    gpu_used_bytes: Floats
    sensor_ns: Ints
    power_w: Floats
    sm_clock_mhz: Floats
    throttle_reasons: Floats
    host_ns: Ints
    host_bytes: Floats
    #: Cumulative time for which a CPU quota held the processes back.
    cpu_throttled_ms: Floats
