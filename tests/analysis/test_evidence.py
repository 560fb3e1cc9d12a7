import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.analysis import evidence
from profile_generation.analysis.evidence import Effect, combined, distorted_share, share_exceeds, slope


@given(st.integers(1, 300), st.floats(0.01, 0.5), st.data())
def test_a_share_is_judged_by_the_exact_binomial_tail(total, threshold, data):
    hits, chance = data.draw(st.integers(0, total)), threshold / 4
    tail = sum(math.comb(total, k) * chance**k * (1 - chance) ** (total - k) for k in range(hits, total + 1))
    expected = hits > threshold * total and hits >= 3 and tail < evidence.CHANCE
    assert share_exceeds(hits, total, threshold) == expected


def test_hits_of_one_incident_count_once():
    assert share_exceeds(128, 6400, 0.01)
    assert not share_exceeds(128, 6400, 0.01, together=64)
    assert share_exceeds(12_800, 640_000, 0.01, together=64)


def test_a_slope_and_its_error_are_those_of_least_squares():
    found = slope(np.arange(4.0), np.array([1.0, 3, 2, 6]))
    assert (found.size, found.error, found.degrees) == pytest.approx((1.4, math.sqrt(0.42), 2))
    assert not slope(np.arange(2.0), np.array([1.0, 100])).exceeds(0)


@pytest.mark.parametrize("samples", [3, 12])
def test_noise_alone_passes_once_in_a_hundred(samples):
    rows = np.random.default_rng(0).normal(size=(3000, samples))
    assert 15 <= sum(slope(np.arange(samples, dtype=float), row).exceeds(0) for row in rows) <= 45


def test_an_effect_needs_both_size_and_certainty():
    assert Effect(0.3, 0.05, 10).exceeds(0.15)
    assert not Effect(0.1, 0.001, 10).exceeds(0.15)
    assert not Effect(0.3, 0.05, 1).exceeds(0.15)
    assert not combined(5, (0.01, 10), (0, 0)).exceeds(0)
    assert combined(1, (3, 4), (4, 4)) == Effect(1, 5, pytest.approx(7.42, abs=0.01))


@pytest.mark.parametrize(
    ("requests", "late", "delay_ms", "share"),
    [
        (3, 1, 4, 0),
        (48, 1, 4, 0),
        (48, 3, 4, 3 / 48),
        (48, 1, 1000, 1 / 48),
        (1000, 9, 4, 0),
        (1000, 20, 4, 0.02),
    ],
)
def test_delays_distort_if_they_recur_or_move_the_mean(requests, late, delay_ms, share):
    delays_ms = np.where(np.arange(requests) < late, delay_ms, np.nan)
    assert distorted_share(delays_ms, 20 + np.nan_to_num(delays_ms)) == share
