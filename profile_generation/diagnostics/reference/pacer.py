"""Sends the reference server's chunks when they are due, and notes when it did.

Replies with the same script whose requests came in the same millisecond form a cohort, and are planned as one.
So under load a chunk costs a clock reading and its `send`, and next to nothing else.
"""

from __future__ import annotations

import heapq
import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic_ns

from profile_generation.diagnostics.reference.replies import Script

#: A request's arrival is rounded up to this. The server's wait is no finer.
_COHORT_NS = 1_000_000
_RETRY_NS = 1_000_000
#: The longest that the pacer sends before the server looks for new requests.
_SLICE_NS = 1_000_000
#: Does some sends, and yields the time at which it can do the next.
_Sender = Iterator[int]


@dataclass(eq=False, slots=True)
class Stream:
    """One reply on its way out."""

    send: Callable[[bytes | memoryview], int]
    encrypt: Callable[[bytes], bytes] | None
    #: Called with each chunk's time, once the socket has taken them all.
    ended: Callable[[array[int]], None]
    chunk_ns: array[int] = field(default_factory=lambda: array("q"))

    def sealed(self, plain: bytes) -> bytes:
        return self.encrypt(plain) if self.encrypt and plain else plain


class Pacer:
    def __init__(self) -> None:
        self._due: list[tuple[int, int, _Sender]] = []
        self._order = itertools.count()
        #: The cohorts that have sent nothing yet, by their script's identity and their start.
        self._forming: dict[tuple[int, int], list[Stream]] = {}

    def wait_s(self) -> float | None:
        """How long until the next send, if any is planned."""
        return (self._due[0][0] - monotonic_ns()) / 1e9 if self._due else None

    def add(self, stream: Stream, head: bytes, script: Script, arrived_ns: int) -> None:
        """Send `head` at once, and each chunk of the script at its time."""
        start_ns = -(-arrived_ns // _COHORT_NS) * _COHORT_NS
        try:
            head = stream.sealed(head)
            sent = stream.send(head) if head else 0
        except BlockingIOError:
            sent = 0
        except OSError:  # the client has gone, or has broken its TLS
            return
        if sent < len(head) or not script:
            self._advance(self._catch_up(stream, head[sent:], script, start_ns))
        elif cohort := self._forming.get((id(script), start_ns)):
            cohort.append(stream)
        else:
            self._advance(self._form([stream], script, start_ns))

    def send_due(self) -> None:
        due, until_ns = self._due, monotonic_ns() + _SLICE_NS
        while due and due[0][0] <= monotonic_ns() < until_ns:
            self._advance(heapq.heappop(due)[2])

    def _advance(self, sender: _Sender) -> None:
        if next_ns := next(sender, 0):
            heapq.heappush(self._due, (next_ns, next(self._order), sender))

    def _form(self, cohort: list[Stream], script: Script, start_ns: int) -> _Sender:
        """Others may join the cohort until its first chunk is due."""
        self._forming[id(script), start_ns] = cohort
        sender = self._play(cohort, script, start_ns)
        yield next(sender)
        del self._forming[id(script), start_ns]
        yield from sender

    def _play(self, cohort: list[Stream], script: Script, start_ns: int) -> _Sender:
        """The inner loop is the hot path. It touches few objects, since under load each is out of the cache.

        A stream whose socket does not take a chunk goes on by itself, and `len` stands in for its `send` here.
        """
        yield start_ns + script[0][0]
        sends, width = [stream.send for stream in cohort], len(cohort)
        has_tls = any(stream.encrypt for stream in cohort)
        times_ns = array("q")  # for each chunk, each stream's
        for played, (after_ns, chunk) in enumerate(script, 1):
            sent_ns, data = monotonic_ns(), chunk
            for at, send in enumerate(sends):
                if has_tls and send is not len:
                    try:
                        data = cohort[at].sealed(chunk)
                    except OSError:  # the client has broken its TLS
                        send = sends[at] = len
                times_ns.append(monotonic_ns())
                try:
                    sent = send(data)
                except BlockingIOError:
                    sent = 0
                except OSError:  # the client has gone
                    sends[at] = len
                    continue
                if sent < len(data):
                    sends[at] = len
                    cohort[at].chunk_ns += times_ns[at::width]
                    self._advance(self._catch_up(cohort[at], data[sent:], script[played:], start_ns))
            if played == len(script) or (sends[0] is len and sends.count(len) == width):
                break
            # After a delay it catches up at twice the pace. No engine sends its steps back to back.
            next_after_ns = script[played][0]
            yield max(start_ns + next_after_ns, sent_ns + (next_after_ns - after_ns) // 2)
        for at, stream in enumerate(cohort):
            if sends[at] is not len:
                stream.ended(stream.chunk_ns + times_ns[at::width])

    def _catch_up(self, stream: Stream, data: bytes, script: Script, start_ns: int) -> _Sender:
        """The script waits until the socket has taken `data`."""
        unsent = memoryview(data)
        while unsent:
            try:
                unsent = unsent[stream.send(unsent) :]
            except BlockingIOError:
                yield monotonic_ns() + _RETRY_NS
            except OSError:  # the client has gone; its socket is closed when that is read
                return
        if script:
            yield from self._play([stream], script, start_ns)
        else:
            stream.ended(stream.chunk_ns)
