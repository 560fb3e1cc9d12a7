"""Whether the data carry a warning or a finding.

The rule is the same for all: the figure passes its threshold, and noise alone would give it less than once in
a hundred times. Few samples cannot show that, so they give silence.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profile_generation.analysis.student_t import two_sided_p
from profile_generation.store.recording import Floats, Mask

CHANCE = 0.01
#: The share of requests or chunks from which a fault is reported: at one in a hundred, a p99 begins to move.
TELLING_SHARE = 0.01
#: A delay distorts a figure when it exceeds both this share of it and this time.
DISTORTING_SHARE, DISTORTING_MS = 0.05, 2.0
#: A healthy machine has incidents too. A share is held against this part of its threshold.
_HEALTHY_PART = 0.25
_FEWEST_INCIDENTS = 3


@dataclass(frozen=True)
class Effect:
    """A measured difference, with its standard error and that error's degrees of freedom."""

    size: float
    error: float
    degrees: float

    def exceeds(self, threshold: float) -> bool:
        """Whether it is above the threshold, and further above zero than chance would put it."""
        if not (self.size > threshold and self.degrees > 0):
            return False
        return not self.error or two_sided_p(self.size / self.error, self.degrees) / 2 < CHANCE

    def __neg__(self) -> Effect:
        return Effect(-self.size, self.error, self.degrees)


def combined(size: float, *errors: tuple[float, float]) -> Effect:
    """An effect with independent errors, each with its degrees of freedom, which add up as in Welch's test."""
    if not all(degrees > 0 for _, degrees in errors):
        return Effect(size, math.inf, 0)
    variance = sum(error**2 for error, _ in errors)
    spread = sum(error**4 / degrees for error, degrees in errors)
    return Effect(size, math.sqrt(variance), variance**2 / spread if spread else 1)


def slope(x: Floats, y: Floats) -> Effect:
    """How much `y` rises for each unit of `x`. Give it block medians, since neighbouring samples are alike."""
    if len(x) < 3 or not np.ptp(x):
        return Effect(0, math.inf, 0)
    x, y = x - x.mean(), y - y.mean()
    size = float(x @ y / (x @ x))
    return Effect(size, math.sqrt(((y - size * x) ** 2).sum() / (len(x) - 2) / (x @ x)), len(x) - 2)


def block_medians(values: Floats | Sequence[float], most: int) -> Floats:
    """The medians of consecutive blocks, which shrug off outliers and are nearly independent."""
    return np.array([np.median(block) for block in np.array_split(values, min(most, len(values)))])


def share_exceeds(hits: float, total: float, threshold: float, together: int = 1) -> bool:
    """Whether hits are over `threshold` of the total. One incident may hit `together` of them at once."""
    if hits <= threshold * total:
        return False
    incidents, trials = round(hits / together), max(round(total / together), 1)
    if incidents < _FEWEST_INCIDENTS:
        return False
    return _binomial_tail(min(incidents, trials), trials, _HEALTHY_PART * threshold) < CHANCE


def _binomial_tail(least: int, trials: int, chance: float) -> float:
    """The chance of at least so many hits. They are far above the mean here, so the terms fall quickly."""
    ways = math.lgamma(trials + 1) - math.lgamma(least + 1) - math.lgamma(trials - least + 1)
    term = math.exp(ways + least * math.log(chance) + (trials - least) * math.log1p(-chance))
    total = 0.0
    for hits in range(least, min(trials, least + 50) + 1):
        total += term
        term *= (trials - hits) / (hits + 1) * chance / (1 - chance)
    return total


def distorted_share(delay_ms: Floats, figure_ms: Floats) -> float:
    """The share of requests whose figure a delay of ours distorts, or 0 if it is too small to report.

    A few long delays count too, if they distort the mean. Either array may hold NaN.
    """
    hits = int(distorts(delay_ms, figure_ms).sum())
    known = ~np.isnan(figure_ms)
    if hits and distorts(np.nan_to_num(delay_ms[known]).mean(), figure_ms[known].mean()):
        return hits / len(figure_ms)
    return hits / len(figure_ms) if share_exceeds(hits, len(figure_ms), TELLING_SHARE) else 0.0


def distorts(delay_ms: Floats | float, figure_ms: Floats | float) -> Mask:
    return np.greater(delay_ms, np.maximum(DISTORTING_SHARE * figure_ms, DISTORTING_MS))
