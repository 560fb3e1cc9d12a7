"""A model for each variant of a run, and a point predicted by one, with all that must be said about it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from profile_generation.analysis.health import DISTURBANCES
from profile_generation.analysis.point import load_point_data
from profile_generation.errors import UsageError
from profile_generation.predict.bands import predict
from profile_generation.predict.fit import fit, misfits
from profile_generation.predict.load import Load
from profile_generation.predict.model import Model
from profile_generation.predict.outcome import FIGURES
from profile_generation.predict.prediction import Estimate, Prediction, Reason
from profile_generation.store.schema.inputs import Inputs
from profile_generation.store.schema.run import Notice, Point, Run, has_warning
from profile_generation.workload.key import PointKey, identity, name_of

_QUICK_RUNS = 3
_FAILED = ("partial", "failed", "crashed", "out_of_memory", "timed_out")
_WHY_ABSENT: dict[Reason, str] = {
    "prompt_length": "the run cannot tell what prompts of this length cost",
    "output_length": "the run cannot tell what decoding costs at this length",
    "batching": "all measured batches had one size, so the run cannot tell what another costs",
    "no_sample": "a reply of one token has no gaps",
    "too_large": "a request would not fit in the cache",
}
_BEYOND = {
    "in_flight": "the requests in flight are",
    "prompt_tokens": "the prompt length is",
    "context_tokens": "a request's whole length is",
}
LIMITS = {"max_sequences": "batch limit", "cache_size": "cache size"}


@dataclass(frozen=True, eq=False)
class Variant:
    """The points that one engine served. Images count as a part of the engine, since their cost is fitted in."""

    key: PointKey
    points: list[Point]
    inputs: Inputs
    model: Model | None
    #: Those that hold for each of its predictions. Without a model, the reason.
    warnings: list[Notice]


@dataclass(frozen=True, eq=False)
class PredictedPoint:
    key: PointKey
    #: None for a figure that cannot be predicted.
    figures: dict[str, Estimate | None]
    warnings: list[Notice]
    load: Load | None = None
    prediction: Prediction = field(default_factory=lambda: Prediction({}, {}, {}))
    #: The measured point, at this load or a lighter one, that failed.
    failed: Point | None = None


def variant_key(point: PointKey) -> PointKey:
    return PointKey(image_size=point.image_size, varied=point.varied)


def fit_variants(run: Run) -> list[Variant]:
    groups: dict[object, list[Point]] = {}
    for point in run.points:
        groups.setdefault(identity(variant_key(point)), []).append(point)
    return [_variant(run, points) for points in groups.values()]


def _variant(run: Run, points: list[Point]) -> Variant:
    key, inputs = variant_key(points[0]), load_point_data(run, points[0])[0].inputs
    try:
        model = fit(run, points)
    except UsageError as error:
        return Variant(key, points, inputs, None, [Notice("not_predictable", str(error))])
    warnings = list(_disturbances(points, model))
    if wrong := misfits(model):
        point_id, figure, error_share = wrong[0]
        worst = next(name_of(each) for each in points if each.id == point_id)
        message = (
            f"The model does not reproduce {len({each[0] for each in wrong})} of the measured "
            f"points; at worst, {figure} of {worst} is off by {error_share:+.0%}. The engine does something "
            "that the model lacks, or the run was disturbed. Measure before you decide."
        )
        warnings.append(Notice("model_misfit", message))
    if inputs.shared_prefix or inputs.turns > 1:
        message = (
            "The run had shared prefixes or conversations. Predicted requests are separate and make no "
            "pause, and only those that are drawn from the run keep their cache hits."
        )
        warnings.append(Notice("workload_simplified", message))
    return Variant(key, points, inputs, model, warnings)


def _disturbances(points: list[Point], model: Model) -> Iterator[Notice]:
    """A model reproduces a slowed engine as well as a sound one, so the points' own warnings must pass on."""
    fitted = [point for point in points if point.id not in model.left_out]
    for code in DISTURBANCES:
        if count := sum(has_warning(point, code) for point in fitted):
            message = (
                f"{count} of the {len(fitted)} fitted points had this warning, so the predictions may be too "
                f"slow. Mend its cause, and measure them again with --resume --redo {code}."
            )
            yield Notice(code, message)


def unpredicted(variant: Variant, key: PointKey) -> PredictedPoint:
    key = replace(key, image_size=variant.key.image_size, varied=variant.key.varied)
    return PredictedPoint(key, dict.fromkeys(FIGURES), variant.warnings)


def predicted(
    variant: Variant, key: PointKey, load: Load, figures: Sequence[str], quick: bool = False
) -> PredictedPoint:
    """`quick` simulates it fewer times, for a search or a curve."""
    assert variant.model
    prediction = predict(variant.model, load, figures, *([_QUICK_RUNS] if quick else []))
    failed = _failed_below(variant, load, prediction)
    return PredictedPoint(
        unpredicted(variant, key).key,
        {name: prediction.figures.get(name) for name in figures},
        [*_warnings(prediction, failed), *variant.warnings],
        load,
        prediction,
        failed,
    )


def _failed_below(variant: Variant, load: Load, prediction: Prediction) -> Point | None:
    """The model knows nothing of failures, such as running out of memory, and must not promise past one."""
    assert variant.model
    sessions = (prediction.in_flight or 0) if load.open_loop else load.concurrency or 0
    tokens = int((load.lengths.prompt_tokens + load.lengths.output_tokens).max())
    for point in variant.points:
        if point.status not in _FAILED or (
            point.status == "partial" and point.id not in variant.model.left_out
        ):
            continue
        if point.rate is not None:
            served = (load.most_requests or 0) / (prediction.duration_s or math.inf)
            is_lighter = point.rate <= (load.rate or served)
        else:
            is_lighter = point.concurrency is not None and point.concurrency <= sessions
        if is_lighter and (point.prompt_tokens or 0) + (point.completion_tokens or 0) <= tokens:
            return point
    return None


def _warnings(prediction: Prediction, failed: Point | None) -> Iterator[Notice]:
    for reason in dict.fromkeys(prediction.absent.values()):
        names = [name for name, why in prediction.absent.items() if why == reason]
        which = " or ".join(names) if prediction.figures else "figure"
        yield Notice("not_predictable", f"No {which}: {_WHY_ABSENT[reason]}.")
    if failed:
        message = (
            f"{name_of(failed)} failed when it was measured ({failed.status}), and this load is no "
            "lighter. The figures assume that no request fails."
        )
        yield Notice("failed_when_measured", message)
    if not prediction.figures:
        return
    if prediction.beyond:
        parts = [
            f"{_BEYOND[name]} {float(f'{factor:.2g}'):g} times the {'most' if factor > 1 else 'least'} measured"
            for name, factor in prediction.beyond.items()
        ]
        yield Notice("extrapolated", f"Beyond the run: {'; '.join(parts)}.")
    if prediction.overlap_unseen:
        message = (
            "Here prompts arrive during others' replies, which the run hardly showed. How they hold each other "
            "up is a guess that the band does not cover. Measure with --stagger."
        )
        yield Notice("extrapolated", message)
    if prediction.assumed_absent:
        unknown = " or ".join(LIMITS[name] for name in prediction.assumed_absent)
        message = (
            f"The run shows no {unknown}, so this assumes that no limit lies ahead. If one does, waits will be "
            "far longer than the band."
        )
        yield Notice("no_limit_assumed", message)
    if prediction.queue_growing:
        message = "The engine would not keep up, so latency grows for as long as the load lasts."
        yield Notice("queue_growing", message)
