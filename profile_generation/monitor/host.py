"""The resident memory of the engine's processes, and the time that a CPU quota holds them back."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import time
from pathlib import Path

import psutil

from profile_generation.monitor.readings import HostReadings
from profile_generation.monitor.tree import Tree

_STATUS = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB\n(?:RssAnon:\s*(\d+) kB)?")
_THROTTLED = re.compile(r"throttled_(usec|time) (\d+)")


class Members:
    """A tree's pids. Between full scans, which read every process, it looks only at new ones."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._lock = threading.Lock()
        self._judged = set(psutil.pids())
        self.living: frozenset[int] = frozenset()
        #: The driver may list a process for a while after its end.
        self.ever: frozenset[int] = frozenset()

    def scan(self) -> None:
        with self._lock:
            self._judged = set(psutil.pids())
            self._set({process.pid for process in self._tree.members()})

    def follow(self) -> None:
        with self._lock:
            pids = set(psutil.pids())
            living = pids & self.living
            for pid in sorted(pids - self._judged):
                with contextlib.suppress(psutil.Error, OSError):
                    process = psutil.Process(pid)
                    if process.ppid() in living or os.getsid(pid) == self._tree.root_pid:
                        self._tree.seen[pid] = process.create_time()
                        living.add(pid)
            self._judged = pids
            self._set(living)

    def _set(self, living: set[int]) -> None:
        self.living = frozenset(living)
        self.ever |= self.living


class HostSampler:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._quota_file = quota_statistics(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        self._high_water_bytes: dict[int, int] = {}
        self.readings = HostReadings()

    def sample(self) -> int | None:
        """Add a sample, and return the present level."""
        sizes = {pid: size for pid in self._members.living if (size := _resident_bytes(pid))}
        level = peak = None
        if sizes:
            # Libraries and mapped weights are the same pages in every rank, so they count once. PSS
            # would be exact, but reading it walks the engine's page tables under its memory lock.
            level = sum(private for _, private, _ in sizes.values()) + max(s for _, _, s in sizes.values())
            # A high-water mark that has moved shows a spike between two samples.
            spikes = [
                high for pid, (high, _, _) in sizes.items() if high > self._high_water_bytes.get(pid, 0)
            ]
            peak = max([level, *spikes])
        self._high_water_bytes = {pid: high for pid, (high, _, _) in sizes.items()}
        self.readings.host_ns.append(time.monotonic_ns())
        self.readings.host_bytes.append(math.nan if peak is None else peak)
        self.readings.cpu_throttled_ms.append(throttled_ms(self._quota_file))
        return level

    def take(self) -> HostReadings:
        taken, self.readings = self.readings, HostReadings(loaded_bytes=self.readings.loaded_bytes)
        return taken


def _resident_bytes(pid: int) -> tuple[int, int, int] | None:
    """A process's high-water mark, its private memory, and its share of files and shared memory."""
    try:
        with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
            found = _STATUS.search(file.read())
        if found:
            high, resident, private = (int(kib or found[2]) * 1024 for kib in found.groups())
            return high, private, resident - private
    except OSError:
        pass
    try:  # not Linux, or a sandbox that leaves those lines out
        resident = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return None
    return (0, resident, 0) if resident else None


def quota_statistics(membership: Path, mount: Path) -> Path | None:
    """cpu.stat of the nearest cgroup, version 1 or 2, that has a CPU quota."""
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            group = Path(name.lstrip("/"))
            for folder in (mount / controllers / part for part in (group, *group.parents)):
                quota = folder / ("cpu.cfs_quota_us" if controllers else "cpu.max")
                if quota.exists() and quota.read_text()[:1].isdigit():
                    return folder / "cpu.stat"
    return None


def throttled_ms(statistics: Path | None) -> float:
    with contextlib.suppress(OSError):
        if statistics and (found := _THROTTLED.search(statistics.read_text())):
            return int(found[2]) / (1e3 if found[1] == "usec" else 1e6)
    return math.nan
