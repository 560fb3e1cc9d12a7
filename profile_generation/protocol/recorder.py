"""What is noted while the clock runs: a timestamp for each chunk, and little else."""

from __future__ import annotations

import copy
import itertools
from array import array
from dataclasses import dataclass, field
from typing import Dict, List, Optional, Tuple, TypeVar

from profile_generation.protocol.failures import RequestError

#: How a request ended. These numbers are saved in tokens.npz.
OK, FAILED, CANCELLED = 0, 1, 2
#: Older TurboMind releases produce one token more than asked.
SURPLUS_TOKENS = 1
#: The cause of a request that went silent, or was never answered.
STALLED = "stalled"
#: The longest that a server's `Retry-After` is honoured, which it is only outside the measurement.
LONGEST_RETRY_WAIT_S = 120.0
#: Readings over time, as (monotonic ns, value): each key of `memory()`, and `gc_pause_ms` at its start.
Series = Dict[str, List[Tuple[int, float]]]
#: A request's wait for its first token, and its recent time a token if it has had a second chunk, in ns.
Pace = Tuple[int, Optional[float]]
#: The chunks that a pace is taken over, and the requests in flight that are asked for theirs.
PACE_CHUNKS, PACE_REQUESTS = 32, 8
T = TypeVar("T")


@dataclass(eq=False)
class RequestRecord:
    """One request's times and counts, and the rules by which every driver decides its outcome."""

    conversation: int
    turn: int
    prompt_tokens: int
    asked_tokens: int
    session: int = 0
    #: Latency counts from here: the scheduled time, or else `sent_ns`.
    start_ns: int = 0
    sent_ns: int = 0
    end_ns: int = 0
    outcome: int = OK
    cause: str = ""
    error: str = ""
    #: One entry for each chunk that held a token.
    times_ns: array[int] = field(default_factory=lambda: array("q"))
    #: Most chunks hold one token, so only the others are listed: index, tokens, index, tokens…
    big_chunks: array[int] = field(default_factory=lambda: array("I"))
    #: The tokens of the big chunks beyond their first.
    extra_tokens: int = 0
    #: Numbers from `request.report()` or the HTTP client.
    facts: dict[str, float] = field(default_factory=dict)
    cancel_after_tokens: int | None = None
    #: A `SilenceWatch` has found that no queue explains the wait for its first token.
    unanswered: bool = False

    @property
    def tokens(self) -> int:
        return len(self.times_ns) + self.extra_tokens

    @property
    def token_limit(self) -> int:
        """The count at which a reader may stop: the cancel point, or the first token of an overrun."""
        overrun = self.asked_tokens + SURPLUS_TOKENS + 1
        return overrun if self.cancel_after_tokens is None else max(1, min(self.cancel_after_tokens, overrun))

    def add_chunk(self, time_ns: int, tokens: int) -> None:
        self.times_ns.append(time_ns)
        if tokens > 1:
            self.big_chunks.extend((len(self.times_ns) - 1, tokens))
            self.extra_tokens += tokens - 1

    def pace(self) -> Pace | None:
        """For the live line. None before the first token."""
        chunks = len(self.times_ns)
        if not chunks:
            return None
        gaps = min(chunks - 1, PACE_CHUNKS)
        span_ns = self.times_ns[chunks - 1] - self.times_ns[chunks - 1 - gaps]
        token_ns = span_ns / gaps * chunks / (chunks + self.extra_tokens) if gaps else None
        return self.times_ns[0] - self.start_ns, token_ns

    def fail(self, cause: str, error: str) -> None:
        """The first failure stands: later ones are its consequences."""
        if self.outcome != FAILED:
            self.outcome, self.cause, self.error = FAILED, cause, error

    def check_cancel(self) -> bool:
        """Cancel a request that has reached its cancel point, unless that chunk brought all its tokens."""
        if self.outcome == OK and self.token_limit <= self.tokens < self.asked_tokens:
            self.outcome = CANCELLED
        return self.outcome == CANCELLED

    def stall(self, now_ns: int, timeout_s: float) -> RequestError | None:
        """The failure of a request that has gone silent. Before its first token it may rightly be queued."""
        if self.unanswered and not self.times_ns:
            words = f"no first token for {timeout_s:g} s, and no earlier request was being served (--stall-timeout)"
            return RequestError(STALLED, words)
        if not self.times_ns or now_ns - self.times_ns[-1] < timeout_s * 1e9:
            return None
        words = f"no token for {timeout_s:g} s after token {self.tokens} (--stall-timeout)"
        return RequestError(STALLED, words)

    def check_length(self, allow_short: bool) -> None:
        """Fail a request that ended by itself with another length than was asked."""
        if self.outcome != OK:
            return
        got = f"{self.tokens} of the {self.asked_tokens} tokens asked for"
        if self.tokens == 0:
            self.fail("no_output", "the stream ended without a token")
        elif self.tokens > self.asked_tokens + SURPLUS_TOKENS:
            self.fail("long_output", f"the engine produced {got}: it must stop at max_new_tokens")
        elif self.tokens < self.asked_tokens and not allow_short:
            self.fail(
                "short_output",
                f"the stream ended after {got}. To accept the real lengths, add --allow-short-output",
            )


class Recorder:
    """The records of one plan. Sessions write; one other thread reads and takes them, without a lock."""

    def __init__(self) -> None:
        self.in_flight: set[RequestRecord] = set()
        self.done: list[RequestRecord] = []
        self.series: Series = {}
        #: For each client process: its requests in flight, and their tokens so far.
        self.elsewhere: dict[object, tuple[int, int]] = {}
        self._taken = self._taken_tokens = 0

    def begin(self, record: RequestRecord) -> None:
        self.in_flight.add(record)

    def end(self, record: RequestRecord) -> None:
        """Every request of every driver comes here once its record is final."""
        self.in_flight.discard(record)
        self.done.append(record)

    def abandon(self, record: RequestRecord) -> None:
        """End a request whose reader cannot be stopped, and may yet write to its record."""
        self.in_flight.discard(record)
        self.done.append(copy.deepcopy(record))

    def note(self, name: str, time_ns: int, value: float) -> None:
        self.series.setdefault(name, []).append((time_ns, value))

    def take(self) -> tuple[list[RequestRecord], Series]:
        """Remove and return the ended requests and the readings."""
        ended = _drained(self.done)
        self._taken += len(ended)
        self._taken_tokens += sum(record.tokens for record in ended)
        return ended, {name: _drained(rows) for name, rows in list(self.series.items()) if rows}

    def progress(self) -> tuple[int, int, int]:
        """The tokens, ended requests and requests in flight. One that ends meanwhile may be missed once."""
        ended = list(self.done)
        tokens = self._taken_tokens + sum(record.tokens for record in ended)
        flying = [*((1, record.tokens) for record in list(self.in_flight)), *list(self.elsewhere.values())]
        return tokens + sum(n for _, n in flying), self._taken + len(ended), sum(n for n, _ in flying)

    def paces(self) -> list[Pace]:
        """Those of a few requests in flight, so that the cost does not grow with the load."""
        streaming = (record.pace() for record in list(self.in_flight)[: 8 * PACE_REQUESTS])
        return list(itertools.islice(filter(None, streaming), PACE_REQUESTS))


def _drained(items: list[T]) -> list[T]:
    """Remove and return a list's items. What another thread appends meanwhile stays in it."""
    taken = items[:]
    del items[: len(taken)]
    return taken
