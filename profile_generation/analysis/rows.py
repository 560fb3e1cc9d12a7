"""A point's recordings as plain columns, with a row for each request or for each chunk.

The latencies come from the functions that made the point's figures, so their percentiles are the reported ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profile_generation.analysis import latency
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.analysis.point import load_point_data
from profile_generation.errors import UsageError
from profile_generation.protocol.messages import Result
from profile_generation.protocol.recorder import CANCELLED, FAILED, OK
from profile_generation.store.recording import Recording, from_result
from profile_generation.store.schema.run import Point, Run

#: Equally long lists, by name. An absent value is None, since polars would count NaN as a sample.
Columns = dict[str, list[Any]]
_Arrays = dict[str, NDArray[Any]]
_STATUSES = {OK: "ok", FAILED: "failed", CANCELLED: "cancelled"}


def request_columns(run: Run, point: Point) -> Columns:
    recordings = _recordings(run, point)
    columns = _joined(recordings, _request_arrays)
    if point.metrics.requests_reasoned:
        columns["first_answer_ms"] = _plain(latency.first_answer_ms(list(recordings.values())))
    return columns


def chunk_columns(run: Run, point: Point) -> Columns:
    return _joined(_recordings(run, point), _chunk_arrays)


def _recordings(run: Run, point: Point) -> dict[int, Recording]:
    """By repeat. A file that has been lost since the figures were made is an error, and not fewer rows."""
    point_data, damaged = load_point_data(run, point)
    found = {each.repeat.index: each.recording for each in point_data.measured if each.recording}
    counted = point.metrics.requests_ok, point.metrics.requests_failed
    outcomes = np.concatenate([np.empty(0), *(each.request_outcome for each in found.values())])
    if damaged and counted != ((outcomes == OK).sum(), (outcomes == FAILED).sum()):
        raise UsageError(
            f"{damaged[0]}, so the rows of point {point.id} would not add up to its figures. "
            "Load the whole run folder again, or measure the point again with --resume."
        )
    return found


def _joined(recordings: dict[int, Recording], arrays_of: Callable[[Recording], _Arrays]) -> Columns:
    """The repeats' rows end to end. `request` counts on through them, so it alone joins the two tables."""
    parts, earlier = [], 0
    for repeat, recording in (recordings or {0: from_result(Result(0, [], {}))}).items():
        arrays = arrays_of(recording)
        numbers = arrays["request"] + earlier
        parts.append({"repeat": np.full(len(numbers), repeat), **arrays, "request": numbers})
        earlier += len(recording.ok)
    return {name: _column(parts, name) for name in dict.fromkeys(name for part in parts for name in part)}


def _column(parts: Sequence[_Arrays], name: str) -> list[Any]:
    values: list[Any] = []
    for part in parts:
        values += _plain(part[name]) if name in part else [None] * len(part["request"])
    return values


def _plain(values: NDArray[Any]) -> list[Any]:
    """NaN and the empty text, by which a recording says "absent", become None."""
    plain = values.astype(object)
    if values.dtype.kind in "fU":
        plain[np.isnan(values) if values.dtype.kind == "f" else values == ""] = None
    return list(plain.tolist())


def _request_arrays(r: Recording) -> _Arrays:
    return {
        "request": np.arange(len(r.ok)),
        "conversation": r.request_conversation,
        "turn": r.request_turn,
        "session": r.request_session,
        "status": np.array([_STATUSES.get(each, "") for each in r.request_outcome.tolist()], np.str_),
        "cause": r.request_cause,
        "prompt_tokens": r.request_prompt_tokens,
        "asked_tokens": r.request_asked_tokens,
        "output_tokens": r.request_output_tokens,
        "chunks": r.request_chunks,
        "start_ms": (r.request_start_ns - r.start_ns) / NS_PER_MS,
        "sent_ms": (r.request_sent_ns - r.start_ns) / NS_PER_MS,
        "end_ms": (r.request_end_ns - r.start_ns) / NS_PER_MS,
        "ttft_ms": latency.request_ttft_ms(r),
        "tpot_ms": latency.request_tpot_ms(r),
        "e2e_ms": latency.request_e2e_ms(r),
        **r.labels,
        **{f"fact_{name}": values for name, values in r.facts.items()},
    }


def _chunk_arrays(r: Recording) -> _Arrays:
    request = np.repeat(np.arange(len(r.ok)), r.request_chunks)
    gap_ms = latency.per_request(latency.chunks_with_gap(r), latency.chunk_gap_ms(r))
    return {
        "request": request,
        "chunk": np.arange(len(request)) - r.first_chunk[request],
        "time_ms": (r.chunk_ns - r.start_ns) / NS_PER_MS,
        "tokens": r.chunk_tokens,
        "chunk_gap_ms": gap_ms,
        "itl_ms": gap_ms / r.chunk_tokens,
    }
