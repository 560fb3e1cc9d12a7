"""The monitor process. Its main thread only listens, so that nothing can delay it when the parent dies."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from profile_generation.monitor.gpu_thread import GpuThread
from profile_generation.monitor.host import HostSampler
from profile_generation.monitor.messages import (
    Begin,
    Collect,
    EndScrape,
    Goodbye,
    GpuReadings,
    Loaded,
    Readings,
    Scrape,
    Scrapes,
    Start,
    Trees,
)
from profile_generation.protocol.channel import Channel
from profile_generation.system.listener import server_tree
from profile_generation.system.tree import Members, Tree

HOST_PERIOD_S = 0.1
#: New processes are looked for at every so many host samples.
FOLLOW_EVERY = 3


def main(descriptor: int, parent_pid: int) -> NoReturn:
    connection = socket.socket(fileno=descriptor)
    channel = Channel(connection)
    trees: dict[str, Tree] = {}
    requests: queue.SimpleQueue[object] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(connection, channel, requests, parent_pid), daemon=True).start()
    dismissed = False
    with contextlib.suppress(EOFError, OSError):
        while True:
            message = channel.receive()
            if isinstance(message, Start | Trees):
                for tree in message.trees:
                    known = trees.setdefault(tree.mark, tree)
                    known.root_pid = tree.root_pid
                    known.seen.update(tree.seen)
            dismissed |= isinstance(message, Goodbye)
            requests.put(message)
    if not dismissed:
        # A child that was between fork and exec does not bear its tree's mark yet, so look twice.
        for pause_s in (0, 0.2):
            time.sleep(pause_s)
            for tree in trees.values():
                tree.kill()
    os._exit(0)  # without waiting for a thread that hangs in NVML


def _serve(
    connection: socket.socket, channel: Channel, requests: queue.SimpleQueue[object], parent_pid: int
) -> None:
    try:
        start = requests.get()
        assert isinstance(start, Start)
        service = _Service(start)
        channel.send(True)
        # A fork of the parent can hold the channel open after the parent's death.
        while os.getppid() == parent_pid:
            try:
                answer = service.handle(requests.get(timeout=HOST_PERIOD_S))
            except queue.Empty:
                service.tick()
            else:
                if answer is not None:
                    channel.send(answer)
    except ConnectionError:
        pass
    except Exception:
        # Our own fault is no reason to kill the engine: the parent sees a dead monitor.
        traceback.print_exc()
        os._exit(1)
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # wakes the main thread


class _Service:
    def __init__(self, start: Start) -> None:
        self._members = Members(start.trees[0])
        #: Whose waits for a CPU are sampled. An engine in the worker has no client beside it.
        self._groups = dict(zip(("engine", "client"), (self._members, *map(Members, start.trees[1:]))))
        self._host = HostSampler(self._members)
        self._gpus = GpuThread(start, self._members)
        self._begin_ns: int | None = None
        self._served = False
        self._ticks = 0
        self._end_scrape: Callable[[], Scrapes] | None = None

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % FOLLOW_EVERY == 0:
            self._follow()
        self._host.sample()

    def _follow(self, anew: bool = False) -> None:
        for members in self._groups.values():
            members.follow(anew)

    def handle(self, message: object) -> object | None:
        match message:
            case Trees():
                self._follow(anew=True)
                self._host.sample()
                return None
            case Loaded(uuids, server_address):
                if server_address:  # then the first tree is only the client
                    server = server_tree(*server_address)
                    self._groups = {"client": self._members} | ({"engine": Members(server)} if server else {})
                self._follow(anew=True)
                self._host.readings.loaded_bytes = self._host.sample()
                self._gpus.call(lambda sampler: sampler.loaded(uuids))
            case Begin():
                if self._served:  # loading belongs to the worker's first point only
                    self._host.sample()
                    self._host.take()
                self._host.watch_waits(self._groups)
                self._host.sample()
                self._served, self._begin_ns = True, time.monotonic_ns()
                self._gpus.call(lambda sampler: sampler.begin())
            case Scrape(pages):
                from profile_generation.monitor.scraper import Scraper  # late: only a server needs it

                self._end_scrape = Scraper(pages).finish
            case EndScrape() if self._end_scrape:
                finish, self._end_scrape = self._end_scrape, None
                return finish()
            case Collect():
                self._follow()
                self._host.sample(last=True)
                gpu = self._gpus.call(lambda sampler: sampler.collect())
                begin_ns, self._begin_ns = self._begin_ns, None
                return Readings(gpu or GpuReadings(absent=self._gpus.absent), self._host.take(), begin_ns)
            case Goodbye(deadline_s):
                return self._gpus.call(lambda sampler: sampler.settle(deadline_s), deadline_s) or {}
        return True
