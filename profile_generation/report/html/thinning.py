"""Fewer values for display. Each way of thinning keeps the extremes."""

from __future__ import annotations

import numpy as np

from profile_generation.store.recording import Floats, Ints


def largest_of_each(group: Ints, values: Ints | Floats) -> Ints:
    """The index of the largest value of each group. Groups are small whole numbers."""
    if not len(group):
        return np.empty(0, np.int64)
    largest = np.full(group.max() + 1, values.min())
    np.maximum.at(largest, group, values)
    winners = np.flatnonzero(values == largest[group])
    chosen = np.full(len(largest), -1)
    chosen[group[winners]] = winners
    return chosen[chosen >= 0]


def envelope(values: Floats, most: int) -> Ints:
    """At most `most` indices, in order: both ends, and the least and greatest value of equal stretches."""
    if len(values) <= most:
        return np.arange(len(values))
    stretch = np.arange(len(values)) * ((most - 2) // 2) // len(values)
    ends = np.array([0, len(values) - 1])
    return np.unique(
        np.concatenate([ends, largest_of_each(stretch, values), largest_of_each(stretch, -values)])
    )


def tail_curve(values: Floats, most: int) -> tuple[Floats, Floats]:
    """For a percentile chart: 1 ÷ the share of the samples at or above a value, and the value.

    The steps are even in that logarithm, and run from the minimum to the maximum.
    """
    ordered = values.astype(np.float32)  # sorts twice as fast, and has more digits than a chart
    ordered.sort()
    count = len(ordered) - int(np.count_nonzero(np.isnan(ordered)))
    if not count:
        return np.empty(0), np.empty(0)
    above = (
        np.arange(1, count + 1) if count <= most else np.geomspace(1, count, most).round().astype(np.int64)
    )
    above = np.unique(above)[::-1]
    return count / above, ordered[count - above].astype(np.float64)
