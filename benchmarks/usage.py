"""The CPU time and memory of the processes that a benchmark starts, over a window that is known only later."""

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil

_PERIOD_S = 0.25


def peak_memory_bytes(pid="self"):
    """The most that a process has held. Unlike ru_maxrss, it does not include its parent's peak."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@functools.cache
def is_ours(pid):
    """Whether it is this process or a descendant. Asking anew about all would take a core from the measurement."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return pid == os.getpid() or psutil.Process() in psutil.Process(pid).parents()
    return False


class Usage:
    """Samples this process's descendants, and the server among them apart from the rest."""

    def __init__(self, server_pid):
        self._server_pid, self._rows = server_pid, []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def between(self, start_ns, end_ns):
        """The client's CPU seconds, the server's, and the client's peak memory in bytes."""
        times_ns, client_s, server_s, memory_bytes = np.array(self._rows).T
        spent = (np.diff(np.interp([start_ns, end_ns], times_ns, each))[0] for each in (client_s, server_s))
        return *spent, memory_bytes[(times_ns >= start_ns) & (times_ns <= end_ns)].max()

    def _sample(self):
        processes, seen, cpu_s, is_last = [], {os.getpid()}, {}, False
        while not is_last:
            is_last = self._stopping.wait(_PERIOD_S)
            for pid in filter(is_ours, new := set(psutil.pids()) - seen):
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes.append(psutil.Process(pid))
            seen |= new
            memory_bytes = 0
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    cpu_s[process.pid] = sum(process.cpu_times()[:2])
                    if process.pid != self._server_pid:
                        memory_bytes += process.memory_info().rss
            server_s = cpu_s[self._server_pid]
            self._rows.append((time.monotonic_ns(), sum(cpu_s.values()) - server_s, server_s, memory_bytes))
