"""Predicted curves with their bands, behind the measured points of the load charts."""

from __future__ import annotations

import dataclasses

import numpy as np
from msgspec.structs import replace

from profile_generation.predict.load import Load
from profile_generation.predict.model import Model
from profile_generation.predict.question import question_of
from profile_generation.predict.variants import PredictedPoint, fit_variants, predicted, variant_key
from profile_generation.report.curves import Curve, load_axis, load_of
from profile_generation.report.html import plot
from profile_generation.report.html.plot import Chart, Json
from profile_generation.store.schema.run import Run
from profile_generation.workload.key import PointKey, axes, identity

#: The figure that each chart draws as its solid line.
_FIGURES = {
    "throughput": "output_tok_per_s",
    **{f"load-{name}_ms": f"{name}.p50" for name in ("ttft", "itl", "chunk_gap", "e2e")},
}
_LOADS_A_CURVE = 9
#: How far past its highest measured load a curve goes.
_BEYOND = 1.5
#: More bands than this would hide each other, and a larger run would hold the report up. `predict` takes any.
_MOST_CURVES, _MOST_TOKENS = 8, 2_000_000
_FEWEST_POINTS = 3


@dataclasses.dataclass(frozen=True)
class PredictedCurve:
    #: The place of the measured curve, which gives its colour, and the field of a key that sets its load.
    index: int
    axis: str
    points: list[PredictedPoint]


def predicted_curves(run: Run, curves: list[Curve]) -> list[PredictedCurve]:
    drawn = {index: curve for index, curve in enumerate(curves) if len(curve.points) >= _FEWEST_POINTS}
    tokens = sum(point.metrics.output_tokens or 0 for point in run.points)
    if not 0 < len(drawn) <= _MOST_CURVES or tokens > _MOST_TOKENS:
        return []
    variants = {identity(each.key): each for each in fit_variants(run)}
    found = []
    for index, curve in drawn.items():
        variant = variants[identity(variant_key(curve.points[0]))]
        if variant.model and all(each.code != "workload_simplified" for each in variant.warnings):
            loads = _loads(run, curve, variant.model)
            points = [
                predicted(variant, key, load, tuple(_FIGURES.values()), quick=True) for key, load in loads
            ]
            # An overload's latency depends only on how long it lasts.
            kept = [each for each in points if not (each.prediction.queue_growing or each.failed)]
            found.append(PredictedCurve(index, load_axis(curve.points[0]), kept))
    return found


def _loads(run: Run, curve: Curve, model: Model) -> list[tuple[PointKey, Load]]:
    first, axis = curve.points[0], load_axis(curve.points[0])
    values = np.geomspace(load_of(first), _BEYOND * load_of(curve.points[-1]), _LOADS_A_CURVE)
    steps = sorted(
        {round(each) if axis == "concurrency" else float(f"{each:.3g}") for each in values.tolist()}
    )
    keys = [replace(PointKey(**axes(first)), **{axis: each}) for each in steps]
    own = next((each.load for each in model.points if each.id == first.id), None)
    if own is None or first.image_size:
        return []
    if axis != "rate" and own.starts_s is not None:  # a replay, by its speed or by its cap
        at_speed_1 = own.starts_s * (first.replay_speed or 1)
        return [
            (
                key,
                dataclasses.replace(
                    own, concurrency=key.concurrency, starts_s=at_speed_1 / (key.replay_speed or 1)
                ),
            )
            for key in keys
        ]
    question = question_of(
        run, {"prompt_tokens": first.prompt_tokens, "completion_tokens": first.completion_tokens}
    )
    return [(key, question.load(key, model)) for key in keys]


def with_predictions(chart: Chart, curves: list[PredictedCurve]) -> Chart:
    """A chart that shows no figure against the load stays as it is."""
    name = _FIGURES.get(chart.id)
    traces = [trace for curve in curves for trace in _traces(curve, name)] if name else []
    if not traces:
        return chart
    caption = " Dashed and shaded: predicted, not measured, with its 90% band."
    codes = {warning.code for curve in curves for point in curve.points for warning in point.warnings}
    if "no_limit_assumed" in codes:
        caption += " Past the last marker it assumes that no limit lies ahead."
    if "model_misfit" in codes:
        caption += " The model does not reproduce every measured point."
    layout = chart.layout | {"xaxis": _with_tick(chart.layout["xaxis"], max(plot.values_of(traces, "x")))}
    return dataclasses.replace(
        chart, caption=chart.caption + caption, traces=traces + chart.traces, layout=layout
    )


def _with_tick(axis: Json, load: float) -> Json:
    """An axis that names only the measured loads also names where the prediction ends."""
    ticks = axis.get("tickvals")
    if not ticks or load <= ticks[-1]:
        return axis
    return axis | {"tickvals": [*ticks, load], "ticktext": [f"{each:,.10g}" for each in (*ticks, load)]}


def _traces(curve: PredictedCurve, name: str) -> list[Json]:
    index = curve.index
    known = [
        (getattr(point.key, curve.axis), found) for point in curve.points if (found := point.figures[name])
    ]
    if len(known) < 2:
        return []
    loads, colour = [load for load, _ in known], plot.colour(index)
    lows, values, highs = (
        plot.rounded([getattr(each, edge) for _, each in known], 3) for edge in ("low", "value", "high")
    )
    shared = {"mode": "lines", "meta": {"curve": index, "predicted": True}, "showlegend": False}
    band = {
        "name": "predicted band",
        "x": loads + loads[::-1],
        "y": highs + lows[::-1],
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.14,
        "line": {"width": 0},
        "hoverinfo": "skip",
    }
    line = {
        "name": "predicted",
        "x": loads,
        "y": values,
        "line": {"color": colour, "width": 1.5, "dash": "dash"},
        "opacity": 0.7,
        "hovertext": [f"{low:,g}–{high:,g}" for low, high in zip(lows, highs)],
        "hovertemplate": "<b>predicted</b> at %{x}<br>≈%{y:,.3~r} (%{hovertext})<extra></extra>",
    }
    return [shared | band, shared | line]
