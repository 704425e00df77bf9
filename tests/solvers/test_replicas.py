import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.internals import FIELDS, ragged_matrix, rows_of

from fieldwise.solvers.gradient.replicas import Replica, hot_features, rows_using_copies


def test_hot_features_are_the_frequent_ones_in_order():
    assert hot_features(np.array([1, 3000, 0, 7000, 2]), row_length=1).tolist() == [3, 1]


@pytest.mark.parametrize("n_threads", [2, 3])
def test_each_row_uses_the_copies_of_its_thread(n_threads):
    matrix, hot = ragged_matrix(30, FIELDS, np.random.default_rng(0)), [7, 2]
    rows = rows_using_copies(rows_of(matrix, FIELDS), np.array(hot), len(FIELDS), n_threads)
    expected = [
        len(FIELDS) + row % n_threads * len(hot) + hot.index(feature) if feature in hot else feature
        for row, feature in np.argwhere(matrix)
    ]
    assert rows.features.tolist() == expected


def test_merging_adds_each_threads_share_of_its_change():
    real, chosen = np.arange(8, dtype=np.float32).reshape(4, 2), np.array([3, 1])
    expected = real + np.array([0, 1, 0, 1])[:, None] * (2 + 6) / 2
    replicas = [Replica(real, chosen, np.empty((2, 2), np.float32)) for _ in range(2)]
    for replica, change in zip(replicas, [2, 6], strict=True):
        replica.copy += change
    for replica in [*replicas, *replicas]:
        replica.merge(0.5)
    assert_allclose(real, expected)
    assert_array_equal(replicas[0].copy, real[chosen])
