"""One open connection: it sends a request, undoes the framing of what is read, and hands the body to a `Reply`.

Framing is undone some time after the reads, for several at once, and that alone finds a reply's end.
So the session's next request goes out before the last events are decoded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

import httptools

from profile_generation.client.body import Body, Piece
from profile_generation.client.reply import Reply
from profile_generation.client.transport.dial import Dial
from profile_generation.client.transport.inbox import Inbox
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


@dataclass(eq=False, slots=True)
class Exchange:
    """One HTTP request and its reply, as a connection carries them."""

    message: Message
    reply: Reply
    #: When it could have gone out, had the client no delay of its own.
    due_ns: int
    #: Called with the time at which it ended, once the reply has all its events and the record any failure.
    ended: Callable[[int], None]
    #: The record's `start_ns` is a scheduled time, which the send does not move.
    scheduled: bool = False
    #: Called with the same time, before `ended` and as early as it is known, for what needs no outcome.
    freed: Callable[[int], None] | None = None


class Owner(Protocol):
    #: The server did not end the last response that it had answered.
    leaves_open: bool

    def release(self, connection: Connection) -> None:
        """The connection's exchange is over. It is closed by now, unless it can take another."""

    def conclude(self, exchange: Exchange, error: RequestError | None, end_ns: int) -> None:
        """The exchange's outcome is known."""

    def lost(self, connection: Connection, exchange: Exchange | None) -> None:
        """The server closed the connection while idle, or before any reply to `exchange`."""


class Connection:
    def __init__(self, loop: Loop, dial: Dial, owner: Owner) -> None:
        self.exchange: Exchange | None = None
        self.is_open = True
        self.replies = 0
        #: It was idle before this exchange, so the server may have been closing it as the request went out.
        self.was_idle = False
        self._reads = Reads(loop, dial)
        #: The stamp of the last send or parsed read.
        self.last_ns = self._reads.latest_ns
        self.connect_ms = (self.last_ns - dial.began_ns) / 1e6
        self._loop, self._owner, self._socket, self._tls = loop, owner, dial.socket, dial.tls
        self._uploader: Uploader | None = None
        self._is_deferred = self._may_defer = False
        self._unframed: list[bytes] = []
        # httptools finds its callbacks by name. This one costs no call into Python.
        self.on_body = self._unframed.append
        if self._reads.can_compile:
            self.on_chunk_header = partial(setattr, self, "_between_chunks", False)
            self.on_chunk_complete = partial(setattr, self, "_between_chunks", True)
        self._parser = httptools.HttpResponseParser(self)
        self._reset()
        loop.watch(self._socket.fileno(), READ, self._read)

    def _reset(self) -> None:
        self._read_count = self._reads.unstamped = self._lag_ns = self._give_up_ns = 0
        self._complete = self._keep_alive = self._is_event_stream = self._has_length = False
        self._encoding = b""
        #: The body is chunked, and the last thing parsed was the head or a chunk's end.
        self._between_chunks = False
        self._body: Body | None = None

    def send(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self._reset()
        # Where we are the ones to hang up, each event must be seen as it comes.
        self._may_defer = exchange.reply.record.cancel_after_tokens is None and not self._owner.leaves_open
        message, record = exchange.message, exchange.reply.record
        if not isinstance(message, bytes) or len(message) > SLICE_BYTES:
            self.last_ns = self._reads.latest_ns = record.sent_ns = monotonic_ns()
            return self._upload(record, message)
        data, send = self._tls.encrypt(message) if self._tls else message, self._socket.send
        sent_ns = monotonic_ns()
        try:
            sent = send(data)
        except OSError:
            sent = 0  # the next read says why
        self.last_ns = self._reads.latest_ns = record.sent_ns = sent_ns
        if sent < len(data):
            self._upload(record, b"", data[sent:])

    def _upload(self, record: RequestRecord, message: Message, rest: bytes = b"") -> None:
        self._uploader = Uploader(self._loop, self._socket, self._tls, record, self._read, self.finish)
        self._uploader.start(message, rest)

    @property
    def _is_sending(self) -> bool:
        return self._uploader is not None and not self._uploader.is_done

    def _read(self, received: Any = None) -> None:
        """Read, and plan when to parse."""
        loop, reads = self._loop, self._reads
        if (data := reads.read(received, self.exchange is not None)) is None:
            return
        if not self._is_deferred:  # whatever else is planned, a sweep can then free the memory
            self._defer()
        if self._may_defer and self._body and data.endswith(_MID_STREAM):
            return
        reads_with_head = 0 if self._body else len(reads.pieces)
        if not data or data.endswith(_LAST_CHUNK) or (reads_with_head == 1 and not data.endswith(_HEAD_END)):
            loop.call_at(reads.latest_ns, self.parse_all)  # the session's next request waits for the end
        elif reads_with_head == 2:
            loop.call_at(0, self.parse_all)  # until the head is parsed, each read costs a call into Python
        elif reads_with_head < 2:
            loop.backlog.append(self.parse_all)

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
        kept, reads, size_bytes = self._reads.take()
        if kept:
            self.last_ns, lag_ns, _, count = kept.head()
            self._read_count, self._lag_ns = self._read_count + count, max(self._lag_ns, lag_ns)
        exchange, rest = self.exchange, iter(reads)
        if exchange and (kept or (reads and reads[0][1] >= self.last_ns)):
            pieces = self._unframe(rest) if reads else []
            if self._complete:
                self._end_early(exchange, pieces, kept, size_bytes)
            elif self._feed(exchange, pieces, kept):
                if self._reads.fault:
                    self._closed_by_server()
                elif reads and reads[-1][0].endswith(b"\n"):  # so no part of a chunk's size has come
                    self._open_inbox()
        # Bytes that no request asked for are a farewell, such as a 408.
        if self.is_open and next(rest, None):
            self._closed_by_server()
        if self._reads.inbox and not self._is_deferred:
            self._defer()

    def _open_inbox(self) -> None:
        """Leave the reading to the compiled reader, if we are between two chunks and two events."""
        is_ordinary = self._may_defer and not (self._is_sending or self._encoding)
        if is_ordinary and self._between_chunks and self._body and self._body.is_between_events:
            self._reads.open_inbox()

    def _unframe(self, reads: Iterator[Piece]) -> list[Piece]:
        """The body's pieces in these reads, up to the end of the message or the connection, or a fault."""
        pieces: list[Piece] = []
        feed, unframed = self._parser.feed_data, self._unframed
        for data, time_ns, lag_ns, recent_lag_ns in reads:
            if not data:
                self._reads.fault = self._reads.fault or EOFError()
                break
            self.last_ns = time_ns
            self._read_count += 1
            if lag_ns > self._lag_ns:
                self._lag_ns = lag_ns
            try:
                feed(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._reads.fault, self._complete = error, False
                break
            for piece in unframed:
                pieces.append((piece, time_ns, lag_ns, recent_lag_ns))
            unframed.clear()
            if self._complete:
                break
        return pieces

    def _feed(self, exchange: Exchange, pieces: list[Piece], kept: Inbox | None) -> bool:
        """Decode a part of the reply. Returns whether the exchange goes on."""
        reply, counted = exchange.reply, exchange.reply.events
        try:
            if pieces and self._encoding:
                raise RequestError("bad_response", "the reply is compressed, though we asked that it not be")
            hang_up_ns = self._body.feed(pieces, kept.events() if kept else None) if self._body else None
        except RequestError as error:
            self.finish(error)
            return False
        if hang_up_ns:
            self.last_ns = hang_up_ns
            self.finish(None)
            return False
        if reply.finish_reason or reply.done:
            self._limit_wait(exchange, is_still_streaming=reply.events > counted)
        return True

    def _end_early(
        self, exchange: Exchange, pieces: list[Piece], kept: Inbox | None, size_bytes: int
    ) -> None:
        """The message is complete. Free its session now, and decode what is left when there is time."""
        self._owner.leaves_open = False
        body, end_ns, loop = self._body, self.last_ns, self._loop
        if not exchange.freed or not self._may_defer or self._encoding or not body:
            return self.end(complete=True) if self._feed(exchange, pieces, kept) else None

        def decode() -> None:
            loop.backlog_bytes -= size_bytes + _EXCHANGE_BYTES
            try:
                if not body.feed(pieces, kept.events() if kept else None):
                    body.end(end_ns, complete=True)
            except RequestError as error:
                self._owner.conclude(exchange, error, end_ns)
            else:
                self._owner.conclude(exchange, None, end_ns)

        self._release()
        freed, exchange.freed = exchange.freed, None
        freed(end_ns)
        loop.backlog_bytes += size_bytes + _EXCHANGE_BYTES
        loop.backlog.append(decode)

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

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._is_event_stream = b"event-stream" in value.lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True
            self._between_chunks = self._reads.can_compile and value.lower() == b"chunked"
        elif name == b"content-encoding" and value.lower() != b"identity":
            self._encoding = value
        elif name.startswith(b"retry-after") and self.exchange and self._parser.get_status_code() >= 400:
            self.exchange.reply.take_retry_after(name, value)

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self.exchange and status >= 200:
            self._body = Body(self.exchange.reply, status, self._is_event_stream)
            self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200

    def _closed_by_server(self) -> None:
        exchange, fault = self.exchange, self._reads.fault
        if exchange and fault and not isinstance(fault, EOFError):
            self.finish(RequestError("bad_response", f"the reply is not valid HTTP or TLS: {fault}"))
        elif exchange is None or not self._read_count:
            self.close()
            self._owner.lost(self, exchange)
        elif not self._body:
            self.finish(RequestError("bad_response", "the connection closed within the reply's headers"))
        else:
            self.end(complete=not self._has_length)

    def end(self, complete: bool) -> None:
        """No more of the reply will be read."""
        assert self._body is not None
        try:
            self._body.end(self.last_ns, complete)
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
            reads=self._read_count, unstamped_reads=self._reads.unstamped, client_lag_ms=self._lag_ns / 1e6
        )
        self.replies += 1
        self._may_defer = False
        if not (self._complete and self._keep_alive) or self._is_sending:
            self.close()
        self._uploader = None
        self._owner.release(self)
        return exchange

    def close(self) -> None:
        if self.is_open:
            self.is_open, self.exchange, self._uploader = False, None, None
            self._loop.forget(self._socket.fileno())
            self._socket.close()
