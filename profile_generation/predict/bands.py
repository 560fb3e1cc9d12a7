"""Predicts a load's figures, with a band for what a measurement of it would give."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.predict.load import Load
from profile_generation.predict.model import Model
from profile_generation.predict.outcome import FIGURES, Outcome, percentile_in
from profile_generation.predict.prediction import Estimate, Prediction, Reason
from profile_generation.predict.reach import beyond, overlap_unseen, place, unknowable
from profile_generation.predict.simulate import simulate
from profile_generation.store.recording import Floats

_Z90 = 1.645
_MOST_RUNS = 16
#: The simulations of a point may take about this share of the time that they simulate.
_TIME_SHARE = 1 / 200
_EFFORT_OF_FIGURES = 1500
#: The model's errors at two points are alike if the points lie within about this many doublings.
_REACH = 2.0
#: The variance of the part of a point's error that is its own, over that of the part which its neighbours share.
_OWN_ERROR = 0.3
_NEIGHBOURS = 24
#: Near saturation, a queue makes much of an error of this size in the costs.
_SLOWER = 1.02
#: The least error of the model, and what each doubling beyond the measured points adds.
#: First-token times hang on more of the rules than other figures do.
_FLOOR, _FIRST_TOKEN_FLOOR = 0.015, 0.03
_GROWTH, _FIRST_TOKEN_GROWTH = 0.05, 0.07
#: Steps that stray from their costs by more than this share show a speed that wanders, as on a shared CPU.
#: The few fitted points understate that, so twice the excess counts as an error of every figure.
_STEADY_STEPS = 0.05


@dataclass(frozen=True)
class Trial:
    """A load's simulations: by the model with other seeds, and by each rival with the first seed."""

    load: Load
    runs: list[Outcome]
    rivals: list[Outcome]
    #: An open loop on an engine that is `_SLOWER`, with the first seed.
    slower: Outcome | None = None

    @property
    def in_flight(self) -> float:
        return float(np.mean([each.in_flight for each in self.runs]))

    def mostly(self, happened: Sequence[bool]) -> bool:
        return 2 * sum(happened) >= len(self.runs)


def predict(
    model: Model, load: Load, figures: Sequence[str] = FIGURES, most_runs: int = _MOST_RUNS
) -> Prediction:
    """The same arguments give the same prediction. Fewer runs are quicker, and noisier."""
    if reason := unknowable(model, load):
        return Prediction({}, dict.fromkeys(figures, reason), beyond(model, load, None))
    return judge(model, try_load(model, load, most_runs), figures)


def try_load(model: Model, load: Load, most_runs: int) -> Trial:
    runs = [simulate(model.engine, load)]
    drawn = len(load.lengths) > 1 and not load.in_order and load.starts_s is None
    if drawn or (load.rate and math.isfinite(load.burstiness)):
        affordable = int(runs[0].duration_s * 1e6 * _TIME_SHARE / (runs[0].effort + _EFFORT_OF_FIGURES))
        affordable -= len(model.rivals)
        runs += [simulate(model.engine, load, seed) for seed in range(1, min(most_runs, max(affordable, 2)))]
    if most_runs == 1:
        return Trial(load, runs, [])
    slower = dataclasses.replace(model.engine, costs=model.engine.costs.times(_SLOWER))
    rivals = [simulate(each, load) for each in model.rivals]
    return Trial(load, runs, rivals, simulate(slower, load) if load.open_loop else None)


def judge(model: Model, trial: Trial, figures: Sequence[str]) -> Prediction:
    runs, outside = trial.runs, beyond(model, trial.load, trial.in_flight)
    doublings = sum(abs(math.log2(factor)) for factor in outside.values())
    places = np.array([place(each.load, each.measured.in_flight) for each in model.points])
    offsets = places - place(trial.load, trial.in_flight)
    estimate = functools.cache(lambda name: _estimate(model, trial, name, offsets, doublings))
    found = {name: _in_order(name, figures, estimate) for name in figures}
    absent: dict[str, Reason] = {name: "no_sample" for name, each in found.items() if each is None}
    peaks = {"max_sequences": "sequences", "cache_size": "context_tokens"}
    return Prediction(
        {name: each for name, each in found.items() if each},
        absent,
        outside,
        assumed_absent=tuple(
            limit
            for limit, peak in peaks.items()
            if outside
            and limit not in model.sources
            and runs[0].peaks[peak] > max(each.replayed.peaks[peak] for each in model.points)
        ),
        limits_reached=tuple(
            limit for limit in peaks if trial.mostly([limit in r.limits_reached for r in runs])
        ),
        queue_growing=trial.mostly([each.queue_growing for each in runs]),
        overlap_unseen=overlap_unseen(model, float(np.mean([each.overlapping for each in runs]))),
        in_flight=trial.in_flight,
        duration_s=float(np.mean([each.duration_s for each in runs])),
    )


def _in_order(
    name: str, figures: Sequence[str], estimate: Callable[[str], Estimate | None]
) -> Estimate | None:
    """Each figure has its own correction, which must not take a percentile below a lower one."""
    metric, percent = name.partition(".")[0], percentile_in(name)
    if percent is None:
        return estimate(name)
    related = {f"{metric}.p50", *(each for each in figures if each.startswith(f"{metric}."))}
    lower = [estimate(each) for each in related if (percentile_in(each) or math.inf) <= percent]
    bounds = [dataclasses.astuple(each) for each in lower if each]
    return Estimate(*map(max, zip(*bounds))) if bounds else None


def _estimate(model: Model, trial: Trial, name: str, offsets: Floats, doublings: float) -> Estimate | None:
    """All is reckoned in logarithms. The band sums the noise of one measurement and the error of the model."""
    logs = np.log([value for each in trial.runs if (value := each.figure(name))])
    if not len(logs):
        return None
    errors = np.log1p([np.nan if (error := each.error(name)) is None else error for each in model.points])
    floor, growth = (
        (_FIRST_TOKEN_FLOOR, _FIRST_TOKEN_GROWTH) if name.startswith("ttft") else (_FLOOR, _GROWTH)
    )
    bias, variance = expected_error(offsets[~np.isnan(errors)], errors[~np.isnan(errors)])
    noise = logs.var(ddof=1) * (1 + 1 / len(logs)) if len(logs) > 1 else 0.0
    if trial.slower and (slower := trial.slower.figure(name)):
        variance += (math.log(slower) - logs[0]) ** 2
    variance += (2 * max(model.step_error - _STEADY_STEPS, 0)) ** 2
    half = _Z90 * math.sqrt(noise + variance + floor**2 + (growth * doublings) ** 2)
    others = [0.0, *(math.log(value) - logs[0] for each in trial.rivals if (value := each.figure(name)))]
    centre = logs.mean() - bias
    return Estimate(
        math.exp(centre), math.exp(centre + min(others) - half), math.exp(centre + max(others) + half)
    )


def expected_error(offsets: Floats, errors: Floats) -> tuple[float, float]:
    """The mean and variance of the error at a point, from the errors at these offsets from it, by kriging."""
    if not len(errors):
        return 0.0, 0.0
    distance = np.linalg.norm(offsets, axis=1)
    near = np.argsort(distance, kind="stable")[:_NEIGHBOURS]
    offsets, errors, likeness = offsets[near], errors[near], np.exp(-distance[near] / _REACH)
    among = np.exp(-np.linalg.norm(offsets[:, None] - offsets, axis=2) / _REACH)
    weights = np.linalg.solve(among + _OWN_ERROR * np.eye(len(near)), likeness)
    size = np.average(errors**2, weights=likeness + 1e-9)
    return float(weights @ errors), float(size * (1 + _OWN_ERROR - weights @ likeness) / (1 + _OWN_ERROR))
