"""Each request's first-token time against its prompt length, where the lengths vary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis import latency
from profile_generation.report.html import plot
from profile_generation.report.html.plot import Chart
from profile_generation.report.html.thinning import largest_of_each
from profile_generation.report.html.token_charts import line_traces
from profile_generation.store.recording import Floats, Recording
from profile_generation.store.schema.run import Point

#: A server counts a few tokens more or fewer in prompts that were made equally long.
_LEAST_SPREAD = 1.1


@dataclass(frozen=True)
class Dots:
    """The requests of one point that are drawn."""

    point: Point
    prompt_tokens: Floats
    ttft_ms: Floats
    #: Each one's row and id in words, if they were recorded.
    rows: list[str]
    thinned: bool


def dots_of(point: Point, recordings: Sequence[Recording], most: int) -> Dots | None:
    ttft_ms = latency.pooled("ttft_ms", recordings)
    lengths = np.concatenate([r.request_prompt_tokens for r in recordings])
    timed = np.flatnonzero(~np.isnan(ttft_ms) & (lengths > 0))
    if not len(timed) or lengths[timed].max() < _LEAST_SPREAD * lengths[timed].min():
        return None
    drawn = timed
    if len(timed) > most:
        by_length, stretches = timed[np.argsort(lengths[timed], kind="stable")], max(most // 10, 1)
        slowest = largest_of_each(np.arange(len(timed)) * stretches // len(timed), ttft_ms[by_length])
        at_random = np.random.default_rng(0).choice(timed, max(most - stretches - 2, 0), replace=False)
        drawn = np.unique(np.concatenate([by_length[slowest], by_length[[0, -1]], at_random]))
    return Dots(
        point, lengths[drawn] * 1.0, ttft_ms[drawn], _rows(recordings, drawn.tolist()), drawn is not timed
    )


def _rows(recordings: Sequence[Recording], drawn: list[int]) -> list[str]:
    words, first = [], 0
    for r in recordings:
        for at in (index - first for index in drawn if first <= index < first + len(r.ok)):
            labels = (f"{name} {values[at]}" for name, values in r.labels.items() if values[at])
            words.append(plot.text(", ".join(labels)))
        first += len(r.ok)
    return words


def length_charts(all_dots: list[Dots]) -> list[Chart]:
    hover = "%{y:,.4~r} ms for %{x:,} tokens<br>%{text}"
    traces = line_traces([(each.point, (each.prompt_tokens, each.ttft_ms)) for each in all_dots], hover)
    if not traces:
        return []
    rows = {each.point.id: each.rows for each in all_dots}
    for trace in traces:
        marker = {"size": 5, "opacity": 0.6}
        trace.update(mode="markers", marker=marker, text=rows[trace["meta"]["point"]])
    layout = {
        "xaxis": plot.value_axis("prompt length (tokens)"),
        "yaxis": plot.value_axis("time to first token (ms)"),
    }
    caption = (
        "A dot is a request. One far above others of its length waited, or missed a cache that they hit."
    )
    if any(each.thinned for each in all_dots):
        caption += " Drawn are a random sample and the slowest of each stretch of lengths."
    return [Chart("ttft-by-length", "First-token time against prompt length", caption, traces, layout)]
