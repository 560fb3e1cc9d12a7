"""Whether a point meets its objectives, and how much of its traffic does."""

from __future__ import annotations

import numpy as np

from profile_generation.analysis import latency, load
from profile_generation.analysis.point_data import PointData
from profile_generation.protocol.recorder import CANCELLED
from profile_generation.settings.objectives import FEWEST_STEADY_SAMPLES, PER_TOKEN, Limit
from profile_generation.store.recording import Floats, Mask, Recording
from profile_generation.store.schema.run import Notice, Point
from profile_generation.store.schema.traffic import Objective, Slo

#: A probe is long enough once this many whole requests ran under full load for each that was in flight.
#: The window has then lasted longer than a request, so the caches have filled as far as they will.
_STEADY_ROUNDS = 0.5


def annotate(point: Point, point_data: PointData) -> None:
    limits, recordings = point_data.inputs.slo, point_data.recordings
    if not limits or not point_data.measured:
        return
    objectives = [_objective(limit, latency.pooled(f"{limit.metric}_ms", recordings)) for limit in limits]
    # A timed trace is the load itself, with its own lulls.
    if point_data.inputs.command == "capacity" and point.replay_speed is None and point.metrics.requests_ok:
        objectives = _at_full_load(point, point_data, objectives)
    complete = len(recordings) == len(point_data.measured) and not point.metrics.requests_failed
    complete &= not point.incomplete
    slo = point.slo = Slo(objectives=objectives, met=complete and all(each.met for each in objectives))
    good = [meets_limits(recording, limits) for recording in recordings]
    if judged := sum(int((recording.request_outcome != CANCELLED).sum()) for recording in recordings):
        requests = sum(int(each.sum()) for each in good)
        slo.attainment = requests / judged
        if duration_s := point.metrics.duration_s:
            tokens = sum(int(r.request_output_tokens[each].sum()) for r, each in zip(recordings, good))
            slo.goodput_requests_per_s, slo.goodput_tok_per_s = requests / duration_s, tokens / duration_s
    for limit, objective in zip(limits, objectives):
        if not objective.samples and (point.metrics.requests_ok or point.metrics.requests_cancelled):
            message = f"{limit} counts as missed: this point has no {limit.metric} sample."
            point.warnings.append(Notice("slo_unmeasured", message))
        elif 0 < objective.samples < limit.samples_needed:
            message = (
                f"{limit} rests on {objective.samples:,} samples, and {limit.statistic} needs at least "
                f"{limit.samples_needed:,}. Send more requests (-n), or ask for a lower percentile."
            )
            point.warnings.append(Notice("slo_few_samples", message))


def _at_full_load(point: Point, point_data: PointData, overall: list[Objective]) -> list[Objective]:
    """For each objective of a probe, the worse of its value overall and in the steady window. Ramp and drain
    are lighter loads, which flatter any statistic. A window that is too short to tell gets a warning."""
    s, r = point_data.inputs, point_data.recordings[0]
    window = load.steady_window_ns(r, open_loop=point.rate is not None) or (0, 0)
    whole = load.whole_within(r, window)
    steady = [_objective(limit, _steady_values(limit, r, window, whole)) for limit in s.slo]
    # A size that the user chose may leave a percentile few samples, which `slo_few_samples` says.
    is_sized_by_us = s.num_prompts is None and s.duration_s is None
    fewest = [max(limit.samples_needed, FEWEST_STEADY_SAMPLES) if is_sized_by_us else 1 for limit in s.slo]
    too_few = any(all_.samples and each.samples < n for all_, each, n in zip(overall, steady, fewest))
    if too_few or whole.sum() < _STEADY_ROUNDS * (point.metrics.peak_concurrency or 1):
        message = (
            f"Only {whole.sum():,} of {len(whole):,} requests ran wholly under the full load, too few for this "
            "probe to pass. A larger -n or --duration makes the probes longer."
        )
        point.warnings.append(Notice("steady_window_short", message))
        return overall
    return [max(pair, key=lambda each: each.value_ms or 0) for pair in zip(overall, steady)]


def _steady_values(limit: Limit, r: Recording, window_ns: tuple[int, int], whole: Mask) -> Floats:
    """The limit's samples from the window: the gaps inside it, whoever's they are, or its `whole` requests'."""
    values = latency.SAMPLES[f"{limit.metric}_ms"](r)
    if limit.metric not in PER_TOKEN:
        return values[whole]
    chunks = np.flatnonzero(latency.chunks_with_gap(r))
    inside = (r.chunk_ns[chunks - 1] >= window_ns[0]) & (r.chunk_ns[chunks] <= window_ns[1])
    return values[np.repeat(inside, r.chunk_tokens[chunks]) if limit.metric == "itl" else inside]


def _objective(limit: Limit, values: Floats) -> Objective:
    found = Objective(metric=f"{limit.metric}_ms", statistic=limit.statistic, limit_ms=limit.limit_ms)
    values = values[~np.isnan(values)]
    if len(values):
        value = values.mean() if limit.percentile is None else np.percentile(values, limit.percentile)
        found.value_ms, found.met, found.samples = float(value), bool(value <= limit.limit_ms), len(values)
    return found


def meets_limits(recording: Recording, limits: list[Limit]) -> Mask:
    """The requests that meet every limit. One token has no gap to be too long; untimed tokens miss."""
    good = recording.ok.copy()
    for limit in limits:
        if limit.metric in PER_TOKEN:
            values = _request_statistic(recording, limit)
        else:
            values = latency.SAMPLES[f"{limit.metric}_ms"](recording)
        gapless = latency.timed_by_token(recording) & (recording.request_output_tokens == 1)
        good &= (values <= limit.limit_ms) | (np.isnan(values) & gapless)
    return good


def _request_statistic(recording: Recording, limit: Limit) -> Floats:
    """The limit's statistic over each request's own gaps. NaN for a request without any."""
    requests, chunks = len(recording.ok), latency.chunks_with_gap(recording)
    owner = np.repeat(np.arange(requests), recording.request_chunks)[chunks]
    if limit.metric == "itl":
        owner = np.repeat(owner, recording.chunk_tokens[chunks])
    values = latency.SAMPLES[f"{limit.metric}_ms"](recording)
    counts = np.bincount(owner, minlength=requests)
    found, has = np.full(requests, np.nan), counts > 0
    if limit.percentile is None:
        found[has] = np.bincount(owner, values, requests)[has] / counts[has]
        return found
    values = values[np.lexsort((values, owner))]
    first, rank = (np.cumsum(counts) - counts)[has], (counts[has] - 1) * limit.percentile / 100
    low, high = values[first + np.floor(rank).astype(int)], values[first + np.ceil(rank).astype(int)]
    found[has] = low + (high - low) * (rank % 1)
    return found
