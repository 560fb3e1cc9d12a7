"""Student's t distribution. scipy has it too, but would double the install and can move the user's numpy."""

from __future__ import annotations

import functools
import math

_MOST_TERMS = 10_000


def two_sided_p(t: float, degrees_of_freedom: float) -> float:
    """The chance of a value at least this far from zero, which is the incomplete beta function at `x`."""
    total = degrees_of_freedom + t * t
    x, rest = degrees_of_freedom / total, t * t / total
    if x == 0 or rest == 0:
        return x
    a, b = degrees_of_freedom / 2, 0.5
    scale = math.exp(
        math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(x) + b * math.log(rest)
    )
    # The series converges quickly only below the mean, so above it we take the mirror image.
    if x < (a + 1) / (a + b + 2):
        return scale / a / _continued_fraction(a, b, x)
    return 1 - scale / b / _continued_fraction(b, a, rest)


def _continued_fraction(a: float, b: float, x: float) -> float:
    """1 + d1 / (1 + d2 / …) of DLMF 8.17.22, evaluated front to back by Lentz's method."""
    value, numerators, denominators = 1.0, 1.0, 0.0
    for n in range(1, _MOST_TERMS):
        m = n // 2
        term = (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n))
        numerators, denominators = 1 + term / numerators, 1 / (1 + term * denominators)
        value *= numerators * denominators
        if abs(numerators * denominators - 1) < 1e-15:
            break
    return value


@functools.lru_cache(maxsize=1024)
def t_95(degrees_of_freedom: float) -> float:
    """The standard errors in half a 95% interval, for one degree of freedom or more."""
    half = (degrees_of_freedom + 1) / 2
    peak = math.exp(math.lgamma(half) - math.lgamma(half - 0.5)) / math.sqrt(math.pi * degrees_of_freedom)
    # Newton's method. The tail is convex, so from a start below the answer no step goes past it.
    t, step = 1.9599 + 2.37 / degrees_of_freedom, math.inf
    while step > 1e-7:
        density = peak * (1 + t * t / degrees_of_freedom) ** -half
        step = (two_sided_p(t, degrees_of_freedom) - 0.05) / (2 * density)
        t += step
    return t
