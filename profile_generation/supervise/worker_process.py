"""One worker process, supervised: started, asked, watched for silence and death, and ended."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

import profile_generation.worker
from profile_generation.backends.table import backend_of
from profile_generation.protocol.channel import Channel
from profile_generation.protocol.failures import says_out_of_memory
from profile_generation.protocol.messages import (
    Close,
    Failed,
    Hello,
    LoadEngine,
    Progress,
    Ready,
    Recorded,
    Result,
)
from profile_generation.protocol.plan import Plan
from profile_generation.protocol.recorder import RequestRecord
from profile_generation.settings.settings import Settings
from profile_generation.supervise.engine_log import EngineLog
from profile_generation.supervise.failures import (
    WorkerFailed,
    explain_death,
    quoted,
)
from profile_generation.supervise.watchdog import Watchdog
from profile_generation.system import interrupts
from profile_generation.system.cgroup import host_oom_kills
from profile_generation.system.tree import Tree

BOOT_SCRIPT = Path(profile_generation.worker.__file__).with_name("boot.py")
POLL_S = 0.1
#: Without --load-timeout, a load is given up only after this long without output, reading or writing.
SILENT_LOAD_S = 1800.0
CLOSE_S = 30.0
#: The wait for a worker under a profiler, which writes its file as the engine closes or the process exits.
PROFILED_CLOSE_S = 900.0
EXIT_S = 3.0


class WorkerProcess:
    """The parent's side of a worker: `start` loads the engine, `run` runs a plan. Both raise `WorkerFailed`."""

    def __init__(
        self, load: LoadEngine, settings: Settings, log_path: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.tree = Tree()
        self.log = EngineLog(log_path, settings)
        self._load, self._settings, backend = load, settings, backend_of(load.backend)
        load.target, load.over_http, self.advice = backend.target, backend.over_http, backend.advice
        self._env = {**engine_environment(settings), **(env or {}), **self.tree.environment}
        self._process: subprocess.Popen[bytes] | None = None
        self._worker_pid: int | None = None
        self._listening = False
        self._oom_kills = host_oom_kills()
        self._io_bytes = 0
        ours, self._theirs = socket.socketpair()
        self._channel = Channel(ours)

    def launch(self) -> None:
        """Start the interpreter, which loads nothing before `start`. A second call does nothing."""
        if self._process:
            return
        command = [*shlex.split(self._settings.worker_prefix or ""), self._settings.python or sys.executable]
        try:
            with interrupts.shielded(), self._theirs:
                self._process = subprocess.Popen(
                    [*command, str(BOOT_SCRIPT), str(self._theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=self.log.write_fd,
                    stderr=self.log.write_fd,
                    pass_fds=[self._theirs.fileno()],
                    env=self._env,
                    start_new_session=True,
                )
                self.tree.root_pid = self._process.pid
        except OSError as error:
            raise WorkerFailed("failed", f"cannot start {command[0]}: {error.strerror}.") from None

    def start(self) -> Ready:
        self.launch()
        self._send(self._load)
        began_s = working_s = time.monotonic()
        limit_s = self._settings.load_timeout
        while not isinstance(message := self._receive(), Ready):
            now_s = time.monotonic()
            if isinstance(message, Hello):
                self._worker_pid = message.pid
            elif limit_s is not None and now_s - began_s > limit_s:
                raise self._hung(
                    f"the engine had not loaded after {limit_s:g} s. If it is only slow, raise --load-timeout."
                )
            elif self._did_io():
                working_s = now_s
            elif limit_s is None and now_s - max(working_s, self.log.last_output_s) > SILENT_LOAD_S:
                raise self._hung(
                    f"loading showed no sign of work for {SILENT_LOAD_S:g} s. To wait longer, set --load-timeout."
                )
        self._listening = True
        return message

    def run(self, plan: Plan, on_progress: Callable[[Progress], object] = lambda _: None) -> Result:
        """Run a plan, and keep all that it records in memory."""
        whole = Result(0, [], {})

        def keep(part: Recorded) -> None:
            whole.requests += part.requests
            for name, rows in part.series.items():
                whole.series.setdefault(name, []).extend(rows)

        whole.start_ns = self.stream(plan, keep, on_progress)
        return whole

    def stream(
        self, plan: Plan, on_recorded: Callable[[Recorded], object], on_progress: Callable[[Progress], object]
    ) -> int:
        """Run a plan, and return its start. `on_recorded` is called at least every `POLL_S`, if with nothing."""
        self._listening = False
        self._send(plan)
        watchdog = Watchdog(self._settings.stall_timeout, plan.longest_pause_s, time.monotonic())
        while True:
            with interrupts.shielded():  # a signal must not drop requests that have been received
                message = self._receive()
                if isinstance(message, Recorded | Result):
                    self._add_root_causes(message.requests)
                    on_recorded(Recorded(message.requests, message.series))
                else:
                    on_recorded(Recorded([], {}))
            if isinstance(message, Result):
                self._listening = True
                return message.start_ns
            watchdog.hear(message, time.monotonic())
            if isinstance(message, Progress):
                on_progress(message)
            if reason := watchdog.verdict(time.monotonic()):
                raise self._hung(reason)

    def close(self) -> None:
        """Let an idle worker shut its engine down, then kill whatever is left of its tree."""
        try:
            if self._listening and not interrupts.stopping.is_set():
                with contextlib.suppress(WorkerFailed):
                    self._shut_down()
        finally:
            with interrupts.shielded():
                self._listening = False
                self.tree.kill()
                self._wait_for_exit(EXIT_S)
                self._channel.close()
                self._theirs.close()
                self.log.close()

    def _add_root_causes(self, records: list[RequestRecord]) -> None:
        for record in records:
            if record.error and (text := self.log.with_root_cause(record.error)) != record.error:
                record.error, record.cause = (
                    text,
                    "out_of_memory" if says_out_of_memory(text) else record.cause,
                )

    def _shut_down(self) -> None:
        self.tree.members()  # note the children while they still have their parent
        self._send(Close())
        profiled = self._settings.worker_prefix or self._load.trace_dir
        deadline_s = time.monotonic() + (PROFILED_CLOSE_S if profiled else CLOSE_S)
        while not isinstance(self._receive(), Close):
            if time.monotonic() > deadline_s:
                return
        self._wait_for_exit(PROFILED_CLOSE_S if self._settings.worker_prefix else EXIT_S)

    def _send(self, message: object) -> None:
        try:
            self._channel.send(message, max(self._settings.stall_timeout, CLOSE_S))
        except TimeoutError:
            raise self._hung("the worker stopped listening.") from None
        except OSError:
            raise self._died() from None

    def _receive(self) -> object | None:
        interrupts.check()
        # An engine's forked child can keep the socket open after the worker has died.
        gone = self._process is not None and self._process.poll() is not None
        try:
            message = self._channel.receive(POLL_S)
        except EOFError:
            raise self._died() from None
        if message is None and gone:
            raise self._died()
        if isinstance(message, Failed):
            text = self.log.with_root_cause(message.message)
            if message.kind == "out_of_memory" or (text != message.message and says_out_of_memory(text)):
                raise WorkerFailed("out_of_memory", f"{text.rstrip('.')}. {self.advice.out_of_memory}")
            log = quoted(self.log.last_lines()) if text.startswith("SystemExit") else ""
            raise WorkerFailed("failed", text + log, bad_input=message.kind == "input")
        return message

    def _wait_for_exit(self, limit_s: float) -> int | None:
        deadline_s = time.monotonic() + limit_s
        while self._process is not None and self._process.poll() is None and time.monotonic() < deadline_s:
            time.sleep(0.005)
        return self._process.returncode if self._process else None

    def _died(self) -> WorkerFailed:
        exit_status = self._wait_for_exit(EXIT_S)
        return explain_death(
            "worker", exit_status, host_oom_kills() != self._oom_kills, self.log.last_lines(), self.advice
        )

    def _did_io(self) -> bool:
        before = self._io_bytes
        with contextlib.suppress(psutil.Error, AttributeError):  # not every platform counts
            counters = psutil.Process(self._worker_pid or self.tree.root_pid).io_counters()
            self._io_bytes = counters.read_bytes + counters.write_bytes
        return self._io_bytes != before

    def _hung(self, reason: str) -> WorkerFailed:
        """The failure of a silent worker, which is first asked to print its stacks."""
        log = quoted(self.log.last_lines())
        if self._worker_pid and self._worker_pid in {member.pid for member in self.tree.members()}:
            asked_s = now_s = time.monotonic()
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._worker_pid, signal.SIGUSR1)
            while now_s < asked_s + EXIT_S and not asked_s < self.log.last_output_s < now_s - 0.3:
                time.sleep(0.05)
                now_s = time.monotonic()
            if self.log.last_output_s > asked_s:
                reason += " The worker's stacks are in the point's log."
        return WorkerFailed("timed_out", reason + log)


def engine_environment(settings: Settings) -> dict[str, str]:
    """The user's own variables, with the log level."""
    level = settings.log_level or "ERROR"
    python_level = logging.getLevelName(getattr(logging, level, logging.DEBUG))  # TRACE is TurboMind's alone
    env = {**os.environ, "PROFILE_GENERATION_LOG_LEVEL": python_level, "PYTHONUNBUFFERED": "1"}
    return env | {"TM_LOG_LEVEL": settings.log_level or os.environ.get("TM_LOG_LEVEL", level)}
