"""Connections opened ahead of need, and requests matched to them."""

from __future__ import annotations

import errno
from collections import OrderedDict, deque
from time import monotonic_ns

from profile_generation.client.transport.connection import Connection
from profile_generation.client.transport.dial import Address, Dial
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.loop import Loop
from profile_generation.protocol.endpoint import Endpoint
from profile_generation.protocol.failures import RequestError

_CONNECT_TIMEOUT_NS = 30 * 10**9
#: Connections being opened ahead of need. More would overflow a listen queue, which costs a second each.
_DIALS_AT_ONCE = 32
#: A request and an idle close that cross on the wire are no further apart than this.
_CROSSING_NS = 10**9
_ERROR_CHARACTERS = 500
_OUR_LIMITS = {
    errno.EMFILE: "open files (ulimit -n)",
    errno.ENFILE: "open files (fs.file-max)",
    errno.EADDRNOTAVAIL: "local ports (net.ipv4.ip_local_port_range)",
}


class Pool:
    """The connections to one server. It gives each exchange an idle one, or opens another."""

    def __init__(self, loop: Loop, endpoint: Endpoint, address: Address, reuse: bool = True) -> None:
        #: False for a server that closes after every stream, whatever it advertises.
        self.reuse = reuse
        self.leaves_open = False
        self.loop = loop
        self._endpoint, self._address = endpoint, address
        #: Idle connections, oldest first: a server with a thread for each serves them in that order.
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._busy: set[Connection] = set()
        self._dials: set[Dial] = set()
        self._waiting: deque[Exchange] = deque()
        self._reported: set[Connection] = set()
        self._reuse_worked = self._dial_failed = False

    def prepare(self, count: int) -> None:
        """Before the clock: have `count` connections ready. A failure is left for a request to report."""
        self._reported.clear()
        self._dial_failed = False
        self._pause(0)  # learn which the server has closed meanwhile
        for surplus in list(self._idle)[count:]:
            self._drop(surplus)
        missing = left = count - len(self._idle)

        def are_open() -> bool:
            nonlocal left
            while left > 0 and len(self._dials) < _DIALS_AT_ONCE and not self._dial_failed:
                left -= 1
                self._dial()
            return not self._dials

        self.watch(None)
        self.loop.run(are_open)
        # The kernel completes a connection before the server has accepted it.
        if missing > 0:
            self._pause(min(500_000_000, 10_000_000 + 200_000 * missing))

    def reserve(self, count: int) -> None:
        """While the clock runs: open what `count` further requests will need."""
        if not self._dial_failed:
            missing = count + len(self._waiting) - len(self._idle) - len(self._dials)
            for _ in range(min(missing, _DIALS_AT_ONCE)):
                self._dial()

    def submit(self, exchange: Exchange) -> None:
        while self._idle:
            connection = next(iter(self._idle))
            connection.parse_all()  # we may have read its close already
            if connection.is_open:
                del self._idle[connection]
                return self._send(connection, exchange)
        self._await_connection(exchange)

    def watch(self, stall_timeout_s: float | None) -> None:
        """For the next `loop.run`: fail what does not connect, or goes silent after its first token."""

        def check() -> None:
            now_ns = monotonic_ns()
            for dial in [dial for dial in self._dials if now_ns - dial.began_ns > _CONNECT_TIMEOUT_NS]:
                dial.abandon()
                dial.error = TimeoutError(f"no connection within {_CONNECT_TIMEOUT_NS // 10**9} s")
                self._dialled(dial)
            if stall_timeout_s is not None:
                self._end_silent(now_ns, stall_timeout_s)

        self.loop.every(round(min(1.0, (stall_timeout_s or 4.0) / 4) * 1e9), check)

    def abandon(self) -> None:
        """Close every connection. Exchanges in flight are dropped without a call of `ended`."""
        for connection in [*self._idle, *self._busy]:
            self._drop(connection)
        while self._dials:
            self._dials.pop().abandon()
        self._waiting.clear()

    def release(self, connection: Connection, successor: Exchange | None) -> None:
        self._busy.remove(connection)
        self._reuse_worked |= connection.replies > 1
        if successor:
            self._send(connection, successor)
        elif connection.is_open and self.reuse:
            self._offer(connection)
        else:
            self._drop(connection)

    def conclude(self, exchange: Exchange, error: RequestError | None, end_ns: int) -> None:
        record = exchange.reply.record
        record.sent_ns = record.sent_ns or end_ns
        record.start_ns = record.start_ns or record.sent_ns
        if error:
            record.fail(error.cause, self._endpoint.scrub(str(error))[:_ERROR_CHARACTERS])
        exchange.free(end_ns)
        exchange.ended(end_ns)

    def lost(self, connection: Connection, exchange: Exchange | None) -> None:
        self._drop(connection)
        now_ns = monotonic_ns()
        is_recent = now_ns - connection.last_ns < _CROSSING_NS
        if connection.replies and is_recent and not self._reuse_worked:
            self.reuse = False
        if exchange is None:
            return
        record = exchange.reply.record
        if "resent" in record.facts or not connection.was_idle:
            error = RequestError("connection_closed", "the server closed the connection before any reply")
            return self.conclude(exchange, error, now_ns)
        record.facts["resent"] = 1
        # If the server sat on the request before closing, that time stays in the latency.
        exchange.scheduled |= not is_recent
        exchange.due_ns = now_ns
        self._await_connection(exchange)

    def _pause(self, duration_ns: int) -> None:
        over: list[bool] = []
        self.loop.check_at(monotonic_ns() + duration_ns, lambda: over.append(True))
        self.loop.run(lambda: over)

    def _await_connection(self, exchange: Exchange) -> None:
        self._waiting.append(exchange)
        if len(self._dials) < len(self._waiting):
            self._dial()

    def _dial(self) -> None:
        try:
            self._dials.add(Dial(self.loop, self._endpoint, self._address, self._dialled))
        except OSError as error:
            self._could_not_connect(error)

    def _dialled(self, dial: Dial) -> None:
        self._dials.remove(dial)
        if dial.error:
            return self._could_not_connect(dial.error)
        self._dial_failed = False
        self._offer(Connection(self.loop, dial, self))

    def _could_not_connect(self, error: OSError) -> None:
        self._dial_failed = True
        if len(self._waiting) <= len(self._dials):
            return
        if limit := _OUR_LIMITS.get(error.errno or 0):
            words = f"this client, not the server, ran out of {limit}. Raise that limit, or lower the load"
            failure = RequestError("client_limit", words)
        else:
            failure = RequestError("connect", self._endpoint.explain(error))
        self.conclude(self._waiting.popleft(), failure, monotonic_ns())

    def _offer(self, connection: Connection) -> None:
        # A request is sent again only once, so it waits for its new connection: a used one may be closing too.
        if not self._waiting or (connection.replies and "resent" in self._waiting[0].reply.record.facts):
            self._idle[connection] = None
            return
        exchange = self._waiting.popleft()
        if not exchange.scheduled:  # connecting is its own figure, and no delay of ours
            exchange.due_ns = max(exchange.due_ns, connection.last_ns)
        self._send(connection, exchange)

    def _send(self, connection: Connection, exchange: Exchange) -> None:
        self._busy.add(connection)
        connection.was_idle = connection.replies > 0 or monotonic_ns() - connection.last_ns > _CROSSING_NS
        connection.send(exchange)
        record = exchange.reply.record
        if not exchange.scheduled:
            record.start_ns = record.sent_ns
        record.facts["send_delay_ms"] = max(0, record.sent_ns - exchange.due_ns) / 1e6
        if connection not in self._reported:
            self._reported.add(connection)
            record.facts["connect_ms"] = connection.connect_ms

    def _drop(self, connection: Connection) -> None:
        connection.close()
        self._idle.pop(connection, None)
        self._busy.discard(connection)
        self._reported.discard(connection)

    def _end_silent(self, now_ns: int, timeout_s: float) -> None:
        def stall(connection: Connection) -> RequestError | None:
            return connection.exchange.reply.record.stall(now_ns, timeout_s) if connection.exchange else None

        for connection in list(filter(stall, self._busy)):
            connection.catch_up()  # the delay may be ours
            if connection.exchange and (error := stall(connection)):
                if connection.exchange.reply.finish_reason:
                    connection.give_up()
                else:
                    connection.finish(error)
