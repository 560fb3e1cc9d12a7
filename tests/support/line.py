"""One real connection whose far end is a test's, responses to send it, and what they should read as."""

import contextlib
import select
import socket
import time
from bisect import bisect
from itertools import pairwise
from types import SimpleNamespace

import httptools
import pytest
from hypothesis import strategies as st

from profile_generation.client.apis.table import APIS
from profile_generation.client.body import Body
from profile_generation.client.reply import Reply
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.connection import Connection
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.loop import READ, Loop
from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.recorder import RequestRecord
from tests.support.scripted_server import DONE, delta, event, text, usage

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

    leaves_open, reuse = False, True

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

    def note_tokens(self, *_):
        self.tokens_when_freed.append(self.reply.record.tokens)

    def release(self, connection, successor):
        if successor:
            connection.send(successor)

    def lost(self, *_):
        pass

    def conclude(self, _, error, __):
        self.errors.append(error)

    def deliver(self, data):
        self.far.sendall(data) if data else self.far.shutdown(socket.SHUT_WR)
        assert select.select([self.near], [], [], 60)[0]

    def read(self, data):
        """It arrives and is read as the loop would, but nothing is parsed."""
        self.sends_ns.append(time.monotonic_ns())
        self.deliver(data)
        ready = [(self.near.fileno(), READ)]
        if not self.loop.inboxes or self.loop._fill_inboxes(ready):
            self.connection._read()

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


compiled_only = pytest.mark.parametrize("reader", ["compiled"], indirect=True)
