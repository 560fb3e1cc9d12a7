"""What a response means: which events hold tokens, and how many; its usage; and how it ended.

Nothing here knows of sockets or framing. A `Body` calls `take_event` for each event and then `end_stream`, or
else `take_whole`. The rules are written for completion chunks, into which a `Reader` turns another API's events.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable

import msgspec

from profile_generation.client.answer import THINK_END, AnswerWatch
from profile_generation.client.apis.reading import Reader, read_event, read_whole
from profile_generation.client.chunks import add_events, spread, take_chunks, textless_tokens
from profile_generation.client.runs import decode_run
from profile_generation.client.usage import Output, SentPrompt, count_output, note_prompt
from profile_generation.client.wire import (
    Choice,
    Chunk,
    Timings,
    Usage,
    decode_chunk,
    decode_leniently,
    error_message,
    message_in,
    retry_after_s,
)
from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.recorder import OK, SURPLUS_TOKENS, RequestRecord

#: A stream was held back if it came faster than any model decodes, in a sliver of the wait for it.
_BURST_GAP_NS, _BURST_FRACTION, _BURST_TOKENS = 200_000, 0.02, 4
_LATE_NS = 500_000
#: The finish reasons of a reply that reached its limit, and all that mean a normal end. Any other is a failure.
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens")
_NORMAL_ENDS = {*_AT_LIMIT, "model_length", "stop", "stop_sequence", "eos", "eos_token", "end", "end_turn"}
_NORMAL_ENDS |= {"complete", "completed", "tool_calls", "tool_call", "tool_use", "function_call"}


class Reply:
    """Fills one request's record. It keeps times and counts, and no bytes. A failure is a RequestError."""

    def __init__(
        self,
        record: RequestRecord,
        *,
        keep_text: bool = False,
        running_totals: bool = False,
        reader: Reader | None = None,
    ) -> None:
        self.record, self._reader = record, reader
        self.status = 0
        #: The reply's text, kept only for a later turn to carry, or to count where the server does not.
        self.text: list[str] | None = [] if keep_text else None
        self.usage: Usage | None = None
        self.finish_reason: str | None = None
        #: The stream has said that it is over, with `[DONE]` or its API's last event.
        self.done = False
        #: The chunks say how many tokens there are so far.
        self.running_totals = running_totals
        self.events = 0
        #: How long the current event had waited to be read, and the worst such wait of any stream just now.
        self.lag_ns = self.recent_lag_ns = 0
        self._tokens = self._last_ns = 0
        #: For each event that shared a stamp: the two lags above, and whether the stamp is the first.
        self._merges: list[tuple[int, int, bool]] = []
        self._token_limit = record.token_limit
        self._timings: Timings | None = None
        self._has_ids = self._has_text = self._is_whole = False
        self._reasoning_events = 0
        self._answer = AnswerWatch()
        #: The events without text or count, any of which may have been a token: the last, and those before it.
        self._empty_finish_ns: int | None = None
        self._empty_ns: list[int] = []

    @property
    def is_answered(self) -> bool:
        """Whether all that we wait for has come, though the server may not have ended the response."""
        return self.done or bool(self.finish_reason and self.usage and self.usage.completion_tokens)

    @property
    def is_answering(self) -> bool:
        """Whether the answer has begun, after which an ordinary event is only a token more."""
        return bool(self._has_text and self._answer.time_ns) and not self._reader

    def take_retry_after(self, name: bytes, value: bytes) -> None:
        if (wait_s := retry_after_s(name, value)) is not None:
            self.record.facts["retry_after_s"] = max(wait_s, self.record.facts.get("retry_after_s", 0))

    def take_event(self, name: bytes, data: bytes, time_ns: int) -> bool:
        """Called for every event of every stream. Returns whether to hang up."""
        if name == b"error":
            raise RequestError("stream_error", error_message(data))
        if self._reader:
            chunk = None if self.done else read_event(self._reader, name, data)
            self.done = self._reader.done
            if chunk is None:
                return False
        elif data == b"[DONE]":  # spares the decoder's exception
            self.done = True
            return False
        else:
            try:
                chunk = decode_chunk(data)
            except (ValueError, RecursionError, msgspec.DecodeError):
                if data.strip() == b"[DONE]":
                    self.done = True
                if self.done or not data.strip() or (name not in (b"", b"message") and data[:1] != b"{"):
                    return False  # the end, a blank, or a server's own kind of event, such as a ping
                chunk = decode_leniently(data)
        self._take(chunk, time_ns)
        return self._tokens >= self._token_limit and (self.record.check_cancel() or self._is_runaway())

    def take_run(self, events: list[bytes], stamps: array[int]) -> bool:
        """Take unnamed events at once, with the same result as `take_event`, if each is one ordinary token.

        Returns False, and changes nothing, if any is not. The reply must be `is_answering`. `stamps` has each
        event's time and its two lags.
        """
        count, tokens = len(events), self._tokens
        if tokens + count >= self._token_limit or not (run := decode_run(events)):
            return False
        text, usages = run
        totals = range(tokens + 1, tokens + count + 1) if self.running_totals else ()
        if THINK_END in text or [usage.completion_tokens for usage in usages] != list(totals):
            return False
        if self.text is not None:
            self.text.append(text)
        if usages:
            self.usage = usages[-1]
        times_ns = stamps[::3]
        if times_ns[0] != self._last_ns and len(set(times_ns)) == count:
            self.record.times_ns += times_ns
            self.events, self._tokens, self._last_ns = self.events + count, tokens + count, times_ns[-1]
        else:
            for time_ns, self.lag_ns, self.recent_lag_ns in zip(times_ns, stamps[1::3], stamps[2::3]):
                self.add_tokens(1, time_ns)
        return True

    def end_stream(self) -> None:
        """No more events will come."""
        if not (self.finish_reason or self.done):
            reader = self._reader
            lack = f"without {reader.last_event}" if reader else "with neither a finish reason nor [DONE]"
            raise RequestError("broken_stream", f"the stream ended after {self._tokens} tokens {lack}")

    def take_whole(self, body: bytes, time_ns: int) -> None:
        """A response that is no stream: a refusal, or the reply in one piece."""
        if self.status != 200:
            words = error_message(body)
            raise RequestError(f"http_{self.status}", f"HTTP {self.status}{words and ': '}{words}")
        self.record.facts["buffered"] = 1
        self.running_totals = self._is_whole = True
        self._take(read_whole(self._reader, body) if self._reader else decode_leniently(body), time_ns)

    def _take(self, chunk: Chunk, time_ns: int) -> None:
        if chunk.error:
            raise RequestError("stream_error", message_in(chunk.error))
        total = None
        if chunk.usage and (chunk.usage.completion_tokens or not self.usage):
            self.usage, total = chunk.usage, chunk.usage.completion_tokens
        if chunk.timings:
            self._timings, total = chunk.timings, total or chunk.timings.predicted_n
        if chunk.metrics and chunk.metrics.queue_time_ms is not None:
            self.record.facts["queue_ms"] = chunk.metrics.queue_time_ms
            if chunk.metrics.time_to_first_token_ms is not None:
                self.record.facts["prefill_time_ms"] = chunk.metrics.time_to_first_token_ms
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        output = choice.text
        if delta := choice.delta or choice.message:
            output = delta.content
        answer = self._answer
        if output and isinstance(output, str):
            if self.text is not None:
                self.text.append(output)
            if not answer.time_ns or THINK_END in output:
                answer.has_reasoned |= bool(delta and delta.has_reasoning)
                answer.take_text(output, time_ns)
        elif output:
            answer.take_other(output, time_ns)
        elif delta:
            if call := delta.tool_calls or delta.refusal:
                answer.take_other(call, time_ns)
            if delta.has_reasoning:
                self._reasoning_events += 1
                answer.has_reasoned = True
                output = delta.reasoning_content or delta.reasoning or delta.reasoning_details
            output = output or call
        if ids := choice.token_ids or choice.output_ids:
            self._has_ids = True
            self.add_tokens(len(ids), time_ns)
        elif output:
            if not self._has_text:
                self._take_first_text(total)
            # Text without a higher count shows that the counts are no running totals.
            if self.running_totals and total and total > self._tokens:
                self.add_tokens(total - self._tokens, time_ns)
            else:
                self.running_totals = False
                self.add_tokens(1, time_ns)
        elif not self.finish_reason:  # an empty chunk after the finish is a trailer
            self._take_empty(choice, total, time_ns)
        if choice.finish_reason:
            self._finish(choice.finish_reason.lower(), output)

    def _take_first_text(self, total: int | None) -> None:
        self._has_text = True
        if not self.events:
            self.running_totals = True
        elif not self._has_ids and (total or 0) <= self._tokens:  # the count before was only an opening's
            take_chunks(self.record)
            self.events = self._tokens = self._last_ns = 0
            self._merges.clear()

    def _take_empty(self, choice: Choice, total: int | None, time_ns: int) -> None:
        """A token may have no text: half a character, or an end-of-text that the server was told to ignore."""
        if not total:
            is_opening = choice.delta and choice.delta.role and not (self.events or self._empty_ns)
            if choice.finish_reason:
                self._empty_finish_ns = time_ns
            elif not is_opening and len(self._empty_ns) <= self._token_limit:
                self._empty_ns.append(time_ns)
            return
        if not (self.events or self._empty_ns or self.running_totals):
            # A count that comes whole with the finish, or is of reasoning, says nothing of when tokens came.
            is_summary = (choice.finish_reason and total > 1) or (self.usage and self.usage.thinking_tokens)
            self.running_totals = not is_summary
        if self.running_totals and total > self._tokens:
            self.add_tokens(total - self._tokens, time_ns)
        elif choice.finish_reason and not self.running_totals:
            self._empty_finish_ns = time_ns

    def _finish(self, reason: str, output: object) -> None:
        if reason in ("null", "none"):  # how some gateways write that there is none yet
            return
        self.finish_reason = "length" if reason in _AT_LIMIT else reason
        if reason not in _NORMAL_ENDS:
            words = f": {output}" if output else ""
            raise RequestError("stream_error", f"the stream ended with finish_reason {reason}{words}")

    def add_tokens(self, tokens: int, time_ns: int) -> None:
        """Note one event that held tokens."""
        self.events += 1
        self._tokens += tokens
        if time_ns == self._last_ns:
            self._merge(tokens)
        elif tokens == 1:
            self.record.times_ns.append(time_ns)
        else:
            self.record.add_chunk(time_ns, tokens)
        self._last_ns = time_ns

    def _merge(self, tokens: int) -> None:
        """Events that share a stamp are one chunk: a gap of zero between them would be made up."""
        record, last = self.record, len(self.record.times_ns) - 1
        if not record.big_chunks or record.big_chunks[-2] != last:
            record.big_chunks.extend((last, 1))
        record.big_chunks[-1] += tokens
        record.extra_tokens += tokens
        self._merges.append((self.lag_ns, self.recent_lag_ns, last == 0))

    def _is_runaway(self) -> bool:
        """Whether the reply is far too long. Where events are counted, a token may take several."""
        overrun = self.record.asked_tokens + SURPLUS_TOKENS + 1
        return self._tokens >= (1 if self.running_totals or self._has_ids else 8) * overrun + 16

    def settle(
        self, allow_short: bool, count_tokens: Callable[[str], int] | None, sent: SentPrompt | None = None
    ) -> None:
        """Bring the record in line with the server's counts, and judge the lengths of prompt and reply."""
        record, facts = self.record, self.record.facts
        output = self._counted_output()
        if record.outcome == OK and not self._has_ids:
            self._find_textless(output)
        self._note_merges()
        self._note_usage()
        note_prompt(record, self.usage, sent)
        if record.outcome != OK:
            return
        self._answer.has_reasoned |= bool(output and output.hidden_tokens) or bool(
            self.usage and self.usage.thinking_tokens
        )
        self._answer.note(record)
        facts["output_from_usage"] = bool(output) or self._has_ids
        if output and not self.events:
            return record.fail("no_output", _why_nothing_came(output))
        if output:
            self._fit(output.tokens, output.hidden_tokens)
            if output.conflicts:
                facts["usage_conflict"] = 1
        elif self.events and not self._has_ids:
            self._fit(self._estimate(count_tokens), 0)
            facts["tokens_estimated"] = 1
            # The server says that it reached the limit, and our estimate is no ground to doubt it.
            allow_short = allow_short or self.finish_reason == "length"
        if self._came_at_once():
            facts["buffered"] = 1
        # Some providers let a model think beyond the limit that was asked for.
        if not (output and output.tokens - output.outside_tokens <= record.asked_tokens <= output.tokens):
            record.check_length(allow_short)

    def _counted_output(self) -> Output | None:
        if self.usage and self.usage.completion_tokens is not None:
            counted = count_output(self.usage, self._tokens, self._reasoning_events)
            if counted.tokens:
                return counted
        total = self._timings.predicted_n if self._timings else None
        return Output(total, 0, 0, total < self._tokens) if total else None

    def _find_textless(self, output: Output | None) -> None:
        """Empty events that account for the tokens that are missing were those tokens."""
        at_limit = self.record.asked_tokens if self.finish_reason == "length" else 0
        missing = (output.tokens - output.hidden_tokens if output else at_limit) - self._tokens
        if missing > 0:
            found_ns = textless_tokens(self.record.times_ns, self._empty_ns, self._empty_finish_ns, missing)
            add_events(self.record, found_ns)
            self.events += len(found_ns)

    def _fit(self, total: int, hidden: int) -> None:
        record = self.record
        if total == record.tokens:
            return
        if hidden:
            record.facts["hidden_tokens"] = hidden
        if len(record.times_ns) > 1:
            record.facts["tokens_estimated"] = 1
        spread(record, total - hidden, hidden)

    def _note_merges(self) -> None:
        """Count the events that shared a stamp, and those that did so because we read them late.

        A stamp is the last packet's, so a late reader sees a lag anywhere between nothing and one gap. One
        that is steadily just over a gap late sees the least, and only its other reads show how late it is.
        """
        times_ns = self.record.times_ns
        gap_ns = (times_ns[-1] - times_ns[0]) / (self.events - 1) if self.events > 1 else 0
        late = [
            is_first
            for lag_ns, recent_lag_ns, is_first in self._merges
            if lag_ns > max(_LATE_NS, gap_ns / 4) or recent_lag_ns > max(_LATE_NS, gap_ns * 3 / 4)
        ]
        self.record.facts.update(
            events=self.events,
            merged_events=len(self._merges),
            late_events=len(late),
            late_first_events=sum(late),
        )

    def _note_usage(self) -> None:
        facts, usage, timings = self.record.facts, self.usage, self._timings
        told = {
            "cached_tokens": usage and usage.cached_tokens,
            "server_decode_ms": timings and timings.predicted_ms,
            "draft_tokens": timings and timings.draft_n,
            "accepted_draft_tokens": timings and timings.draft_n_accepted,
        }
        facts.update({name: value for name, value in told.items() if isinstance(value, int | float)})

    def _estimate(self, count_tokens: Callable[[str], int] | None) -> int:
        """The tokens of a reply that came without counts. Each event holds at least one."""
        asked, text = self.record.asked_tokens, "".join(self.text or ())
        if self.events >= asked:
            return self.events
        if count_tokens:
            return max(self.events, min(asked, count_tokens(text)))
        words = len(text.split())
        if not self._is_whole and words <= self.events:
            return self.events
        # Events hold several tokens, so their number says nothing.
        return asked if self.finish_reason == "length" else max(1, min(asked, words))

    def _came_at_once(self) -> bool:
        record, times_ns = self.record, self.record.times_ns
        if len(times_ns) == 1 and self.events > 1:
            return True
        visible = record.tokens - record.facts.get("hidden_tokens", 0)
        if not times_ns or visible < _BURST_TOKENS:
            return False
        span_ns, wait_ns = times_ns[-1] - times_ns[0], times_ns[0] - record.sent_ns
        return span_ns < min(_BURST_GAP_NS * visible, _BURST_FRACTION * wait_ns)


def _why_nothing_came(output: Output) -> str:
    cause = "hidden reasoning" if output.hidden_tokens else "hidden reasoning, or tokens without text,"
    return (
        f"the server counted {output.tokens:,} tokens and streamed none, so {cause} used the whole budget. "
        "Ask for more output tokens, or turn reasoning down, as with --extra-body reasoning_effort=low"
    )
