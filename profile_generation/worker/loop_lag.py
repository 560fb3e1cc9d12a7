"""How long the event loop was kept from its work. Sends and stamps wait as long."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Iterator

from profile_generation.protocol.recorder import Recorder

if TYPE_CHECKING:
    import asyncio

#: The pause between two looks. A block is noted from when the next look was due, so up to this much is missed.
PERIOD_NS = 10_000_000
#: The loop's timers are up to 2 ms late by themselves.
NOTED_LAG_NS = 3_000_000


@contextlib.contextmanager
def watching_lag(loop: asyncio.AbstractEventLoop, recorder: Recorder) -> Iterator[None]:
    """Note `loop_lag_ms` whenever a timer fires late. A first reading of 0 shows that the loop was watched."""
    due_ns = time.monotonic_ns()
    recorder.note("loop_lag_ms", due_ns, 0.0)
    timer: asyncio.Handle

    def look() -> None:
        nonlocal due_ns, timer
        now_ns = time.monotonic_ns()
        if now_ns - due_ns >= NOTED_LAG_NS:
            recorder.note("loop_lag_ms", due_ns, (now_ns - due_ns) / 1e6)
        due_ns, timer = now_ns + PERIOD_NS, loop.call_later(PERIOD_NS / 1e9, look)

    timer = loop.call_soon(look)
    try:
        yield
    finally:
        timer.cancel()
        look()  # The last tokens may have waited too.
        timer.cancel()
