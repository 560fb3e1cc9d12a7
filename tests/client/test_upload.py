"""Large requests on their way to the socket."""

import base64
import contextlib
import random
import socket
import time

import pytest

from profile_generation.client.reply import Reply
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.dial import find_address
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.loop import Loop
from profile_generation.client.transport.pool import Pool
from profile_generation.client.transport.upload import SLICE_BYTES, FilePart, Upload, http_message, slices
from profile_generation.protocol.plan import FileSpan
from profile_generation.protocol.recorder import RequestRecord
from tests.support.scripted_server import ScriptedServer, load_for

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\n"


class Counted:
    """A part that knows how much of it has been fetched."""

    def __init__(self, count):
        self.size_bytes, self.fetched_bytes = count * SLICE_BYTES, 0

    def pieces(self):
        while self.fetched_bytes < self.size_bytes:
            self.fetched_bytes += SLICE_BYTES
            yield b"a" * SLICE_BYTES


def request(part):
    return http_message(HEAD, [b'{"max_tokens": 3, "stream": true, "prompt": "', part, b'"}'])


@contextlib.contextmanager
def pool_for(url, address=None):
    endpoint = load_for(url).options["endpoint"]
    pool = Pool(Loop(Clock()), endpoint, address or find_address(endpoint, 30))
    try:
        yield pool
    finally:
        pool.abandon()
        pool.loop.close()


def submit(pool, message):
    record = RequestRecord(0, 0, 1, 3)
    pool.submit(Exchange(message, Reply(record), time.monotonic_ns(), lambda _: record.facts.update(over=1)))
    return record


def send(pool, message):
    record = submit(pool, message)
    pool.watch(60)
    pool.loop.run(lambda: "over" in record.facts)
    return record


def run_for(pool, duration_s):
    over = []
    pool.loop.check_at(time.monotonic_ns() + round(duration_s * 1e9), lambda: over.append(True))
    pool.loop.run(lambda: over)


@pytest.mark.parametrize("seed", range(20))
def test_slices_hold_every_byte_once_and_none_is_large(seed, tmp_path):
    chance, path = random.Random(seed), tmp_path / "file"
    path.write_bytes(data := chance.randbytes(5 * SLICE_BYTES))
    parts, expected = [], b""
    for _ in range(chance.randrange(1, 8)):
        at, size = chance.randrange(99), chance.randrange(4) * SLICE_BYTES + chance.randrange(3)
        kind, piece = chance.randrange(3), data[at : at + size]
        parts.append(FilePart(FileSpan(str(path), at, size), kind == 2) if kind else piece)
        expected += base64.b64encode(piece) if kind == 2 else piece
    found = list(slices(http_message(HEAD, parts)))
    assert b"".join(found) == HEAD + b"Content-Length: %d\r\n\r\n" % len(expected) + expected
    assert all(0 < len(each) <= SLICE_BYTES for each in found)


def test_uploads_arrive_whole_on_one_connection_and_are_timed():
    with ScriptedServer() as server, pool_for(server.url) as pool:
        records = [
            send(pool, each) for each in (request(Counted(200)), request(b"a" * 99_999), request(b"a"))
        ]
    assert [len(seen.body["prompt"]) for seen in server.measured] == [200 * SLICE_BYTES, 99_999, 1]
    assert len({seen.port for seen in server.measured}) == 1 and not any(each.error for each in records)
    assert records[1].facts["upload_bytes"] == len(request(b"a" * 99_999))
    assert 0 < records[0].facts["upload_wait_ms"] < records[0].facts["upload_ms"]
    assert "upload_ms" not in records[2].facts


@pytest.mark.parametrize("count", [12, 4000], ids=["fits the kernel's buffer", "does not"])
def test_an_upload_is_not_over_while_the_server_has_not_taken_it(count):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        with pool_for("http://127.0.0.1:1", (socket.AF_INET, deaf.getsockname())) as pool:
            record = submit(pool, request(part := Counted(count)))
            run_for(pool, 0.2)
            assert record.sent_ns and "upload_ms" not in record.facts
            assert part.fetched_bytes < 20 << 20


def test_sockets_with_room_are_written_after_the_timers_and_parsing_that_wait():
    with ScriptedServer() as server, pool_for(server.url) as pool:
        pool.prepare(8)
        parts = [Counted(40) for _ in range(8)]
        pool.loop.backlog.append(lambda: fetched.extend(part.fetched_bytes for part in parts))
        records, fetched = [submit(pool, request(part)) for part in parts], []
        pool.loop.call_at(0, lambda: fetched.extend(part.fetched_bytes for part in parts))
        pool.watch(60)
        pool.loop.run(lambda: all("over" in record.facts for record in records))
    assert max(fetched) <= 2 * SLICE_BYTES and not any(record.error for record in records)


@pytest.mark.parametrize("kept_bytes", [0, 3 * SLICE_BYTES])
def test_a_file_that_shrinks_fails_its_request_alone(kept_bytes, tmp_path):
    (path := tmp_path / "rows").write_bytes(b"a" * kept_bytes)
    message = request(FilePart(FileSpan(str(path), 0, 9 * SLICE_BYTES)))
    assert isinstance(message, Upload)
    server = ScriptedServer()
    server.handle_error = lambda *_: None  # it gets half a body
    with server, pool_for(server.url) as pool:
        broken, sound = send(pool, message), send(pool, request(b"a"))
    assert (broken.cause, sound.error) == ("client_file", "") and str(path) in broken.error
