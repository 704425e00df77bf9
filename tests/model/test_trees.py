"""The trees' kernels against one row and one tree at a time."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import textbook
from support.internals import FIELDS, one_hot_matrix, ragged_matrix, random_trees, rows_of

from fieldwise.kernels.rows import Rows
from fieldwise.model.trees import compute_inputs

OFFSETS = np.searchsorted(FIELDS, np.arange(FIELDS.max() + 2))


@pytest.mark.parametrize("make_matrix", [ragged_matrix, one_hot_matrix])
@pytest.mark.parametrize("n_outputs", [1, 3, 11])
def test_inputs_scores_and_counts(make_matrix, n_outputs):
    rng = np.random.default_rng(0)
    matrix = make_matrix(601, FIELDS, rng)  # more than one block of rows
    rows = rows_of(matrix, FIELDS)
    trees = random_trees(rows, OFFSETS, 20, n_outputs, rng)
    products = matrix * trees.positions
    inputs = np.column_stack([products[:, a:b].sum(axis=1) for a, b in itertools.pairwise(OFFSETS)])
    assert_array_equal(compute_inputs(rows, OFFSETS, trees.positions).T, inputs)

    scores = np.ones((len(matrix), n_outputs), np.float32)
    trees.add_to(scores, rows, OFFSETS)
    leaves = np.moveaxis(trees.leaves, 2, 0)
    expected = textbook.tree_scores(inputs, trees.columns, trees.thresholds, leaves)
    assert_allclose(scores, 1 + expected, atol=1e-5)

    counts = np.zeros((20, 8))
    for row, tree in itertools.product(inputs, range(20)):
        counts[tree, textbook.leaf(row, trees.columns[tree], trees.thresholds[tree])] += 1
    assert_array_equal(trees.count_leaves(rows, OFFSETS), counts)
    assert not trees.count_leaves(Rows.empty(), OFFSETS).any()
