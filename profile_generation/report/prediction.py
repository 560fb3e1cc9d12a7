"""A prediction for the terminal. Every figure says that it is predicted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from profile_generation.predict.advice import Advice
from profile_generation.predict.answer import Answer, VariantAnswer
from profile_generation.predict.capacity import PredictedCapacity, figure_of
from profile_generation.predict.outcome import FIGURES
from profile_generation.predict.prediction import Estimate
from profile_generation.predict.question import Question
from profile_generation.predict.variants import LIMITS, PredictedPoint, variant_key
from profile_generation.protocol.names import WARNINGS
from profile_generation.report.console import folded_command
from profile_generation.report.model_words import model_sentences
from profile_generation.report.sections.cost import gpu_notes
from profile_generation.report.table import ABSENT, Table, figure, some
from profile_generation.settings.objectives import Limit
from profile_generation.workload.key import PointKey, describe
from profile_generation.workload.replay import summary

_HEADERS = ("TTFT p50\nms", "TTFT p95\nms", "TPOT p50\nms", "E2E p50\nms", "output\ntok/s")
_BINDING = {
    "queue_growing": "the queue would grow",
    "failed_requests": "a measured point failed",
    "not_predictable": "the run cannot tell",
}


def blocks(answer: Answer) -> Iterator[str | Table]:
    """Texts and tables in their order. The capacity comes last, where the eye rests."""
    question, run = answer.question, answer.run
    simulated = " The run itself was simulated." if any(point.simulated for point in run.points) else ""
    yield f"Predicted, not measured: {run.settings.get('model') or 'the run'}.{simulated}"
    if question.settings.dataset:
        yield summary(question.dataset, question.settings.dataset, 1)
    for each in answer.variants:
        name = describe(each.variant.key)
        named = f", {name}" if name else ""
        if model := each.variant.model:
            yield _section(f"The model{named}", model_sentences(model))
            yield _figures(f"Predicted figures{named}", each, question)
            if question.limits and question.names_loads:
                yield _objectives(f"Predicted against the objectives{named}", each.points, question.limits)
    if warnings := _warnings([point for each in answer.variants for point in each.all_points]):
        yield "\n".join(["", *warnings])
    yield from map(_advice, answer.advice)
    for each in answer.variants:
        for found in each.capacities:
            what = describe(replace(found.point.key, concurrency=None, rate=None, replay_speed=None))
            title = f"Predicted capacity{f', {what}' if what else ''}"
            yield _section(title, _capacity(found, question))


def _section(title: str, sentences: Sequence[str]) -> str:
    return "\n".join(["", title, *(f"  {each}" for each in sentences)])


def _load(key: PointKey) -> str:
    """Its name within a variant."""
    speed = f"speed {key.replay_speed:g} " if key.replay_speed else ""
    return (speed + describe(replace(key, replay_speed=None, image_size=None, varied={}))).strip()


def _label(point: PredictedPoint) -> str:
    return f"{_load(point.key)} {describe(variant_key(point.key))}".strip()


def _short(value: float) -> str:
    """Three digits, which is more than a prediction knows, and few enough for five bands in a line."""
    for scale, letter in ((1e6, "M"), (1e3, "k")):
        if value >= 9.995 * scale:
            return f"{value / scale:.3g}{letter}" if value < 999.5 * scale else f"{value / scale:.0f}{letter}"
    return figure(float(f"{value:.3g}")).replace(",", "")


def _band(found: Estimate | None, show: Callable[[float], str] = _short) -> str:
    return f"{show(found.low)}–{show(found.high)}" if found else ""


def _value(found: Estimate | None) -> str:
    return f"≈{_short(found.value)}" if found else ABSENT


def _figures(title: str, answer: VariantAnswer, question: Question) -> Table:
    rows, notes = [], ["Under each figure is the band that should hold 90% of measurements."]
    for point in answer.all_points:
        found = [point.figures.get(name) for name in FIGURES]
        lengths = describe(
            PointKey(prompt_tokens=point.key.prompt_tokens, completion_tokens=point.key.completion_tokens)
        )
        load = _load(point.key).removesuffix(lengths).strip() + (
            " *" if point.prediction.extrapolated else ""
        )
        rows += [[load, *map(_value, found)], [f"  {lengths}", *map(_band, found)]]
    if any(point.prediction.extrapolated for point in answer.all_points):
        notes.append("* Extrapolated.")
    model = answer.variant.model
    if model and not question.trace_lengths and answer.all_points[0].key.prompt_tokens is None:
        prompt, output = model.lengths.prompt_tokens.mean(), model.lengths.output_tokens.mean()
        notes.append(
            f"Lengths are drawn from all the run's requests: {prompt:,.0f}→{output:,.0f} on average."
        )
    for limit, words in LIMITS.items():
        if held := [_load(each.key) for each in answer.all_points if limit in each.prediction.limits_reached]:
            notes.append(f"The {words} keeps requests waiting at {some(held, 4)}.")
    return Table(title, ["point", *_HEADERS], rows, notes)


def _objectives(title: str, points: list[PredictedPoint], limits: list[Limit]) -> Table:
    def row(point: PredictedPoint, limit: Limit) -> list[str]:
        found = point.figures.get(figure_of(limit))
        if found is None:
            likely = "unknown"
        elif found.low > limit.limit_ms or point.prediction.queue_growing or point.failed:
            likely = "likely missed"
        else:
            likely = "likely met" if found.high <= limit.limit_ms else "too close"
        return [_load(point.key), str(limit), _value(found), _band(found), likely]

    rows = [row(point, limit) for point in points for limit in limits]
    return Table(title, ["point", "objective", "ms", "90% band", ""], rows)


def _warnings(points: list[PredictedPoint]) -> list[str]:
    """Each code once. Beneath it come its other messages, since each may be why a figure is absent."""
    by_code: dict[str, dict[str, list[str]]] = {}
    for point in points:
        for warning in point.warnings:
            by_code.setdefault(warning.code, {}).setdefault(warning.message, []).append(_label(point))
    lines = []
    for code, where in by_code.items():
        for index, (message, labels) in enumerate(where.items()):
            at = "" if len(labels) == len(points) else f" at {some(labels, 4)}"
            lines.append(f"{'  and' if index else f'warning ({code})'}{at}: {message}")
    return lines


def _advice(advice: Advice) -> str:
    new = [f"c{each}" for each in advice.concurrency] + [
        f"{prompt}→{output}" for prompt, output in advice.shapes
    ]
    new += ["staggered sessions"] if advice.stagger else []
    sentence = f"Measuring {', '.join(new)} would help most. This does so, beside the run's own points:"
    if advice.replay_speed:
        sentence = f"Replaying the trace at speed {advice.replay_speed:g} would check this best:"
    return f"\n{sentence}\n{folded_command(advice.command)}"


def _capacity(found: PredictedCapacity, question: Question) -> list[str]:
    objectives = " and ".join(map(str, question.limits))
    if found.outcome == "unknown":
        return ["Unknown: the run cannot tell. See the warnings."]
    why = _BINDING.get(found.binding or "", f"{found.binding} would be missed")
    if found.load is None:
        return [f"None: even at {_load(found.point.key)}, {why}.", *_doubts(found)]
    load = {
        "concurrency": "{} session" if found.load.value == 1 else "{} sessions",
        "rate": "{} requests/s",
        "replay_speed": "{} times the trace's speed",
    }
    amount = load[found.axis].format(f"≈{found.load.value:g}")
    if found.load.low < found.load.high:
        amount += f" ({_band(found.load, '{:g}'.format)})"
    if found.rate and found.axis != "rate":
        amount += f", or ≈{_short(found.rate.value)} requests/s,"
    lines = [
        f"One replica serves {'at least ' if found.outcome == 'upper_bound' else ''}{amount} within {objectives}."
    ]
    lines.append(f"Above that, {why}." if found.binding else "That is the search's upper bound.")
    return lines + _doubts(found) + _fleet(found)


def _doubts(found: PredictedCapacity) -> list[str]:
    codes = dict.fromkeys(warning.code for warning in found.point.warnings)
    meanings = [WARNINGS[code].meaning if code in WARNINGS else code for code in codes]
    return [f"Mind the warnings: {'; '.join(meanings)}."] if meanings else []


def _fleet(found: PredictedCapacity) -> list[str]:
    lines, counted = [], found.gpu_source != "unknown"
    if (count := found.replicas()) and found.gpus:
        fewest, most = found.replicas("high"), found.replicas("low")
        band = "" if fewest == most else f" ({fewest:,}–{most:,})" if most else f" ({fewest:,} or more)"
        gpus = f", with {count * found.gpus:,} GPU{'s' if count * found.gpus > 1 else ''}" if counted else ""
        cost = f", at ≈{figure(hourly)} an hour" if (hourly := found.cost_per_hour()) else ""
        lines.append(
            f"{found.target_rate:,.4g} requests/s need ≈{count:,} replica{'s' if count > 1 else ''}{band}"
            f"{gpus}{cost}, if they share the load evenly."
        )
    if output := found.cost_per_million(prompts_too=False):
        total = figure(found.cost_per_million(prompts_too=True))
        lines.append(
            f"A million output tokens cost ≈{figure(output)} at capacity; with prompts counted, ≈{total}."
        )
    notes = gpu_notes([found.gpu_source]) if output or (lines and counted) else []
    return lines + [note.lstrip("~? ") for note in notes]
