"""The points whose measurement would help a prediction most, and the command that measures them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from profile_generation.backends.table import backend_of
from profile_generation.predict.capacity import why_missed
from profile_generation.predict.load import Lengths
from profile_generation.predict.question import Question, sessions_of
from profile_generation.predict.variants import PredictedPoint, Variant
from profile_generation.settings.config import command_line, saved_form
from profile_generation.settings.option import options_of
from profile_generation.settings.settings import OPTIONS, setting_name
from profile_generation.settings.traffic import TrafficOptions
from profile_generation.store.schema.run import Run

Shape = tuple[int, int]
#: One more run goes no further than this many times the highest measured load.
_FURTHEST = 8
_MOST_LEVELS = 5
#: A load within this factor of a measured one would tell nothing new.
_NEAR = 1.25
#: Engines keep a few tokens of their context for themselves.
_CONTEXT_SLACK = 64
#: What describes the run's load or its files, and not its engine. The old seed would repeat cached prompts.
_LOAD = {*options_of(TrafficOptions), "concurrency", "prompt_tokens", "completion_tokens", "test_round"}
_NOT_AGAIN = ("seed", "csv", "variants")
#: What gives a data set's requests and ends its points.
_DATA = (
    *("dataset", "dataset_name", "num_prompts", "duration", "sharegpt_output_len", "max_prompt_tokens"),
    *("random_input_len", "random_output_len", "random_range_ratio", "scale_lengths"),
)
#: What chooses the requests of a trace that `predict` was given, and judges them.
_TRACE = (
    "dataset",
    "window",
    "scale_lengths",
    "max_prompt_tokens",
    "num_prompts",
    "duration",
    "concurrency",
    "slo",
)
_LENGTH_REASONS = {"prompt_length", "output_length"}


@dataclass(frozen=True)
class Advice:
    #: Unless it replays a trace, it measures the run's own loads too, since a model is fitted to one run.
    command: str
    #: What is new in the command.
    concurrency: Sequence[int] = ()
    shapes: Sequence[Shape] = ()
    stagger: bool = False
    replay_speed: float | None = None


def advice(
    run: Run, question: Question, variants: Sequence[Variant], points: Sequence[PredictedPoint]
) -> Advice | None:
    """For variants that one command can measure, and the points that were predicted for them."""
    models = [each.model for each in variants if each.model]
    fitted = [point for model in models for point in model.points]
    points = [point for point in points if point.load and not point.failed]
    if not points:
        return None
    values = _engine_settings(run, variants[0])
    if question.dataset.timed and all(point.prediction.figures for point in points):
        return _replay(question, values, points)
    levels = sorted({sessions_of(point) for point in fitted})
    new_levels = _new_levels(levels, points)
    fitted_ids = {point.id for point in fitted}
    own = [point for each in variants for point in each.points if point.id in fitted_ids]
    shapes = [(p.prompt_tokens, p.completion_tokens) for p in own if p.prompt_tokens and p.completion_tokens]
    new_shapes = [shape for shape in _new_shapes(points) if shape not in shapes]
    stagger = any(point.prediction.overlap_unseen for point in points)
    if not (new_levels or new_shapes or stagger):
        return None
    if stagger or "stagger" in run.given:
        values["stagger"] = run.settings.get("stagger") or "auto"
    spread = np.linspace(0, len(levels) - 1, min(len(levels), _MOST_LEVELS)).round().astype(int)
    values["concurrency"] = sorted({*(levels[index] for index in spread), *new_levels})
    has_data = run.settings.get("dataset") or run.settings.get("dataset_name") == "random"
    command = "sweep"
    at_a_rate = {point.id for point in own if point.rate}
    is_replay = any(point.load.open_loop and point.id not in at_a_rate for point in fitted)
    if has_data and not (new_shapes or is_replay):
        command = "throughput"
        values |= {name: run.settings[name] for name in _DATA if name in run.given}
    else:
        shapes = sorted({*(shapes or _spanning(models[0].lengths)), *new_shapes})
        values["prompt_tokens"], values["completion_tokens"] = map(list, zip(*shapes))
        if isinstance(context := values.get("session_len"), int):
            values["session_len"] = max(context, *(sum(shape) + _CONTEXT_SLACK for shape in new_shapes), 0)
    return Advice(_command(command, values), new_levels, new_shapes, stagger)


def _replay(question: Question, values: dict[str, Any], points: list[PredictedPoint]) -> Advice:
    """No closed loop has a trace's bursts, so the trace itself is replayed, at the highest speed that should pass."""
    s = question.settings
    good = [
        point.key.replay_speed or 1
        for point in points
        if not (why_missed(point, question.limits) if s.slo else point.prediction.queue_growing)
    ]
    speed = max(good, default=min(point.key.replay_speed or 1 for point in points))
    values.pop("session_len", None)  # it was for the run's own lengths
    values |= {name: value for name, value in saved_form(s).items() if name in _TRACE and name in s.given}
    return Advice(_command("throughput", values | {"replay_speed": speed}), replay_speed=speed)


def _command(command: str, values: dict[str, Any]) -> str:
    values = {name: value for name, value in values.items() if command in OPTIONS[name].commands}
    return command_line(command, values, values)


def _sessions(point: PredictedPoint) -> int:
    assert point.load
    if not point.load.open_loop:
        return point.load.concurrency or 1
    # An open loop's peaks hold about twice its mean.
    return max(math.ceil(2 * (point.prediction.in_flight or 0)), 2)


def _new_levels(levels: list[int], points: list[PredictedPoint]) -> list[int]:
    """The ends of what lies outside the measured loads, or else the load with the widest band."""
    # An overload has no load of its own: its queue is as long as the point.
    kept_up = [point for point in points if not point.prediction.queue_growing] or points
    outside = [
        min(_sessions(point), _FURTHEST * levels[-1])
        for point in kept_up
        if "in_flight" in point.prediction.beyond
        or point.prediction.assumed_absent
        or "batching" in point.prediction.absent.values()
    ]
    ends = {min(outside), max(outside)} if outside else set()
    if found := sorted(each for each in ends if not levels[0] <= each <= levels[-1]):
        return found

    def width(point: PredictedPoint) -> float:
        return max(
            ((each.high - each.low) / each.value for each in point.figures.values() if each), default=0
        )

    def is_new(point: PredictedPoint) -> bool:
        return not any(level / _NEAR < _sessions(point) < level * _NEAR for level in levels)

    between = [point for point in kept_up if is_new(point) and width(point)]
    return [min(_sessions(max(between, key=width)), _FURTHEST * levels[-1])] if between else []


def _new_shapes(points: list[PredictedPoint]) -> list[Shape]:
    """Of the shapes that the run does not cover: the shortest prompt, the longest, and the longest request."""
    found = [
        shape
        for point in points
        if point.load
        and "too_large" not in point.prediction.absent.values()
        and (
            point.prediction.beyond.keys() - {"in_flight"}
            or _LENGTH_REASONS & {*point.prediction.absent.values()}
        )
        for shape in _spanning(point.load.lengths)
    ]
    return sorted({min(found), max(found), max(found, key=sum)}) if found else []


def _spanning(lengths: Lengths) -> list[Shape]:
    """A short and a long shape, between which nearly all of these lengths lie."""
    prompts = np.percentile(lengths.prompt_tokens, [5, 99], method="nearest")
    outputs = np.percentile(lengths.output_tokens, [50, 95], method="nearest")
    return list(zip(prompts.tolist(), outputs.tolist()))


def _engine_settings(run: Run, variant: Variant) -> dict[str, Any]:
    """The settings that the user gave, less the load. A command line cannot name variants, so one is applied."""
    values = {name: run.settings.get(name) for name in ("model", *run.given) if name in OPTIONS}
    for key, value in (run.settings.get("variants") or {}).get(variant.key.varied.get("variant"), {}).items():
        if (name := setting_name(key)) == "engine_option" and isinstance(value, dict):
            value = (values.get(name) or {}) | value
        values |= {name: value} if name else {}
    if backend_of(variant.points[0].backend).over_http and not (
        values.get("url") or values.get("server_cmd")
    ):
        values["url"] = "URL"
    return {name: value for name, value in values.items() if name not in (*_LOAD, *_NOT_AGAIN)}
