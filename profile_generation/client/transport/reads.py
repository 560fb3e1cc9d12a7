"""One socket's reads, each with the time at which the kernel received it, kept until they are parsed."""

from __future__ import annotations

import struct
from time import monotonic_ns
from typing import Any

from profile_generation.client.body import Piece
from profile_generation.client.transport import inbox
from profile_generation.client.transport.dial import Dial
from profile_generation.client.transport.loop import Loop

_unpack_stamp = struct.Struct("ll").unpack
_READ_BYTES, _STAMP_BYTES = 1 << 16, 64
#: The Python objects that hold a read until it is parsed.
_OVERHEAD_BYTES = 256


class Reads:
    """Reads come from Python, or from the compiled reader while it has an inbox. They count in the loop's backlog."""

    __slots__ = (
        "_bytes", "_fd", "_loop", "_socket", "_tls", "can_compile", "fault", "has_inbox", "latest_ns", "pieces",
        "sealed", "unstamped",
    )  # fmt: skip

    def __init__(self, loop: Loop, dial: Dial) -> None:
        self._loop, self._socket, self._tls, self._fd = loop, dial.socket, dial.tls, dial.socket.fileno()
        self.can_compile = bool(loop.inboxes and not self._tls)
        #: The reads in order, decrypted. One without bytes is the end of the connection.
        self.pieces: list[Piece | inbox.KeptReads] = []
        #: Reads over TLS that came after those, and are not yet decrypted.
        self.sealed: list[Piece] = []
        #: The compiled reader may hold reads that came after `pieces`.
        self.has_inbox = False
        #: The stamp of the last send or read. No later read can be earlier.
        self.latest_ns = monotonic_ns()
        #: How many reads had to do without the kernel's stamp.
        self.unstamped = self._bytes = 0
        #: The fault in TLS that ended the connection, if any.
        self.fault: Exception | None = None

    def read(self, received: Any, is_timed: bool) -> bytes | None:
        """Stamp and keep a read, and return its bytes as they came, or None if there was nothing. This is Python's hot path.

        `received` is a read that the compiled reader has made and handed back.
        """
        loop = self._loop
        if self.has_inbox:
            self.empty_inbox(stays_open=False)
        try:
            data, control, _, _ = received or self._socket.recvmsg(_READ_BYTES, _STAMP_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        now_ns = monotonic_ns()
        if not data:
            loop.forget(self._socket.fileno())
            time_ns, lag_ns = now_ns, 0
        elif control:
            seconds, nanoseconds = _unpack_stamp(control[0][2])
            time_ns = seconds * 1_000_000_000 + nanoseconds - loop.clock.offset_ns
            if not self.latest_ns <= time_ns <= now_ns:
                time_ns = self._restamp(time_ns + loop.clock.offset_ns, now_ns)
            lag_ns = now_ns - time_ns
        else:
            time_ns, lag_ns = now_ns, now_ns - max(loop.looked_ns, self.latest_ns)
            self.unstamped += 1
        self.latest_ns = time_ns
        if lag_ns > loop.lag_ns and is_timed:
            loop.lag_ns = lag_ns
        (self.sealed if self._tls else self.pieces).append((data, time_ns, lag_ns, loop.lag_ns))
        self._bytes += len(data) + _OVERHEAD_BYTES
        loop.backlog_bytes += len(data) + _OVERHEAD_BYTES
        return data

    def unseal(self) -> bytes | None:
        """Decrypt the reads that wait for it. Returns the last piece's bytes, or None if they gave no piece."""
        assert self._tls
        last = None
        for data, time_ns, lag_ns, recent_lag_ns in self.sealed:
            try:
                plain, is_last = self._tls.decrypt(data) if data else (b"", True)
            except OSError as error:
                self.fault, plain, is_last = error, b"", True
            if plain:  # else it was part of a record, or a session ticket
                self.pieces.append((last := plain, time_ns, lag_ns, recent_lag_ns))
            if is_last:
                self.pieces.append((last := b"", time_ns, lag_ns, recent_lag_ns))
                break
        self.sealed.clear()
        return last

    def open_inbox(self) -> None:
        """Leave the reading to the compiled reader, until it meets a reply's end or a read without a sound stamp."""
        self.has_inbox = True
        inbox.compiled.open_inbox(self._loop.inboxes, self._fd, self.latest_ns)

    def empty_inbox(self, stays_open: bool) -> None:
        self.has_inbox = stays_open
        for row in inbox.compiled.empty_inbox(self._loop.inboxes, self._fd, stays_open):
            self.pieces.append(reads := inbox.KeptReads(*row))
            self.latest_ns, self._bytes = max(self.latest_ns, reads.last_ns), self._bytes + len(reads.kept)

    def take(self) -> tuple[list[Piece | inbox.KeptReads], int]:
        """Remove and return all reads, and their memory."""
        if self.has_inbox:
            self.empty_inbox(stays_open=True)
        elif self.sealed:
            self.unseal()
        pieces, size_bytes = self.pieces, self._bytes
        self.pieces, self._bytes = [], 0
        self._loop.backlog_bytes -= size_bytes
        return pieces, size_bytes

    def _restamp(self, wall_ns: int, now_ns: int) -> int:
        placed_ns = self._loop.clock.place(wall_ns, self.latest_ns, now_ns)
        if placed_ns is None:
            self.unstamped += 1
        return placed_ns or now_ns
