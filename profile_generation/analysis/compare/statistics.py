"""The ratio and the difference of two means, apart or in pairs, and Holm's correction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import correlation, linear_regression

from profile_generation.analysis.student_t import t_95, two_sided_p

ALPHA = 0.05
_MOST_LOG = 50.0  # keeps a hopeless interval finite


@dataclass(frozen=True)
class Effect:
    """A ratio or a difference, with its 95% interval."""

    value: float
    low: float
    high: float
    p_value: float


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _variance_of_mean(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1) / len(values)


def _tested(value: float, a: Sequence[float], b: Sequence[float], paired: bool) -> Effect:
    """`value` is as uncertain as the difference of the two means. The test is Student's in pairs, else Welch's."""
    parts = [[y - x for x, y in zip(a, b, strict=True)]] if paired else [a, b]
    variances = [_variance_of_mean(part) for part in parts]
    variance, rounding = sum(variances), 1e-12 * max(map(abs, (*a, *b)))
    if variance <= rounding**2:  # constant but for rounding, as a size in bytes can be
        return Effect(value, value, value, 1.0 if abs(value) <= 1000 * rounding else 0.0)
    degrees = 1 / sum((each / variance) ** 2 / (len(part) - 1) for each, part in zip(variances, parts))
    half = t_95(degrees) * math.sqrt(variance)
    return Effect(value, value - half, value + half, two_sided_p(value / math.sqrt(variance), degrees))


def difference_of_means(a: Sequence[float], b: Sequence[float], paired: bool = False) -> Effect:
    """B − A. Each side needs two or more independent values."""
    return _tested(_mean(b) - _mean(a), a, b, paired)


def ratio_of_means(a: Sequence[float], b: Sequence[float], paired: bool = False) -> Effect:
    """B ÷ A, for positive means. Its logarithm varies as the values' shares of their means do (the delta method)."""
    mean_a, mean_b = _mean(a), _mean(b)
    ratio = mean_b / mean_a
    log = _tested(math.log(ratio), [x / mean_a for x in a], [y / mean_b for y in b], paired)
    spread = math.exp(min(log.high - log.value, _MOST_LOG))
    return Effect(ratio, ratio / spread, ratio * spread, log.p_value)


def steady_trend(values: Sequence[float]) -> float | None:
    """The share of their mean by which the values grow from one to the next. None unless that is significant."""
    if len(values) < 3 or math.isclose(min(values), max(values)):
        return None
    steps, degrees = range(len(values)), len(values) - 2
    r = correlation(steps, values)
    if abs(r) < 1 and two_sided_p(r * math.sqrt(degrees / (1 - r * r)), degrees) > ALPHA:
        return None
    return linear_regression(steps, values).slope / _mean(values)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays under the level they are held to."""
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(highest, 1.0)
    return adjusted
