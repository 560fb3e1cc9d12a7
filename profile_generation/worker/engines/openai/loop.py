"""Sockets and timers on one thread. asyncio would cost several times as much a chunk, and drop the stamps."""

from __future__ import annotations

import heapq
import itertools
import select
from collections.abc import Callable
from time import monotonic_ns

from profile_generation.worker.engines.openai.clock import Clock

READ, WRITE = select.POLLIN, select.POLLOUT  # epoll's numbers are the same
#: Reads and timers take turns in batches of this size, so that neither keeps the other waiting.
_BATCH = 32
_LAG_WINDOW_NS = 100_000_000
_SELECT_FD_LIMIT = 1024


class Loop:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: Takes a series' name, a time and a value.
        self.note: Callable[[str, int, float], None] = lambda *_: None
        #: The worst lag of the current window; connections raise it.
        self.lag_ns = 0
        #: Whatever is read now had not arrived by then, as far as we can tell without stamps.
        self.looked_ns = monotonic_ns()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._poller = self._epoll or select.poll()

    def watch(self, fd: int, events: int, handler: Callable[[], None]) -> None:
        (self._poller.modify if fd in self._handlers else self._poller.register)(fd, events)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def call_at(self, time_ns: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time_ns, next(self._order), action))

    def every(self, period_ns: int, action: Callable[[], None]) -> None:
        def repeat() -> None:
            action()
            self.call_at(monotonic_ns() + period_ns, repeat)

        self.call_at(monotonic_ns() + period_ns, repeat)

    def run(self, finished: Callable[[], object]) -> None:
        """Timers that are left at the end are dropped."""
        timers, handlers, step_ns = self._timers, self._handlers, self.clock.step_ns
        self.lag_ns = 0
        self.every(_LAG_WINDOW_NS, self._note_lag)
        while not finished():
            ready = self._wait(timers[0][0] - monotonic_ns())
            now_ns = monotonic_ns()
            if stepped_ns := step_ns(now_ns):
                self.note("clock_step_ms", now_ns, stepped_ns / 1e6)
            for fd, _ in ready:
                if handler := handlers.get(fd):
                    handler()
            if len(ready) < _BATCH:
                self.looked_ns = now_ns
            for _ in range(_BATCH):
                if timers[0][0] > monotonic_ns():
                    break
                heapq.heappop(timers)[2]()
        self._note_lag()
        timers.clear()

    def close(self) -> None:
        if self._epoll:
            self._epoll.close()
        self.clock.close()

    def _wait(self, timeout_ns: int) -> list[tuple[int, int]]:
        epoll = self._epoll
        if not self.clock.kernel_stamps or not epoll:
            ready = epoll.poll(0, _BATCH) if epoll else self._poller.poll(0)
            if ready or timeout_ns <= 0:
                return ready
            ready = epoll.poll(timeout_ns / 1e9, _BATCH) if epoll else self._poller.poll(timeout_ns / 1e6)
            self.looked_ns = monotonic_ns()
            return ready
        if timeout_ns <= 0:
            return epoll.poll(0, _BATCH)
        if timeout_ns > 2_000_000:
            return epoll.poll(timeout_ns / 1e9 - 0.002, _BATCH)
        # epoll rounds its timeout up to a millisecond, a whole interval at 1,000 requests a second.
        if epoll.fileno() < _SELECT_FD_LIMIT:
            select.select([epoll], [], [], timeout_ns / 1e9)
        return epoll.poll(0, _BATCH)

    def _note_lag(self) -> None:
        if self.lag_ns:
            self.note("client_lag_ms", monotonic_ns(), self.lag_ns / 1e6)
            self.lag_ns = 0
