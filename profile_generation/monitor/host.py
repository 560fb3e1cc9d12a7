"""Samples the engine's processes: their resident memory, and their waits for a CPU."""

from __future__ import annotations

import contextlib
import math
import re
import time
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from profile_generation.monitor.messages import HostReadings
from profile_generation.monitor.waits import WaitSampler
from profile_generation.system import scheduler
from profile_generation.system.cgroup import cpu_quota, throttled_ms
from profile_generation.system.tree import Members

#: The share of a core that counting one fork's own pages may take.
RECOUNT_SHARE = 0.002
#: The kernel's PF_FORKNOEXEC.
_FORKED_WITHOUT_EXEC = 0x40
_STATUS = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB\n(?:RssAnon:\s*(\d+) kB)?")


class _Resident(NamedTuple):
    high_water_bytes: int
    anonymous_bytes: int
    #: Files and shared memory.
    mapped_bytes: int


@dataclass
class _Watched:
    high_water_bytes: int = 0
    #: Whether it has not called exec, and so still shows its parent's pages as its own.
    is_fork: bool = True
    inherited_bytes: int | None = None
    recount_at: float = 0

    def own_bytes(self, pid: int, anonymous_bytes: int) -> int:
        self.is_fork = self.is_fork and _is_fork(pid)
        if not self.is_fork:
            return anonymous_bytes
        if self.inherited_bytes is None:  # not counted yet, since most forks call exec at once
            self.inherited_bytes = anonymous_bytes
        elif (started := time.monotonic()) >= self.recount_at:
            with contextlib.suppress(psutil.Error):
                self.inherited_bytes = max(0, anonymous_bytes - psutil.Process(pid).memory_full_info().uss)
            self.recount_at = started + (time.monotonic() - started) / RECOUNT_SHARE
        return max(0, anonymous_bytes - self.inherited_bytes)


class HostSampler:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._quota = cpu_quota()
        self._watched: dict[int, _Watched] = {}
        self._waits: WaitSampler | None = None
        self.readings = HostReadings()

    def watch_waits(self, groups: dict[str, Members]) -> None:
        """Sample the waits of the engine, of the client or of both, until the readings are taken."""
        if why := scheduler.why_unknown():
            self.readings.waits_absent = why
            return
        self._waits = WaitSampler(groups)
        if "engine" not in groups:
            self.readings.waits_absent = "the server's process was not found on this machine"

    def sample(self, *, last: bool = False) -> int | None:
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
        self.readings.cpu_throttled_ms.append(throttled_ms(self._quota[1]) if self._quota else math.nan)
        waits = self._waits.sample(self.readings.cpu_throttled_ms[-1], last=last) if self._waits else {}
        for name, values in self.readings.waits.items():
            values.append(waits.get(name, math.nan))
        return level or None

    def take(self) -> HostReadings:
        taken, self.readings = self.readings, HostReadings(loaded_bytes=self.readings.loaded_bytes)
        self._waits = None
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
