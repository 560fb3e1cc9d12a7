"""Whether rounds that should take the same time, of like requests in a closed loop, became slower or faster."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from profile_generation.analysis import host
from profile_generation.analysis.evidence import Effect, block_medians, combined, slope
from profile_generation.analysis.latency import NS_PER_MS, request_e2e_ms, timed_by_token
from profile_generation.analysis.point_data import PointData
from profile_generation.store.recording import Floats, Recording
from profile_generation.store.schema.run import Notice, Point

#: The change from the first rounds to the last that counts as drift. The floor keeps jitter out.
DRIFT, DRIFT_FLOOR_MS = 0.15, 0.5
_MOST_BLOCKS = 16
#: With fewer requests in a round, their spread says too little about the noise.
_FEWEST_REQUESTS = 3
#: A request is timed in this many parts, each by so many gaps. Their medians leave out freezes and prefills.
_PARTS, _MOST_GAPS = 8, 16
#: The median distance between two values of a standard normal distribution.
_MEDIAN_DISTANCE = 0.954
#: A run that goes up and down by more than this many times its net change only wanders.
_ONE_WAY = 2
#: The last round drains if its requests end over this share of their time.
_DRAINING = 0.2


def warning(point: Point, point_data: PointData) -> Notice | None:
    inputs, sessions = point_data.inputs, point.concurrency
    # Staggered sessions ramp up and drain, and turns grow, so their rounds differ by design.
    if inputs.staggered or inputs.turns > 1 or point.rate is not None or not sessions:
        return None
    recordings = [each for each in point_data.recordings if len(each.ok) >= 3 * sessions and _alike(each)]
    if not recordings:
        return None
    rounds = min(len(each.ok) for each in recordings) // sessions

    def by_round(repeats: list[Floats]) -> Floats:
        """A row for each round, with the requests of all repeats side by side."""
        return np.hstack([v[: rounds * sessions].reshape(rounds, sessions, *v.shape[1:]) for v in repeats])

    # Time per token, unlike time to the first, does not feel the opening burst.
    name, parts = "time per output token", min(_PARTS, *(int(r.request_chunks.min()) - 1 for r in recordings))
    if parts and all(timed_by_token(each).all() for each in recordings):
        paces_ms = by_round([_paces_ms(each, parts) for each in recordings])
    else:
        name, paces_ms = "request latency", by_round([request_e2e_ms(r)[:, None] for r in recordings])
    paces_ms = np.maximum(paces_ms, 1 / NS_PER_MS)
    times_ms = np.median(paces_ms, axis=2)
    course_ms = block_medians(np.median(times_ms, axis=1), 4)
    if np.abs(np.diff(course_ms)).sum() > _ONE_WAY * abs(course_ms[-1] - course_ms[0]):
        return None
    least = DRIFT + _host_share(point_data)
    # While the load drains the engine has less to do, so a faster last round proves nothing.
    full = rounds - any(_drains(each, sessions) for each in recordings)
    for sign, count, remedy in (
        (1, rounds, "Look for heat, a leak or another job on the machine."),
        (-1, full, "Raise --warmup-round, in case the engine was still warming up."),
    ):
        quarter = max(round(count / 4), 1)
        first_ms, last_ms = np.median(times_ms[:quarter]), np.median(times_ms[count - quarter : count])
        if sign * (last_ms - first_ms) < max(least * min(first_ms, last_ms), DRIFT_FLOOR_MS):
            continue
        changes = _changes(times_ms[:count], paces_ms[:count], quarter, warming=sign < 0)
        if any((change if sign > 0 else -change).exceeds(0) for change in changes):
            message = (
                f"The median {name} went from {first_ms:.2f} ms to {last_ms:.2f} ms over {count:,} rounds, "
                f"so the figures depend on how long the point runs. {remedy}"
            )
            return Notice("rounds_drift", message)
    return None


def _host_share(point_data: PointData) -> float:
    """The change that a busy host would explain, had it taken all its time from one half of the run."""
    return 2 * found.lost if (found := host.busiest(point_data)) else 0


def _alike(r: Recording) -> bool:
    lengths = (r.request_prompt_tokens, r.request_output_tokens)
    return bool(r.ok.all()) and all(np.ptp(tokens) <= 1 + 0.02 * tokens.max() for tokens in lengths)


def _drains(r: Recording, sessions: int) -> bool:
    ends_ns = r.request_end_ns[-sessions:]
    return bool(np.ptp(ends_ns) > _DRAINING * np.median(ends_ns - r.request_start_ns[-sessions:]))


def _paces_ms(r: Recording, parts: int) -> Floats:
    """The median time per token in each part of each request, from evenly spread gaps."""
    each = min(_MOST_GAPS, (int(r.request_chunks.min()) - 1) // parts)
    offsets = np.outer(r.request_chunks - 2, np.linspace(0, 1, parts * each)).round().astype(np.int64)
    chunks = (r.first_chunk[:, None] + 1 + offsets).reshape(-1, parts, each)
    paces_ns: Floats = np.median(
        (r.chunk_ns[chunks] - r.chunk_ns[chunks - 1]) / r.chunk_tokens[chunks], axis=2
    )
    return paces_ns / NS_PER_MS


def _changes(times_ms: Floats, paces_ms: Floats, quarter: int, warming: bool) -> Iterator[Effect]:
    """The change, held against each noise that the run shows: that between its rounds, and that within them."""
    levels_ms = block_medians(np.median(times_ms, axis=1), _MOST_BLOCKS)
    blocks = np.arange(len(levels_ms), dtype=np.float64)
    # A drift is a line, and a warm-up is a step after the first rounds.
    yield slope(blocks, levels_ms)
    if warming:
        yield slope((blocks >= len(blocks) // 3).astype(np.float64), levels_ms)
    if paces_ms.shape[2] < 3:
        return
    if times_ms.shape[1] < _FEWEST_REQUESTS:
        yield _within_rounds(paces_ms)
    else:
        logs = np.log(times_ms)
        requests = math.sqrt(logs.var(axis=1, ddof=1).mean() / logs.shape[1]), logs.size - len(logs)
        errors = [
            (error * math.sqrt(2 / quarter), degrees) for error, degrees in (requests, _shared(paces_ms))
        ]
        yield combined(float(logs[-quarter:].mean() - logs[:quarter].mean()), *errors)


def _within_rounds(paces_ms: Floats) -> Effect:
    """The change during a round, if each goes on where the one before ended. Requests that merely differ do not,
    nor do those that slow down as their context grows."""
    logs = np.log(np.median(paces_ms, axis=1))
    rises, middles = np.polyfit(np.linspace(-0.5, 0.5, 2 * logs.shape[1] + 1)[1::2], logs.T, 1)
    jumps = np.diff(middles) - (rises[:-1] + rises[1:]) / 2
    if 2 * np.abs(jumps).mean() > abs(rises.mean()):
        return Effect(0, math.inf, 0)
    return Effect(float(rises.mean()), float(rises.std(ddof=1)) / math.sqrt(len(rises)), len(rises) - 1)


def _shared(paces_ms: Floats) -> tuple[float, float]:
    """The relative noise that a round's requests share, as those of one batch do, and its degrees of freedom.

    A whole round may be off by as much as one part is from the next, since such noise is slow to pass.
    """
    steps = np.abs(np.diff(np.log(np.median(paces_ms, axis=1))))
    # A median makes use of about half of what its samples hold.
    return float(np.median(steps)) / _MEDIAN_DISTANCE, steps.size / 2
