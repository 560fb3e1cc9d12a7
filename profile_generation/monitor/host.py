"""The resident memory of the engine's processes, and the time that a CPU quota holds them back."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from profile_generation.monitor.readings import HostReadings
from profile_generation.monitor.tree import Tree

#: The share of a core that counting one fork's own pages may take.
RECOUNT_SHARE = 0.002
#: The kernel's PF_FORKNOEXEC.
_FORKED_WITHOUT_EXEC = 0x40
_STATUS = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB\n(?:RssAnon:\s*(\d+) kB)?")
_THROTTLED = re.compile(r"throttled_(usec|time) (\d+)")


class Members:
    """A tree's pids, kept current by looking only at new processes: `Tree.members` reads them all."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._lock = threading.Lock()
        #: A process that is older than the tree is no part of it.
        self._older = set(psutil.pids()) if tree.root_pid is None else set()
        self._judged = self._older
        self.living: frozenset[int] = frozenset()
        #: The driver may list a process for a while after its end.
        self.ever: frozenset[int] = frozenset()

    def follow(self, anew: bool = False) -> None:
        """`anew` also looks again at those that were met before exec, or before the root was known."""
        with self._lock:
            pids = set(psutil.pids())
            self._older &= pids
            living = pids & self.living
            for pid in sorted(pids - living - (self._older if anew else self._judged)):
                with contextlib.suppress(psutil.Error, OSError):
                    process = psutil.Process(pid)
                    if (
                        process.ppid() in living
                        or os.getsid(pid) == self._tree.root_pid
                        or process.environ().items() >= self._tree.environment.items()
                    ):
                        self._tree.seen[pid] = process.create_time()
                        living.add(pid)
            self._judged, self.living = pids, frozenset(living)
            self.ever |= self.living


class _Resident(NamedTuple):
    high_water_bytes: int
    anonymous_bytes: int
    #: Files and shared memory.
    mapped_bytes: int


@dataclass
class _Watched:
    high_water_bytes: int = 0
    #: Until it calls exec, a fork shows its parent's pages as its own.
    is_fork: bool = True
    inherited_bytes: int | None = None
    recount_at: float = 0

    def own_bytes(self, pid: int, anonymous_bytes: int) -> int:
        self.is_fork = self.is_fork and _is_fork(pid)
        if not self.is_fork:
            return anonymous_bytes
        if self.inherited_bytes is None:  # most are about to call exec
            self.inherited_bytes = anonymous_bytes
        elif (started := time.monotonic()) >= self.recount_at:
            with contextlib.suppress(psutil.Error):
                self.inherited_bytes = max(0, anonymous_bytes - psutil.Process(pid).memory_full_info().uss)
            self.recount_at = started + (time.monotonic() - started) / RECOUNT_SHARE
        return max(0, anonymous_bytes - self.inherited_bytes)


class HostSampler:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._quota_file = quota_statistics(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        self._watched: dict[int, _Watched] = {}
        self.readings = HostReadings()

    def sample(self) -> int | None:
        """Add a sample, and return the present level."""
        sizes = {pid: size for pid in self._members.living if (size := _resident(pid))}
        self._watched = {pid: self._watched.get(pid) or _Watched() for pid in sizes}
        # Libraries and mapped weights are the same pages in every rank, so they count once. PSS would
        # be exact, but reading it walks the engine's page tables under its memory lock.
        level = max((size.mapped_bytes for size in sizes.values()), default=0)
        spike = 0
        for pid, size in sizes.items():
            watched = self._watched[pid]
            level += watched.own_bytes(pid, size.anonymous_bytes)
            # A high-water mark that has moved shows a spike between two samples.
            if size.high_water_bytes > watched.high_water_bytes and not watched.is_fork:
                spike = max(spike, size.high_water_bytes)
            watched.high_water_bytes = size.high_water_bytes
        self.readings.host_ns.append(time.monotonic_ns())
        self.readings.host_bytes.append(max(level, spike) or math.nan)
        self.readings.cpu_throttled_ms.append(throttled_ms(self._quota_file))
        return level or None

    def take(self) -> HostReadings:
        taken, self.readings = self.readings, HostReadings(loaded_bytes=self.readings.loaded_bytes)
        return taken


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _is_fork(pid: int) -> bool:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return bool(fields and int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _resident(pid: int) -> _Resident | None:
    if found := _STATUS.search(_read(pid, "status")):
        high, resident, anonymous = (int(kib or found[2]) * 1024 for kib in found.groups())
        return _Resident(high, anonymous, resident - anonymous)
    try:  # not Linux, or a sandbox that leaves those lines out
        resident = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return None
    return _Resident(0, resident, 0) if resident else None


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
