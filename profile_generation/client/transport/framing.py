"""Undoes HTTP's framing of the responses on one connection. That alone finds where a response ends."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import httptools

from profile_generation.client.body import Body, Piece
from profile_generation.client.reply import Reply
from profile_generation.client.transport.inbox import KeptReads

#: After either, the event parser holds nothing.
_EVENT_ENDS = (b"\n\n", b"\n\r\n")


class Framing:
    """What is known of the current response. httptools calls the `on_` members, which it finds by name."""

    def __init__(self, has_plain_reads: bool) -> None:
        self._unframed: list[bytes] = []
        # These callbacks cost no call into Python.
        self.on_body = self._unframed.append
        if has_plain_reads:
            self.on_chunk_header = partial(setattr, self, "_between_chunks", False)
            self.on_chunk_complete = partial(setattr, self, "_between_chunks", True)
        self._parser = httptools.HttpResponseParser(self)
        #: Why nothing more can be unframed, if so. EOFError is the connection's end.
        self.fault: Exception | None = None
        self.begin(None, 0)

    def begin(self, reply: Reply | None, sent_ns: int) -> None:
        """Expect the response to a request."""
        self._reply = reply
        #: The stamp of the send, or of the last read since.
        self.last_ns = sent_ns
        self.reads = self.worst_lag_ns = 0
        self.is_complete = self.keeps_alive = self.has_length = self.is_compressed = False
        #: None until the head has come.
        self.body: Body | None = None
        self._is_event_stream = False
        #: The body is chunked, and the last thing parsed was the head or a chunk's end.
        self._between_chunks = False
        #: The body so far ends with an event, and the last read with a line, so with no part of a chunk's size.
        self._between_events = self._between_lines = True

    def unframe(self, reads: Iterator[Piece | KeptReads], parts: list[Piece | KeptReads]) -> bool:
        """Add the body's parts in these reads. At the response's end or a fault, this stops and returns True."""
        for read in reads:
            if not isinstance(read, KeptReads):
                if self._unframe_one(read, parts):
                    return True
            elif read.is_plain and self.is_at_rest:
                parts.append(read)
                self.last_ns, self.worst_lag_ns = read.last_ns, max(self.worst_lag_ns, read.worst_lag_ns)
                self.reads += read.count
            elif self.unframe(read.one_by_one(), parts):
                return True
        return False

    @property
    def is_at_rest(self) -> bool:
        """Whether plain reads are what they look like, since a chunk and an event would begin here."""
        is_stream = self.body is not None and self.body.is_stream
        return is_stream and self._between_chunks and self._between_events and self._between_lines

    def _unframe_one(self, read: Piece, parts: list[Piece | KeptReads]) -> bool:
        data, time_ns, lag_ns, recent_lag_ns = read
        if not data:
            self.fault = EOFError()
            return True
        self.last_ns, self._between_lines = time_ns, data.endswith(b"\n")
        self.reads += 1
        if lag_ns > self.worst_lag_ns:
            self.worst_lag_ns = lag_ns
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fault, self.is_complete = error, False
            return True
        if unframed := self._unframed:
            for piece in unframed:
                parts.append((piece, time_ns, lag_ns, recent_lag_ns))
            self._between_events = unframed[-1].endswith(_EVENT_ENDS)
            unframed.clear()
        return self.is_complete

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._is_event_stream = b"event-stream" in value.lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self.has_length, self._between_chunks = True, value.lower() == b"chunked"
        elif name == b"content-encoding" and value.lower() != b"identity":
            self.is_compressed = True
        elif name.startswith(b"retry-after") and self._reply and self._parser.get_status_code() >= 400:
            self._reply.take_retry_after(name, value)

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._reply and status >= 200:
            self.body = Body(self._reply, status, self._is_event_stream)
            self.keeps_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = self._parser.get_status_code() >= 200
