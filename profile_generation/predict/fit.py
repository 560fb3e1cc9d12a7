"""Learns a model from the points of one variant of a run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from profile_generation.analysis import latency
from profile_generation.analysis.point import load_point_data
from profile_generation.backends.backend import OVERLAP, PREFILL_STEP
from profile_generation.backends.table import backend_of
from profile_generation.errors import UsageError
from profile_generation.predict import rules
from profile_generation.predict.costs import CostFit, fit_costs
from profile_generation.predict.events import Events, events_of, lengths_of, tokens_per_step
from profile_generation.predict.limits import most_sequences
from profile_generation.predict.load import Lengths, Load
from profile_generation.predict.model import Engine, FittedPoint, Model, Scheduler, Source
from profile_generation.predict.outcome import FIGURES, measured_outcome
from profile_generation.predict.search import Replay, Search
from profile_generation.predict.steps import rebuild
from profile_generation.protocol.recorder import FAILED
from profile_generation.store.recording import Recording
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Point, Repeat, Run

#: Short requests survive more often, so a point with more failures than this misleads.
_MOST_FAILED = 0.05
#: A replayed figure that is further off than this is not reproduced. A tail is noisier.
_MISFIT, _TAIL_MISFIT = 0.15, 0.3
#: A token budget is tried if it leaves at most this share of the loss without one.
_BUDGET_LOSS = 0.97
_LEAST_BUDGET = 64


def fit(run: Run, points: Sequence[Point]) -> Model:
    used: list[tuple[Point, Inputs, Recording]] = []
    replays, left_out = [], {}
    for point in points:
        point_data, damaged = load_point_data(run, point)
        reasons = [_unusable(each.recording, each.repeat) for each in point_data.measured if each.recording]
        for recording, reason in zip(point_data.recordings, reasons):
            if not reason:
                used.append((point, point_data.inputs, recording))
                replays.append(_replay(point, point_data.inputs, recording))
        if all(reasons):
            left_out[point.id] = next(iter([*reasons, *damaged]), f"it is {point.status}")
    if not used:
        why = "; ".join(f"{name}: {reason}" for name, reason in list(left_out.items())[:3]) or "it has none"
        raise UsageError(
            f"no point of {run.path} can be fitted ({why}). Measure streamed requests that succeed."
        )
    return fit_recordings([each for *_, each in used], replays, _reported(run, used), left_out)


def fit_recordings(
    recordings: Sequence[Recording], replays: list[Replay], reported: dict[str, Any], left_out: dict[str, str]
) -> Model:
    """`reported` has the fields of `Scheduler` that the engine gave."""
    all_events = [events_of(each) for each in recordings]
    lengths = _pooled([lengths_of(r).take(r.ok[r.request_chunks > 0]) for r in recordings])
    assert lengths.first_held is not None
    seen_mixed = rules.mixes_prefill(all_events)
    held_share = float(lengths.first_held.sum() / max((lengths.output_tokens > 1).sum(), 1))
    turnaround_ms = _turnaround_ms(recordings, replays)
    known = Scheduler(tokens_per_step=float(np.median([tokens_per_step(r) for r in recordings])), **reported)
    starts, cost_fits = [], {}
    for mixed in (True, False) if seen_mixed is None else (seen_mixed,):
        for budget in [known.token_budget] if known.token_budget else _token_budgets(all_events, mixed):
            cost_fit = _cost_fit(all_events, mixed, budget, choose_terms=True)
            cost_fits[cost_fit.costs] = cost_fit
            engine = Engine(cost_fit.costs, known, turnaround_ms, first_held_share=held_share)
            starts.append(engine.with_rules(mixed=mixed, token_budget=budget))
    search = Search(replays, all_events, set(reported))
    engine, rivals = search.best(starts)
    cost_fit = cost_fits[engine.costs]
    limits = [
        name for name in ("token_budget", "max_sequences", "cache_size") if getattr(engine.scheduler, name)
    ]
    sources: dict[str, Source] = {name: "engine" if name in reported else "learned" for name in limits}
    points = [
        FittedPoint(each.id, each.load, each.measured, outcome)
        for each, outcome in zip(replays, search.outcomes(engine))
    ]
    return Model(engine, rivals, points, lengths, sources, left_out, cost_fit.steps, cost_fit.median_error)


def misfits(model: Model) -> list[tuple[str, str, float]]:
    """Each point and figure that the model does not reproduce, with its relative error, the worst first."""
    found = [
        (point.id, figure, error)
        for point in model.points
        for figure in FIGURES
        if (error := point.error(figure))
        and abs(error) > (_TAIL_MISFIT if figure.endswith("p95") else _MISFIT)
    ]
    return sorted(found, key=lambda each: -abs(each[2]))


def _unusable(r: Recording, repeat: Repeat) -> str:
    if repeat.incomplete:  # The requests that were in flight shared its steps, and are not in the recording.
        return "it was cut short"
    if not r.ok.any():
        return "no request succeeded"
    if (failed := float((r.request_outcome == FAILED).mean())) > _MOST_FAILED:
        return f"{failed:.0%} of its requests failed"
    if latency.timed_by_token(r).sum() < r.ok.sum() / 2:
        return "its tokens were not streamed"
    return "" if r.request_prompt_tokens[r.ok].all() else "its prompt lengths are unknown"


def _replay(point: Point, inputs: Inputs, r: Recording) -> Replay:
    """The recording's own requests as a load. Pauses between turns are kept by replaying the starts."""
    served = r.request_chunks > 0
    starts_s = (r.request_start_ns[served] - r.request_start_ns.min()) / latency.NS_PER_S
    load = Load(lengths_of(r), point.concurrency, in_order=True)
    if point.rate is not None or point.concurrency is None or inputs.think_time_s or _is_timed(point):
        load = dataclasses.replace(load, starts_s=starts_s)
    elif inputs.staggered:
        openings = np.unique(r.request_session[served], return_index=True)[1]
        spread_s = float(starts_s[openings].max())
        load = dataclasses.replace(load, stagger_s=spread_s * len(openings) / max(len(openings) - 1, 1))
    return Replay(point.id, load, r.ok[served], measured_outcome([r]))


def _is_timed(point: Point) -> bool:
    return point.replay_speed is not None or bool(point.traffic and point.traffic.offered_rate)


def _turnaround_ms(recordings: Sequence[Recording], replays: Sequence[Replay]) -> float:
    pauses_ns = [np.empty(0)]
    for r, replay in zip(recordings, replays):
        if not replay.load.open_loop:
            order = np.argsort(r.request_session, kind="stable")
            follows = (np.diff(r.request_session[order]) == 0) & r.ok[order[:-1]]
            before, after = order[:-1][follows], order[1:][follows]
            pauses_ns.append(r.request_start_ns[after] - r.chunk_ns[r.last_chunk[before]])
    pooled = np.concatenate(pauses_ns)
    return max(float(np.median(pooled)) / latency.NS_PER_MS, 0.0) if len(pooled) else 0.0


def _pooled(parts: Sequence[Lengths]) -> Lengths:
    return Lengths(*(np.concatenate(arrays) for arrays in zip(*(vars(each).values() for each in parts))))


def _reported(run: Run, used: Sequence[tuple[Point, Inputs, Recording]]) -> dict[str, Any]:
    """What the engine said of its limits. One that differs between points was sized for each, and is no limit."""
    said: dict[str, set[Any]] = {}
    highest = max(point.concurrency or 0 for point in run.points)
    for point, inputs, r in used:
        settings = point.engine.settings if point.engine else {}
        shared = backend_of(point.backend).comparable(settings) if settings else {}
        values = {
            "token_budget": shared.get(PREFILL_STEP),
            "plans_ahead": shared.get(OVERLAP),
            "max_sequences": settings.get("max_batch_size"),
            "cache_size": int(r.readings("kv_capacity_tokens")[1].max(initial=0)) or None,
            "block_tokens": int(r.readings("kv_block_tokens")[1].max(initial=0)) or None,
        }
        # A batch size that was made to fit the run would grow with the load.
        sizing = inputs.batch_sizing
        if sizing == "fitted" or (sizing == "at_least" and values["max_sequences"] == highest):
            del values["max_sequences"]
        for name, value in values.items():
            if isinstance(value, bool) or (isinstance(value, int) and value > 0):
                said.setdefault(name, set()).add(value)
    return {name: min(values) for name, values in said.items() if max(values) <= 1.05 * min(values)}


def _cost_fit(all_events: Sequence[Events], mixed: bool, budget: int | None, choose_terms: bool) -> CostFit:
    found = fit_costs([rebuild(each, mixed, budget) for each in all_events], choose_terms)
    decodes = any(each.sequences.any() for each in all_events)
    if found and (found.costs.step + found.costs.decode_ms(1, 1, 1) > 0 or not decodes):
        return found
    raise UsageError(
        "the engine's steps cannot be told apart in this run, since tokens arrived in bunches. "
        "Add a point with -c 1, and measure without a proxy that buffers."
    )


def _token_budgets(all_events: Sequence[Events], mixed: bool) -> list[int | None]:
    """None, and the budget that best explains the steps' times if it does so better. Replays decide between them."""
    most = max(rebuild(each, mixed, None).prefill_work[:, 1].max(initial=0) for each in all_events)
    least = max(most_sequences(all_events, mixed) if mixed else 0, _LEAST_BUDGET - 1)

    @functools.cache
    def loss(budget: int | None) -> float:
        return _cost_fit(all_events, mixed, budget, choose_terms=False).loss

    if not (powers := [2**power for power in range(20) if least < 2**power < most]):
        return [None]
    best = min(powers, key=loss)
    if loss(best) > _BUDGET_LOSS * loss(None):
        return [None]
    between = min((best * 3 // 4, best * 3 // 2), key=loss)
    return [None, between if loss(between) < _BUDGET_LOSS * loss(best) else best]
