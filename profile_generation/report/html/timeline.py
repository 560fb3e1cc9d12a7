"""One repeat over time: a row a session, above memory, KV use and power on the same axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.explain.gaps import split_gaps
from profile_generation.analysis.explain.stalls import Attribution, attribute
from profile_generation.analysis.latency import NS_PER_MS, NS_PER_S, timed_by_token
from profile_generation.analysis.point_data import Measured
from profile_generation.protocol.recorder import FAILED
from profile_generation.report.counters import Counter, counters
from profile_generation.report.html import plot
from profile_generation.report.html.plot import Chart, Json
from profile_generation.report.html.thinning import envelope, largest_of_each
from profile_generation.report.sections.explain import CAUSE_NAMES
from profile_generation.store.recording import Ints, Mask, Recording
from profile_generation.store.samples import Samples
from profile_generation.store.schema.run import Point

_MOST_ROWS = 128
_MOST_COUNTERS = 3
_COUNTER_PX = 84
_GAP_PX = 16
_MARGINS_PX = 64
#: A cause with this share of a point's lost time has a timeline of the repeat in which it cost the most.
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Timeline(Chart):
    point: str
    #: The time that its repeat lost in stalls, by the cause's name in the stall chart.
    lost_ms: dict[str, float]


@dataclass(frozen=True)
class _Repeat:
    index: int
    recording: Recording
    samples: Samples | None
    stalls: Attribution | None

    @property
    def lost_ms(self) -> dict[str, float]:
        lost_ns = self.stalls.lost_ns if self.stalls else {}
        return {CAUSE_NAMES[cause]: round(float(ns.sum()) / NS_PER_MS, 3) for cause, ns in lost_ns.items()}


@dataclass(frozen=True)
class _Bars:
    name: str
    colour: str
    session: Ints
    begin_ns: Ints
    end_ns: Ints
    #: Whether neighbours too close to tell apart are joined. Otherwise the longest is kept.
    joined: bool = False
    stall: bool = False


def timelines(point: Point, name: str, measured: Sequence[Measured], most: int) -> list[Timeline]:
    """The repeat that lost the most in stalls, then any that is the worst for a cause. They share `most` bars."""
    repeats = []
    for each in measured:
        if each.recording is not None and len(each.recording.ok):
            gaps = split_gaps(each.recording)
            stalls = attribute(gaps, each.samples) if gaps else None
            repeats.append(_Repeat(each.repeat.index, each.recording, each.samples, stalls))
    repeats.sort(key=lambda each: -sum(each.lost_ms.values()))
    if not repeats:
        return []
    lost_ms = np.array([[each.lost_ms.get(cause, 0) for cause in CAUSE_NAMES.values()] for each in repeats])
    notable = lost_ms.sum(axis=0) > _NOTABLE_SHARE * lost_ms.sum()
    chosen = sorted({0, *lost_ms.argmax(axis=0)[notable].tolist()})
    return [_timeline(point, name, repeats[n], n == 0, max(most // len(chosen), 64)) for n in chosen]


def _timeline(point: Point, title: str, repeat: _Repeat, worst: bool, most: int) -> Timeline:
    """The chart of one repeat, with at most `most` bars of a kind."""
    recording, samples = repeat.recording, repeat.samples
    kinds = [kind for kind in _kinds(recording, repeat.stalls) if len(kind.session)]
    sessions = np.unique(recording.request_session)
    rows = _rows(sessions, kinds, min(_MOST_ROWS, most // 8))
    span_ns = max(int(recording.request_end_ns.max()) - recording.start_ns, 1)
    # All kinds of stall share one allowance.
    allowances = [most // (sum(each.stall for each in kinds) if kind.stall else 1) for kind in kinds]
    traces = [_trace(kind, rows, recording.start_ns, span_ns, n) for kind, n in zip(kinds, allowances)]
    shown = [each for each in counters(point, recording, samples) if each.unit != "requests"][:_MOST_COUNTERS]

    rows_px = min(max(18 * len(rows), 96), 420)
    plot_px = rows_px + len(shown) * (_COUNTER_PX + _GAP_PX)
    ticks = range(0, len(rows), -(-len(rows) // 16))
    layout: Json = {
        "barmode": "overlay",
        "xaxis": plot.axis(
            "time (s)", range=[0, span_ns / NS_PER_S], anchor=f"y{len(shown) + 1}" if shown else "y"
        ),
        "yaxis": plot.axis(
            "session (no.)",
            domain=[1 - rows_px / plot_px, 1],
            range=[len(rows) - 0.5, -0.5],
            tickvals=list(ticks),
            ticktext=[str(rows[tick]) for tick in ticks],
            showgrid=False,
            fixedrange=True,
        ),
    }
    for number, counter in enumerate(shown, start=2):
        low_px = (len(shown) + 1 - number) * (_COUNTER_PX + _GAP_PX)
        layout[f"yaxis{number}"] = plot.axis(
            f"{counter.name}<br>({counter.unit})",
            domain=[low_px / plot_px, (low_px + _COUNTER_PX) / plot_px],
            range=[0, 1.1 * float(counter.values.max()) or 1],
            fixedrange=True,
            nticks=4,
        )
        traces.append(_counter_trace(counter, number, recording.start_ns, max(most // 4, 8)))

    caption = "The wait for a first token holds the prefill and any time in a queue."
    if samples and len(samples.gpu_uuid):
        caption += " GPU readings are whole GPUs', summed, whoever uses them."
    if len(point.repeats) > 1:
        title += f", repeat {repeat.index + 1} of {len(point.repeats)}"
        if any(repeat.lost_ms.values()):
            caption += (
                f" This repeat lost the most time {'in stalls' if worst else 'to one cause of stalls'}."
            )
    if len(rows) < len(sessions):
        caption += f" {len(rows)} of {len(sessions):,} sessions are shown,"
        caption += " those with the longest waits among them."
    if any(len(kind.session) > allowance for kind, allowance in zip(kinds, allowances)):
        caption += " Thinned for display: the longest waits and stalls of each stretch are kept."
    chart_id = point.id if worst else f"{point.id}-repeat-{repeat.index + 1}"
    height_px = plot_px + _MARGINS_PX
    return Timeline(
        chart_id, title, caption, traces, layout, True, height_px, point=point.id, lost_ms=repeat.lost_ms
    )


def _kinds(recording: Recording, stalls: Attribution | None) -> list[_Bars]:
    """Each kind of bar, in drawing order."""
    answered = recording.request_chunks > 0
    first_ns = recording.request_end_ns.copy()
    first_ns[answered] = recording.chunk_ns[recording.first_chunk[answered]]
    start_ns, end_ns, timed = recording.request_start_ns, recording.request_end_ns, timed_by_token(recording)
    failed = recording.request_outcome == FAILED

    def requests(name: str, colour: str, which: Mask, begin: Ints, end: Ints, joined: bool = False) -> _Bars:
        return _Bars(name, colour, recording.request_session[which], begin[which], end[which], joined)

    kinds = [
        requests("decode", "--decode", timed, first_ns, end_ns, joined=True),
        requests("not streamed", "--decode", recording.ok & ~timed, start_ns, end_ns, joined=True),
        requests("cancelled", "--neutral", ~recording.ok & ~failed, start_ns, end_ns),
        requests("to first token", plot.colour(0), timed, start_ns, first_ns),
        requests("failed", "--text", failed, start_ns, end_ns),
    ]
    if stalls:
        gaps = stalls.gaps
        for cause, which in stalls.by_main_cause().items():
            session = recording.request_session[gaps.request[which]]
            name, colour = f"stall: {CAUSE_NAMES[cause]}", f"--stall-{cause}"
            kinds.append(_Bars(name, colour, session, gaps.begin_ns[which], gaps.end_ns[which], stall=True))
    return kinds


def _rows(sessions: Ints, kinds: list[_Bars], most: int) -> Ints:
    """The sessions with the longest bar of each kind, and others evenly spread."""
    if len(sessions) <= most:
        return sessions
    worst = np.array([kind.session[(kind.end_ns - kind.begin_ns).argmax()] for kind in kinds])
    spread = np.linspace(0, len(sessions) - 1, max(most - len(worst), 0)).round().astype(np.int64)
    return np.union1d(worst, sessions[spread])


def _trace(kind: _Bars, rows: Ints, start_ns: int, span_ns: int, most: int) -> Json:
    shown = np.isin(kind.session, rows)
    row = np.searchsorted(rows, kind.session[shown])
    begin_ns, end_ns = kind.begin_ns[shown] - start_ns, kind.end_ns[shown] - start_ns
    if len(row) > most:
        columns = max(most // len(rows), 1)
        cell = row * columns + np.clip(begin_ns * (columns / span_ns), 0, columns - 1).astype(np.int64)
        first = largest_of_each(cell, -begin_ns if kind.joined else end_ns - begin_ns)
        last = largest_of_each(cell, end_ns) if kind.joined else first
        row, begin_ns, end_ns = row[first], begin_ns[first], end_ns[last]
    return {
        "type": "bar",
        "orientation": "h",
        "name": kind.name,
        "y": row.tolist(),
        "base": (begin_ns / NS_PER_S).round(5).tolist(),
        "x": ((end_ns - begin_ns) / NS_PER_S).round(5).tolist(),
        "customdata": plot.rounded((end_ns - begin_ns) / NS_PER_MS, 3),
        "width": 0.76,
        # The outline keeps a bar visible however short it is.
        "marker": {"color": kind.colour, "line": {"color": kind.colour, "width": 0 if kind.joined else 0.6}},
        "hovertemplate": f"<b>{kind.name}</b><br>%{{customdata:,}} ms, from %{{base:.3f}} s<extra></extra>",
    }


def _counter_trace(counter: Counter, axis_number: int, start_ns: int, most: int) -> Json:
    kept = envelope(counter.values, most)
    return {
        "mode": "lines" if len(kept) > 1 else "markers",
        "name": counter.name,
        "showlegend": False,
        "yaxis": f"y{axis_number}",
        "x": ((counter.times_ns[kept] - start_ns) / NS_PER_S).round(3).tolist(),
        "y": plot.rounded(counter.values[kept]),
        "line": {"color": "--muted", "width": 1.5},
        "fill": "tozeroy",
        "fillcolor": "--wash",
        "hovertemplate": f"<b>{counter.name}</b><br>%{{y:,}} {counter.unit} at %{{x}} s<extra></extra>",
    }
