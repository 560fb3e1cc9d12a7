"""A plan's sessions over HTTP: each request is sent when it is due."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import monotonic_ns

from profile_generation.checkpoint.tokenizer import Tokenizer
from profile_generation.client.dialect import Dialect
from profile_generation.client.reply import Reply
from profile_generation.client.transport.exchange import Exchange, SendAhead
from profile_generation.client.transport.pool import Pool
from profile_generation.client.transport.upload import Message
from profile_generation.client.usage import SentPrompt
from profile_generation.client.whole import cut_quotes, settle_whole
from profile_generation.protocol.plan import Prompt
from profile_generation.protocol.recorder import Recorder
from profile_generation.protocol.schedule import PlannedRequest, Scheduler
from profile_generation.protocol.silence import SilenceWatch

#: In an open loop, connections are opened this long before their requests are due.
_LOOKAHEAD_NS, _RESERVE_PERIOD_NS = 500_000_000, 10_000_000
#: The garbage collector waits for this many new objects a session. At its default it would walk the requests in
#: flight whenever many are replaced at once, which is when the client has no time to spare.
_OBJECTS_A_SESSION = 50


class HttpRequest(PlannedRequest):
    #: The bytes to send. A request that continues another gets them once that one's reply is known.
    message: Message = b""
    #: Its own part of the prompt, and once it has been written all of it.
    prompt = Prompt()
    #: The turn before: the server's count of its prompt, and its output.
    earlier_tokens = earlier_output_tokens = 0


@dataclass
class Assignment:
    """What one client process is to run: its part of a plan, and how to speak to the server."""

    scheduler: Scheduler[HttpRequest]
    dialect: Dialect
    stream: bool
    stall_timeout_s: float
    allow_short_output: bool

    @property
    def needs_tokenizer(self) -> bool:
        chained = (request.continues for requests in self.scheduler.pending for request in requests)
        return not self.dialect.gives_usage or any(chained)


class HttpSessions:
    """Opens an assignment's first connections, and then runs it by callbacks of the pool's loop."""

    def __init__(self, work: Assignment, pool: Pool, tokenizer: Tokenizer | None, recorder: Recorder) -> None:
        self._work, self._pool, self._recorder, self._tokenizer = work, pool, recorder, tokenizer
        self._scheduler, self._loop = work.scheduler, pool.loop
        self.silence = SilenceWatch(recorder, work.stall_timeout_s)
        self._count_tokens: Callable[[str], int] | None = None
        if tokenizer and not work.dialect.gives_usage:
            self._count_tokens = lambda text: len(tokenizer.encode(text))
        pool.prepare(
            self._connections_wanted(0) if work.scheduler.open_loop else len(work.scheduler.sessions)
        )

    def run(self, start_ns: int | None = None) -> int:
        """Run to the end, from now or from `start_ns`. Returns the start."""
        for session in self._scheduler.start(start_ns):
            self._advance(session)
        if self._scheduler.open_loop:
            self._await_arrival(self._scheduler.arrivals())
            self._loop.every(_RESERVE_PERIOD_NS, self._reserve)
        # The watch sees only tokens that have been parsed, so they wait no longer than its period.
        period_ns = self._loop.crowd_wait_ns = round(self.silence.period_s * 1e9)
        self._loop.every(period_ns, lambda: self.silence.look(monotonic_ns()))
        self._pool.watch(self._work.stall_timeout_s)
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] + _OBJECTS_A_SESSION * len(self._scheduler.sessions))
        try:
            self._loop.run(self._scheduler.is_finished, self._recorder.note)
        finally:
            gc.set_threshold(*thresholds)
        return self._scheduler.start_ns

    def _reserve(self) -> None:
        self._pool.reserve(self._connections_wanted(monotonic_ns() - self._scheduler.start_ns))

    def _connections_wanted(self, elapsed_ns: int) -> int:
        # Where each stream closes its connection, a session that is about to be free needs a new one.
        room = self._scheduler.free_sessions if self._pool.reuse else self._scheduler.sessions
        return min(self._scheduler.arrived_by(elapsed_ns + _LOOKAHEAD_NS), len(room))

    def _await_arrival(self, arrivals: Iterator[int]) -> None:
        if (due_ns := next(arrivals, None)) is not None:
            self._loop.call_at(due_ns, partial(self._arrive, arrivals))

    def _arrive(self, arrivals: Iterator[int]) -> None:
        if session := self._scheduler.admit():
            self._send(session, next(session))
        self._await_arrival(arrivals)

    def _advance(self, session: Iterator[HttpRequest]) -> HttpRequest | None:
        if request := next(session, None):
            self._send_when_due(session, request)
        return request

    def _send_when_due(self, session: Iterator[HttpRequest], request: HttpRequest) -> None:
        """It goes through a timer even if it is due, so that instant failures do not recurse."""
        self._loop.call_at(request.due_ns, partial(self._send, session, request))

    def _send(self, session: Iterator[HttpRequest], request: HttpRequest) -> None:
        self._pool.submit(self._begin(session, request))

    def _begin(self, session: Iterator[HttpRequest], request: HttpRequest) -> Exchange:
        record, dialect = request.record, self._work.dialect
        keep_text = request.is_continued or not dialect.gives_usage
        reply = Reply(
            record, keep_text=keep_text, running_totals=dialect.running_totals, reader=dialect.new_reader()
        )
        message, request.message = request.message, b""
        self._recorder.begin(record)
        exchange = Exchange(
            message, reply, request.due_ns, partial(self._settle, request, reply), bool(record.start_ns)
        )
        if request.is_continued:
            exchange.ended = partial(self._continue, session, request, reply)
        else:  # nothing depends on its outcome, so the session's next request goes out first
            exchange.freed = partial(self._free, session, request)
        return exchange

    def _free(
        self, session: Iterator[HttpRequest], request: HttpRequest, end_ns: int, send_ahead: SendAhead | None
    ) -> None:
        request.record.end_ns = end_ns
        if not (following := next(session, None)):
            return
        # One that we may have to cancel must be followed from its first token.
        is_ready = following.due_ns <= end_ns and following.record.cancel_after_tokens is None
        begin = partial(self._begin, session, following)
        if not (send_ahead and is_ready and send_ahead(following.message, begin)):
            self._send_when_due(session, following)

    def _continue(
        self, session: Iterator[HttpRequest], request: HttpRequest, reply: Reply, end_ns: int
    ) -> None:
        self._settle(request, reply, end_ns)
        if (following := self._advance(session)) and following.continues:
            self._carry(request, "".join(reply.text or ()), following)

    def _settle(self, request: HttpRequest, reply: Reply, end_ns: int) -> None:
        reply.record.end_ns = end_ns
        # An earlier reply's reasoning is not sent back, so its length proves nothing about this prompt.
        own_tokens = reply.record.prompt_tokens - request.earlier_tokens - request.earlier_output_tokens
        sent = SentPrompt(self._work.dialect.counting, request.prompt, own_tokens, request.earlier_tokens)
        if request.prompt.request:
            settle_whole(reply, request.prompt.request, sent, self._count_tokens)
        else:
            reply.settle(self._work.allow_short_output, self._count_tokens, sent)
        cut_quotes(reply.record, request.prompt)
        self._recorder.end(reply.record)

    def _carry(self, previous: HttpRequest, reply: str, request: HttpRequest) -> None:
        """Put the conversation so far, with the server's real reply, in front of the request's prompt."""
        history, own, record = previous.prompt, request.prompt, request.record
        if own.text is None and self._tokenizer:
            request.prompt = Prompt([*history.ids, *self._tokenizer.encode(reply), *own.ids])
        else:
            answer = {"role": "assistant", "content": reply}
            messages = (*history.as_messages(), answer, *own.as_messages())
            request.prompt = Prompt(messages=messages, images=history.images + own.images)
        previous.prompt = Prompt()
        request.earlier_tokens = previous.record.prompt_tokens
        request.earlier_output_tokens = previous.record.tokens
        record.prompt_tokens += request.earlier_tokens + request.earlier_output_tokens
        request.message = self._work.dialect.message(request.prompt, record.asked_tokens, self._work.stream)
