"""The waits for a CPU: the arithmetic on chosen times, and the sampling on real processes."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis.host import why_unseen
from profile_generation.diagnostics.doctor import host_load
from profile_generation.monitor.handle import Monitor
from profile_generation.monitor.waits import Account, Interval
from profile_generation.store.samples import from_readings
from profile_generation.system import scheduler
from profile_generation.system.listener import server_tree
from profile_generation.system.scheduler import CpuTimes, ThreadTimes
from profile_generation.system.tree import Tree
from tests.support.recordings import ns


def interval(threads, cpus, others_ms, stolen_ms=0, throttled_ms=0):
    """100 ms, in which each thread ran and waited for a pair of ms."""
    own_ms = sum(run_ms for run_ms, _ in threads)
    unused = CpuTimes(ns(100 * cpus - own_ms - others_ms), ns(stolen_ms))
    times = [ThreadTimes(ns(run_ms), ns(wait_ms)) for run_ms, wait_ms in threads]
    return Interval(ns(100), times, cpus, unused, ns(own_ms), ns(throttled_ms))


def account_of(*intervals):
    account = Account()
    for each in intervals:
        account.add(each)
    return account


CASES = {
    "a neighbour on the one thread's core": (interval([(90, 10)], 1, 10), 10),
    "a neighbour that delays each of two threads in turn": (interval([(95, 5)] * 2, 2, 10), 10),
    "neighbours on cores that nobody needs": (interval([(100, 0)], 64, 3000), 0),
    "twice as many threads as cores": (interval([(50, 50)] * 8, 4, 0), 0),
    "the same on 64 cores, with a daemon": (interval([(49.75, 50.25)] * 128, 64, 32), 0.5),
    "the same with a neighbour that takes a tenth": (interval([(45, 55)] * 8, 4, 40), 10),
    "sleeping threads that wake together": (interval([(0.5, 1)] * 40, 2, 100), 1),
    "our own quota": (interval([(60, 40)], 64, 3000, throttled_ms=40), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_only_the_wait_that_others_caused_counts(name):
    one, held_ms = CASES[name]
    assert account_of(one).held_ns == pytest.approx(ns(held_ms), abs=1000)


def test_a_long_wait_counts_whole_although_it_shows_only_when_it_ends():
    assert account_of(*[interval([], 1, 100)] * 3, interval([(90, 310)], 1, 10)).held_ns == ns(310)


def test_steal_counts_as_far_as_it_fell_on_the_busiest_thread():
    assert account_of(interval([(80, 0)], 64, 0, stolen_ms=20)).stolen_ns == ns(20)
    assert account_of(interval([(99, 0)] * 64, 64, 0, stolen_ms=64)).stolen_ns == ns(1)


@given(st.lists(st.integers(-10, 10), min_size=50, max_size=50))
def test_the_kernels_rounding_does_not_add_up_to_a_neighbour(errors_ms):
    steps_ms = np.diff(errors_ms, prepend=0).tolist()
    account = account_of(*(interval([(50, 50)] * 2, 1, step_ms) for step_ms in steps_ms))
    assert account.held_ns <= ns(10) and account.wait_ns == ns(5000)


@pytest.fixture
def watching(monkeypatch):
    monkeypatch.delenv(scheduler.SWITCH_VARIABLE)


@pytest.fixture
def spinner():
    """Starts a process that computes on our first core, after some Python of its own. It prints one line."""
    started = []

    def start(code="print(0, flush=True)", env=None):
        pin = f"import os, socket\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
        command = [sys.executable, "-Sc", f"{pin}\n{code}\nwhile True: pass"]
        env = {**os.environ, **(env or {})}
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=env, start_new_session=True))
        return started[-1].pid, int(started[-1].stdout.readline())

    yield start
    for each in started:
        each.kill()
        each.communicate()


def sampled(tmp_path, start_trees, address=None, count=1, run_ms=0):
    """The samples of a point that lasts until the first tree's root has run for `run_ms`."""
    trees = [Tree() for _ in range(count)]
    monitor = Monitor(trees, (), tmp_path / "monitor.log")
    try:
        for tree in trees:
            tree.root_pid = start_trees(env=tree.environment)[0]
        monitor.update_trees(trees)
        monitor.loaded(None, address)
        monitor.begin()
        until_ns = scheduler.process_run_ns(trees[0].root_pid) + ns(run_ms)
        while scheduler.process_run_ns(trees[0].root_pid) < until_ns:
            time.sleep(0.02)
        return from_readings(monitor.collect())
    finally:
        monitor.close()


LISTEN = "s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True)"


@pytest.mark.parametrize("way", ["in-process", "--server-cmd", "--url"])
def test_a_real_neighbour_holds_up_the_engine_however_it_is_reached(watching, spinner, tmp_path, way):
    spinner()
    address = ("localhost", spinner(LISTEN)[1]) if way == "--url" else None
    found = sampled(tmp_path, spinner, address, count=1 + (way == "--server-cmd"), run_ms=150)
    # The neighbour gets as much of the core as the engine does, and a busy machine only adds to that.
    assert 50 < found.engine_held_ms[-1] <= found.engine_wait_ms[-1] and why_unseen(found) is None
    assert found.client_held_ms[-1] > 50 if way != "in-process" else np.isnan(found.client_held_ms).all()


def test_a_server_elsewhere_leaves_the_engine_unseen_and_the_client_seen(watching, spinner, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        found = sampled(tmp_path, spinner, unheard.getsockname())
    assert "not found on this machine" in why_unseen(found) and found.client_wait_ms[-1] >= 0


def test_only_a_listener_on_that_address_is_the_server(spinner):
    pid, port = spinner(LISTEN)
    assert server_tree("127.0.0.1", port).root_pid == pid
    # These are only compared with the machine's addresses.
    assert server_tree("127.0.0.2", port) is server_tree("elsewhere.invalid", port) is None
    tunnel_port = spinner(f"open('/proc/self/comm', 'w').write('ssh'); {LISTEN}")[1]
    assert server_tree("127.0.0.1", tunnel_port) is None


def test_the_switch_leaves_the_waits_unknown_and_says_so(spinner, tmp_path):
    found = sampled(tmp_path, spinner)
    assert scheduler.SWITCH_VARIABLE in why_unseen(found) and np.isnan(found.engine_held_ms).all()


@pytest.mark.parametrize("schedstat", [b"", b"0 0 0\n"])
def test_a_kernel_without_the_count_is_said(watching, monkeypatch, schedstat):
    read = scheduler._read
    monkeypatch.setattr(scheduler, "_read", lambda path, *n: schedstat if "sched" in path else read(path, *n))
    assert "this kernel does not say" in host_load().text and host_load().remedy is None


@pytest.mark.parametrize(
    ("used", "pressure", "stolen", "remedy"),
    [(0.1, 0.01, 0, None), (0.9, 0, 0, "top"), (0.1, 0.997, 0, "top"), (0.1, 0, 0.2, "dedicated")],
)
def test_doctor_names_a_busy_host(watching, monkeypatch, used, pressure, stolen, remedy):
    clock_ns = [1]
    monkeypatch.setattr(time, "monotonic_ns", lambda: clock_ns[-1])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock_ns.append(ns(1000 * seconds)))
    monkeypatch.setattr(scheduler, "pressure_ns", lambda: pressure * clock_ns[-1])
    monkeypatch.setattr(
        scheduler, "cpu_times", lambda: {0: CpuTimes((1 - used) * clock_ns[-1], stolen * clock_ns[-1])}
    )
    check = host_load()
    assert f"use {used} of 1 cores; CPU pressure {pressure:.0%}, steal {stolen:.0%}" in check.text
    assert remedy in check.remedy if remedy else check.remedy is None
