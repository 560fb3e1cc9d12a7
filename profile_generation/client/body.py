"""A response's body, from bytes to events. What they mean is the `Reply`'s to say."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Protocol

from profile_generation.client.reply import Reply
from profile_generation.client.sse import MAX_EVENT_BYTES, EventStream
from profile_generation.protocol.failures import RequestError

#: Some bytes of a body, their stamp, how long they waited to be read, and the worst such wait just then.
Piece = tuple[bytes, int, int, int]
#: Some events' names, their data, and the same three times for each.
Events = tuple[list[bytes], list[bytes], "array[int]"]
_ERROR_BODY_BYTES = 1 << 16


class WholeEvents(Protocol):
    """A part of a stream that begins and ends between two events."""

    def events(self) -> Events: ...


class Body:
    """Hands a reply each event of its stream, or else its whole body. `feed` and `end` raise RequestError."""

    __slots__ = ("_reply", "_stream", "_whole")

    def __init__(self, reply: Reply, status: int, is_event_stream: bool) -> None:
        reply.status = status
        self._reply, self._stream = reply, EventStream()
        self._whole = None if status == 200 and is_event_stream else bytearray()

    @property
    def is_stream(self) -> bool:
        return self._whole is None

    def feed(self, parts: Iterable[Piece | WholeEvents]) -> int | None:
        """The hot path. If the reply wants no more, returns the stamp at which it said so."""
        reply, events_in, take_event = self._reply, self._stream.feed, self._reply.take_event
        for part in parts:
            if not isinstance(part, tuple):
                if hang_up_ns := self._feed_events(*part.events()):
                    return hang_up_ns
                continue
            piece, time_ns, reply.lag_ns, reply.recent_lag_ns = part
            if self._whole is not None:
                piece = self._keep(self._whole, piece, time_ns)
            for name, data in events_in(piece):
                if take_event(name, data, time_ns):
                    return time_ns
        return None

    def _feed_events(self, names: list[bytes], datas: list[bytes], stamps: array[int]) -> int | None:
        reply, may_be_run = self._reply, not any(names)
        self._stream.begun = True
        for index, data in enumerate(datas):
            if may_be_run and reply.is_answering:
                if reply.take_run(datas[index:], stamps[3 * index :]):
                    break
                may_be_run = False
            time_ns, reply.lag_ns, reply.recent_lag_ns = stamps[3 * index : 3 * index + 3]
            if reply.take_event(names[index], data, time_ns):
                return time_ns
        return None

    def end(self, time_ns: int, complete: bool) -> None:
        """No more bytes will come. `complete` says that HTTP's own framing ended the message."""
        if self._whole is not None and (complete or self._reply.status != 200):
            self._reply.take_whole(bytes(self._whole), time_ns)
        else:
            self._reply.end_stream()

    def _keep(self, whole: bytearray, piece: bytes, time_ns: int) -> bytes:
        """Add to a body that claims to be no stream. Returns all of it if it turns out to be one."""
        whole += piece
        if self._reply.status != 200:
            if len(whole) > _ERROR_BODY_BYTES:
                self.end(time_ns, complete=False)
        elif len(whole) > MAX_EVENT_BYTES:
            raise RequestError("bad_stream", f"the reply is over the limit of {MAX_EVENT_BYTES >> 20} MiB")
        elif whole[:16].lstrip(b"\xef\xbb\xbf \r\n").startswith((b"data:", b"event:", b"id:", b":")):
            self._whole = None
            return bytes(whole)
        return b""
