"""One open connection: it sends a request, decides when its reads are parsed, and ends the exchange.

Framing is undone some time after the reads, for several at once. The session's next request goes out as soon as
that has found the end, before the last events are decoded. Where the compiled reader can vouch for the end, it
goes out before any parsing, and the connection changes from one exchange to the next when there is time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol, TypeGuard

from profile_generation.client.body import Piece
from profile_generation.client.reply import Reply
from profile_generation.client.transport.dial import Dial
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.framing import Framing
from profile_generation.client.transport.inbox import KeptReads
from profile_generation.client.transport.loop import READ, Loop
from profile_generation.client.transport.reads import Reads
from profile_generation.client.transport.upload import SLICE_BYTES, Message, Uploader
from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.recorder import RequestRecord

#: The Python objects that hold an exchange until it is parsed.
_EXCHANGE_BYTES = 4096
_HEAD_END, _LAST_CHUNK = b"\r\n\r\n", b"0\r\n\r\n"
#: An event's end and then its HTTP chunk's. A read that ends so is from the middle of a stream, and can wait.
_MID_STREAM = (b"\n\n\r\n", b"\r\n\r\n\r\n")
#: How long a finished response may stay open: once it is answered, and while its usage is still to come.
_GRACES_NS = 250_000_000, 5_000_000_000
#: The same, where the server never ended the last one.
_SHORT_GRACES_NS = 20_000_000, 250_000_000


class Owner(Protocol):
    #: The server did not end the last response that it had answered.
    leaves_open: bool
    #: A connection may carry more than one exchange.
    reuse: bool

    def release(self, connection: Connection, successor: Exchange | None) -> None:
        """The connection's exchange is over. It is closed by now, unless it can take another.

        A `successor` was sent ahead on it, and must now be given to its `send`.
        """

    def conclude(self, exchange: Exchange, error: RequestError | None, end_ns: int) -> None:
        """The exchange's outcome is known."""

    def lost(self, connection: Connection, exchange: Exchange | None) -> None:
        """The server closed the connection while idle, or before any reply to `exchange`."""


def _is_small(message: Message) -> TypeGuard[bytes]:
    return isinstance(message, bytes) and len(message) <= SLICE_BYTES


class Connection:
    def __init__(self, loop: Loop, dial: Dial, owner: Owner) -> None:
        self.exchange: Exchange | None = None
        self.is_open = True
        self.replies = 0
        #: It was idle before this exchange, so the server may have been closing it as the request went out.
        self.was_idle = False
        self._reads = Reads(loop, dial)
        self._framing = Framing(self._reads.can_compile)
        self._framing.last_ns = self._reads.latest_ns
        self.connect_ms = (self.last_ns - dial.began_ns) / 1e6
        self._loop, self._owner, self._socket, self._tls = loop, owner, dial.socket, dial.tls
        self._uploader: Uploader | None = None
        self._is_deferred = self._may_defer = False
        self._give_up_ns = 0
        #: Of a request that was sent ahead: what makes its exchange, its time, and the bytes that did not fit.
        self._ahead: tuple[Callable[[], Exchange], int, bytes] | None = None
        loop.watch(self._socket.fileno(), READ, self._read)
        loop.odd_handlers[self._socket.fileno()] = self._notice

    @property
    def last_ns(self) -> int:
        """The stamp of the last send or parsed read."""
        return self._framing.last_ns

    def send(self, exchange: Exchange) -> None:
        message, record = exchange.message, exchange.reply.record
        self.exchange, self._give_up_ns = exchange, 0
        # Where we are the ones to hang up, each event must be seen as it comes.
        self._may_defer = record.cancel_after_tokens is None and not self._owner.leaves_open
        if self._ahead:
            (_, sent_ns, rest), self._ahead = self._ahead, None
        elif _is_small(message):
            sent_ns, rest = self._write(message)
        else:
            self._begin(exchange.reply, monotonic_ns())
            return self._upload(record, message)
        self._begin(exchange.reply, sent_ns)
        if rest:
            self._upload(record, b"", rest)
        else:
            self._open_inbox()

    def send_ahead(self, message: Message, make_exchange: Callable[[], Exchange]) -> bool:
        """Send the next request while the last reply is still to be parsed. Returns False for one that is too large."""
        if not _is_small(message):
            return False
        sent_ns, rest = self._write(message)
        self._ahead, self._reads.latest_ns = (make_exchange, sent_ns, rest), sent_ns
        self._reads.open_inbox()
        return True

    def _write(self, message: bytes) -> tuple[int, bytes]:
        """The time of the send, and what the socket did not take."""
        data, send = self._tls.encrypt(message) if self._tls else message, self._socket.send
        sent_ns = monotonic_ns()
        try:
            return sent_ns, data[send(data) :]
        except OSError:
            return sent_ns, data  # the next read says why

    def _begin(self, reply: Reply, sent_ns: int) -> None:
        self._reads.unstamped, self._reads.latest_ns = 0, max(self._reads.latest_ns, sent_ns)
        reply.record.sent_ns = sent_ns
        self._framing.begin(reply, sent_ns)

    def _upload(self, record: RequestRecord, message: Message, rest: bytes = b"") -> None:
        self._uploader = Uploader(self._loop, self._socket, self._tls, record, self._read, self.finish)
        self._uploader.start(message, rest)

    @property
    def _is_sending(self) -> bool:
        return self._uploader is not None and not self._uploader.is_done

    def _read(self, received: Any = None) -> None:
        reads = self._reads
        if self._ahead:  # this read belongs to the next exchange
            self.parse_all()
            if not self.is_open:
                return
        if (data := reads.read(received, self.exchange is not None)) is None:
            return
        if not self._is_deferred:  # whatever else is planned, a sweep can then free the memory
            self._defer()
        if not self._tls:
            self._plan(data)
        elif not self._loop.is_crowded:
            self._unseal()
        elif len(reads.sealed) == 1:  # decrypting costs as much as reading, and it can wait
            self._loop.backlog.append(self._unseal)

    def _notice(self, data: bytes, time_ns: int, looks_like_end: bool) -> None:
        """The compiled reader has kept a read that is not plain."""
        exchange, framing = self.exchange, self._framing
        self._reads.latest_ns = time_ns
        is_end = looks_like_end and framing.is_at_rest and not self._reads.pieces
        if not (exchange and is_end and framing.keeps_alive and self._owner.reuse) or framing.is_compressed:
            return self._plan(data)
        self._loop.call_at(time_ns, partial(self._free_early, exchange, time_ns))

    def _free_early(self, exchange: Exchange, end_ns: int) -> None:
        """It runs as a timer, so that reading goes on among many ends: a session may have to write its request."""
        if self.exchange is exchange and not self._reads.pieces:
            exchange.free(end_ns, self.send_ahead)
        if self._ahead and not self._ahead[2]:
            self._loop.backlog.append(self.parse_all)
        else:  # a send that was planned just now must find this connection idle
            self.parse_all()

    def _unseal(self) -> None:
        if (data := self._reads.unseal()) is not None:
            self._plan(data)

    def _plan(self, data: bytes) -> None:
        """Decide from the last read when to parse."""
        loop, reads = self._loop, self._reads
        if not data or data.endswith(_LAST_CHUNK):  # the session's next request waits for the end
            return loop.call_at(reads.latest_ns, self.parse_all)
        self._open_inbox()
        if self._framing.body or len(reads.pieces) > 1:
            if not (self._may_defer and data.endswith(_MID_STREAM)):
                loop.backlog.append(self.parse_all)
        elif data.endswith(_HEAD_END):
            loop.backlog.append(self.parse_all)
        else:  # this may be a whole reply
            loop.call_at(reads.latest_ns, self.parse_all)

    def catch_up(self) -> None:
        """Read and parse out of turn. That may end the exchange."""
        self._read()
        self.parse_all()

    def _defer(self) -> None:
        self._is_deferred = True
        self._loop.deferred.append(self._parse_deferred)

    def _parse_deferred(self) -> None:
        self._is_deferred = False
        self.parse_all()

    def parse_all(self) -> None:
        reads, size_bytes = self._reads.take()
        exchange, rest = self.exchange, iter(reads)
        if not (reads and (isinstance(reads[0], KeptReads) or reads[0][1] >= self.last_ns)):
            exchange = None
        while exchange:
            pieces: list[Piece | KeptReads] = []
            ahead = self._ahead
            self._framing.unframe(rest, pieces)
            if self._framing.is_complete:
                self._end_early(exchange, pieces, size_bytes)
            elif self._feed(exchange, pieces) and self._framing.fault:
                self._closed_by_server()
            # What follows the end belongs to a request that was sent ahead, if any was.
            exchange = self.exchange if ahead and not self._ahead else None
            size_bytes = 0  # the first exchange has counted them all
        # Bytes that no request asked for are a farewell, such as a 408.
        if self.is_open and next(rest, None):
            self._closed_by_server()
        if self._reads.has_inbox and not self._is_deferred:
            self._defer()

    def _open_inbox(self) -> None:
        """Leave the reading to the compiled reader, if parsing can wait."""
        if self._reads.can_compile and self._may_defer and not self._is_sending:
            if not self._reads.has_inbox:
                self._reads.open_inbox()
            if not self._is_deferred:
                self._defer()

    def _feed(self, exchange: Exchange, pieces: list[Piece | KeptReads]) -> bool:
        """Decode a part of the reply. Returns whether the exchange goes on."""
        reply, counted = exchange.reply, exchange.reply.events
        try:
            if pieces and self._framing.is_compressed:
                raise RequestError("bad_response", "the reply is compressed, though we asked that it not be")
            hang_up_ns = self._framing.body.feed(pieces) if self._framing.body else None
        except RequestError as error:
            self.finish(error)
            return False
        if hang_up_ns:
            self._framing.last_ns = hang_up_ns
            self.finish(None)
            return False
        if reply.finish_reason or reply.done:
            self._limit_wait(exchange, is_still_streaming=reply.events > counted)
        return True

    def _end_early(self, exchange: Exchange, pieces: list[Piece | KeptReads], size_bytes: int) -> None:
        """The message is complete. Free its session now, and decode what is left when there is time."""
        self._owner.leaves_open = False
        body, end_ns, loop = self._framing.body, self.last_ns, self._loop
        if not exchange.freed or not self._may_defer or self._framing.is_compressed or not body:
            return self.end(complete=True) if self._feed(exchange, pieces) else None

        def decode() -> None:
            loop.backlog_bytes -= size_bytes + _EXCHANGE_BYTES
            try:
                if not body.feed(pieces):
                    body.end(end_ns, complete=True)
            except RequestError as error:
                self._owner.conclude(exchange, error, end_ns)
            else:
                self._owner.conclude(exchange, None, end_ns)

        self._release()
        exchange.free(end_ns)
        loop.backlog_bytes += size_bytes + _EXCHANGE_BYTES
        # It goes first, since a loop that is out of memory reads nothing until some is freed.
        loop.backlog.appendleft(decode)

    def _limit_wait(self, exchange: Exchange, is_still_streaming: bool) -> None:
        """The reply says that it has finished, so give the server only a moment to end the response."""
        answered_ns, unanswered_ns = _SHORT_GRACES_NS if self._owner.leaves_open else _GRACES_NS
        give_up_ns = self.last_ns + (answered_ns if exchange.reply.is_answered else unanswered_ns)
        if is_still_streaming or not 0 < self._give_up_ns <= give_up_ns:  # a keep-alive buys no time
            self._give_up_ns = give_up_ns
            self._loop.check_at(give_up_ns, partial(self._stop_waiting, give_up_ns))

    def _stop_waiting(self, give_up_ns: int) -> None:
        if self.exchange and self._give_up_ns == give_up_ns:
            self.catch_up()  # the delay may be ours
            if self.exchange and self._give_up_ns == give_up_ns:
                self.give_up()

    def give_up(self) -> None:
        """Hang up on a reply that has finished, and whose response the server has left open."""
        assert self.exchange is not None
        self._owner.leaves_open = True
        self.exchange.reply.record.facts["left_open"] = 1
        self.end(complete=False)

    def _closed_by_server(self) -> None:
        exchange, fault = self.exchange, self._reads.fault or self._framing.fault
        if exchange and fault and not isinstance(fault, EOFError):
            self.finish(RequestError("bad_response", f"the reply is not valid HTTP or TLS: {fault}"))
        elif exchange is None or not self._framing.reads:
            self.close()
            self._owner.lost(self, exchange)
        elif not self._framing.body:
            self.finish(RequestError("bad_response", "the connection closed within the reply's headers"))
        else:
            self.end(complete=not self._framing.has_length)

    def end(self, complete: bool) -> None:
        """No more of the reply will be read."""
        assert self._framing.body is not None
        try:
            self._framing.body.end(self.last_ns, complete)
        except RequestError as error:
            self.finish(error)
        else:
            self.finish(None)

    def finish(self, error: RequestError | None) -> None:
        end_ns = monotonic_ns() if error else self.last_ns
        self._owner.conclude(self._release(), error, end_ns)

    def _release(self) -> Exchange:
        exchange, self.exchange = self.exchange, None
        assert exchange is not None
        exchange.reply.record.facts.update(
            reads=self._framing.reads,
            unstamped_reads=self._reads.unstamped,
            client_lag_ms=self._framing.worst_lag_ns / 1e6,
        )
        self.replies += 1
        self._may_defer = False
        self._close_inbox()
        if not (self._framing.is_complete and self._framing.keeps_alive) or self._is_sending:
            self.close()
        self._uploader = None
        self._owner.release(self, self._ahead[0]() if self._ahead else None)
        return exchange

    def close(self) -> None:
        if self.is_open:
            self.is_open, self.exchange, self._uploader, self._ahead = False, None, None, None
            del self._loop.odd_handlers[self._socket.fileno()]
            self._close_inbox()
            self._loop.forget(self._socket.fileno())
            self._socket.close()

    def _close_inbox(self) -> None:
        if self._reads.has_inbox:
            self._reads.empty_inbox(stays_open=False)
