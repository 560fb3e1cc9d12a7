"""monitor.npz: what the monitor saw while one repeat ran."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profile_generation.monitor.messages import SENSORS, WAITS, Readings
from profile_generation.store.files import DamagedFile, read_arrays, write_arrays
from profile_generation.store.recording import Floats, Ints, Mask

SAMPLES_FILE = "monitor.npz"


def _empty() -> Any:
    return np.empty(0)


@dataclass(frozen=True)
class Samples:
    """The monitor's readings. A GPU array has a row a sample and a column for each GPU used; NaN is unknown."""

    #: When memory was sampled. Of equal samples in a row, only the first and the last are kept.
    memory_ns: Ints
    #: The memory in use on the whole GPU, whoever holds it.
    gpu_used_bytes: Floats
    sensor_ns: Ints
    power_w: Floats
    sm_clock_mhz: Floats
    throttle_reasons: Floats
    host_ns: Ints
    host_bytes: Floats
    #: Cumulative time for which a CPU quota held the processes back.
    cpu_throttled_ms: Floats
    energy_j: Floats = field(default_factory=_empty)
    utilization_percent: Floats = field(default_factory=_empty)
    temperature_c: Floats = field(default_factory=_empty)
    memory_clock_mhz: Floats = field(default_factory=_empty)
    # The `gpu_` arrays below have one value for each GPU. `GpuTrack` and `GpuIdentity` say what each means.
    gpu_uuid: NDArray[np.str_] = field(default_factory=_empty)
    gpu_name: NDArray[np.str_] = field(default_factory=_empty)
    gpu_index: Ints = field(default_factory=_empty)
    gpu_memory_version: Ints = field(default_factory=_empty)
    gpu_total_bytes: Floats = field(default_factory=_empty)
    gpu_max_sm_clock_mhz: Floats = field(default_factory=_empty)
    gpu_baseline_bytes: Floats = field(default_factory=_empty)
    gpu_loaded_bytes: Floats = field(default_factory=_empty)
    gpu_own_loaded_bytes: Floats = field(default_factory=_empty)
    gpu_own_peak_bytes: Floats = field(default_factory=_empty)
    gpu_shared: NDArray[np.str_] = field(default_factory=_empty)
    gpu_disturbed: Mask = field(default_factory=_empty)
    gpu_memory_error: NDArray[np.str_] = field(default_factory=_empty)
    #: Why there is no GPU.
    absent: str = ""
    host_loaded_bytes: float = np.nan
    #: When the warm-up started; 0 if it never did.
    begin_ns: int = 0
    # The `WAITS`, at the times of `host_ns`. Release 0.1.0 saved none.
    engine_wait_ms: Floats = field(default_factory=_empty)
    engine_held_ms: Floats = field(default_factory=_empty)
    client_wait_ms: Floats = field(default_factory=_empty)
    client_held_ms: Floats = field(default_factory=_empty)
    cpu_steal_ms: Floats = field(default_factory=_empty)
    cpu_pressure_ms: Floats = field(default_factory=_empty)
    #: Why the engine's waits were not sampled.
    waits_absent: str = ""

    def __post_init__(self) -> None:
        for name in WAITS:
            if not getattr(self, name).size:
                object.__setattr__(self, name, np.full(np.size(self.host_ns), np.nan))


_PER_GPU: dict[str, Any] = {
    **dict.fromkeys(("uuid", "name", "shared", "memory_error"), np.str_),
    **dict.fromkeys(("index", "memory_version"), np.int64),
    **dict.fromkeys(("total_bytes", "max_sm_clock_mhz", "baseline_bytes", "loaded_bytes"), np.float64),
    **dict.fromkeys(("own_loaded_bytes", "own_peak_bytes"), np.float64),
    "disturbed": np.bool_,
}


def from_readings(readings: Readings) -> Samples:
    gpu, host = readings.gpu, readings.host
    gpus = [vars(track) | vars(track.identity) | {"name": track.identity.name or ""} for track in gpu.tracks]

    def table(columns: list[Any]) -> Floats:
        return np.array(columns, np.float64).T if columns else np.empty((0, 0))

    arrays: dict[str, Any] = {name: table([track.sensors[name] for track in gpu.tracks]) for name in SENSORS}
    arrays |= {f"gpu_{name}": np.array([g[name] for g in gpus], kind) for name, kind in _PER_GPU.items()}
    arrays |= {name: np.array(values, np.float64) for name, values in host.waits.items()}
    return Samples(
        memory_ns=np.array(gpu.memory_ns if gpu.tracks else [], np.int64),
        gpu_used_bytes=table([track.used_bytes for track in gpu.tracks]),
        sensor_ns=np.array(gpu.sensor_ns if gpu.tracks else [], np.int64),
        host_ns=np.array(host.host_ns, np.int64),
        host_bytes=np.array(host.host_bytes, np.float64),
        cpu_throttled_ms=np.array(host.cpu_throttled_ms, np.float64),
        absent=gpu.absent,
        waits_absent=host.waits_absent,
        host_loaded_bytes=np.nan if host.loaded_bytes is None else float(host.loaded_bytes),
        begin_ns=readings.begin_ns or 0,
        **arrays,
    )


def save_samples(folder: Path, samples: Samples) -> None:
    write_arrays(folder / SAMPLES_FILE, vars(samples))


def load_samples(folder: Path) -> Samples:
    path = folder / SAMPLES_FILE
    arrays = read_arrays(path)
    if "waits_absent" not in arrays:  # saved by release 0.1.0
        unknown = np.full(np.size(arrays.get("host_ns", ())), np.nan)
        arrays |= {"waits_absent": np.array(""), **dict.fromkeys(WAITS, unknown)}
    try:
        values: dict[str, Any] = {each.name: arrays[each.name] for each in dataclasses.fields(Samples)}
    except KeyError as error:
        raise DamagedFile(f"{path} is damaged (it has no array {error})") from None
    gpus, sensed, host = values["gpu_uuid"].size, values["sensor_ns"].size, values["host_ns"].size
    shapes = {
        **dict.fromkeys(("absent", "host_loaded_bytes", "begin_ns", "waits_absent"), ()),
        **dict.fromkeys(("host_bytes", "cpu_throttled_ms", *WAITS), (host,)),
    }
    if gpus:
        shapes |= {f"gpu_{name}": (gpus,) for name in _PER_GPU} | dict.fromkeys(SENSORS, (sensed, gpus))
        shapes["gpu_used_bytes"] = (values["memory_ns"].size, gpus)
    if any(values[name].shape != shape for name, shape in shapes.items()):
        raise DamagedFile(f"{path} is damaged (its arrays differ in length)")
    return Samples(**{name: value if value.ndim else value.item() for name, value in values.items()})
