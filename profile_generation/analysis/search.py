"""The search for the highest load that passes: bracket, bisect, then confirm."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

N = TypeVar("N", int, float)
#: Where the search starts. It is above 1 because a low concurrency takes longest for the same number of requests.
FIRST_CONCURRENCY = 8
#: A rate is found once a miss lies within this factor above it.
RATE_RESOLUTION = 1.04
_LOWEST_RATE_SHARE = 1 / 32


def highest_concurrency(passes: Callable[[int], bool], most: int) -> int | None:
    def following(passed: int | None, missed: int | None) -> int | None:
        if missed is None:
            return min(2 * passed if passed else FIRST_CONCURRENCY, most)
        return (missed + (passed or 0)) // 2 or None

    return _bisect(passes, following)


def highest_rate(passes: Callable[[float], bool], first: float, most: float) -> float | None:
    first = min(rounded(first), most)

    def following(passed: float | None, missed: float | None) -> float | None:
        if missed is None:
            return min(rounded(2 * passed), most) if passed else first
        if passed is None:
            return rounded(missed / 2) if missed > first * _LOWEST_RATE_SHARE else None
        return rounded(math.sqrt(passed * missed)) if missed > passed * RATE_RESOLUTION else passed

    return _bisect(passes, following)


def _bisect(passes: Callable[[N], bool], following: Callable[[N | None, N | None], N | None]) -> N | None:
    """`following` names the next load from the highest pass and lowest miss. Naming that pass confirms it."""
    passed: list[N] = []
    missed: N | None = None
    while (load := following(passed[-1] if passed else None, missed)) is not None:
        confirming = bool(passed) and load == passed[-1]
        if not passes(load):
            missed = load
            passed = passed[:-1] if confirming else passed
        elif confirming:
            return load
        else:
            passed.append(load)
    return None


def rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
