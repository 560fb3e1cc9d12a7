"""Fewer values for display. Each way of thinning keeps the extremes."""

from __future__ import annotations

import numpy as np

from profile_generation.store.recording import Floats, Ints

#: The percentiles that a chart names, each as the samples of which one lies above it: p50, p75, p90, p95, p99…
NAMED_ONE_IN = (2, 4, 10, 20, *(10**n for n in range(2, 13)))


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
    """For a percentile chart: 1 ÷ the share that lies above a percentile, and that percentile.

    Percentiles are interpolated as in the tables. The steps are even in the logarithm, and take in the named
    percentiles, up to 1 in as many as there are samples. One more step leads to the maximum.
    """
    ordered = values.astype(np.float32)  # sorts twice as fast, and has more digits than a chart
    ordered.sort()
    count = len(ordered) - int(np.count_nonzero(np.isnan(ordered)))
    if count < 2:
        return np.full(count, 2.0), ordered[:count].astype(np.float64)
    named = [each for each in NAMED_ONE_IN if each <= count]
    steps = np.geomspace(1, count, max(min(most - len(named) - 1, 8 * count), 2))
    one_in = np.unique(np.concatenate([steps.round(2), named]))
    rank = (count - 1) * (1 - 1 / one_in)
    low, high = ordered[np.floor(rank).astype(np.int64)], ordered[np.ceil(rank).astype(np.int64)]
    # The last step stops short of the next named percentile, for which there are too few samples.
    last = min(1.2 * count, NAMED_ONE_IN[len(named)] - 0.5)
    return np.append(one_in, last), np.append(low + (high - low) * (rank % 1), ordered[count - 1])
