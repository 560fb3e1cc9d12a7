"""The worker's side of the protocol."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import itertools
import os
import platform
import signal
import socket
import sys
import traceback

from profile_generation.errors import UsageError
from profile_generation.protocol.channel import Channel
from profile_generation.protocol.failures import describe, is_out_of_memory
from profile_generation.protocol.messages import (
    Close,
    Driver,
    Failed,
    Hello,
    LoadEngine,
    Progress,
    Recorded,
    Result,
)
from profile_generation.protocol.plan import Plan
from profile_generation.protocol.polling import polling
from profile_generation.protocol.quiet_window import quiet_window, window_facts
from profile_generation.protocol.recorder import Recorder
from profile_generation.worker.engines.registry import open_driver

#: How often ended requests go to the parent, which bounds what a crash loses. Every fifth time, so does progress.
SEND_PERIOD_S = 0.05
SENDS_A_PROGRESS = 5
#: Pickling holds the interpreter lock, so requests go out in small parts, between which the sessions run.
#: Waiting for the lock again takes time too, so the parts grow once there would be too many.
REQUESTS_A_PART, MOST_PARTS = 16, 8
TASKS_SHOWN = 20


def serve(socket_fd: int) -> None:
    os.set_inheritable(socket_fd, False)
    channel = Channel(socket.socket(fileno=socket_fd))
    _show_stacks_on_signal()
    driver = None
    try:
        channel.send(Hello(os.getpid()))
        load = channel.receive()
        assert isinstance(load, LoadEngine)
        try:
            driver = open_driver(load)
            ready = driver.ready()
            ready.process.update(python=platform.python_version(), **window_facts())
            channel.send(ready)
            while isinstance(plan := channel.receive(), Plan):
                channel.send(_run(driver, plan, channel))
        except BaseException as error:  # engines call exit(), too
            traceback.print_exc()
            channel.send(_failure(error))
        if driver is not None:
            try:
                driver.close()
            except BaseException:
                traceback.print_exc()  # the measurements are complete, and stand
        channel.send(Close())
    except (EOFError, ConnectionError):
        os._exit(1)  # the parent is gone


def _run(driver: Driver, plan: Plan, channel: Channel) -> Result:
    recorder, sends = Recorder(), itertools.count(1)

    def send_recorded() -> None:
        requests, series = recorder.take()
        size = max(REQUESTS_A_PART, len(requests) // MOST_PARTS + 1)
        for first in range(0, len(requests), size):
            channel.send(Recorded(requests[first : first + size], {}))
        if series:
            channel.send(Recorded([], series))

    def report() -> None:
        with contextlib.suppress(OSError):
            send_recorded()
            if next(sends) % SENDS_A_PROGRESS == 0:
                channel.send(Progress(*recorder.progress(), recorder.paces()))

    try:
        with polling(report, [SEND_PERIOD_S]), quiet_window(recorder):
            start_ns = driver.run(plan, recorder)
    except BaseException:
        send_recorded()
        raise
    return Result(start_ns, *recorder.take())


def _failure(error: BaseException) -> Failed:
    if isinstance(error, UsageError):
        return Failed("input", describe(error))
    return Failed("out_of_memory" if is_out_of_memory(error) else "error", describe(error))


def _show_stacks_on_signal() -> None:
    """SIGUSR1 writes every thread's stack, even while one holds the interpreter lock, then the tasks'."""

    def show_tasks(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # no loop is running
            for task in list(asyncio.all_tasks())[:TASKS_SHOWN]:
                task.print_stack(file=sys.stderr)

    signal.signal(signal.SIGUSR1, show_tasks)
    faulthandler.register(signal.SIGUSR1, all_threads=True, chain=True)
    faulthandler.enable()
