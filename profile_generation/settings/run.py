"""Flags that say where a run is saved, where it runs and when it gives up."""

from __future__ import annotations

import re
from dataclasses import dataclass

from profile_generation.settings.option import option
from profile_generation.settings.values import choice, integer, many, path, positive, switch, text

_SIZE_UNITS = {"gib": 2**30, "gb": 10**9, "g": 2**30, "mib": 2**20, "mb": 10**6, "tib": 2**40, "b": 1}


def _size_bytes(raw: object) -> int:
    if isinstance(raw, int) and raw >= 2**20:
        return raw
    found = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]+)", str(raw).strip().lower())
    if not found or found[2] not in _SIZE_UNITS or float(found[1]) * _SIZE_UNITS[found[2]] < 2**20:
        raise ValueError("a size with its unit, such as 80GiB")
    return int(float(found[1]) * _SIZE_UNITS[found[2]])


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    out: str | None = option(
        None, path, "the run folder (default: a new one under runs/)", "DIR", affects_results=False
    )
    csv: str | None = option(
        "profile_generation.csv",
        path,
        "the CSV in the format of lmdeploy's script",
        "FILE",
        defaults={"throughput": "profile_throughput.csv", "capacity": None},
        affects_results=False,
    )
    log_level: str | None = option(
        None,
        choice("CRITICAL", "FATAL", "ERROR", "WARN", "WARNING", "INFO", "DEBUG", "TRACE", "NOTSET"),
        "show the engine's log from this level, such as INFO (default: ERROR, only saved)",
        "LEVEL",
        affects_results=False,
    )
    verbose: bool = option(
        False, switch, "print every point's block, table and warning", affects_results=False
    )
    dry_run: bool = option(
        False,
        switch,
        "show the plan and its memory, and load nothing",
        affects_results=False,
    )
    gpu_memory: int | None = option(
        None,
        _size_bytes,
        "with --dry-run: predict for GPUs of this size, such as 80GiB",
        "SIZE",
        affects_results=False,
    )


@dataclass(frozen=True, kw_only=True)
class SupervisionOptions:
    resume: bool = option(False, switch, "measure the points in --out that are not ok", affects_results=False)
    redo: tuple[str, ...] = option(
        (),
        many(text),
        "with --resume: also points with these warnings, such as gpu_shared",
        "CODE",
        shape="list",
        affects_results=False,
    )
    reuse_engine: bool = option(
        False, switch, "keep the engine loaded between points that can share it", defaults={"capacity": True}
    )
    load_timeout: float | None = option(
        None,
        positive,
        "give up on loading after S seconds (default: after 30 idle minutes)",
        "S",
        affects_results=False,
    )
    stall_timeout: float = option(
        900.0,
        positive,
        "fail a request after S silent seconds, and the point if more follow",
        "S",
        affects_results=False,
    )


@dataclass(frozen=True, kw_only=True)
class PlacementOptions:
    gpus: tuple[str, ...] = option(
        (), many(text), "the GPUs to use, by nvidia-smi's index or by UUID", "4,5,6,7", affects_results=False
    )
    wait_for_idle: bool = option(
        False, switch, "before loading, wait until no other job uses the GPUs", affects_results=False
    )
    parallel: int = option(
        1,
        integer(1, 1024),
        "points or searches at once, each on its own GPUs",
        "N",
        affects_results=False,
    )
    ray: str | None = option(
        None,
        text,
        "the Ray cluster for points, searches or --client-nodes",
        "ADDRESS",
        affects_results=False,
    )
