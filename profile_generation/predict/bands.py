"""Predicts a load's figures, with a band for what a measurement of it would give."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from profile_generation.predict.load import Load
from profile_generation.predict.model import Model
from profile_generation.predict.outcome import FIGURES, Outcome
from profile_generation.predict.prediction import Estimate, Prediction, Reason
from profile_generation.predict.reach import beyond, unknowable
from profile_generation.predict.simulate import simulate

_Z90 = 1.645
_MOST_RUNS = 24
#: The simulations of a point may take this share of the time that they simulate.
_TIME_SHARE = 1 / 250


def predict(
    model: Model, load: Load, figures: Sequence[str] = FIGURES, most_runs: int = _MOST_RUNS
) -> Prediction:
    """The same arguments give the same prediction. Fewer runs are quicker, and noisier."""
    if reason := unknowable(model, load):
        return Prediction({}, dict.fromkeys(figures, reason), beyond(model, load, None))
    runs = [simulate(model.engine, load)]
    affordable = int(runs[0].duration_s * 1e6 * _TIME_SHARE / (runs[0].effort + 500))
    runs += [simulate(model.engine, load, seed) for seed in range(1, min(most_runs, max(affordable, 3)))]
    rivals = [simulate(each, load) for each in model.rivals]
    in_flight = float(np.mean([each.in_flight for each in runs]))
    outside = beyond(model, load, in_flight)
    found = {name: _estimate(model, name, runs, rivals, outside) for name in figures}
    absent: dict[str, Reason] = {name: "no_sample" for name, each in found.items() if each is None}
    peaks = {"max_sequences": "sequences", "cache_size": "context_tokens"}
    return Prediction(
        {name: each for name, each in found.items() if each},
        absent,
        outside,
        assumed_absent=tuple(
            limit
            for limit, peak in peaks.items()
            if limit not in model.sources
            and runs[0].peaks[peak] > 1.1 * max(each.replayed.peaks[peak] for each in model.points)
        ),
        limits_reached=tuple(
            limit for limit in peaks if 2 * sum(limit in each.limits_reached for each in runs) >= len(runs)
        ),
        queue_growing=2 * sum(each.queue_growing for each in runs) >= len(runs),
        in_flight=in_flight,
        duration_s=float(np.mean([each.duration_s for each in runs])),
    )


def _estimate(
    model: Model, name: str, runs: list[Outcome], rivals: list[Outcome], outside: dict[str, float]
) -> Estimate | None:
    logs = np.log([value for each in runs if (value := each.figure(name))])
    if not len(logs):
        return None
    errors = [math.log1p(error) for each in model.points if (error := each.error(name)) is not None]
    distance = sum(abs(math.log2(factor)) for factor in outside.values())
    spread = math.sqrt(logs.var() + np.mean(np.square(errors or [0.1])) + 0.02**2 + (0.08 * distance) ** 2)
    value = math.exp(np.median(logs))
    return Estimate(value, value * math.exp(-_Z90 * spread), value * math.exp(_Z90 * spread))
