"""How far a point's figures can be trusted: the spread over its repeats, or over the rounds of one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from profile_generation.analysis.latency import request_e2e_ms
from profile_generation.analysis.named import METRICS, PER_GPU
from profile_generation.analysis.point_data import PointData
from profile_generation.analysis.student_t import t_95
from profile_generation.store.recording import Recording
from profile_generation.store.schema.repeats import Interval, Noise
from profile_generation.store.schema.run import Point

#: The keys of `Point.intervals`.
WITH_INTERVAL = (
    "output_tok_per_s",
    "total_tok_per_s",
    *(f"{name}.{statistic}" for name in ("ttft", "itl", "tpot", "e2e") for statistic in ("p50", "p99")),
    PER_GPU,
)
#: The keys of `Point.noise`.
_WITH_NOISE = ("output_tok_per_s", "e2e.p50")
_MOST_BLOCKS = 8


def interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    mean, stdev = statistics.fmean(values), statistics.stdev(values)
    half = t_95(len(values) - 1) * stdev / math.sqrt(len(values))
    return Interval(repeats=len(values), mean=mean, stdev=stdev, low=mean - half, high=mean + half)


def annotate(point: Point, point_data: PointData) -> None:
    ok = [each.repeat for each in point_data.measured if each.repeat.status == "ok"]
    point.intervals = {}
    for name in WITH_INTERVAL:
        if found := interval([value for value in map(METRICS[name].read, ok) if value is not None]):
            point.intervals[name] = found
    _note_noise(point, point_data)


def _note_noise(point: Point, point_data: PointData) -> None:
    measured = [each for each in point_data.measured if each.repeat.metrics.output_tok_per_s]
    samples = [[METRICS[name].read(each.repeat) or 0 for each in measured] for name in _WITH_NOISE]
    if len(measured) == 1 and measured[0].recording:
        closed = point.rate is None and point.replay_speed is None
        samples = _by_block(measured[0].recording, (point.concurrency if closed else None) or 1)
    for name, values in zip(_WITH_NOISE, samples):
        if (found := interval(values)) and found.mean:
            error = found.stdev / found.mean / math.sqrt(found.repeats)
            point.noise[name] = Noise(error=error, degrees=found.repeats - 1)


def _by_block(r: Recording, sessions: int) -> list[list[float]]:
    """For blocks of whole rounds, in the order of their ends: the time per output token, and the median latency."""
    ends_ns = r.request_end_ns[r.ok]
    rounds, order = len(ends_ns) // sessions, np.argsort(ends_ns, kind="stable")
    if rounds < 2:
        return []
    edges = np.linspace(0, rounds, min(rounds, _MOST_BLOCKS) + 1).astype(int) * sessions
    blocks = np.split(order[: edges[-1]], edges[1:-1])
    spans_ns = np.diff([r.request_start_ns[r.ok].min(), *(ends_ns[block[-1]] for block in blocks)])
    tokens, e2e_ms = r.request_output_tokens[r.ok], request_e2e_ms(r)[r.ok]
    return [
        [float(span_ns / tokens[block].sum()) for span_ns, block in zip(spans_ns, blocks)],
        [float(np.median(e2e_ms[block])) for block in blocks],
    ]
