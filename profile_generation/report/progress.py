"""What runs now: a live line for each job on a terminal, and a plain line now and then in a pipe."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from profile_generation.report.console import can_redraw, cut, note, show_live, width
from profile_generation.report.table import ABSENT, label
from profile_generation.store.schema.run import Point

PLAIN_PERIOD_S = 60.0
#: Jobs side by side each report four times a second, and need not each draw.
_DRAW_PERIOD_S = 0.2


@dataclass(frozen=True)
class Pulse:
    """How a measurement is doing just now. It is for the eye only, and enters no result."""

    NO_FAILURES: ClassVar[str] = ", 0 failed"

    in_flight: int
    ttft_ms: float | None
    itl_ms: float | None
    output_tok_per_s: float
    failed: int

    def __str__(self) -> str:
        ttft, itl = (ABSENT if ms is None else f"{_rough(ms)} ms" for ms in (self.ttft_ms, self.itl_ms))
        rate = _rough(self.output_tok_per_s)
        return f"{self.in_flight:,} in flight, TTFT {ttft}, ITL {itl}, {rate} tok/s, {self.failed:,} failed"


def _rough(value: float) -> str:
    """A third digit would only flicker, and take the room of the failures at 80 columns."""
    return f"{value:,.0f}" if value >= 10 else f"{round(value, 3):.2g}"


class PointProgress:
    """One job's line. `announces` says whether a pipe is told of a phase that is no wait."""

    def __init__(self, title: str, draw: Callable[[bool], None], announces: Callable[[], bool]) -> None:
        self._title, self._draw, self._announces = title, draw, announces
        self._phase = self._state = "starting"
        self._total_tokens: int | None = None
        self._began_s = self._noted_s = 0.0
        self.is_closed = False

    def phase(self, name: str, total_tokens: int | None = None, is_wait: bool = False) -> None:
        self._phase, self._state, self._total_tokens = name, name, total_tokens
        self._began_s = self._noted_s = time.monotonic()
        if is_wait:  # It names a cause and a remedy, which a live line would cut off.
            self._state = "waiting"
        if is_wait or (not can_redraw() and self._announces()):
            note(f"{self._title}: {name}")
        self._draw(True)

    def advance(self, tokens: int, pulse: Pulse | None = None) -> None:
        now_s, total = time.monotonic(), self._total_tokens
        done = f"{min(tokens / total, 1):.0%}" if total else f"{now_s - self._began_s:.0f} s"
        self._state = f"{done}, {pulse}" if pulse else f"{self._phase} {done}"
        if not can_redraw() and now_s - self._noted_s >= PLAIN_PERIOD_S:
            self._noted_s = now_s
            note(self.line())
        self._draw(False)

    def line(self) -> str:
        """Where room is short, a count of no failures goes first, and then the end of the name."""
        room = width() - len(": ") - 1
        is_tight = len(self._title) + len(self._state) > room
        state = self._state.removesuffix(Pulse.NO_FAILURES) if is_tight else self._state
        return f"{cut(self._title, room - len(state))}: {state}" if len(state) < room else state

    def close(self) -> None:
        self.is_closed = True
        self._draw(True)


class Display:
    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._begun, self._total = 0, ""
        self._watched: list[PointProgress] = []
        self._drawn_s = 0.0
        self._has_announced = False

    def expect(self, jobs: int) -> None:
        """Say how many jobs will run. A capacity search cannot know, and leaves it out."""
        self._total = f"/{jobs}"

    def watch(self, point: Point, repeat: int) -> PointProgress:
        self._begun += 1
        which = f" #{repeat + 1}" if len(point.repeats) > 1 else ""
        title = f"[{self._begun}{self._total}] {label(point)}{which}"
        self._watched.append(PointProgress(title, self._draw, self._announces))
        return self._watched[-1]

    def _announces(self) -> bool:
        """The run's first phase is told, so that a log shows that it has begun."""
        is_first, self._has_announced = not self._has_announced, True
        return self._verbose or is_first

    def _draw(self, at_once: bool) -> None:
        self._watched = [each for each in self._watched if not each.is_closed]
        if not can_redraw() or not (at_once or time.monotonic() - self._drawn_s >= _DRAW_PERIOD_S):
            return
        self._drawn_s, room = time.monotonic(), max(shutil.get_terminal_size().lines // 2, 1)
        more = [f"and {len(self._watched) - room} more"] if self._watched[room:] else []
        show_live([each.line() for each in self._watched[:room]] + more)

    def close(self) -> None:
        self._watched = []
        self._draw(True)
