"""`--fail-if-worse`: which metrics are gated, and what the gate decides."""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec.structs import replace

from profile_generation.analysis.compare.result import Answers, Change, Outcome, Pair
from profile_generation.analysis.named import METRICS, metric_named
from profile_generation.errors import UsageError

GATED_BY_DEFAULT = ("output_tok_per_s", "ttft.p50", "tpot.p50")
#: What a bare percentage gates between two searches, whose probes are only the way to it.
CAPACITY = "capacity"
#: An estimate this much worse that is still not significant shows data too noisy to judge.
BLIND_SPOT = 0.25
#: The same with two samples, where even a small spread makes the test blind.
BLIND_SPOT_OF_TWO = 0.1
#: With fewer samples, the correction over a whole table can hide a change that is plain by itself.
ENOUGH_SAMPLES = 5
#: So it can with fewer pairs than this. A change under `PLAIN` does not count, or a gate at 0% would never pass.
ENOUGH_PAIRS = 9
PLAIN = 0.02
#: A neighbour may cost this many times the waits that it causes, since it also takes cache and holds up locks.
_HOST_TIMES = 2
_LEAST_LEFT = 1e-3
_GATE = re.compile(r"(?:(.+?)\s*[:=]\s*)?(\d+\.?\d*|\.\d+)\s*%", re.ASCII)


def parse_gates(texts: Iterable[str], searches: bool = False) -> dict[str, float]:
    """By metric, the share by which it may get worse. A named gate overrides the bare one."""
    stated: dict[str | None, float] = {}
    for text in (piece.strip() for each in texts for piece in re.split(r"(?<=%)[\s,]+(?=\S)", each)):
        found = _GATE.fullmatch(text)
        if not found:
            raise UsageError(
                f"--fail-if-worse: expected a percentage such as 5%, or a metric with one, "
                f"such as ttft.p99:10%, got '{text[:200]}'."
            )
        name = metric_named(found[1]).name if found[1] else None
        if name in stated:
            raise UsageError(f"--fail-if-worse: {name or 'the bare percentage'} is given twice. Keep one.")
        stated[name] = float(found[2]) / 100
    gates = (
        dict.fromkeys([CAPACITY] if searches else GATED_BY_DEFAULT, stated[None]) if None in stated else {}
    )
    gates |= {name: share for name, share in stated.items() if name}
    for name, share in gates.items():
        if _higher_is_better(name) and share >= 1:
            raise UsageError(
                f"--fail-if-worse: {name} cannot fall by {share:.0%}, so that gate could never fail. "
                "Choose less than 100%, or name the metric, as in ttft.p50:100%."
            )
    return gates


def _higher_is_better(name: str) -> bool:
    return name == CAPACITY or METRICS[name].higher_is_better


def worse_by(change: Change) -> float:
    """As a share of A's value; negative where B is better, and 0 without a ratio."""
    if change.ratio is None:
        return 0.0
    return 1 - change.ratio if _higher_is_better(change.metric) else change.ratio - 1


def decide(pairs: list[Pair], capacities: list[Answers]) -> Outcome:
    """Mark each gated change and point, and return the outcome of the whole."""
    outcomes: set[Outcome | None] = {each.gate for each in capacities}
    for pair in pairs:
        if capacities and all(change.threshold is None for change in pair.changes):
            continue  # two searches visit different loads, so a probe is never lost
        if pair.a_status == "ok" and pair.b_status != "ok":
            pair.gate = "failed"
        elif not pair.equal_tokens:
            pair.gate = "undecided"
        for change in pair.changes:
            if change.threshold is not None:
                change.gate = _decide(pair, change, change.threshold) if pair.equal_tokens else "undecided"
        outcomes |= {pair.gate, *(change.gate for change in pair.changes)}
    if "failed" in outcomes:
        return "failed"
    return "passed" if "passed" in outcomes and "undecided" not in outcomes else "undecided"


def _blind(change: Change, threshold: float) -> bool:
    """Whether a change that is not significant is so for want of data."""
    samples = min(change.a.samples, change.b.samples)
    if worse_by(change) > max(threshold, BLIND_SPOT_OF_TWO if samples == 2 else BLIND_SPOT):
        return True
    if (
        samples >= (ENOUGH_PAIRS if change.paired else ENOUGH_SAMPLES)
        or change.low is None
        or change.high is None
    ):
        return False
    at_least = 1 - change.high if _higher_is_better(change.metric) else change.low - 1
    return at_least > (threshold if samples < ENOUGH_SAMPLES else max(threshold, PLAIN))


def _worse_if_quiet(change: Change, lost_a: float = 0, lost_b: float = 0, times: int = 1) -> float:
    """`worse_by`, had A and B not lost these shares of their time to other programs, `times` over."""
    if change.ratio is None or change.unit == "bytes":
        return worse_by(change)
    speed = (max(1 - lost_b, _LEAST_LEFT) / max(1 - lost_a, _LEAST_LEFT)) ** times
    ratio = change.ratio / speed if _higher_is_better(change.metric) else change.ratio * speed
    return worse_by(replace(change, ratio=ratio))


def _blame_host(change: Change, side: str) -> None:
    change.verdict = "too little data"
    change.reason = f"other programs held up {side}; measure it again with --resume --redo host_busy"


def withdraw_if_host_explains(pair: Pair, change: Change, threshold: float = 0) -> None:
    """Withdraw a verdict that the busy host of the slower side could account for, down to `threshold`."""
    lost_a, lost_b = pair.a_lost_to_host, pair.b_lost_to_host
    if change.verdict == "worse" and _worse_if_quiet(change, 0, lost_b, _HOST_TIMES) <= threshold:
        _blame_host(change, "B")
    elif change.verdict == "better" and _worse_if_quiet(change, lost_a, 0, _HOST_TIMES) > threshold:
        _blame_host(change, "A")


def withdraw_if_cache_flatters(change: Change) -> None:
    """For a point whose prompts only B's engine had seen before. That may hide a loss, but cannot cause one."""
    is_loss = change.verdict == "worse" and worse_by(change) > (change.threshold or 0)
    if change.unit != "bytes" and not is_loss:
        change.verdict = "too little data"
        change.reason = "B's prompts came from the engine's cache; restart the server, or use another --seed"


def _decide(pair: Pair, change: Change, threshold: float) -> Outcome:
    if change.verdict == "no detectable change" and _blind(change, threshold):
        change.verdict = "too little data"
        change.reason = "the noise could hide even this much; measure more repeats"
    past = worse_by(change) > threshold + 1e-12  # exactly at the threshold is not past it
    if change.verdict == "worse" and past:
        withdraw_if_host_explains(pair, change, threshold)
    elif change.verdict != "too little data":
        # A baseline that was held up more than B hides a loss.
        hidden = _worse_if_quiet(change, pair.a_lost_to_host, pair.b_lost_to_host)
        if hidden > max(threshold, worse_by(change)):
            _blame_host(change, "A")
    if change.verdict == "too little data":
        return "undecided"
    return "failed" if change.verdict == "worse" and past else "passed"
