"""A fitted model in sentences that an engineer can check against the engine."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from profile_generation.predict.model import KNEES, CacheRule, Engine, Model
from profile_generation.predict.outcome import FIGURES
from profile_generation.report.table import figure, percent, some

_SOURCES = {"engine": "as the engine reports", "learned": "as learned from the run"}
_CACHE_RULES: dict[CacheRule, str] = {
    "growing": "When it is full, the newest request is preempted.",
    "reserved": "A request joins once its prompt and whole output fit.",
    "peak": "A request joins only if the batch will still fit at its largest.",
    "padded": "A batch counts as its size × its longest request.",
    "padded_square": "A batch counts as its size × its longest request².",
}


def model_sentences(model: Model) -> list[str]:
    return [*_costs(model.engine), *_rules(model), *_fit(model)]


def _sum(terms: Iterable[tuple[float, str]]) -> str:
    """A term that would show as zero is left out."""
    return " + ".join(f"{figure(ms)} ms{words}" for ms, words in terms if ms >= 1e-6) or "no time"


def _costs(engine: Engine) -> list[str]:
    costs, rules = engine.costs, engine.scheduler
    decode = [
        (costs.step, ""),
        (costs.sequence, " a decoding sequence"),
        (costs.context_token * 1e3, " for each 1,000 tokens that they hold"),
        (costs.padded_context_token * 1e3, " for each 1,000 of batch × longest"),
    ]
    prefill = [
        (costs.prefill, ""),
        (costs.prompt, " a prompt"),
        (costs.prompt_token * 1e3, " for each 1,000 prompt tokens"),
        *((ms * 1e3, f" for each 1,000 past {knee:,}") for knee, ms in zip(KNEES, costs.past_knees)),
        (costs.attention * 1e6, " for each million pairs of tokens in attention"),
        (costs.padded_token * 1e3, " for each 1,000 of prompts × longest"),
        (costs.padded_square * 1e6, " for each million of prompts × longest²"),
    ]
    how = (
        "Prompts share steps with decoding, and add" if rules.mixed else "A prefill stops decoding, and takes"
    )
    found = [f"A step takes {_sum(decode)}.", f"{how} {_sum(prefill)}."]
    changes = {
        "join": (costs.join_sequence, costs.join_token),
        "leave": (costs.leave_sequence, costs.leave_token),
    }
    for verb, (sequence_ms, token_ms) in changes.items():
        if sequence_ms or token_ms:
            terms = [(sequence_ms, " a sequence"), (token_ms * 1e3, " for each 1,000 of batch × longest")]
            found.append(f"When requests {verb}, rebuilding the batch takes {_sum(terms)}.")
    if costs.request:
        found.append(f"A request spends {figure(costs.request)} ms outside the steps.")
    if rules.tokens_per_step > 1:
        found.append(f"A step gives each sequence {rules.tokens_per_step:.3g} tokens.")
    return found


def _rules(model: Model) -> list[str]:
    rules, found = model.engine.scheduler, []
    source = {name: _SOURCES[kind] for name, kind in model.sources.items()}
    if rules.token_budget:
        found.append(f"A step takes in at most {rules.token_budget:,} tokens, {source['token_budget']}.")
    if rules.company_steps:
        found.append(f"New requests wait for company, for up to {rules.company_steps} steps.")
    if rules.plans_ahead:
        found.append("A step is planned during the one before, so a new request misses one more.")
    if rules.max_sequences:
        found.append(f"At most {rules.max_sequences:,} requests run at once, {source['max_sequences']}.")
    if rules.cache_size:
        unit = "tokens²" if rules.cache_rule == "padded_square" else "tokens"
        holds = f"The cache holds {rules.cache_size:,} {unit}, {source['cache_size']}."
        found.append(f"{holds} {_CACHE_RULES[rules.cache_rule]}")
    limits = {"batch limit": rules.max_sequences, "cache size": rules.cache_size}
    if unknown := [name for name, value in limits.items() if not value]:
        found.append(f"No {' or '.join(unknown)} was reported or reached.")
    return found


def _fit(model: Model) -> list[str]:
    errors = [
        abs(error) for point in model.points for name in FIGURES if (error := point.error(name)) is not None
    ]
    points = len({point.id for point in model.points})
    found = [
        f"Fitted to {model.steps:,} steps of {points} point{'s' if points > 1 else ''}. Replayed, their figures are "
        f"off by {percent(statistics.median(errors))} in the median and {percent(max(errors))} at worst."
    ]
    if model.left_out:
        found.append(f"Left out: {some([f'{name} ({why})' for name, why in model.left_out.items()], 4)}.")
    return found
