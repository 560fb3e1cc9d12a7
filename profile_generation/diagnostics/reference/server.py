"""A loopback server that streams tokens on a schedule and notes when it really did.

    python -m profile_generation.diagnostics.reference.server --port 8000 --first-token-ms 50 --gap-ms 25

It speaks the OpenAI API as the model `oracle`. `GET /truth` returns the requests finished since the last
such call. `GET /ticks/TAG/N` streams N tokens as bare bytes, for engines that only pass them on.

A request counts from the kernel's receive time and a chunk from just before its `send`. So when this server
is late, the truth is late too, and no client is blamed for it.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import os
import selectors
import socket
import ssl
import struct
import sys
import threading
import time
from array import array
from collections.abc import Sequence

import httptools
import msgspec

from profile_generation.diagnostics.reference import replies
from profile_generation.diagnostics.reference.pacer import Pacer, Stream
from profile_generation.diagnostics.reference.replies import Schedule
from profile_generation.system.limits import raise_file_limit

_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")


class Served(msgspec.Struct, gc=False):
    """One finished request, on the machine's monotonic clock."""

    tag: int | None
    prompt_tokens: int
    output_tokens: int
    arrived_ns: int
    #: An array in the server, which takes a fifth of a list's memory.
    chunk_ns: Sequence[int]


class _Tls:
    """TLS over bytes that we read ourselves, so that a request keeps its kernel stamp."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, received: bytes) -> tuple[bytes, bytes]:
        """The plain bytes so far, and what the handshake has to send."""
        self._incoming.write(received)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError):
            while record := self._ssl.read(1 << 14):
                plain += record
        return plain, self._outgoing.read()

    def encrypt(self, plain: bytes) -> bytes:
        self._ssl.write(plain)
        return self._outgoing.read()


class _Connection:
    """One client socket. httptools calls the `on_` methods."""

    def __init__(self, server: Server, client: socket.socket) -> None:
        self.server, self.socket = server, client
        self.tls = _Tls(server.tls) if server.tls else None
        self.parser = httptools.HttpRequestParser(self)
        self.url, self.body, self.read_ns = b"", b"", 0
        self.is_replying = False

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        if self.is_replying:
            raise ValueError("a request before the last one's reply")
        url, body, self.url, self.body = self.url, self.body, b"", b""
        try:
            self._answer(url.decode(), body)
        except (ValueError, msgspec.DecodeError) as error:
            self._send(replies.refusal(400, str(error)))

    def _answer(self, path: str, body: bytes) -> None:
        schedule = self.server.schedule
        if path in ("/v1/completions", "/v1/chat/completions"):
            asked = msgspec.json.decode(body, type=replies.Body)
            if asked.model != replies.MODEL:
                return self._send(replies.refusal(404, f"the model is '{replies.MODEL}'"))
            prompt_tokens, tokens = asked.prompt_tokens(), asked.output_tokens()
            script = replies.completion(schedule, "chat" in path, asked.form(), prompt_tokens, tokens)
            served = Served(None, prompt_tokens, tokens, self.read_ns, ())
            return self._send(replies.STREAM_HEAD if asked.stream else b"", script, served)
        if path.startswith("/ticks/"):
            tag, tokens = map(int, path.split("/")[2:])
            return self._send(b"", replies.ticks(schedule, tokens), Served(tag, 0, tokens, self.read_ns, ()))
        if path == "/truth":
            finished, self.server.finished = self.server.finished, []
            return self._send(replies.whole(200, finished))
        if path == "/v1/models":
            models = [{"id": replies.MODEL, "object": "model"}]
            return self._send(replies.whole(200, {"object": "list", "data": models}))
        return self._send(
            replies.whole(200, {}) if path == "/health" else replies.refusal(404, "no such path")
        )

    def _send(self, head: bytes, script: replies.Script = (), served: Served | None = None) -> None:
        def ended(chunk_ns: array[int]) -> None:
            self.is_replying = False
            if served is not None:
                served.chunk_ns = chunk_ns
                self.server.finished.append(served)

        self.is_replying = True
        stream = Stream(self.socket.send, self.tls.encrypt if self.tls else None, ended)
        self.server.pacer.add(stream, head, script, self.read_ns)


class Server:
    def __init__(self, schedule: Schedule, port: int, tls: ssl.SSLContext | None = None) -> None:
        self.schedule, self.tls = schedule, tls
        self.finished: list[Served] = []
        self.listener = socket.create_server(("127.0.0.1", port), backlog=65535)
        self.listener.setblocking(False)
        if sys.platform == "linux":  # accepted sockets inherit it, so data that precedes `accept` has a time
            self.listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            with contextlib.suppress(OSError):  # BBR paces its sends, so a chunk could leave after its note
                self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.listener, selectors.EVENT_READ)
        self.pacer = Pacer()

    def serve_forever(self) -> None:
        while True:
            for key, _ in self._selector.select(self.pacer.wait_s()):
                if key.data is None:
                    self._accept()
                else:
                    self._read(key.data)
            self.pacer.send_due()

    def _accept(self) -> None:
        """Without a free descriptor the server ends, rather than serve fewer streams than it seems to."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                client = self.listener.accept()[0]
                client.setblocking(False)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._selector.register(client, selectors.EVENT_READ, _Connection(self, client))

    def _read(self, connection: _Connection) -> None:
        try:
            data, control, _, _ = connection.socket.recvmsg(1 << 16, socket.CMSG_SPACE(_TIMESPEC.size))
            connection.read_ns = _arrival_ns(control[0][2]) if control else time.monotonic_ns()
            plain = data
            if connection.tls:
                plain, handshake = connection.tls.decrypt(data)
                if handshake:
                    connection.socket.sendall(handshake)  # it is small enough for an empty buffer
            connection.parser.feed_data(plain)
        except BlockingIOError:
            return
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade):
            data = b""
        if not data:
            self._selector.unregister(connection.socket)
            connection.socket.close()


def _arrival_ns(stamp: bytes) -> int:
    """A kernel receive time, moved from the wall clock to the monotonic one."""
    seconds, nanos = _TIMESPEC.unpack(stamp)
    while True:
        before, wall, after = time.monotonic_ns(), time.time_ns(), time.monotonic_ns()
        if after - before < 100_000:  # else we were interrupted between the two clocks
            return int(min(seconds * 10**9 + nanos - wall, 0) + (before + after) // 2)


def _exit_when_stdin_closes() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=0, help="default: a free one")
    parser.add_argument("--child", action="store_true", help="exit when standard input closes")
    parser.add_argument("--tls", metavar="PEM", help="serve HTTPS, with the key and certificate in this file")
    for name, value in dataclasses.asdict(Schedule()).items():
        parser.add_argument(
            "--" + name.replace("_", "-"), type=type(value), default=value, help=f"default: {value}"
        )
    arguments = vars(parser.parse_args())
    port, child, pem = (arguments.pop(name) for name in ("port", "child", "tls"))
    for name, value in arguments.items():
        least = 1 if isinstance(value, int) else 0
        if not least <= value <= 1e6:
            parser.error(f"--{name.replace('_', '-')}: expected a number from {least} to 1000000")
    raise_file_limit()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if pem else None
    try:
        if tls:
            tls.load_cert_chain(pem)
    except OSError as error:
        parser.error(f"--tls: expected a PEM file with a private key and its certificate, but {pem}: {error}")
    try:
        server = Server(Schedule(**arguments), port, tls)
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port}: {error}")
    if child:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    print(f"{'https' if tls else 'http'}://127.0.0.1:{server.listener.getsockname()[1]}", flush=True)
    gc.freeze()
    try:
        server.serve_forever()
    except OSError as error:
        sys.exit(
            f"the reference server stopped: {error.strerror}. Raise the limit on open files (ulimit -Hn)."
        )
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
