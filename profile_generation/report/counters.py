"""Readings over time, as the timeline and the Perfetto trace show them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.candidate_causes import kv_usage
from profile_generation.report.table import GIB
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.samples import Samples
from profile_generation.store.schema.run import Point


@dataclass(frozen=True)
class Counter:
    name: str
    unit: str
    times_ns: Ints
    values: Floats


def counters(point: Point, recording: Recording, samples: Samples | None) -> list[Counter]:
    """Those with a known value, from the last reading before the requests to the first after them."""
    found = []
    if samples is not None and samples.gpu_used_bytes.size:
        found.append(
            Counter("GPU memory", "GiB", samples.memory_ns, samples.gpu_used_bytes.sum(axis=1) / GIB)
        )
    if usage := kv_usage(recording):
        found.append(Counter("KV in use", "%", usage[0], usage[1] * 100))
    else:
        times_ns, used_bytes = recording.readings("kv_used_bytes")
        found.append(Counter("KV in use", "GiB", times_ns, used_bytes / GIB))
    if samples is not None and samples.power_w.size:
        found.append(Counter("GPU power", "W", samples.sensor_ns, samples.power_w.sum(axis=1)))
    # Behind a URL the sampled processes are our client's, so the point has no host memory.
    if samples is not None and point.memory.host_peak_bytes is not None:
        found.append(Counter("host memory", "GiB", samples.host_ns, samples.host_bytes / GIB))
    for name in ("running", "waiting"):
        found.append(Counter(name, "requests", *recording.readings(f"{name}_requests")))
    end_ns = int(recording.request_end_ns.max(initial=recording.start_ns))
    cut = [_between(counter, recording.start_ns, end_ns) for counter in found]
    return [counter for counter in cut if len(counter.values)]


def _between(counter: Counter, begin_ns: int, end_ns: int) -> Counter:
    known = np.isfinite(counter.values)
    times_ns, values = counter.times_ns[known], counter.values[known]
    first, last = np.searchsorted(times_ns, [begin_ns, end_ns])
    kept = slice(max(first - 1, 0), last + 1)
    return Counter(counter.name, counter.unit, np.clip(times_ns[kept], begin_ns, end_ns), values[kept])
