"""Matrices are checked, centred and scaled alike in every form."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from support import samples
from support.internals import FIELDS, one_hot_matrix, ragged_matrix

from fieldwise.encoding.matrix_encoder import (
    MatrixEncoder,
    _count_irregular_entries,
    add_dense_moments,
    encode_dense,
)

MATRIX = ragged_matrix(200, FIELDS, np.random.default_rng(0)) + 5 * (FIELDS == 2)
Y = MATRIX[:, 0] * MATRIX[:, 3] + MATRIX[:, 5]


def split_and_shuffle_entries(matrix):
    canonical = sparse.csr_array(matrix)
    rows = np.tile(np.repeat(np.arange(len(matrix)), np.diff(canonical.indptr)), 2)
    order = np.lexsort([np.random.default_rng(0).random(len(rows)), rows])
    entries = (
        np.tile(canonical.data / 2, 2)[order],
        np.tile(canonical.indices, 2)[order],
        2 * canonical.indptr,
    )
    return sparse.csr_array(entries, matrix.shape)


def as_read_only(matrix):
    view = matrix.view()
    view.flags.writeable = False
    return view


@given(st.lists(st.lists(st.tuples(st.integers(-1, 5), st.sampled_from([1, 2])), max_size=4)))
def test_the_counts_of_irregular_entries_equal_their_twin(rows):
    starts = np.cumsum([0, *map(len, rows)])
    columns, values = np.array([entry for row in rows for entry in row], "i4").reshape(-1, 2).T
    unsorted = sum(a[0] >= b[0] for row in rows for a, b in itertools.pairwise(row))
    expected = np.sum((columns < 0) | (columns >= 5)), unsorted, np.sum(values != 1)
    assert _count_irregular_entries(starts, columns.copy(), values * 1.0, 5) == expected


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, split_and_shuffle_entries])
@pytest.mark.parametrize("matrix", [MATRIX, one_hot_matrix(50, FIELDS, np.random.default_rng(0))])
def test_rows_hold_the_centred_and_scaled_columns(form, matrix):
    encoder = MatrixEncoder.fit(form(matrix), FIELDS, centre=True)
    rows = encoder.encode(form(matrix), with_fields=True)
    encoded = rows.to_matrix(len(FIELDS)).toarray()
    assert_allclose(encoded, (matrix - encoder.centres) / encoder.scales, atol=1e-6)
    assert_allclose(np.sum(encoded**2, axis=0) / np.count_nonzero(encoded, axis=0), 1, rtol=1e-5)
    fields = rows.fields if len(rows.fields) else np.tile(np.unique(FIELDS), len(matrix))
    assert fields.tolist() == FIELDS[rows.features].tolist()


@pytest.mark.parametrize(
    "form",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
        sparse.dok_array,
        split_and_shuffle_entries,
        np.asfortranarray,
        np.ndarray.tolist,
        as_read_only,
        pd.DataFrame,
    ],
)
def test_every_form_of_a_matrix_gives_the_same_model(form):
    model = samples.regressor(model="ffm", fields=FIELDS, early_stopping=False, max_iter=3)
    expected, matrix = model.fit(MATRIX, Y).predict(MATRIX), form(MATRIX)
    assert_allclose(model.fit(matrix, Y).predict(matrix), expected, atol=1e-4)
    assert_allclose(sparse.csr_array(matrix).toarray(), MATRIX, err_msg="the input was changed")


def test_the_units_of_columns_do_not_matter():
    model = samples.regressor(early_stopping=False, max_iter=5)
    expected = model.fit(MATRIX, Y).predict(MATRIX)
    rescaled = MATRIX * np.logspace(-30, 30, len(FIELDS)) + 1.7e9 * (FIELDS == 2) * 1e7
    assert_allclose(model.fit(rescaled, Y).predict(rescaled), expected, atol=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("cell", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_cell_that_is_not_finite_is_named(form, cell, name):
    bad = MATRIX.copy()
    bad[17, 4] = cell
    with pytest.raises(ValueError, match=rf"X holds {name} at \[17, 4\]"):
        samples.regressor().fit(form(bad), Y)
    with pytest.raises(ValueError, match=rf"X holds {name} at \[17, 4\]"):
        samples.regressor().fit(MATRIX, Y).predict(form(bad))


def test_values_that_overflow_the_score_are_refused():
    with pytest.raises(ValueError, match=r"row 2 .* has no finite score"):
        samples.regressor().fit(MATRIX, Y).predict(MATRIX[:2] * [[1], [1e30]])


@pytest.mark.parametrize(("array", "value"), [("indices", 9), ("indices", -1), ("indptr", 10**6)])
def test_a_damaged_sparse_matrix_is_refused(array, value):
    matrix = sparse.csr_array(MATRIX)
    getattr(matrix, array)[5] = value
    with pytest.raises(ValueError, match="damaged sparse matrix"):
        samples.regressor().fit(matrix, Y)


@pytest.mark.parametrize("value", [-(10**9), 10**9])
@pytest.mark.parametrize(
    ("form", "array"),
    [
        *itertools.product(["csr", "csc", "bsr"], ["indices", "indptr"]),
        *itertools.product(["coo"], ["row", "col"]),
    ],
)
def test_a_damaged_matrix_is_refused_before_scipy_converts_it(form, array, value):
    matrix = sparse.csr_array(np.eye(9, dtype=int)).asformat(form)
    getattr(matrix, array)[5] = value
    with pytest.raises(ValueError, match="damaged sparse matrix"):
        samples.regressor().fit(matrix, Y[:9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "ffm"}, "needs fields="),
        ({"fields": [0, 1]}, "fields has 2 items, but X has 9 columns"),
        ({"min_frequency": 2}, "encoding settings are for tables"),
    ],
)
def test_settings_that_do_not_suit_a_sparse_matrix_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        samples.regressor(**settings).fit(sparse.csr_array(MATRIX), Y)


def test_fields_may_have_names():
    model = samples.regressor(fields=np.array(list("edcba"))[FIELDS]).fit(MATRIX, Y)
    assert [model.field_names_[field] for field in model.encoded_fields_] == list("eedddcbaa")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", "CF")
def test_the_dense_kernels_match_numpy(dtype, order):
    rng = np.random.default_rng(0)
    matrix = np.array(rng.integers(-2, 3, (40, 7)), dtype, order=order)
    centres, multipliers = rng.integers(2, size=7) * 1.0, rng.uniform(0.5, 2, 7)
    cells, moments = matrix[3:30], np.ones((7, 3))

    rows = encode_dense(matrix, (3, 30), centres, multipliers)
    assert np.allclose(rows.to_matrix(7).toarray(), (cells - centres) * multipliers)
    assert len(rows.features) == np.count_nonzero(cells - centres)

    add_dense_moments(matrix, (3, 30), moments)
    assert (np.sum([cells != 0, cells, cells**2], axis=1) == moments.T - 1).all()


@pytest.mark.parametrize("matrix", [np.eye(3), np.zeros((3, 3))])
def test_ones_need_no_values(matrix):
    assert encode_dense(matrix, (0, 3), np.zeros(3), np.ones(3)).values is None


@pytest.mark.parametrize(("cell", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_cell_that_is_not_finite_is_named_by_its_row_in_the_whole_matrix(cell, name):
    matrix = np.ones((9, 3))
    matrix[7, 1] = cell
    with pytest.raises(ValueError, match=rf"{name} at \[7, 1\]"):
        encode_dense(matrix, (5, 9), np.zeros(3), np.ones(3))
    with pytest.raises(ValueError, match=rf"{name} at \[7, 1\]"):
        add_dense_moments(matrix, (5, 9), np.zeros((3, 3)))
