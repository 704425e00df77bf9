"""Threads' rows, and their replicas of hot features."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.internals import FIELDS, ragged_matrix, rows_of

from fieldwise.solvers.sgd.hogwild import (
    Replica,
    find_hot_features,
    redirect_to_replicas,
    select_thread_rows,
)


def test_hot_features_are_the_frequent_ones_in_order():
    assert find_hot_features(np.array([1, 3000, 0, 7000, 2]), row_length=1).tolist() == [3, 1]


@pytest.mark.parametrize("n_threads", [2, 3])
def test_each_row_uses_the_replicas_of_its_thread(n_threads):
    matrix, hot = ragged_matrix(30, FIELDS, np.random.default_rng(0)), [7, 2]
    rows = redirect_to_replicas(rows_of(matrix, FIELDS), np.array(hot), len(FIELDS), n_threads)
    expected = [
        len(FIELDS) + row % n_threads * len(hot) + hot.index(feature) if feature in hot else feature
        for row, feature in np.argwhere(matrix)
    ]
    assert rows.features.tolist() == expected


def test_merging_adds_each_threads_share_of_its_change():
    original, indices = np.arange(8, dtype=np.float32).reshape(4, 2), np.array([3, 1])
    expected = original + np.array([0, 1, 0, 1])[:, None] * (2 + 6) / 2
    replicas = [Replica(original, indices, np.empty((2, 2), np.float32)) for _ in range(2)]
    for replica, change in zip(replicas, [2, 6], strict=True):
        replica.copy += change
    for replica in [*replicas, *replicas]:
        replica.merge(0.5)
    assert_allclose(original, expected)
    assert_array_equal(replicas[0].copy, original[indices])


@given(st.lists(st.integers(0, 99)), st.integers(1, 4))
def test_threads_share_the_rows_by_remainder(order, n_threads):
    for thread in range(n_threads):
        selected = select_thread_rows(np.array(order, np.int64), thread, n_threads)
        assert selected.tolist() == [row for row in order if row % n_threads == thread]
