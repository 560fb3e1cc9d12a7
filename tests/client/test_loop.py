"""The order in which the client's loop reads, runs timers and parses."""

import contextlib
import socket
import time
from functools import partial

import pytest

from profile_generation.client.transport import loop as loop_module
from profile_generation.client.transport.clock import Clock
from profile_generation.client.transport.loop import READ, Loop


@pytest.fixture
def loop():
    with contextlib.closing(Loop(Clock())) as loop:
        yield loop


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def test_a_chunk_is_read_while_earlier_ones_wait_to_be_parsed(loop, ends):
    (near, far), happened = ends, []

    def parse(data):
        happened.append(data)
        if data == b"first":
            far.send(b"new")
        time.sleep(0.002)

    for data in (b"first", b"second", b"third"):
        loop.backlog.append(partial(parse, data))
    loop.watch(near.fileno(), READ, lambda: happened.append(near.recv(16)))
    loop.run(lambda: len(happened) == 4)
    assert happened == [b"first", b"new", b"second", b"third"]


def test_a_send_goes_before_parsing_and_checks_and_deferred_parsing_after_it(loop):
    happened = []
    loop.deferred.append(lambda: happened.append("deferred"))
    loop.backlog.append(lambda: happened.append("parse"))
    loop.check_at(0, lambda: happened.append("check"))
    loop.call_at(1, lambda: happened.append("send"))
    loop.run(lambda: len(happened) == 4)
    assert happened == ["send", "parse", "check", "deferred"]


@pytest.mark.parametrize("queue", ["backlog", "deferred"])
def test_reading_waits_for_a_parser_that_is_far_behind(loop, ends, queue):
    near, far = ends
    waiting_bytes = []

    def parse():
        loop.backlog_bytes -= 16 << 20
        time.sleep(0.002)

    def flood():
        waiting_bytes.append(loop.backlog_bytes)
        getattr(loop, queue).extend([parse] * 3)
        loop.backlog_bytes += 48 << 20

    far.send(b"never taken, so always ready")
    loop.watch(near.fileno(), READ, flood)
    loop.run(lambda: len(waiting_bytes) == 10)
    assert (max(waiting_bytes), loop.backlog_bytes) == (64 << 20, 0)


def test_memory_that_only_a_timer_frees_does_not_hold_the_loop(loop):
    def wait_for_more():
        loop.deferred.append(wait_for_more)

    wait_for_more()
    loop.backlog_bytes = 128 << 20
    loop.call_at(time.monotonic_ns() + 5_000_000, lambda: setattr(loop, "backlog_bytes", 0))
    loop.run(lambda: not loop.backlog_bytes)
    assert loop.deferred == [wait_for_more]


def test_a_pause_of_this_process_is_noted_as_lag_though_no_read_was_late(loop):
    noted, over = [], []
    loop.call_at(time.monotonic_ns() + 1_000_000, lambda: time.sleep(0.06))
    loop.call_at(time.monotonic_ns() + 30_000_000, lambda: over.append(True))
    loop.run(lambda: over, lambda name, _, value: noted.append((name, value)))
    assert max(value for name, value in noted if name == "client_lag_ms") >= 60


def test_with_a_crowd_each_sweep_takes_its_share_of_what_is_deferred_oldest_first(loop, ends, monkeypatch):
    monkeypatch.setattr(loop_module, "_CROWD", 1)
    loop.watch(ends[0].fileno(), READ, None)
    loop.deferred += range(40)
    loop.crowd_wait_ns = 400_000_000
    loop._sweep_regularly()
    assert (list(loop.backlog), loop.deferred) == (list(range(10)), list(range(10, 40)))


@pytest.mark.parametrize("sweeps", [3, 10])
def test_a_crowd_that_falls_silent_is_parsed_within_its_wait(loop, ends, monkeypatch, sweeps):
    monkeypatch.setattr(loop_module, "_CROWD", 1)
    loop.watch(ends[0].fileno(), READ, None)
    loop.deferred += range(4096)
    loop.crowd_wait_ns = sweeps * loop_module._SWEEP_PERIOD_NS
    for _ in range(sweeps):
        assert loop.deferred
        loop._sweep_regularly()
    assert (list(loop.backlog), loop.deferred) == (list(range(4096)), [])
