import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profile_generation.predict.bands import expected_error
from profile_generation.predict.nnls import nnls

SEEDS = st.integers(0, 2**32 - 1)


@given(SEEDS, st.integers(1, 12), st.integers(1, 4), st.booleans())
def test_nnls_is_the_best_fit_without_a_negative_coefficient(seed, rows, columns, repeated):
    random = np.random.default_rng(seed)
    design = random.normal(size=(rows, columns)) * 10.0 ** random.integers(-3, 4, columns)
    design = np.column_stack([design, design[:, 0] * repeated])
    target = random.normal(size=rows)
    best = np.linalg.norm(target)
    for chosen in itertools.product([False, True], repeat=columns + 1):
        part = design[:, list(chosen)]
        if any(chosen) and ((x := np.linalg.lstsq(part, target, rcond=None)[0]) >= 0).all():
            best = min(best, np.linalg.norm(part @ x - target))
    found = nnls(design, target)
    assert (found >= 0).all()
    assert np.linalg.norm(design @ found - target) == pytest.approx(best, abs=1e-4)


@given(SEEDS, st.integers(1, 40))
def test_far_from_all_points_nothing_is_corrected_and_less_is_known(seed, count):
    random = np.random.default_rng(seed)
    offsets, errors = random.uniform(-2, 2, (count, 3)), np.full(count, random.uniform(0.01, 0.5))
    near_bias, near_variance = expected_error(offsets, errors)
    far_bias, far_variance = expected_error(offsets + 40, errors)
    assert 0 < near_bias < 1.25 * errors[0]
    assert far_bias == pytest.approx(0, abs=1e-4)
    assert 0 < near_variance < far_variance == pytest.approx(errors[0] ** 2)


@given(SEEDS, st.integers(1, 40), st.floats(-3, 3))
def test_the_expected_error_scales_with_the_errors(seed, count, factor):
    random = np.random.default_rng(seed)
    offsets, errors = random.normal(size=(count, 3)), random.normal(size=count)
    bias, variance = expected_error(offsets, errors)
    assert expected_error(offsets, errors * factor) == pytest.approx((bias * factor, variance * factor**2))
