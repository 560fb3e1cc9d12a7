"""Warnings that a point measured something other than the engine's steady state."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis import drift
from profile_generation.analysis.advice import advice_for
from profile_generation.analysis.energy import Window, windows
from profile_generation.analysis.evidence import share_exceeds
from profile_generation.analysis.point_data import PointData, polled
from profile_generation.store.recording import Floats, Ints, Recording
from profile_generation.store.schema.run import Notice, Point, has_warning

POWER_CAP = 0x04
#: NVML's reasons for which a GPU lowers its clocks against the user's wish.
SLOWDOWNS = {
    POWER_CAP: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal limit",
    0x40: "hardware thermal limit",
    0x80: "power brake",
}
#: How far below its highest clock a throttled GPU runs. At full load the power cap alone takes a tenth or two.
CLOCK_DROP, POWER_CAP_CLOCK_DROP = 0.10, 0.25
THROTTLED_SHARE = 0.05
FULL_CACHE = 0.98
#: The warnings that something besides its load slowed a point, and those in which it was another program.
DISTURBANCES = ("gpu_shared", "client_bound", "gpu_throttled", "host_busy")
OTHER_PROGRAMS = ("gpu_shared", "host_busy")


def is_disturbed(point: Point) -> bool:
    return has_warning(point, *OTHER_PROGRAMS)


def annotate(point: Point, point_data: PointData) -> None:
    throttled = (_throttled(window, column) for window in windows(point_data) for column in window.columns)
    found = (
        next(filter(None, throttled), None),
        _full_cache(point, point_data.recordings),
        _preempted(point, point_data.recordings),
        _graphs_captured(point_data.recordings),
        drift.warning(point, point_data),
    )
    point.warnings.extend(filter(None, found))


def _graphs_captured(recordings: list[Recording]) -> Notice | None:
    """The count is read before and after each plan, so a rise falls within the measurement."""
    counts = (recording.readings("graph_captures")[1] for recording in recordings)
    if not (captures := sum(int(np.ptp(each)) for each in counts if len(each))):
        return None
    message = (
        f"the engine captured CUDA graphs during the measurement ({captures:,}). Each held up every request for "
        "a step, which a warm server is spared. Raise --warmup-round, or add --eager-mode to run without graphs."
    )
    return Notice("graph_captured", message)


def slowdowns(throttle_reasons: Floats) -> Ints:
    """The bits of `SLOWDOWNS` in each reading. An unknown reading has none."""
    return np.nan_to_num(throttle_reasons).astype(np.uint64).astype(np.int64) & sum(SLOWDOWNS)


def _throttled(window: Window, column: int) -> Notice | None:
    samples = window.samples
    clocks = window.inside("sm_clock_mhz")[:, column]
    reasons = slowdowns(window.inside("throttle_reasons")[:, column])
    highest = np.fmax.reduce(samples.sm_clock_mhz[:, column], initial=samples.gpu_max_sm_clock_mhz[column])
    drop = np.where(reasons == POWER_CAP, POWER_CAP_CLOCK_DROP, CLOCK_DROP)
    slow = (reasons != 0) & (clocks < highest * (1 - drop))
    if not share_exceeds(slow.sum(), len(slow), THROTTLED_SHARE):
        return None
    causes = ", ".join(name for bit, name in SLOWDOWNS.items() if (reasons[slow] & bit).any())
    return Notice(
        "gpu_throttled",
        f"GPU {samples.gpu_index[column]} ran at {clocks[slow].mean():.0f} of its {highest:.0f} MHz for "
        f"{slow.mean():.0%} of the measured time ({causes}). Check its cooling and power limit "
        "(nvidia-smi -q -d PERFORMANCE), or lock a clock that it can hold (nvidia-smi -lgc).",
    )


def _more_cache(point: Point) -> str:
    return f"Lower the concurrency, or {advice_for(point).more_cache}."


def _full_cache(point: Point, recordings: list[Recording]) -> Notice | None:
    memory = point.memory
    fraction = memory.kv_used_peak_fraction
    if fraction is None or fraction < FULL_CACHE or point.sources["memory.kv_used_peak_fraction"] != "engine":
        return None
    evidence = f"The KV cache was {fraction:.0%} full"
    if memory.sessions_that_fit is not None:
        evidence += f"; it holds {memory.sessions_that_fit:,} of the longest requests"
    if (waiting := polled(recordings, "waiting_requests").max(initial=0)) > 0:
        evidence += f", and up to {waiting:,.0f} waited"
    return Notice(
        "kv_cache_full", f"{evidence}. Latencies may include waiting for room. {_more_cache(point)}"
    )


def _preempted(point: Point, recordings: list[Recording]) -> Notice | None:
    counts = np.nan_to_num(np.concatenate([np.empty(0), *(r.fact("preemptions") for r in recordings)]))
    # A server counts evictions, and does not say whose.
    which = f"{np.count_nonzero(counts):,} of {len(counts):,} requests" if counts.any() else "requests"
    if not (times := counts.sum() or (point.engine_facts and point.engine_facts.preemptions)):
        return None
    return Notice(
        "preempted",
        f"The engine evicted {which} from its cache ({times:,.0f} times in all) and resumed them later, "
        f"which shows as long gaps. {_more_cache(point)}",
    )
