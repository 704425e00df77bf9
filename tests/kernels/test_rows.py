import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from support.internals import FIELDS, one_hot_matrix, ragged_matrix, rows_of

from fieldwise.kernels.rows import Rows, concatenate_rows, count_features


def dense(rows):
    return rows.to_matrix(len(FIELDS)).toarray()


@given(st.sampled_from([ragged_matrix, one_hot_matrix]), st.lists(st.integers(0, 9), max_size=15))
def test_taking_rows_equals_indexing_the_matrix(make_matrix, indices):
    matrix = make_matrix(10, FIELDS, np.random.default_rng(0))
    rows = rows_of(matrix, FIELDS)
    taken = rows.take(np.array(indices, np.int64))
    assert_array_equal(dense(taken), matrix[indices])
    assert_array_equal(taken.fields, FIELDS[taken.features] if len(rows.fields) else [])


def test_a_matrix_of_any_types_becomes_rows_of_the_kernels_types():
    matrix = ragged_matrix(20, FIELDS, np.random.default_rng(0))
    rows = Rows.from_matrix(sparse.csr_array(matrix, dtype=float), FIELDS)
    assert_array_equal(dense(rows), matrix)
    assert_array_equal(rows.fields, FIELDS[rows.features])
    assert [array.dtype for array in rows[:3]] == [np.int64, np.int32, np.float32]


def test_concatenating_chunks_equals_stacking_matrices():
    matrix = ragged_matrix(20, FIELDS, np.random.default_rng(0))
    whole = concatenate_rows([rows_of(chunk, FIELDS) for chunk in np.split(matrix, [5, 12])])
    assert_array_equal(dense(whole), matrix)
    assert_array_equal(whole.fields, FIELDS[whole.features])


@pytest.mark.parametrize("make_matrix", [ragged_matrix, one_hot_matrix])
def test_slices_and_sums_of_squares_equal_the_matrixs(make_matrix):
    matrix = make_matrix(10, FIELDS, np.random.default_rng(0))
    rows = rows_of(matrix, FIELDS).slice(3, 8)
    assert_array_equal(dense(rows), matrix[3:8])
    assert rows.sum_of_squares() == pytest.approx(np.square(matrix[3:8]).sum())


def test_empty_rows_make_an_empty_matrix():
    assert dense(Rows.empty()).shape == (0, len(FIELDS))


@given(st.lists(st.integers(0, 5)))
def test_counting_adds_to_the_counts(features):
    counts = np.ones(6, np.int64)
    count_features(np.array(features, np.int32), counts)
    assert counts.tolist() == [1 + features.count(feature) for feature in range(6)]
