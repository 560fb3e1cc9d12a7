"""Sockets and timers on one thread. asyncio would cost several times as much a chunk, and drop the stamps.

A chunk loses its stamp when the next one arrives before it is read. So reading comes first, then timers, and
parsing takes the time that is left. Most parsing also waits for a periodic sweep, which finds many reads on
each connection: one connection's objects are then fetched into the processor's cache once for all of them.
"""

from __future__ import annotations

import heapq
import itertools
import math
import select
from collections import deque
from collections.abc import Callable
from time import monotonic_ns, sleep
from typing import Any

from profile_generation.client.transport import inbox
from profile_generation.client.transport.clock import Clock

READ, WRITE = select.POLLIN, select.POLLOUT  # epoll's numbers are the same
#: Sockets that are read in a row, and how long the other work may then take.
_BATCH, _SLICE_NS = 256, 1_000_000
#: Reading waits while more than this is unparsed.
_BACKLOG_BYTES = 64 << 20
_SWEEP_PERIOD_NS = 100_000_000
#: With a crowd of sockets, the loop naps that long after a read before it waits on them again. Waking it for
#: every chunk costs more than the read does, and the kernel's stamps are the same either way.
_CROWD, _NAP_NS = 256, 250_000
_LAG_WINDOW_NS = 100_000_000
#: The longest wait. A stamp is the last packet's, so only waking late shows that this process stood still.
_HEARTBEAT_NS = 10_000_000
_SELECT_FD_LIMIT = 1024
#: Takes a series' name, a time and a value.
Note = Callable[[str, int, float], None]


class Loop:
    """Calls the handlers of ready sockets, then due timers, then the parsing that waits."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: The worst lag of the current window; connections raise it.
        self.lag_ns = 0
        #: The longest turn of the loop in that window, if it was well over a heartbeat.
        self._away_ns = 0
        #: When we last found nothing more to read. Without kernel stamps, lag counts from here.
        self.looked_ns = monotonic_ns()
        #: Parsing to be done, and the memory that it will free. Connections keep both.
        self.backlog: deque[Callable[[], None]] = deque()
        self.backlog_bytes = 0
        #: Parsing that joins the backlog at the next sweep. Its memory counts in `backlog_bytes`.
        self.deferred: list[Callable[[], None]] = []
        #: With a crowd of sockets, a sweep takes only the oldest part of that, so that each waits about this long.
        self.crowd_wait_ns = 1_000_000_000
        #: How much was deferred at each of the last second's sweeps.
        self._deferred_counts: deque[int] = deque(maxlen=10**9 // _SWEEP_PERIOD_NS)
        #: What the compiled reader keeps, if we have one. It hands a read that it cannot keep to the socket's handler.
        self.inboxes: object = (
            inbox.compiled.new_inboxes() if inbox.compiled and clock.kernel_stamps else None
        )
        #: For each socket that may have an inbox, what to call with an odd read.
        self.odd_handlers: dict[int, Callable[[bytes, int, bool], None]] = {}
        self.is_crowded = False
        self._handlers: dict[int, Callable[..., None]] = {}
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._poller = self._epoll or select.poll()

    def watch(self, fd: int, events: int, handler: Callable[[], None]) -> None:
        (self._poller.modify if fd in self._handlers else self._poller.register)(fd, events)
        self._handlers[fd] = handler
        self.is_crowded = len(self._handlers) >= _CROWD

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)
            self.is_crowded = len(self._handlers) >= _CROWD

    def call_at(self, time_ns: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time_ns, next(self._order), action))

    def check_at(self, time_ns: int, check: Callable[[], None]) -> None:
        """Like `call_at`, but after the backlog of that moment, lest our delay pass for silence."""
        self.call_at(time_ns, lambda: self.backlog.append(check))

    def every(self, period_ns: int, check: Callable[[], None]) -> None:
        def repeat() -> None:
            check()
            self.check_at(monotonic_ns() + period_ns, repeat)

        self.check_at(monotonic_ns() + period_ns, repeat)

    def run(self, finished: Callable[[], object], note: Note = lambda *_: None) -> None:
        """Run until `finished()`. Timers that are left at the end are dropped."""
        timers, handlers, step_ns = self._timers, self._handlers, self.clock.step_ns
        backlog = self.backlog
        ready: list[tuple[int, int]] = []
        self.lag_ns = self._away_ns = 0
        now_ns = monotonic_ns()
        self.every(_LAG_WINDOW_NS, lambda: self._note_lag(note))
        self.check_at(monotonic_ns() + _SWEEP_PERIOD_NS, self._sweep_regularly)
        while not finished():
            timeout_ns = 0 if backlog or len(ready) >= _BATCH else timers[0][0] - monotonic_ns()
            if ready and timeout_ns > 0 and self.is_crowded and self.clock.kernel_stamps:
                sleep(min(timeout_ns, _NAP_NS) / 1e9)
                timeout_ns = 0
            ready = self._wait(min(timeout_ns, _HEARTBEAT_NS))
            before_ns, now_ns = now_ns, monotonic_ns()
            if now_ns - before_ns > max(2 * _HEARTBEAT_NS, self._away_ns):
                self._away_ns = now_ns - before_ns
            if stepped_ns := step_ns(now_ns):
                note("clock_step_ms", now_ns, stepped_ns / 1e6)
            for fd, _ in self._fill_inboxes(ready) if ready and self.inboxes else ready:
                if handler := handlers.get(fd):
                    handler()
            if has_read_all := len(ready) < _BATCH:
                self.looked_ns = now_ns
            self._work(monotonic_ns() + _SLICE_NS, may_parse=has_read_all)
        self._sweep()
        while backlog:
            backlog.popleft()()
        self._note_lag(note)
        timers.clear()

    def close(self) -> None:
        if self._epoll:
            self._epoll.close()
        self.clock.close()

    def _fill_inboxes(self, ready: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Read the ready sockets whose inbox is open. Returns the others."""
        others: list[tuple[int, int]] = []
        odd: list[tuple[int, tuple[bytes, int, bool]]] = []
        unkept: list[tuple[int, Any]] = []
        kept_bytes, self.lag_ns = inbox.compiled.read_ready(
            self.inboxes, ready, len(ready) >= _BATCH, self.clock.offset_ns, self.lag_ns, others, odd, unkept
        )
        self.backlog_bytes += kept_bytes
        for fd, read in odd:
            self.odd_handlers[fd](*read)
        for fd, received in unkept:
            self._handlers[fd](received)
        return others

    def _work(self, until_ns: int, may_parse: bool) -> None:
        timers, backlog = self._timers, self.backlog
        while (now_ns := monotonic_ns()) < until_ns:
            if timers and timers[0][0] <= now_ns:
                heapq.heappop(timers)[2]()
            elif backlog and may_parse:
                backlog.popleft()()
            else:
                break
        if not backlog and self.backlog_bytes > _BACKLOG_BYTES // 2:
            self._sweep()
        if self.backlog_bytes > _BACKLOG_BYTES:
            self._sweep()
            while backlog and self.backlog_bytes > _BACKLOG_BYTES:
                backlog.popleft()()

    def _sweep_regularly(self) -> None:
        # A share of only what is left would dwindle once the streams fall silent, and the last would wait long.
        self._deferred_counts.append(len(self.deferred))
        share = _SWEEP_PERIOD_NS / self.crowd_wait_ns if self.is_crowded else 1
        self._sweep(math.ceil(share * max(self._deferred_counts)))
        self.check_at(monotonic_ns() + _SWEEP_PERIOD_NS, self._sweep_regularly)

    def _sweep(self, count: int | None = None) -> None:
        self.backlog += self.deferred[:count]
        del self.deferred[:count]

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

    def _note_lag(self, note: Note) -> None:
        if lag_ns := max(self.lag_ns, self._away_ns):
            note("client_lag_ms", monotonic_ns(), lag_ns / 1e6)
            self.lag_ns = self._away_ns = 0
