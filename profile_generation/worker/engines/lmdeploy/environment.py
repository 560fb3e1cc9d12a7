"""Environment variables that lmdeploy and Ray read once, so they are set before either is imported."""

from __future__ import annotations

import os
from typing import MutableMapping

_PROFILER = "LMDEPLOY_PROFILE_"
#: Ray sets these in its tasks, and a child that inherits them takes itself for a part of that cluster.
_RAY_TASK_VARIABLES = ("RAY_RAYLET_PID", "RAY_JOB_ID", "RAY_NODE_ID")


def use_private_ray(environ: MutableMapping[str, str]) -> None:
    """Left alone, the PyTorch engine joins any cluster that it finds, outside our process tree and monitor.

    A user's own RAY_ADDRESS stands, except inside a task of `--ray`: that task holds the GPUs, so an
    engine that asked the same cluster for them would wait for ever.
    """
    inside_task = [environ.pop(name) for name in _RAY_TASK_VARIABLES if name in environ]
    if inside_task or not environ.get("RAY_ADDRESS"):
        environ["RAY_ADDRESS"] = "local"
        environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def switch_profiler_off(environ: MutableMapping[str, str]) -> list[tuple[str, str]]:
    """A measured worker never runs under the profiler. Returns a warning if the user asked for that."""
    names = sorted(name for name in environ if name.startswith(_PROFILER))
    for name in names:
        del environ[name]
    message = (
        f"{', '.join(names)} had no effect, since the profiler would slow the measured requests. "
        "--torch-trace with --backend pytorch saves a trace from a separate worker."
    )
    return [("profiler_variables", message)] if names else []


def switch_profiler_on(environ: MutableMapping[str, str], folder: str, cuda: bool) -> None:
    """Each rank then traces from the first request until its loop unwinds."""
    environ[_PROFILER + "CPU"] = "1"
    environ[_PROFILER + "CUDA"] = str(int(cuda))
    environ[_PROFILER + "OUT_PREFIX"] = os.path.join(os.path.abspath(folder), "torch_trace_rank")
