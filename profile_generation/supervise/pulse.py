"""The figures of the live line, from what a worker sends anyway. They are computed here, off the sessions' path."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Sequence

from profile_generation.protocol.messages import Progress
from profile_generation.protocol.recorder import FAILED, Pace, RequestRecord
from profile_generation.report.progress import Pulse

#: How far back "recent" reaches.
WINDOW_S = 3.0
_MOST_ENDED = 32


class PulseMeter:
    """Medians over a few recent requests, ended or in flight. A latency stands until there is a newer one."""

    def __init__(self, streamed: bool, now_s: float) -> None:
        self._streamed, self._failed = streamed, 0
        self._ended: deque[RequestRecord] = deque(maxlen=_MOST_ENDED)
        #: For each report of the window: its time, the tokens until then, and the paces that it brought.
        self._reports: deque[tuple[float, int, list[Pace]]] = deque([(now_s, 0, [])])
        self._ttft_ms: float | None = None
        self._itl_ms: float | None = None

    def add(self, ended: Sequence[RequestRecord]) -> None:
        self._failed += sum(record.outcome == FAILED for record in ended)
        self._ended.extend(ended)

    def read(self, progress: Progress, now_s: float) -> Pulse:
        paces = [pace for record in self._ended if (pace := record.pace())] + progress.paces
        self._ended.clear()
        # The worker's count can miss a request once, and so step back.
        tokens = max(progress.tokens, self._reports[-1][1])
        if not (tokens or progress.requests_in_flight):  # Preparing prompts is no part of the rate.
            self._reports.clear()
        self._reports.append((now_s, tokens, paces))
        while len(self._reports) > 1 and self._reports[1][0] <= now_s - WINDOW_S:
            self._reports.popleft()
        if self._streamed:  # An answer that comes whole shows neither latency.
            recent = [pace for _, _, paces in self._reports for pace in paces]
            self._ttft_ms = _median_ms([first_ns for first_ns, _ in recent], self._ttft_ms)
            self._itl_ms = _median_ms([ns for _, ns in recent if ns is not None], self._itl_ms)
        since_s, earlier_tokens, _ = self._reports[0]
        rate = (tokens - earlier_tokens) / (now_s - since_s) if now_s > since_s else 0
        return Pulse(progress.requests_in_flight, self._ttft_ms, self._itl_ms, rate, self._failed)


def _median_ms(times_ns: Sequence[float], otherwise: float | None) -> float | None:
    return statistics.median(times_ns) / 1e6 if times_ns else otherwise
