"""Least squares without negative coefficients, by Lawson and Hanson's active set method."""

from __future__ import annotations

import numpy as np

from profile_generation.store.recording import Floats

_TOLERANCE = 1e-9


def nnls(design: Floats, target: Floats) -> Floats:
    """The x ≥ 0 that brings `design @ x` closest to `target`. A column of zeros gets 0."""
    gram, right = design.T @ design, design.T @ target
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = 1
    gram, right = gram / np.outer(scale, scale), right / scale
    x, free = np.zeros(len(right)), np.zeros(len(right), bool)
    for _ in range(3 * len(x)):
        slope = np.where(free, 0, right - gram @ x)
        if slope.max() <= _TOLERANCE * np.abs(right).max():
            break
        free[slope.argmax()] = True
        while free.any():
            trial = np.zeros(len(x))
            trial[free] = np.linalg.lstsq(gram[np.ix_(free, free)], right[free], rcond=None)[0]
            blocked = np.flatnonzero(free & (trial < 0))
            if not len(blocked):
                x = trial
                break
            shares = x[blocked] / (x[blocked] - trial[blocked])
            x = np.maximum(x + shares.min() * (trial - x), 0)
            x[blocked[shares.argmin()]], free[blocked[shares.argmin()]] = 0, False
    return np.asarray(x / scale)
