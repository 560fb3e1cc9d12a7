"""A prediction as JSON. It has no `format_version`, so nothing that reads runs takes it for one."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from profile_generation.predict.answer import Answer, VariantAnswer
from profile_generation.predict.capacity import PredictedCapacity
from profile_generation.predict.variants import PredictedPoint, Variant
from profile_generation.report.model_words import model_sentences
from profile_generation.workload.key import axes

Json = dict[str, Any]
#: The axes that a point has only where they are in use.
_RARE_AXES = ("replay_speed", "image_size")


def prediction_json(answer: Answer) -> str:
    models = [_model(each.variant) for each in answer.variants]
    whole: Json = {
        "points": [_point(point) for each in answer.variants for point in each.points],
        "model": {
            "note": "Every figure in this file is predicted, not measured.",
            "simulated": any(point.simulated for point in answer.run.points),
            **(models[0] if len(models) == 1 else {"variants": models}),
            "measure_next": [each.command for each in answer.advice],
        },
    }
    if capacities := _capacities(answer.variants):
        whole |= {
            "capacity": max(capacities, key=lambda each: each["requests_per_s"] or 0),
            "capacities": capacities,
        }
    return msgspec.json.format(msgspec.json.encode(whole, enc_hook=_plain), indent=1).decode() + "\n"


def _plain(value: Any) -> Any:
    return value.item()  # a number of numpy's


def _point(point: PredictedPoint) -> Json:
    key = {name: value for name, value in axes(point.key).items() if value or name not in _RARE_AXES}
    return key | {
        "extrapolated": point.prediction.extrapolated,
        "warnings": point.warnings,
        "metrics": point.figures,
    }


def _model(variant: Variant) -> Json:
    named = {"varied": variant.key.varied} | (
        {"image_size": size} if (size := variant.key.image_size) else {}
    )
    if (model := variant.model) is None:
        return named
    engine = dataclasses.asdict(model.engine)
    return named | {
        "words": model_sentences(model),
        "costs_ms": engine.pop("costs"),
        **engine,
        "sources": model.sources,
        "fitted": list(dict.fromkeys(point.id for point in model.points)),
        "left_out": model.left_out,
    }


def _capacities(variants: list[VariantAnswer]) -> list[Json]:
    return [_capacity(found) for each in variants for found in each.capacities]


def _capacity(found: PredictedCapacity) -> Json:
    """The point at the capacity, under the keys of a measured capacity."""
    loads = dict.fromkeys(("concurrency", "rate", "replay_speed"))
    if found.load:
        rate = found.rate.value if found.rate and found.axis != "concurrency" else None
        loads |= {"rate": rate, found.axis: found.load.value}
    point = _point(found.point)
    return (point if found.load else point | {"metrics": dict.fromkeys(point["metrics"])}) | {
        **loads,
        "low": found.load and found.load.low,
        "high": found.load and found.load.high,
        "outcome": found.outcome,
        "binding": found.binding,
        "requests_per_s": found.rate and found.rate.value,
        "target_rate": found.target_rate,
        "replicas": found.replicas(),
        "replicas_low": found.replicas("high"),
        "replicas_high": found.replicas("low"),
        "gpus": found.gpus,
        "gpus_source": found.gpu_source,
        "cost_per_hour": found.cost_per_hour(),
        "cost_per_million_output_tokens": found.cost_per_million(prompts_too=False),
        "cost_per_million_tokens": found.cost_per_million(prompts_too=True),
    }
