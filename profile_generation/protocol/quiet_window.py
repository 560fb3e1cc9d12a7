"""What the worker changes in its interpreter. The engine shares it, so every change is recorded."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
from typing import Any, Iterator

from profile_generation.protocol.recorder import Recorder

#: Shorter collections are constant, and explain no stall.
NOTED_PAUSE_NS = 200_000


def window_facts() -> dict[str, Any]:
    """The switch interval is left alone, since a shorter one only raises the stamps' p99 under many threads."""
    return {
        "switch_interval_ms": sys.getswitchinterval() * 1e3,
        "gc_frozen": True,
        "gc_enabled": gc.isenabled(),
    }


@contextlib.contextmanager
def quiet_window(recorder: Recorder) -> Iterator[None]:
    """Keep what exists now out of garbage collections, and note the pauses that remain.

    A full collection walks every object of torch and of our prompts, which stops all sessions for
    a tenth of a second. The collector stays on, since an engine may need it to free tensors.
    """
    began_ns = 0

    def note_pause(phase: str, _: object) -> None:
        nonlocal began_ns
        now_ns = time.monotonic_ns()
        if phase == "start":
            began_ns = now_ns
        elif now_ns - began_ns >= NOTED_PAUSE_NS:
            recorder.note("gc_pause_ms", began_ns, (now_ns - began_ns) / 1e6)

    gc.freeze()
    gc.callbacks.append(note_pause)
    try:
        yield
    finally:
        gc.callbacks.remove(note_pause)
        gc.unfreeze()
