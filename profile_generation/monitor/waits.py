"""Samples how long the engine's and the client's threads wait for a CPU, and how much of that others cause."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from profile_generation.system import scheduler
from profile_generation.system.scheduler import TICK_NS, CpuTimes, ThreadTimes
from profile_generation.system.tree import Members

#: The share of a core that the sampling may take. With many threads it is done less often.
COST_SHARE = 0.02
_NS_PER_MS = 1e6


@dataclass(frozen=True)
class _Process:
    run_ns: int
    threads: dict[int, ThreadTimes]

    def since(self, earlier: _Process | None) -> _Process:
        """What it did since then. Threads that did nothing are left out."""
        before, zero = earlier.threads if earlier else {}, ThreadTimes(0, 0)
        moved = {
            thread: ThreadTimes(max(now.run_ns - then.run_ns, 0), max(now.wait_ns - then.wait_ns, 0))
            for thread, now in self.threads.items()
            if now != (then := before.get(thread, zero))
        }
        return _Process(self.run_ns - (earlier.run_ns if earlier else 0), moved)


@dataclass(frozen=True)
class Interval:
    """What happened to one group of threads between two samples."""

    length_ns: int
    threads: Collection[ThreadTimes]
    #: The CPUs that the waiting threads may use, and what those did in sum.
    cpus: int
    cpu_times: CpuTimes
    #: The time for which any process of ours ran on those CPUs, and for which our CPU quota held us back.
    own_run_ns: int
    throttled_ns: float = 0


@dataclass
class Account:
    """One group's cumulative delays."""

    wait_ns: float = 0
    #: The part of the wait that other programs caused.
    held_ns: float = 0
    stolen_ns: float = 0
    #: Other programs' time in the latest interval. Below zero, it is rounding that the next one makes up for.
    _others_ns: float = 0

    def add(self, interval: Interval) -> None:
        length_ns, threads = interval.length_ns, interval.threads
        used_ns = interval.cpus * length_ns - interval.cpu_times.unused_ns
        earlier_ns, rounding_ns = self._others_ns, TICK_NS * (3 + math.sqrt(interval.cpus))
        self._others_ns = max(used_ns - interval.own_run_ns + min(earlier_ns, 0), -rounding_ns)

        # Threads that compute together wait for each other, so their waits add up. Those of threads that
        # mostly sleep do not: they wake together and wait together.
        together_ns = sum(each.wait_ns for each in threads if _is_busy(each, length_ns))
        wait_ns = max([min(together_ns, length_ns), *(each.wait_ns for each in threads)])
        self.wait_ns += wait_ns

        # A thread can have waited for other programs only for as long as they ran.
        others_ns = max(self._others_ns, 0)
        if sum(each.wait_ns for each in threads) - others_ns > length_ns / 2:
            others_ns /= interval.cpus  # the threads outnumber the CPUs, and lose only their share of them
        if wait_ns > length_ns:  # it began in an earlier interval
            others_ns = max(others_ns, earlier_ns / interval.cpus) * wait_ns / length_ns
        self.held_ns += max(min(wait_ns - interval.throttled_ns, others_ns), 0)

        longest_run_ns = max((each.run_ns for each in threads), default=0)
        self.stolen_ns += interval.cpu_times.stolen_ns * longest_run_ns / max(used_ns, longest_run_ns, 1)


def _is_busy(times: ThreadTimes, length_ns: int) -> bool:
    return times.run_ns + times.wait_ns > length_ns / 2


class WaitSampler:
    """Keeps an `Account` for each group of processes, "engine" or "client", from its first sample on."""

    def __init__(self, groups: Mapping[str, Members]) -> None:
        self._groups, self._accounts = groups, {name: Account() for name in groups}
        self._processes: dict[int, _Process] = {}
        self._cpus: dict[int, CpuTimes] = {}
        self._sampled_ns = self._due_ns = 0
        self._throttled_ms = math.nan

    def sample(self, throttled_ms: float, *, last: bool) -> dict[str, float]:
        """Values for `WAITS`, or none if it is too early."""
        now_ns, cost_ns = time.monotonic_ns(), -time.thread_time_ns()
        if now_ns < self._due_ns and not last:
            return {}
        cpus, groups = scheduler.cpu_times(), {name: each.living for name, each in self._groups.items()}
        # The profiler's own processes are no neighbours.
        members = frozenset().union(*groups.values())
        processes = {
            pid: _Process(run_ns, scheduler.thread_times(pid) if pid in members else {})
            for pid in members | {os.getpid(), os.getppid()}
            if (run_ns := scheduler.process_run_ns(pid)) is not None
        }
        if self._sampled_ns:
            moved = {pid: each.since(self._processes.get(pid)) for pid, each in processes.items()}
            throttled_ns = (
                0 if math.isnan(held_ms := throttled_ms - self._throttled_ms) else held_ms * _NS_PER_MS
            )
            for name, group in groups.items():
                self._accounts[name].add(self._interval(now_ns, group, moved, cpus, throttled_ns))
        self._processes, self._cpus, self._sampled_ns, self._throttled_ms = (
            processes,
            cpus,
            now_ns,
            throttled_ms,
        )
        values_ns = {
            "cpu_pressure_ms": scheduler.pressure_ns(),
            "cpu_steal_ms": max(account.stolen_ns for account in self._accounts.values()),
        }
        for name, account in self._accounts.items():
            values_ns |= {f"{name}_wait_ms": account.wait_ns, f"{name}_held_ms": account.held_ns}
        self._due_ns = now_ns + int((cost_ns + time.thread_time_ns()) / COST_SHARE)
        return {name: value / _NS_PER_MS for name, value in values_ns.items()}

    def _interval(
        self,
        now_ns: int,
        group: Collection[int],
        moved: dict[int, _Process],
        cpus: dict[int, CpuTimes],
        throttled_ns: float,
    ) -> Interval:
        length_ns, online = now_ns - self._sampled_ns, cpus.keys() & self._cpus.keys()
        threads = {thread: t for pid in group if pid in moved for thread, t in moved[pid].threads.items()}
        longest = max(threads, key=lambda thread: threads[thread].wait_ns, default=None)
        waiting = [thread for thread, t in threads.items() if thread == longest or _is_busy(t, length_ns)]
        # A neighbour on CPUs that the threads may not use is not in their way.
        usable = online & set().union(*map(scheduler.allowed_cpus, waiting)) or online
        return Interval(
            length_ns,
            threads.values(),
            len(usable) or 1,
            scheduler.spent(self._cpus, cpus, usable),
            sum(each.run_ns for pid, each in moved.items() if usable == online or _ran_on(pid, each, usable)),
            throttled_ns,
        )


def _ran_on(pid: int, process: _Process, cpus: set[int]) -> bool:
    busiest = max(process.threads, key=lambda thread: process.threads[thread].run_ns, default=pid)
    return scheduler.last_cpu(pid, busiest) in cpus
