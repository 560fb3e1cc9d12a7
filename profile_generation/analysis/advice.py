"""What to try against each cause of a stall or of a slow first token, in the flags of the point's engine."""

from __future__ import annotations

from profile_generation.backends.backend import Advice
from profile_generation.backends.table import backend_of
from profile_generation.store.schema.run import Point


def advice_for(point: Point) -> Advice:
    """A server is known by its Prometheus page, which passes through a gateway, or else by what it calls itself."""
    pages = (page for repeat in point.repeats for page in repeat.metrics_pages)
    claimed = point.engine.name if point.engine else None
    return backend_of(point.backend).advice_for(next((page.server for page in pages if page.server), claimed))


def keeping_up(point: Point) -> str:
    """The remedy for the profiler's own lateness."""
    if backend_of(point.backend).over_http:
        return "give the client idle cores and more --client-processes"
    return "give the worker idle cores, and keep the engine's work off its event loop or profile its server (--url)"


def stall_remedy(point: Point, cause: str) -> str:
    """A clause for a key of `Stalls.lost_ms_by_cause`."""
    advice = advice_for(point)
    remedies = {
        "prefill": advice.shorter_steps,
        "kv_cache": f"lower the load, or {advice.more_cache}",
        "gpu_throttling": "improve the GPU's cooling, or lock a clock that it can hold (nvidia-smi -lgc)",
        "host": "give the engine cores of its own; `doctor` shows any quota and other programs' load",
        "client_lag": keeping_up(point),
    }
    return remedies.get(cause, "measure again on an idle machine, then trace the engine")
