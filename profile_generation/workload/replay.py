"""A trace as one point plays it: its speed and extent, its prompts, and what to tell the user about it."""

from __future__ import annotations

import itertools
from array import array
from dataclasses import replace

from profile_generation.errors import UsageError
from profile_generation.protocol.plan import Conversation, Prompt, Turn
from profile_generation.settings.settings import Settings
from profile_generation.workload.dataset import Dataset, TracedRequest
from profile_generation.workload.datasets.prefixes import reuse
from profile_generation.workload.prompts import PromptMaker

_DAY_S = 86_400
#: A longer pause in a replay is nearly always a timestamp of another unit or origin.
MAX_PAUSE_S, MAX_REPLAY_S = _DAY_S, 30 * _DAY_S
_SHORTER = "replay a part with --window, -n or --duration, or raise --replay-speed."


def chains(trace: list[TracedRequest]) -> list[list[TracedRequest]]:
    """The trace's requests by conversation."""
    found: list[list[TracedRequest]] = []
    for request in trace:
        if request.think_s is None:
            found.append([])
        found[-1].append(request)
    return found


def played(dataset: Dataset, s: Settings, speed: float, conversations: int) -> Dataset:
    """The trace at this speed. One without times gives so many conversations, going round it if need be."""
    if dataset.timed:
        span_s = (s.duration or float("inf")) * speed
        trace = [each for each in dataset.trace if (each.start_s or 0) < span_s]
    else:
        # A request's prefix comes from so many rows back, so each round shares nothing with the one before.
        rounds = itertools.cycle(chains(dataset.trace))
        trace = [each for chain in itertools.islice(rounds, conversations) for each in chain]
    if speed != 1:
        trace = [
            replace(
                each,
                start_s=each.start_s and each.start_s / speed,
                think_s=each.think_s and each.think_s / speed,
            )
            for each in trace
        ]
    _check_times(trace, s)
    return replace(dataset, trace=trace)


def _check_times(trace: list[TracedRequest], s: Settings) -> None:
    starts_s = [each.start_s for each in trace if each.start_s is not None]
    for count, (before, after) in enumerate(itertools.pairwise(starts_s), 1):
        if after - before > MAX_PAUSE_S:
            raise UsageError(
                f"{s.dataset}: the replay would pause for {duration_text(after - before)} between the earliest "
                f"{count:,} and the latest {len(trace) - count:,} of its rows, and the limit is "
                f"{duration_text(MAX_PAUSE_S)}. Give all timestamps the same unit and origin, {_SHORTER}"
            )
    if starts_s and starts_s[-1] > MAX_REPLAY_S:
        raise UsageError(
            f"{s.dataset}: the replay would last {duration_text(starts_s[-1])}, and the limit is "
            f"{duration_text(MAX_REPLAY_S)}. Check the timestamps' unit, {_SHORTER}"
        )
    if s.duration is None and (think_s := max(each.think_s or 0 for each in trace)) > MAX_PAUSE_S:
        raise UsageError(
            f"{s.dataset}: a session would pause for {duration_text(think_s)}, and the limit is "
            f"{duration_text(MAX_PAUSE_S)}. Check the unit of its think times, {_SHORTER}"
        )


def conversations_of(trace: list[TracedRequest], prompts: PromptMaker) -> list[Conversation]:
    """Each prompt is the prefix that it shares with an earlier one, and then tokens of its own."""
    made: list[array[int]] = prompts.take([each.prompt_tokens - each.shared_tokens for each in trace])
    conversations: list[Conversation] = []
    for place, request in enumerate(trace):
        made[place] = made[place - request.rows_back][: request.shared_tokens] + made[place]
        if request.think_s is None:
            conversations.append(Conversation([], request.start_s))
        turn = Turn(Prompt(made[place]), request.output_tokens, think_s=request.think_s or 0.0)
        turn.reusable_tokens = request.shared_tokens
        conversations[-1].turns.append(turn)
    return conversations


def mean_rate(trace: list[TracedRequest]) -> float | None:
    """Arrivals a second, from the first to the last. None if they all come at once, or have no times."""
    return (len(trace) - 1) / span_s if (span_s := trace[-1].start_s) else None


def summary(dataset: Dataset, path: str, speed: float) -> str:
    """What was understood of a played trace, in one sentence."""
    trace, parts = dataset.trace, []
    at_speed = f" At speed {speed:g}:" if speed != 1 else ""
    if dataset.timed:
        rate = mean_rate(trace)
        pace = (
            f"over {duration_text(trace[-1].start_s or 0)}, {rate:,.4g} a second" if rate else "all at once"
        )
        parts.append(f"{len(trace):,} requests {pace}" if len(trace) > 1 else "One request")
    elif dataset.chained:
        thinks_s = [sum(each.think_s or 0 for each in chain) for chain in chains(trace)]
        sessions = f"{len(thinks_s):,} session{'s' if len(thinks_s) > 1 else ''}"
        longest = f"up to {duration_text(max(thinks_s))} of think time in one"
        parts.append(f"{len(trace):,} requests in {sessions}, {longest}, and replies set the rate")
    else:
        parts.append(f"{len(trace):,} requests, at the load that you set")
    prompts, outputs = [each.prompt_tokens for each in trace], [each.output_tokens for each in trace]
    if trace[0].turn:  # only the engine or the server knows how long their replies are, and what they share
        return (
            f"{path}: {dataset.understood}.{at_speed} {parts[0]}, each sent as written; no intended prefix "
            "reuse is given, since the rows state none."
        )
    parts.append(
        f"prompts of {sum(prompts) / len(trace):,.0f} tokens on average and {max(prompts):,} at most"
    )
    parts.append(f"outputs of {sum(outputs) / len(trace):,.0f} on average")
    parts.append(f"intended prefix reuse {reuse(trace):.1%}")
    return f"{path}: {dataset.understood}.{at_speed} {'; '.join(parts)}."


def duration_text(seconds: float) -> str:
    units = (("years", 365.25 * _DAY_S), ("days", _DAY_S), ("h", 3600), ("min", 60))
    name, unit_s = next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))
    return f"{seconds / unit_s:,.1f} {name}" if seconds >= 1 else f"{seconds:.2g} s"
