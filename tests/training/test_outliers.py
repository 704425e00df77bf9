import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.training.outliers import find_fences, find_weight_cap


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def find_outliers(y):
    low, high = find_fences(y)
    return (y < low) | (y > high)


def trim_weights(weights):
    cap = find_weight_cap(*np.unique(weights[weights > 0], return_counts=True))
    return np.minimum(weights, cap)


def test_outliers_are_found_on_both_sides(rng):
    y = np.r_[999, -1e308, rng.integers(1, 6, 1000)]
    assert_array_equal(np.flatnonzero(find_outliers(y)), [0, 1])


@pytest.mark.parametrize("share_of_zeros", [0, 0.95])
def test_a_skewed_target_keeps_its_mean(rng, share_of_zeros):
    y = rng.lognormal(size=20_000) * (rng.random(20_000) >= share_of_zeros)
    assert y[~find_outliers(y)].mean() == pytest.approx(y.mean(), rel=0.01)


def test_a_few_events_among_zeros_are_no_outliers():
    assert not find_outliers(np.r_[np.zeros(1000), 1, 1, 500]).any()


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=200))
def test_outliers_are_few_and_lie_outside_the_others(values):
    y = np.array(values)
    is_outlier = find_outliers(y)
    assert is_outlier.sum() <= len(y) / 10
    assert not ((y[~is_outlier].min() <= y) & (y <= y[~is_outlier].max()) & is_outlier).any()


def test_a_heavy_row_keeps_a_hundredth_of_the_variance(rng):
    weights = np.r_[1e6, 0, rng.uniform(0.5, 2, 50_000)]
    trimmed = trim_weights(weights)
    assert trimmed[0] ** 2 / (trimmed @ trimmed) == pytest.approx(0.01)
    assert_array_equal(trimmed[1:], weights[1:])
    assert_allclose(trim_weights(weights * 1e200), trimmed * 1e200)


def test_many_heavy_rows_keep_their_weight():
    weights = np.repeat([100.0, 1.0], [300, 5000])
    assert_array_equal(trim_weights(weights), weights)
