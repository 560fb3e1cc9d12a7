"""Sessions as tasks, for an engine whose `stream_infer` is an async generator. One loop serves it for life."""

from __future__ import annotations

import asyncio
import inspect
import time
import traceback
import weakref
from typing import Any, AsyncIterable, Iterator

from profile_generation.protocol.failures import RequestError
from profile_generation.protocol.messages import LoadEngine
from profile_generation.protocol.polling import pauses
from profile_generation.protocol.recorder import STALLED
from profile_generation.protocol.schedule import Scheduler
from profile_generation.protocol.silence import SilenceWatch
from profile_generation.worker.engine_driver import (
    MEMORY_PERIODS_S,
    EngineCall,
    EngineDriver,
    Paced,
    on_time,
    paced,
)
from profile_generation.worker.loop_lag import watching_lag


async def _awaited(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


def _stack(task: asyncio.Task[Any]) -> list[str]:
    """Where a task waits. asyncio's own account stops at the outermost coroutine."""
    frames = []
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        if (
            inner := getattr(frame.f_locals.get("stream"), "ag_frame", None)
        ) and frame.f_code.co_name == "_read":
            frames.append((inner, inner.f_lineno))
        waiting = getattr(waiting, "cr_await", None)
    return traceback.StackSummary.extract(iter(frames)).format()


class TaskDriver(EngineDriver):
    sessions_kind = "tasks"

    def __init__(
        self, engine: Any, load: LoadEngine, traces_itself: bool, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__(engine, load, traces_itself)
        self._loop = loop
        #: Each call in flight, with its session and task. Whoever removes a call from here ends it.
        self._reading: dict[EngineCall, tuple[Paced, asyncio.Task[Any]]] = {}
        #: The tasks of the sessions that have not ended. Should one fail, `_ended` gets its exception.
        self._running: set[asyncio.Task[Any]] = set()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._admitting = False

    def call(self, method: str, *arguments: object) -> Any:
        async def on_loop() -> Any:
            return await _awaited(getattr(self.engine, method)(*arguments))

        return self._loop.run_until_complete(on_loop()) if hasattr(self.engine, method) else None

    def run_sessions(self, scheduler: Scheduler[EngineCall]) -> None:
        with watching_lag(self._loop, self.recorder):
            self._loop.run_until_complete(self._run(scheduler))

    async def _run(self, scheduler: Scheduler[EngineCall]) -> None:
        watchers = [self._loop.create_task(each) for each in (self._watch_memory(), self._watch_silence())]
        self._ended, self._admitting = self._loop.create_future(), True

        def run_session(session: Iterator[EngineCall] | None) -> None:
            if session:
                self._start(paced(session))

        def admit_arrivals() -> None:
            for _ in on_time(scheduler.arrivals()):
                self._loop.call_soon_threadsafe(lambda: run_session(scheduler.admit()))

        try:
            for session in scheduler.start():
                run_session(session)
            if scheduler.open_loop:  # on a thread, because the loop's own timers round up to a millisecond
                await self._loop.run_in_executor(None, admit_arrivals)
            self._admitting = False
            if self._running or self._ended.done():
                await self._ended
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*watchers, return_exceptions=True)

    def _start(self, session: Paced) -> None:
        task = self._loop.create_task(self._converse(session))
        self._running.add(task)
        task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if self._ended.done():
            return
        if not task.cancelled() and (error := task.exception()):
            self._ended.set_exception(error)
        elif not (self._running or self._admitting):
            self._ended.set_result(None)

    async def _converse(self, session: Paced) -> None:
        task = asyncio.current_task()
        assert task
        for pause_s, call in session:
            if pause_s > 0:
                await asyncio.sleep(pause_s)
            self.begin(call)
            self._reading[call] = session, task
            try:
                if call.text is not None and hasattr(self.engine, "encode"):
                    call.use_tokenized(await _awaited(self.engine.encode(call.text)))
                stream = self.engine.stream_infer(call.request)
                try:
                    await self._read(stream, call)
                finally:
                    await stream.aclose()
            except BaseException as error:  # engines call exit(), and `_watch_silence` cancels
                if call.record.cause != STALLED:
                    self.fail(call, error)
            if not self._reading.pop(call, None):
                return
            self.end(call)

    async def _read(self, stream: AsyncIterable[Any], call: EngineCall) -> None:
        """The twin of `ThreadDriver._read`; sharing code with it would cost a call for every token."""
        stamp, clock = call.record.times_ns.append, time.monotonic_ns
        one, plain_list = 1, list if call.reply is None else None
        left = call.record.token_limit
        async for item in stream:
            if item is one or (type(item) is plain_list and len(item) == 1):
                stamp(clock())
                left -= 1
            elif tokens := call.count(item):
                if ids := call.to_decode(tokens):
                    await _awaited(self.engine.decode(ids))
                call.record.add_chunk(clock(), tokens)
                left -= tokens
            if left <= 0:
                break

    async def _watch_memory(self) -> None:
        for period_s in pauses(MEMORY_PERIODS_S):
            await asyncio.sleep(period_s)
            if not self.has_memory:
                return
            with self.reading_memory():
                self.note_memory(await _awaited(self.engine.memory()))

    async def _watch_silence(self) -> None:
        """Fail each request that has stalled, and cancel its read. Its session goes on."""
        watch = SilenceWatch(self.recorder, self.load.stall_timeout_s)
        cancelled: weakref.WeakSet[EngineCall] = weakref.WeakSet()
        while True:
            await asyncio.sleep(watch.period_s)
            for call, (session, task) in list(self._reading.items()):
                if call in cancelled:  # the engine has not given way since the last round
                    del self._reading[call]
                    self.abandon(call, RequestError(STALLED, call.record.error))
                    self._running.discard(task)
                    self._start(session)
            for call, error in self.stalled(watch, list(self._reading)):
                task = self._reading[call][1]
                call.record.fail(error.cause, str(error))
                self.log_stall(call, _stack(task))
                task.cancel()
                cancelled.add(call)
