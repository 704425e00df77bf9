"""The hash table of combinations against a dict."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.model.crosses import CrossIndex


@pytest.mark.parametrize("n_features", [2, 4, 30, 2**31 - 1])
@pytest.mark.parametrize("n_combinations", [0, 1, 9, 5000])
def test_the_index_finds_what_a_dict_does(n_features, n_combinations):
    rng = np.random.default_rng(n_combinations)
    drawn = rng.integers([0, 0, -1], n_features, (2 * n_combinations + 50, 3), dtype=np.int32)
    members = rng.permutation(np.unique(drawn[:n_combinations], axis=0))
    weights = rng.normal(size=len(members)).astype(np.float32)
    index = CrossIndex.build(members, weights)
    positions = {tuple(features): position for position, features in enumerate(members.tolist())}
    expected = [positions.get(tuple(features), -1) for features in drawn.tolist()]
    assert_array_equal(index.find_combinations(drawn), expected)
    sums = np.ones(len(drawn), np.float32)
    index.add_weights(np.array([[0, 1, 2]], np.int32), drawn.T.copy(), sums)
    assert_allclose(sums, 1 + np.append(weights, 0)[expected], atol=1e-6)
