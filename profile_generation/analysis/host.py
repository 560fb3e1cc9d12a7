"""Whether the host kept the engine or the client from a CPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.analysis.point_data import PointData
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.samples import Samples
from profile_generation.store.schema.run import Notice, Point

#: The share of the time under load, lost to others, from which the host counts as busy.
BUSY_SHARE = 0.05
#: The kernel counts others' time in steps of 10 ms, so less than this shows nothing.
_LEAST_HELD_MS = 50


@dataclass(frozen=True)
class Delays:
    """Shares of one repeat's time under load, which is `loaded_ms`. What was not seen is NaN."""

    loaded_ms: float
    #: For which other programs kept them from a CPU, and for which the hypervisor did.
    engine: float
    client: float
    stolen: float
    #: In which any thread of the host waited for a CPU, ours too.
    pressure: float

    @property
    def lost(self) -> float:
        return float(np.fmax(self.engine, self.client)) + self.stolen

    @property
    def is_busy(self) -> bool:
        return self.lost >= BUSY_SHARE and self.lost * self.loaded_ms >= _LEAST_HELD_MS


def annotate(point: Point, point_data: PointData) -> None:
    if found := busiest(point_data):
        point.warnings.append(Notice("host_busy", _message(found)))


def busiest(point_data: PointData) -> Delays | None:
    """The delays of the repeat that lost most, or None if none was measured on a busy host."""
    seen = (delays(each.recording, each.samples) for each in point_data.measured if each.recording)
    return max((each for each in seen if each and each.is_busy), key=lambda each: each.lost, default=None)


def delays(recording: Recording, samples: Samples | None) -> Delays | None:
    if samples is None or not len(recording.ok) or (known := ~np.isnan(samples.cpu_steal_ms)).sum() < 2:
        return None
    # The time under load: each request adds what the earlier ones have not covered.
    order = np.argsort(recording.request_start_ns)
    end_ns = np.maximum.accumulate(recording.request_end_ns[order])
    begin_ns = np.maximum(recording.request_start_ns[order], np.concatenate([[0], end_ns[:-1]]))
    if (loaded_ms := float((end_ns - begin_ns).sum()) / NS_PER_MS) <= 0:
        return None

    def share(total_ms: Floats) -> float:
        until_ms = np.interp([begin_ns, end_ns], samples.host_ns[known], total_ms[known])
        return min(float((until_ms[1] - until_ms[0]).sum()) / loaded_ms, 1.0)

    series = (samples.engine_held_ms, samples.client_held_ms, samples.cpu_steal_ms, samples.cpu_pressure_ms)
    return Delays(loaded_ms, *map(share, series))


def _message(found: Delays) -> str:
    if found.stolen > found.lost / 2:
        return (
            f"The hypervisor gave {found.stolen:.0%} of the measured time to other machines (CPU steal), so the "
            "figures understate the engine. Use a machine with dedicated cores, or measure again later with "
            "--resume --redo host_busy."
        )
    is_client = np.isnan(found.engine) or found.client > found.engine
    who, share = ("client", found.client) if is_client else ("engine", found.engine)
    pressure = "" if np.isnan(found.pressure) else f" (CPU pressure {found.pressure:.0%})"
    return (
        f"Other programs kept the {who} from a CPU for {share:.0%} of the measured time{pressure}, so the figures "
        "understate the engine. Find them with top, stop them or move them to other cores (taskset), and measure "
        "again with --resume --redo host_busy."
    )


def held_up(samples: Samples | None) -> tuple[Ints, Floats] | None:
    """Times, and for how many ms since the time before the host kept the engine or the client from a CPU:
    by other programs, by steal or by a quota. None if none of them was watched."""
    if samples is None:
        return None
    totals_ms = [
        samples.engine_held_ms,
        samples.client_held_ms,
        samples.cpu_steal_ms,
        samples.cpu_throttled_ms,
    ]
    known = ~np.isnan(samples.cpu_steal_ms)
    known = known if known.any() else ~np.isnan(samples.cpu_throttled_ms)
    if not known.any():
        return None
    engine, client, stolen, throttled = (
        np.nan_to_num(np.diff(each[known], prepend=each[known][0])) for each in totals_ms
    )
    return samples.host_ns[known], np.maximum(engine, client) + stolen + throttled


def why_unseen(samples: Samples | None) -> str | None:
    """Why the engine's waits for a CPU are not known, or None if they are."""
    if samples is not None and not np.isnan(samples.engine_held_ms).all():
        return None
    return (samples and samples.waits_absent) or "the run did not record the engine's waits for a CPU"
