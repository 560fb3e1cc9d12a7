"""However a connection puts off or cuts short its parsing, a response reads as if each read were parsed at once."""

import select
import sys
import time
from bisect import bisect
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from profile_generation.client.body import Body
from profile_generation.client.transport import inbox
from profile_generation.client.transport.loop import _BATCH, READ
from tests.support.line import EVENTS, HEAD, LAST_CHUNK, Line, chunk, compiled_only, read_plainly, responses
from tests.support.scripted_server import DONE, delta, text
from tests.support.typed_streams import STREAMS, sse


@compiled_only
def test_a_library_that_was_built_from_another_source_is_not_used(reader, monkeypatch):
    name = f"{inbox.__package__}._reader"
    monkeypatch.setitem(sys.modules, name, inbox.compiled)
    assert inbox._load_reader() is inbox.compiled
    monkeypatch.setattr(inbox, "source_checksum", lambda: inbox.compiled.source_checksum() + 1)
    assert inbox._load_reader() is None
    monkeypatch.setitem(sys.modules, name, SimpleNamespace())  # one that lacks today's functions
    assert inbox._load_reader() is None


@settings(max_examples=150)
@given(responses(), st.sets(st.integers(0, 12)))
@example([HEAD, chunk(text()), b"1", chunk(text()), LAST_CHUNK], {2})
@example([HEAD, b"%x\r\n" % len(chunk(text())), chunk(text()), b"\r\n", chunk(DONE), LAST_CHUNK], {1})
@example([HEAD, chunk(b"event: error\n"), chunk(text()), LAST_CHUNK], {1})
@example([HEAD, chunk(text()[:9]), chunk(text()), chunk(text()), chunk(DONE), LAST_CHUNK], set())
@example([HEAD.replace(b"200", b"503"), chunk(text()), LAST_CHUNK], set())
@example([HEAD, chunk(text()), chunk(b"\xef\xbb\xbf" + text()), chunk(DONE), LAST_CHUNK], set())
def test_every_response_reads_as_if_parsed_at_once(reader, reads, parse_before):
    with Line() as line:
        assert line.receive(reads, parse_before) == read_plainly(reads)
        assert line.loop.backlog_bytes == 0


@pytest.mark.parametrize("content", EVENTS)
def test_only_the_compiled_reader_spares_the_parser_an_ordinary_event(reader, content, monkeypatch):
    parsed, feed = [], Body.feed
    monkeypatch.setattr(Body, "feed", lambda body, parts: parsed.extend(parts) or feed(body, parts))
    with Line() as line:
        error, read_numbers, *_ = line.receive([HEAD, *[chunk(content)] * 40, chunk(DONE) + LAST_CHUNK])
    assert (error, read_numbers, line.reply.record.facts["reads"]) == (None, list(range(2, 42)), 42)
    assert sum(isinstance(part, tuple) for part in parsed) == (1 if reader == "compiled" else 41)


@pytest.mark.parametrize("api", STREAMS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@settings(max_examples=10)
@given(parse_before=st.sets(st.integers(0, 40)))
def test_typed_events_read_alike_with_either_reader(reader, api, newline, parse_before):
    steps = STREAMS[api]([("think", "hm")] * 10 + [("say", "語")] * 20, cached=4)
    reads = [b"".join(chunk(sse([each]).replace(b"\n", newline)) for each in step) for step in steps]
    with Line(api) as line:
        error, read_numbers, _, said, counts, *end = line.receive([HEAD, *reads, LAST_CHUNK], parse_before)
    assert (error, read_numbers, said, end) == (None, list(range(2, 32)), "語" * 20, ["length", True])
    assert (counts.prompt_tokens, counts.cached_tokens, counts.thinking_tokens) == (10, 4, 10)


def test_events_that_share_a_late_read_are_counted_as_late(reader):
    with Line() as line:
        began_s, wait = time.monotonic(), line.loop._wait

        def wait_late(timeout_ns):
            if len(line.sends_ns) == 3:  # for longer than all gaps so far
                time.sleep(time.monotonic() - began_s + 0.002)
            return wait(timeout_ns)

        line.loop._wait = wait_late
        line.receive([HEAD, chunk(text()), chunk(text()) * 3, chunk(DONE) + LAST_CHUNK])
    line.reply.settle(True, None)
    assert [line.reply.record.facts[name] for name in ("events", "merged_events", "late_events")] == [4, 2, 2]


def test_the_session_is_free_before_the_last_events_are_decoded(reader):
    with Line() as line:
        line.receive([HEAD, chunk(text()) + chunk(DONE) + LAST_CHUNK])
    assert (line.tokens_when_freed, line.reply.record.tokens) == ([0], 1)


def test_only_a_reply_s_end_is_parsed_ahead_of_the_sends(reader):
    with Line() as line:
        timers = []
        line.loop.call_at = lambda *timer: timers.append(timer)
        for data in [HEAD, *[chunk(text())] * 5, chunk(DONE) + LAST_CHUNK]:
            line.read(data)
            assert (len(timers), len(line.loop.backlog)) == (data.endswith(LAST_CHUNK), 1)
        timers[0][1]()
        assert line.tokens_when_freed == [0]


@compiled_only
def test_a_loop_that_is_behind_reads_a_first_token_out_of_turn_but_no_later_one(reader):
    with Line() as line:

        def read_while_behind(data):
            """Returns whether it was read, though the batch of ready sockets is full of others."""
            line.deliver(data)
            deadline_s = time.monotonic() + (60 if len(is_read) < 3 else 0.02)
            while (is_waiting := select.select([line.near], [], [], 0)[0]) and time.monotonic() < deadline_s:
                line.loop._fill_inboxes([(line.far.fileno(), READ)] * _BATCH)
            return not is_waiting

        is_read = []
        for data in [HEAD, chunk(delta(role="assistant")), chunk(text()), chunk(text())]:
            is_read.append(read_while_behind(data))
    assert is_read == [True, True, True, False]


def test_a_connection_that_is_closed_leaves_nothing_for_the_next_with_its_number(reader):
    with Line() as line:
        for data in [HEAD, chunk(text())]:
            line.read(data)
        fd = line.near.fileno()
        assert line.loop.backlog_bytes
        line.connection.close()
        line.loop.run(lambda: True)
        assert line.loop.backlog_bytes == 0
        assert reader == "python" or line.loop._fill_inboxes([(fd, READ)]) == [(fd, READ)]


def test_in_a_crowd_reads_over_tls_keep_their_own_stamps_though_decrypted_together(reader):
    decrypted = []
    tls = SimpleNamespace(encrypt=bytes, decrypt=lambda data: (decrypted.append(data) or data[::-1], False))
    with Line(tls=tls) as line:
        line.loop.is_crowded = True
        for data in [HEAD, *[chunk(text())] * 3, chunk(DONE) + LAST_CHUNK]:
            line.read(data[::-1])
        assert not decrypted
        line.loop.run(lambda: line.errors)
        assert (line.errors, line.loop.backlog_bytes) == ([None], 0)
    assert [bisect(line.sends_ns, each) for each in line.reply.record.times_ns] == [2, 3, 4]
