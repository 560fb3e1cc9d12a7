"""What a batch needs of the cache under each rule. The simulation and the reading of a run share it."""

from __future__ import annotations

from collections.abc import Iterable

from profile_generation.predict.model import CacheRule


def cache_need(rule: CacheRule, batch: Iterable[tuple[int, int]], block_tokens: int = 1) -> int:
    """`batch` has, for each request, the tokens that are still to come and those that it holds."""
    if rule == "growing":
        return sum(held + -held % block_tokens for _, held in batch)
    if rule == "reserved":
        return sum(left + held + -(left + held) % block_tokens for left, held in batch)
    # The need peaks just before some request ends, when all with more to come are still there.
    peak = total = longest = 0
    power = 2 if rule == "padded_square" else 1
    for count, (left, held) in enumerate(sorted(batch, reverse=True), 1):
        if rule == "peak":
            total += held
            need = total + count * left
        else:
            if held > longest:
                longest = held
            need = count * (longest + left) ** power
        if need > peak:
            peak = need
    return peak
