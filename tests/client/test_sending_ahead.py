"""A session's next request goes out before its last reply is parsed, and changes nothing else."""

import math
import socket
import threading
import time
from bisect import bisect
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from profile_generation.client.transport import loop
from profile_generation.client.transport.connection import Connection
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.framing import Framing
from profile_generation.client.transport.upload import SLICE_BYTES
from profile_generation.protocol.plan import Conversation, Prompt, Turn
from profile_generation.protocol.recorder import CANCELLED, OK
from tests.support.line import (
    CHUNKED,
    HEAD,
    LAST_CHUNK,
    Line,
    chunk,
    chunks,
    compiled_only,
    findings,
    new_reply,
    read_plainly,
    responses,
)
from tests.support.scripted_server import (
    DONE,
    ScriptedServer,
    driver_for,
    event,
    plain,
    run,
    text,
)


class Relay(Line):
    """Its session has a second request, which it sends ahead if that is offered."""

    def __init__(self, message=b"!"):
        super().__init__()
        self.first, self.second, self.message, self.is_ahead = self.reply, new_reply(), message, False
        self.is_lost, self.first_errors = False, []
        assert self.far.recv(1) == b"?"

    def note_tokens(self, _, send_ahead):
        make = partial(Exchange, self.message, self.second, 0, ended=None)
        self.is_ahead = bool(send_ahead and send_ahead(self.message, make))

    def conclude(self, exchange, error, _):
        (self.first_errors if exchange.reply is self.first else self.errors).append(error)

    def lost(self, _, exchange):
        self.is_lost = exchange and exchange.reply is self.second

    def read_first(self, reads, parse_before=(1,)):
        for number, data in enumerate(reads):
            if number in parse_before:
                self.connection.parse_all()
            if self.connection.exchange:
                self.read(data)
        self.loop._work(math.inf, may_parse=False)


WHOLE = [HEAD, chunk(text()), chunk(text()), chunk(DONE) + LAST_CHUNK]
uncut = st.lists(chunks, min_size=1, max_size=6).map(lambda reads: [HEAD, *reads, *WHOLE[2:]])


@compiled_only
@settings(max_examples=150)
@given(responses() | uncut, st.sets(st.integers(1, 8), min_size=3), responses(), st.integers(0, 12))
@example(WHOLE, {1}, WHOLE, 4)
@example([HEAD, chunk(event(error="boom")), LAST_CHUNK], {1}, WHOLE, 2)
@example([HEAD, b"%x\r\n" % len(LAST_CHUNK), LAST_CHUNK, b"\r\n", LAST_CHUNK], {1}, WHOLE, 0)
@example([HEAD, b"%x\r\n" % len(LAST_CHUNK), LAST_CHUNK, b"\r\n", LAST_CHUNK], {1, 2}, WHOLE, 0)
@example([HEAD, chunk(text()), b"1", LAST_CHUNK], {1, 3}, WHOLE, 0)
def test_sending_ahead_changes_neither_response(reader, first, parse_before, second, unparsed):
    """The second has `unparsed` reads by the time that the first is parsed."""
    with Relay() as line:
        line.read_first(first, parse_before)
        if not line.is_ahead:
            return
        assert (line.far.recv(2), line.first_errors) == (b"!", [])
        first_sends_ns, line.sends_ns = line.sends_ns, []
        for data in second[: min(unparsed, len(second) - 1)]:
            line.read(data)
        line.loop._work(math.inf, may_parse=True)
        numbers = [bisect(first_sends_ns, each) for each in line.first.record.times_ns]
        assert findings(line.first, *line.first_errors, numbers) == read_plainly(first)
        assert first_sends_ns[-1] < line.second.record.sent_ns
        line.reply = line.second
        assert line.receive(second[len(line.sends_ns) :]) == read_plainly(second)
        assert line.loop.backlog_bytes == 0


def test_only_the_compiled_reader_vouches_for_an_end_and_then_nothing_is_parsed_before_the_send(reader):
    with Relay() as line:
        line.read_first(WHOLE)
        assert (line.is_ahead, line.first.record.tokens) == (reader == "compiled", 0)


@compiled_only
@pytest.mark.parametrize("after", [b"", chunk(text()), b"HTTP/1.1 408 Request Timeout\r\n\r\n"])
def test_reading_goes_on_before_the_send_and_what_it_finds_on_the_connection_prevents_it(reader, after):
    with Relay() as line:
        line.read_first([*WHOLE, after])
        line.loop.run(lambda: line.first_errors)
        assert (line.is_ahead, line.first_errors, line.first.record.tokens) == (False, [None], 2)
        assert not line.connection.is_open


@compiled_only
@pytest.mark.parametrize("header", [b"Connection: close", b"Content-Encoding: gzip"])
def test_nothing_is_sent_ahead_on_a_connection_that_will_close(reader, header):
    with Relay() as line:
        line.read_first([HEAD.replace(CHUNKED, CHUNKED + b"\r\n" + header), *WHOLE[1:]])
        assert not line.is_ahead


@compiled_only
def test_no_end_is_vouched_for_after_a_read_that_python_made_and_has_not_parsed(reader):
    with Relay() as line:
        line.read_first(WHOLE[:2])
        line.deliver(b"%x\r\n" % len(LAST_CHUNK))
        line.connection._read()
        line.read(LAST_CHUNK)  # the content of a chunk
        line.connection.parse_all()
        line.loop._work(math.inf, may_parse=False)
        assert not line.is_ahead


@compiled_only
def test_a_loop_that_is_out_of_memory_frees_an_ended_reply_before_it_parses_others(reader, monkeypatch):
    with Relay() as line:
        line.read_first(WHOLE[:1])
        line.loop._work(math.inf, may_parse=True)
        line.read_first(WHOLE[1:])
        line.loop.backlog.append(lambda: pytest.fail("the reading waits for this"))
        monkeypatch.setattr(loop, "_BACKLOG_BYTES", 0)
        line.loop._work(0, may_parse=False)
        assert (line.first_errors, line.loop.backlog_bytes) == ([None], 0)


@compiled_only
def test_a_close_that_crosses_a_request_sent_ahead_loses_that_one_alone(reader):
    with Relay() as line:
        line.read_first(WHOLE)
        line.read(b"")
        line.loop.run(lambda: line.is_lost)
        assert (line.first_errors, line.first.record.tokens, line.is_lost) == ([None], 2, True)


@compiled_only
def test_a_request_sent_ahead_is_completed_if_the_socket_takes_only_a_part(reader):
    with Relay(message=b"0123456789") as line:
        line.connection._write = lambda message: (time.monotonic_ns(), message[line.near.send(message[:4]) :])
        line.read_first(WHOLE)
        line.loop.run(lambda: line.first_errors and not line.connection._is_sending)
        assert line.is_ahead and line.far.recv(10, socket.MSG_WAITALL) == line.message


@compiled_only
def test_only_a_small_request_that_is_due_and_will_not_be_cancelled_goes_ahead(reader, monkeypatch):
    heads, sends, send = threading.Semaphore(0), [], Connection.send
    take_head = Framing.on_headers_complete

    def script(seen):  # an end is vouched for only once the head is parsed
        assert heads.acquire(timeout=60)
        yield from plain(seen)

    def noting(connection, exchange):
        sends.append(connection._ahead is not None)
        send(connection, exchange)

    small, large = Prompt([1000] * 10), Prompt([1000] * SLICE_BYTES)
    turns = [
        [Turn(small, 5)],
        [Turn(small, 5), Turn(small, 5, think_s=0.01)],
        [Turn(large, 5)],
        [Turn(small, 5)],
    ]
    turns.append([Turn(small, 5, cancel_after_tokens=2)])
    with ScriptedServer(script) as server, driver_for(server.url) as driver:
        monkeypatch.setattr(Framing, "on_headers_complete", lambda self: take_head(self) or heads.release())
        monkeypatch.setattr(Connection, "send", noting)
        done = run(driver, list(map(Conversation, turns))).done
    assert sends == [False, True, False, False, True, False]
    assert [(each.outcome, each.tokens) for each in done] == [(OK, 5)] * 5 + [(CANCELLED, 2)]
    assert len({seen.port for seen in server.measured}) == 1
    for before, after in pairwise(done):
        assert before.end_ns < after.start_ns == after.sent_ns < after.times_ns[0]
    assert done[1].facts["send_delay_ms"] == (done[1].sent_ns - done[0].end_ns) / 1e6
