"""The processes that belong to one worker or server, wherever they have wandered."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from dataclasses import dataclass, field

import psutil

MARK_VARIABLE = "PROFILE_GENERATION_TREE"
KILL_WAIT_S = 30.0


@dataclass
class Tree:
    """An engine's children may start their own sessions and outlive their parent.

    So a member is known by any of three signs: the root's session, descent from a known member, or
    a mark in the environment that it inherited. The mark exists before the root does, which leaves
    no moment in which a dying parent could lose the tree.
    """

    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    #: Started with `start_new_session=True`.
    root_pid: int | None = None
    #: Start times, by pid, of the members seen so far. A recycled pid has another start time.
    seen: dict[int, float] = field(default_factory=dict)

    @property
    def environment(self) -> dict[str, str]:
        return {MARK_VARIABLE: self.mark}

    def members(self) -> list[psutil.Process]:
        """The living members. This reads every process on the host, so it belongs in no fast loop."""
        found: dict[int, psutil.Process] = {}
        children: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                with process.oneshot():
                    if pid == os.getpid() or _has_ended(process):
                        continue
                    children.setdefault(process.ppid(), []).append(process)
                    if self._owns(process):
                        found[pid] = process
        unvisited = list(found)
        while unvisited:
            for child in children.pop(unvisited.pop(), []):
                found[child.pid] = child
                unvisited.append(child.pid)
        self.seen = {pid: process.create_time() for pid, process in found.items()}
        return list(found.values())

    def kill(self) -> list[int]:
        """Kill every member, and return the pids of any that the kernel would not let go."""
        deadline = time.monotonic() + KILL_WAIT_S
        while (members := self.members()) and time.monotonic() < deadline:
            for process in members:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
        return [process.pid for process in members]

    def _owns(self, process: psutil.Process) -> bool:
        return (
            self.seen.get(process.pid) == process.create_time()
            or os.getsid(process.pid) == self.root_pid
            or process.environ().get(MARK_VARIABLE) == self.mark
        )


def _has_ended(process: psutil.Process) -> bool:
    # A leader whose other threads still run shows as a zombie too.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
