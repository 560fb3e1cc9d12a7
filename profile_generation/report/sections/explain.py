"""Stalls by cause, and memory bandwidth."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from profile_generation.analysis.evidence import TELLING_SHARE, share_exceeds
from profile_generation.analysis.explain.gaps import SLOW_FACTOR
from profile_generation.analysis.explain.stalls import CAUSES
from profile_generation.analysis.latency import too_few
from profile_generation.report.table import (
    ABSENT,
    Column,
    Table,
    at,
    figure,
    percent,
    row_name,
    size,
    titled,
)
from profile_generation.store.schema.explain import Efficiency, Stalls
from profile_generation.store.schema.run import Point, Run

CAUSE_NAMES = dict(
    zip(
        CAUSES,
        ("prefill", "KV cache", "GPU throttling", "host", "profiler's delay", "unexplained"),
        strict=True,
    )
)
_NOTABLE_SHARE, _NOTABLE_MS = 0.05, 100
INFERRED = "Causes are inferred from overlap in time; what chance would give is left unexplained."


def stalls_of(point: Point) -> Stalls | None:
    return point.explanation.stalls if point.explanation else None


def stalls_matter(point: Point) -> bool:
    """Whether stalls take a notable share of the decode time, or are so many that the p99 gap is one."""
    stalls, gaps = stalls_of(point), point.metrics.chunk_gap_ms
    if stalls is None:
        return False
    # One pause stalls every stream, and in a short run it is a large share by chance.
    streams = point.metrics.peak_concurrency or 1
    in_the_tail = share_exceeds(stalls.count, gaps.count, TELLING_SHARE, streams) and not too_few(gaps, 99)
    return in_the_tail or (
        stalls.share_of_decode >= _NOTABLE_SHARE and stalls.lost_ms >= _NOTABLE_MS * streams
    )


def efficiency_of(point: Point) -> Efficiency | None:
    return point.explanation.efficiency if point.explanation else None


def cause_share(point: Point, cause: str) -> float | None:
    """A cause's share of the time lost in stalls. None if it could not be observed, or nothing was lost."""
    stalls = stalls_of(point)
    lost_ms = stalls.lost_ms_by_cause.get(cause) if stalls else None
    return lost_ms / stalls.lost_ms if stalls and stalls.lost_ms and lost_ms is not None else None


def unobserved(points: Sequence[Point]) -> list[str]:
    """A sentence for each reason why a cause could not be observed."""
    reasons = [pair for point in points if (stalls := stalls_of(point)) for pair in stalls.unobserved.items()]
    return [f"Not observed, {CAUSE_NAMES.get(cause, cause)}: {why}." for cause, why in dict.fromkeys(reasons)]


COLUMNS = [
    Column("stall_share", at("explanation.stalls.share_of_decode"), 4),
    Column("bandwidth_share", at("explanation.efficiency.bandwidth_share"), 4),
    *(Column(f"stall_{cause}_share", partial(cause_share, cause=cause), 4, since=(0, 2)) for cause in CAUSES),
]


def tables(run: Run) -> list[Table]:
    return [table for table in (_stalls(run), _efficiency(run)) if table.rows]


def _stalls(run: Run) -> Table:
    stalled = [(point, stalls) for point in run.points if (stalls := stalls_of(point)) and stalls.count]
    rows = [
        [row_name(point), f"{stalls.count:,}", figure(stalls.lost_ms), percent(stalls.share_of_decode)]
        + [ABSENT if (share := cause_share(point, cause)) is None else percent(share) for cause in CAUSES]
        for point, stalls in stalled
    ]
    headers = ["point", "stalls", "lost\n(ms)", "of decode\ntime"]
    headers += [name.replace(" ", "\n") for name in CAUSE_NAMES.values()]
    notes = [
        f"A stall is a gap between chunks of over {SLOW_FACTOR}× the median. Lost time sums all sessions.",
        f"{INFERRED} {ABSENT}: could not be observed.",
        *unobserved([point for point, _ in stalled]),
    ]
    minor = not any(map(stalls_matter, run.points))
    return Table(titled("Stalls", run.points), headers, rows, notes, detail=minor)


def _efficiency(run: Run) -> Table:
    rows = [
        [
            row_name(point),
            figure(found.step_ms),
            size(found.weights_bytes_per_step),
            size(found.kv_bytes_per_step),
            figure(found.bandwidth_bytes_per_s / 1e9),
            percent(found.bandwidth_share),
        ]
        for point in run.points
        if (found := efficiency_of(point))
    ]
    headers = ["point", "step\n(ms)", "weights\na step", "KV\na step", "bandwidth\n(GB/s)", "of peak"]
    note = "Estimated from the model's size and the step rate."
    return Table(titled("Memory bandwidth while decoding", run.points), headers, rows, [note], detail=True)
