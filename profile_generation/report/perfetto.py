"""A run as a trace in Chrome's JSON format, which Perfetto opens: a process a repeat, a thread a session."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import attribute
from profile_generation.analysis.latency import NS_PER_MS
from profile_generation.analysis.point import load_point_data
from profile_generation.protocol.recorder import CANCELLED, FAILED
from profile_generation.report.counters import counters
from profile_generation.report.sections.explain import CAUSE_NAMES
from profile_generation.report.table import label, titled
from profile_generation.store.files import replacing
from profile_generation.store.recording import Ints, Recording
from profile_generation.store.samples import Samples
from profile_generation.store.schema.run import Point, Run

PERFETTO_FILE = "perfetto.json"
#: The chunk slices that a run's repeats share. A browser would not open ten million of them.
MOST_CHUNKS = 200_000
_LEAST_CHUNKS = 200
_OUTCOMES = {FAILED: "failed request", CANCELLED: "cancelled request"}


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    """The format's field names. Times are microseconds from the repeat's start."""

    ph: str
    name: str
    pid: int
    tid: int
    ts: int
    dur: int | None = None
    args: dict[str, Any] | None = None


def write_perfetto(run: Run) -> None:
    """Write RUN/perfetto.json, without the recordings that cannot be read."""
    most = max(MOST_CHUNKS // max(sum(len(point.repeats) for point in run.points), 1), _LEAST_CHUNKS)
    process = 0
    with replacing(Path(run.path, PERFETTO_FILE)) as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[')
        for point in run.points:
            for each in load_point_data(run, point)[0].measured:
                if each.recording is not None:
                    process += 1
                    name = titled(f"{label(point)}, repeat {each.repeat.index + 1}", [point])
                    events = list(_events(point, each.recording, each.samples, process, name, most))
                    file.write((b",\n" if process > 1 else b"") + msgspec.json.encode(events)[1:-1])
        file.write(b"]}\n")


def _events(
    point: Point, recording: Recording, samples: Samples | None, pid: int, name: str, most: int
) -> Iterator[_Event]:
    chunks, total = _slowest_gaps(recording, most)
    if len(chunks) < total:
        name += f", the slowest {len(chunks):,} of {total:,} chunks"
    yield _Event("M", "process_name", pid, 0, 0, args={"name": name})
    for session in np.unique(recording.request_session).tolist():
        yield _Event("M", "thread_name", pid, _thread(pid, session), 0, args={"name": f"session {session}"})
    yield from _requests(recording, pid)
    yield from _chunks(recording, samples, pid, chunks)
    for counter in counters(point, recording, samples):
        for time_us, value in zip(_us(recording, counter.times_ns), counter.values.tolist()):
            yield _Event("C", counter.name, pid, 0, time_us, args={counter.unit: value})


def _thread(pid: int, session: int) -> int:
    """A session's thread id. Perfetto needs it unique in the trace, and unlike any process id."""
    return (pid << 17) % 2**31 + session


def _us(recording: Recording, times_ns: Ints) -> list[int]:
    """Whole microseconds, since fractions could round neighbours into an overlap, and slices must nest."""
    times_us: list[int] = ((times_ns - recording.start_ns) // 1000).tolist()
    return times_us


def _requests(recording: Recording, pid: int) -> Iterator[_Event]:
    """A slice for each request. It begins at the send, since waits before that may overlap in a session."""
    sent_ns, answered = recording.request_sent_ns, recording.request_chunks > 0
    first_ns = sent_ns.copy()
    first_ns[answered] = recording.chunk_ns[recording.first_chunk[answered]]
    for session, outcome, cause, begin_us, first_us, end_us, late_ms, prompt, output in zip(
        recording.request_session.tolist(),
        recording.request_outcome.tolist(),
        recording.request_cause.tolist(),
        _us(recording, sent_ns),
        _us(recording, first_ns),
        _us(recording, recording.request_end_ns),
        ((sent_ns - recording.request_start_ns) / NS_PER_MS).tolist(),
        recording.request_prompt_tokens.tolist(),
        recording.request_output_tokens.tolist(),
    ):
        thread = _thread(pid, session)
        details = {"prompt_tokens": prompt, "output_tokens": output, "late_ms": late_ms}
        if cause:
            details["cause"] = cause
        yield _Event(
            "X", _OUTCOMES.get(outcome, "request"), pid, thread, begin_us, end_us - begin_us, details
        )
        if recording.streamed and output:
            yield _Event("X", "prefill", pid, thread, begin_us, first_us - begin_us)


def _slowest_gaps(recording: Recording, most: int) -> tuple[Ints, int]:
    """The chunks, other than a request's first, that end the longest gaps; and how many there are in all."""
    firsts = recording.first_chunk[recording.request_chunks > 0]
    gap_ns = np.diff(recording.chunk_ns)
    gap_ns[firsts[1:] - 1] = -1
    total = len(recording.chunk_ns) - len(firsts)
    if total <= most:
        return np.flatnonzero(gap_ns >= 0) + 1, total
    bar_ns = np.partition(gap_ns, -most)[-most]
    above = np.flatnonzero(gap_ns > bar_ns)
    return np.union1d(above, np.flatnonzero(gap_ns == bar_ns)[: most - len(above)]) + 1, total


def _chunks(recording: Recording, samples: Samples | None, pid: int, chunks: Ints) -> Iterator[_Event]:
    names = np.full(len(chunks), "chunk", object)
    if gaps := split_gaps(recording):
        for cause, which in attribute(gaps, samples).by_main_cause().items():
            names[np.isin(chunks, gaps.chunk[which], assume_unique=True)] = f"stall: {CAUSE_NAMES[cause]}"
    for name, session, begin_us, end_us, tokens in zip(
        names.tolist(),
        recording.request_session[np.searchsorted(recording.last_chunk, chunks)].tolist(),
        _us(recording, recording.chunk_ns[chunks - 1]),
        _us(recording, recording.chunk_ns[chunks]),
        recording.chunk_tokens[chunks].tolist(),
    ):
        details = {"tokens": tokens} if tokens > 1 else None
        yield _Event("X", name, pid, _thread(pid, session), begin_us, end_us - begin_us, details)
