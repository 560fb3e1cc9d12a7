"""However a connection puts off or cuts short its parsing, a response reads as if each read were parsed at once."""

import contextlib
import importlib.util
import select
import socket
import sys
import time
from bisect import bisect
from itertools import pairwise
from types import SimpleNamespace

import httptools
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from profile_generation.client.apis.table import APIS
from profile_generation.client.body import Body
from profile_generation.client.reply import Reply
from profile_generation.client.transport import connection, inbox
from profile_generation.client.transport.build_reader import build
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.connection import Connection, Exchange
from profile_generation.client.transport.loop import _BATCH, READ, Loop
from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.recorder import RequestRecord
from tests.support.scripted_server import DONE, delta, event, text, usage
from tests.support.typed_streams import STREAMS, sse

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
ODD_HEADS = [
    HEAD.replace(b"text/event-stream", b"a/b"),
    HEAD.replace(b"200", b"503"),
    b"HTTP/1.1 100 Continue\r\n\r\n" + HEAD,
]
CHUNKED, LAST_CHUNK = b"Transfer-Encoding: chunked", b"0\r\n\r\n"


def chunk(content, size=b"%x"):
    return size % len(content) + b"\r\n" + content + b"\r\n"


EVENTS = [text(" a"), delta(content="語"), text(" b").replace(b"\n", b"\r\n"), b"event: x\n" + text(" c")]
ODD_EVENTS = [
    *(text("", "length"), usage(3), DONE, event(error="boom"), b"event: error\ndata: no\n\n", b"data: {\n\n"),
    *(
        b": ping\n\n",
        b"data:" + text()[6:],
        b"\xef\xbb\xbf" + text(),
        b"data: \n\n",
        b"\n",
        b"event: error\n",
    ),
    *(
        text()[:-1],
        text()[:-2] + b"\r\r",
        text()[:-2] + b"\r\r\n\n",
        b"data: {\ndata: }\n\n",
        b"data: x\r\r\n\n",
    ),
    *(text()[:9], chunk(text()), LAST_CHUNK, text(" d") * 2),
]
contents = st.sampled_from(EVENTS) | st.sampled_from(EVENTS + ODD_EVENTS)
chunks = st.builds(chunk, contents, st.sampled_from([b"%x", b"%x", b"%X", b"%08x", b"%x;a=b"]))


@st.composite
def responses(draw):
    """A response's reads: mostly a chunk each, with some joined and some cut anywhere."""
    ending = draw(
        st.sampled_from([chunk(DONE) + LAST_CHUNK, LAST_CHUNK, b"0\r\nA: b\r\n\r\n", b"zz\r\n", b"5"])
    )
    body = [*draw(st.lists(chunks, min_size=2, max_size=10)), ending]
    # A body that is not chunked may look as if it were.
    length = b"Content-Length: %d" % len(b"".join(body[: draw(st.integers(0, len(body)))]))
    framing = draw(st.sampled_from([CHUNKED] * 6 + [length, b"Connection: close"]))
    head = draw(st.sampled_from([HEAD] * 5 + ODD_HEADS)).replace(CHUNKED, framing)
    parts = [head, *body]
    whole = b"".join(parts)
    borders = {len(b"".join(parts[:n])) for n in range(len(parts))}
    joined = draw(st.sets(st.sampled_from(sorted(borders)), max_size=2))
    near = st.builds(sum, st.tuples(st.sampled_from(sorted(borders)), st.integers(-4, 6)))
    cuts = (borders - joined) | draw(st.sets(near | st.integers(0, len(whole)), max_size=3))
    return [whole[a:b] for a, b in pairwise([0, *sorted(n for n in cuts if 0 < n < len(whole)), None])]


def new_reply(api="completions"):
    reader = APIS[api].reader
    return Reply(RequestRecord(0, 0, 1, 50), keep_text=True, reader=reader and reader())


def findings(reply, error, read_numbers):
    found = list(reply.record.big_chunks), "".join(reply.text), reply.usage, reply.finish_reason, reply.done
    return error and error.cause, read_numbers, *found


def read_plainly(reads):
    """Each read goes through the HTTP parser and the event parser as it comes. Its number is its time."""
    reply, pieces, bodies, ended, error = new_reply(), [], [], [], None
    whole = b"".join(reads)
    callbacks = SimpleNamespace(
        on_body=pieces.append,
        on_headers_complete=lambda: bodies.append(
            Body(reply, parser.get_status_code(), b"event-stream" in whole)
        ),
        on_message_complete=lambda: ended.append(parser.get_status_code() >= 200),
    )
    parser = httptools.HttpResponseParser(callbacks)
    try:
        for number, data in enumerate(reads, 1):
            parser.feed_data(data)
            while pieces:
                bodies[-1].feed([(pieces.pop(0), number, 0, 0)])
            if any(ended):
                break
        bodies[-1].end(number, complete=any(ended) or b"Connection: close" in whole)
    except httptools.HttpParserError:
        error = RequestError("bad_response", "")
    except RequestError as raised:
        error = raised
    return findings(reply, error, list(reply.record.times_ns))


class Line(contextlib.ExitStack):
    """A real connection whose far end is the test's, and which has sent its request."""

    leaves_open = False

    def __init__(self, api="completions", tls=None):
        super().__init__()
        self.loop = self.enter_context(contextlib.closing(Loop(Clock())))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.near = self.enter_context(socket.create_connection(listener.getsockname()))
            self.far = self.enter_context(listener.accept()[0])
        self.far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.near.setblocking(False)
        self.loop.clock.ask_for_stamps(self.near)
        self.reply, self.errors, self.tokens_when_freed, self.sends_ns = new_reply(api), [], [], []
        self.connection = Connection(self.loop, SimpleNamespace(socket=self.near, tls=tls, began_ns=0), self)
        self.connection.send(Exchange(b"?", self.reply, 0, ended=None, freed=self.note_tokens))

    def note_tokens(self, _):
        self.tokens_when_freed.append(self.reply.record.tokens)

    def release(self, _):
        pass

    def lost(self, *_):
        pass

    def conclude(self, _, error, __):
        self.errors.append(error)

    def deliver(self, data):
        self.far.sendall(data) if data else self.far.shutdown(socket.SHUT_WR)
        assert select.select([self.near], [], [], 60)[0]

    def receive(self, reads, parse_before=()):
        """Each arrives after the one before was read, and then the far end closes."""
        waiting = [*reads, b""]

        def is_over():
            if waiting and self.connection.exchange:
                if len(self.sends_ns) in parse_before:
                    self.loop.backlog.append(self.connection.parse_all)
                self.sends_ns.append(time.monotonic_ns())
                self.deliver(waiting.pop(0))
            elif not self.errors:
                self.loop.call_at(0, lambda: None)
            return self.errors

        self.loop.run(is_over)
        (error,) = self.errors
        return findings(
            self.reply, error, [bisect(self.sends_ns, each) for each in self.reply.record.times_ns]
        )


@pytest.fixture(scope="module", params=["python", "compiled"])
def reader(request, tmp_path_factory):
    module = None
    if request.param == "compiled":
        library = build(tmp_path_factory.mktemp("reader"), "-Wall", "-Wextra", "-Werror")
        spec = importlib.util.spec_from_file_location("_reader", library)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    # The clock keeps the kernel stamping. No pause of a busy machine may pass for a stream that was left open.
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Clock()):
        patch.setattr(inbox, "compiled", module)
        patch.setattr(connection, "_GRACES_NS", (10**12, 10**12))
        with Line() as line:  # the kernel may take a moment to begin
            line.deliver(b"?")
            while not line.near.recvmsg(1, 64)[1]:
                line.deliver(b"?")
        yield request.param


@pytest.mark.parametrize("reader", ["compiled"], indirect=True)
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
            line.deliver(data)
            line.connection._read()
            assert (len(timers), len(line.loop.backlog)) == (data.endswith(LAST_CHUNK), 1)
        timers[0][1]()
        assert line.tokens_when_freed == [0]


@pytest.mark.parametrize("reader", ["compiled"], indirect=True)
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
            line.deliver(data)
            for _ in (
                line.loop._fill_inboxes([(fd := line.near.fileno(), READ)]) if line.loop.inboxes else [0]
            ):
                line.connection._read()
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
            line.sends_ns.append(time.monotonic_ns())
            line.deliver(data[::-1])
            line.connection._read()
        assert not decrypted
        line.loop.run(lambda: line.errors)
        assert (line.errors, line.loop.backlog_bytes) == ([None], 0)
    assert [bisect(line.sends_ns, each) for each in line.reply.record.times_ns] == [2, 3, 4]
