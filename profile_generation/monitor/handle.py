"""The parent's handle on one monitor process. Nothing here raises when that process dies."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from profile_generation.monitor.messages import (
    Begin,
    Collect,
    EndScrape,
    Goodbye,
    Loaded,
    MetricsPage,
    Readings,
    Scrape,
    Scrapes,
    Start,
    Trees,
)
from profile_generation.protocol.channel import Channel
from profile_generation.system.gpus import NVML_DEADLINE_S
from profile_generation.system.tree import Tree

#: How long a dead worker's GPU memory may take to come back.
RELEASE_DEADLINE_S = 10.0
#: How much longer than NVML the monitor itself may take to answer.
ANSWER_DEADLINE_S = 20.0
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from profile_generation.monitor.main import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
#: By UUID, the levels to which an earlier worker's memory has not fallen back.
_owed_levels: dict[str, int] = {}


class Monitor:
    """Watches the engine's tree, which a client's may follow, and kills both if this process dies. Make it
    before they load anything.

    `gpus` are the UUIDs that the engine may use: None for the visible ones. `external` says that the
    engine is a server on exactly those GPUs, which we did not start.
    """

    def __init__(
        self, trees: list[Tree], gpus: tuple[str, ...] | None, log_path: Path, *, external: bool = False
    ) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._process: subprocess.Popen[bytes] | None = None
        with theirs, contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            log = None
            with contextlib.suppress(OSError):
                log = stack.enter_context(open(log_path, "ab"))
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=log or subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of Ctrl-C's reach
            )
        self._unanswered = 0
        try:
            self._ask(Start(trees, gpus, external, dict(_owed_levels), NVML_DEADLINE_S))
        except BaseException:
            self._end()
            raise

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def update_trees(self, trees: list[Tree]) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(Trees(trees), ANSWER_DEADLINE_S)

    def loaded(self, gpu_uuids: list[str] | None, server_address: tuple[str, int] | None = None) -> None:
        """The engine is ready. `gpu_uuids` is None if it does not say which GPUs it uses."""
        self._ask(Loaded(gpu_uuids, server_address))

    def begin(self) -> None:
        """A point's warm-up starts."""
        self._ask(Begin())

    def scrape(self, pages: list[MetricsPage]) -> None:
        """Returns once a server's pages have had their first reading."""
        self._ask(Scrape(pages))

    def end_scrape(self) -> Scrapes | None:
        answer = self._ask(EndScrape())
        return answer if isinstance(answer, Scrapes) else None

    def collect(self) -> Readings | None:
        """The point's readings. Those of a worker's first point include its loading."""
        answer = self._ask(Collect())
        return answer if isinstance(answer, Readings) else None

    def close(self) -> None:
        """End the monitor once the dead trees' GPU memory has come back. Kill them first."""
        try:
            answer = self._ask(Goodbye(RELEASE_DEADLINE_S), RELEASE_DEADLINE_S)
            for uuid, level in answer.items() if isinstance(answer, dict) else ():
                if level is None:
                    _owed_levels.pop(uuid, None)
                else:
                    _owed_levels[uuid] = level
        finally:
            self._end()

    def _ask(self, message: object, extra_s: float = 0) -> object | None:
        answer = None
        with contextlib.suppress(OSError, EOFError):
            self._channel.send(message, ANSWER_DEADLINE_S)
            self._unanswered += 1  # Ctrl-C may have cut an earlier wait short
            while self._unanswered:
                answer = None
                answer = self._channel.receive(NVML_DEADLINE_S + ANSWER_DEADLINE_S + extra_s)
                if answer is None:
                    break
                self._unanswered -= 1
        if answer is None:
            self._end()
        return answer

    def _end(self) -> None:
        # The monitor is killed first: if it saw its channel close, it would kill the engine.
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                self._process.wait(1)
        self._channel.close()
