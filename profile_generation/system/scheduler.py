"""What Linux's scheduler says about threads and CPUs. All times are cumulative nanoseconds."""

from __future__ import annotations

import contextlib
import math
import os
import re
from typing import NamedTuple

#: Not public. The tests, which are each other's busy neighbours, set it to 0 so that the host's load is ignored.
SWITCH_VARIABLE = "_PROFILE_GENERATION_WATCH_HOST"
#: The step in which /proc counts the time of CPUs and of processes.
TICK_NS = 1_000_000_000 // os.sysconf("SC_CLK_TCK")


class ThreadTimes(NamedTuple):
    run_ns: int
    #: The time for which it could have run, and had no CPU. A wait is added when it ends.
    wait_ns: int


class CpuTimes(NamedTuple):
    #: The time in which no program ran on it: idle, in interrupts, or stolen.
    unused_ns: int
    #: The time that the hypervisor gave to other machines.
    stolen_ns: int


def why_unknown() -> str | None:
    """Why nothing here can be used, or None if it can."""
    if os.environ.get(SWITCH_VARIABLE) == "0":
        return f"{SWITCH_VARIABLE} is 0"
    # A kernel that keeps no such count has no file, or writes zeros.
    if not (any(map(int, _read("/proc/self/schedstat").split())) and cpu_times()):
        return "this kernel does not say how long threads wait for a CPU"
    return None


def thread_times(pid: int) -> dict[int, ThreadTimes]:
    """By thread id. Empty for a process that has ended."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/task"):
            if fields := _read(f"/proc/{pid}/task/{name}/schedstat").split():
                found[int(name)] = ThreadTimes(int(fields[0]), int(fields[1]))
    return found


def process_run_ns(pid: int) -> int | None:
    """A process's CPU time, with that of its ended threads and children."""
    fields = _stat_fields(f"/proc/{pid}/stat")
    return sum(map(int, fields[11:15])) * TICK_NS if fields else None


def last_cpu(pid: int, thread: int) -> int | None:
    fields = _stat_fields(f"/proc/{pid}/task/{thread}/stat")
    return int(fields[36]) if fields else None


def allowed_cpus(thread: int) -> set[int]:
    try:
        return os.sched_getaffinity(thread)
    except OSError:
        return set()


def cpu_times() -> dict[int, CpuTimes]:
    """By CPU. Idle time is exact, whereas the kernel only samples the time of programs."""
    found = {}
    for number, line in re.findall(rb"^cpu(\d+) (.*)", _read("/proc/stat", 1 << 18), re.MULTILINE):
        unused = [int(ticks) * TICK_NS for ticks in line.split()[3:8]]
        found[int(number)] = CpuTimes(sum(unused), unused[-1])
    return found


def spent(before: dict[int, CpuTimes], after: dict[int, CpuTimes], cpus: set[int]) -> CpuTimes:
    """The sum over `cpus` between two readings."""
    return CpuTimes(
        sum(after[cpu].unused_ns - before[cpu].unused_ns for cpu in cpus),
        sum(after[cpu].stolen_ns - before[cpu].stolen_ns for cpu in cpus),
    )


def pressure_ns() -> float:
    """The time in which some thread of the host waited for a CPU. NaN where the kernel does not say."""
    found = re.match(rb"some .* total=(\d+)", _read("/proc/pressure/cpu"))
    return int(found[1]) * 1e3 if found else math.nan


def _stat_fields(path: str) -> list[bytes]:
    return _read(path).rpartition(b")")[2].split()


def _read(path: str, most_bytes: int = 1024) -> bytes:
    """Without Python's file objects, which would double the cost of reading each thread."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, most_bytes)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
