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


class Noise(Struct, kw_only=True):
    """How far chance moves a figure: between a point's repeats, or with only one, between its rounds."""

    #: The standard error, as a share of the figure.
    error: float
    #: Its degrees of freedom: one fewer than the repeats or blocks of rounds.
    degrees: int
