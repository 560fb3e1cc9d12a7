"""The spread of a figure over a point's repeats."""

from __future__ import annotations

from msgspec import Struct


class Interval(Struct, kw_only=True):
    """Student's 95% interval for the mean of the repeats' own values."""

    repeats: int
    mean: float
    stdev: float
    low: float
    high: float
