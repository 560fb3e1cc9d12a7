"""Connections that the server closes while they are idle."""

import socket
import threading
import time

import pytest

from profile_generation.client.dialect import Dialect
from profile_generation.client.reply import Reply
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.dial import find_address
from profile_generation.client.transport.exchange import Exchange
from profile_generation.client.transport.loop import Loop
from profile_generation.client.transport.pool import Pool
from profile_generation.protocol.plan import Prompt
from profile_generation.protocol.recorder import RequestRecord
from tests.support.scripted_server import MODEL, ScriptedServer, load_for


class HangingUp(ScriptedServer):
    def __init__(self):
        super().__init__()
        self.endpoint = load_for(self.url).options["endpoint"]
        self._sockets, self._accepted = [], threading.Semaphore(0)

    def verify_request(self, request, _):
        self._sockets.append(request)
        self._accepted.release()
        return True

    def accepts(self, count):
        return all(self._accepted.acquire(timeout=30) for _ in range(count))

    def hang_up(self, count):
        assert self.accepts(count)
        for each in self._sockets[-count:]:
            each.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def server():
    with HangingUp() as server:
        yield server


@pytest.fixture
def pool(server):
    pool = Pool(Loop(Clock()), server.endpoint, find_address(server.endpoint, 30))
    assert server.accepts(1)  # the connection that found the address
    yield pool
    pool.abandon()
    pool.loop.close()


def test_a_request_that_is_due_avoids_a_connection_whose_close_was_just_read(server, pool):
    pool.prepare(1)
    server.hang_up(1)
    record, ended = RequestRecord(0, 0, 1, 5), []
    message = Dialect(server.endpoint, MODEL, "completions").message(Prompt(text="a"), 5, stream=True)
    exchange = Exchange(message, Reply(record), time.monotonic_ns(), ended.append)
    pool.loop.call_at(0, lambda: pool.submit(exchange))
    pool.loop.run(lambda: ended)
    assert (record.error, "resent" in record.facts, len(server.measured)) == ("", False, 1)


def test_every_connection_that_closed_between_plans_is_replaced_before_the_clock(server, pool):
    count = 260  # more than the loop reads in one batch
    pool.prepare(count)
    server.hang_up(count)
    pool.prepare(count)
    assert server.accepts(count)
