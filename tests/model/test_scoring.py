"""The scoring kernels against the textbook's double loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import textbook
from support.internals import (
    FIELDS,
    one_hot_matrix,
    parameters_of,
    ragged_matrix,
    random_weights,
    rows_of,
)

from fieldwise.model import scoring
from fieldwise.model.terms import TERMS


@pytest.mark.parametrize("model", TERMS)
@pytest.mark.parametrize("make_matrix", [ragged_matrix, one_hot_matrix])
@settings(max_examples=15)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=19), st.sampled_from([1, 3]))
def test_scores_equal_the_double_loop(model, make_matrix, field_sizes, n_outputs):
    rng = np.random.default_rng(field_sizes)
    fields = np.repeat(np.arange(len(field_sizes)), field_sizes)
    weights, matrix = random_weights(model, 3, fields, n_outputs, rng), make_matrix(4, fields, rng)
    expected = textbook.scores(model, parameters_of(weights), matrix, fields)
    assert_allclose(scoring.score(weights, rows_of(matrix, fields)), expected, atol=1e-4)


@pytest.mark.parametrize("model", TERMS)
def test_an_empty_row_scores_the_intercept(model):
    rng = np.random.default_rng(0)
    weights, matrix = random_weights(model, 3, FIELDS, 1, rng), ragged_matrix(5, FIELDS, rng)
    matrix[[0, 2, 4]] = 0
    assert (scoring.score(weights, rows_of(matrix, FIELDS))[::2] == weights.intercept).all()


@pytest.mark.parametrize("model", TERMS)
def test_chunks_and_threads_do_not_change_scores(model, monkeypatch):
    rng = np.random.default_rng(0)
    weights = random_weights(model, 3, FIELDS, 3, rng)
    rows = rows_of(ragged_matrix(200, FIELDS, rng), FIELDS)
    whole = scoring.score(weights, rows)
    monkeypatch.setattr(scoring, "_CHUNK_COST", 1000)
    assert_array_equal(scoring.score(weights, rows, n_threads=3), whole)
