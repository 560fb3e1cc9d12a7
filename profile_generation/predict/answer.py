"""All that `predict` says about a run."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from profile_generation.errors import UsageError
from profile_generation.predict.advice import Advice, advice
from profile_generation.predict.capacity import PredictedCapacity, capacity, figures_for
from profile_generation.predict.question import Question
from profile_generation.predict.variants import PredictedPoint, Variant, fit_variants, predicted, unpredicted
from profile_generation.store.schema.run import Notice, Run
from profile_generation.workload.datasets.prefixes import reuse

#: A trace that shares less of its prompt tokens than this loses little by their being computed again.
_NOTABLE_REUSE = 0.02


@dataclass(frozen=True, eq=False)
class VariantAnswer:
    variant: Variant
    #: Those that were asked for, or else those at the capacities.
    points: list[PredictedPoint]
    #: One for each shape, under `--slo`.
    capacities: list[PredictedCapacity]

    @property
    def all_points(self) -> list[PredictedPoint]:
        return list(dict.fromkeys([*self.points, *(each.point for each in self.capacities)]))


@dataclass(frozen=True, eq=False)
class Answer:
    run: Run
    question: Question
    variants: list[VariantAnswer]
    advice: list[Advice]


def answer(run: Run, question: Question) -> Answer:
    variants = fit_variants(run)
    if not any(each.model for each in variants):
        raise UsageError(variants[0].warnings[0].message if variants else f"{run.path} holds no point.")
    of_trace = _trace_warnings(question)
    answers = [
        _variant_answer(question, dataclasses.replace(each, warnings=each.warnings + of_trace))
        for each in variants
    ]
    by_name: dict[object, list[VariantAnswer]] = {}
    for each in answers:
        by_name.setdefault(each.variant.key.varied.get("variant"), []).append(each)
    found = (_advice(run, question, group) for group in by_name.values())
    return Answer(run, question, answers, [each for each in found if each])


def _advice(run: Run, question: Question, answers: list[VariantAnswer]) -> Advice | None:
    points = [point for each in answers for point in each.all_points]
    points += [found.untold for each in answers for found in each.capacities if found.untold]
    return advice(run, question, [each.variant for each in answers], points)


def _trace_warnings(question: Question) -> list[Notice]:
    trace = question.dataset.trace
    warnings = [Notice(*each) for each in question.dataset.warnings]
    if trace and (share := reuse(trace)) > _NOTABLE_REUSE:
        message = (
            f"The trace reuses {share:.0%} of its prompt tokens. The prediction computes them all, so an engine "
            "with a prefix cache may do much better."
        )
        warnings.append(Notice("workload_simplified", message))
    return warnings


def _variant_answer(question: Question, variant: Variant) -> VariantAnswer:
    model, figures = variant.model, figures_for(question.limits)
    capacities = [capacity(question, variant, shape) for shape in question.shapes(model) if question.limits]
    if not question.names_loads:
        return VariantAnswer(variant, [each.point for each in capacities], capacities)
    points = [
        predicted(variant, key, question.load(key, model), figures) if model else unpredicted(variant, key)
        for key in question.keys(model)
    ]
    return VariantAnswer(variant, points, capacities)
