import numpy as np
import pytest

from fieldwise.encoding.matrix_encoder import add_moments, scaled_entries
from fieldwise.kernels.rows import NO_FIELDS, Rows


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", "CF")
def test_the_kernels_match_numpy(dtype, order):
    rng = np.random.default_rng(0)
    matrix = np.array(rng.integers(-2, 3, (40, 7)), dtype, order=order)
    centres, multipliers = rng.integers(2, size=7) * 1.0, rng.uniform(0.5, 2, 7)
    cells, moments = matrix[3:30], np.ones((7, 3))

    rows = Rows(*scaled_entries(matrix, (3, 30), centres, multipliers), NO_FIELDS)
    assert np.allclose(rows.to_matrix(7).toarray(), (cells - centres) * multipliers)
    assert len(rows.features) == np.count_nonzero(cells - centres)

    add_moments(matrix, (3, 30), moments)
    assert (np.sum([cells != 0, cells, cells**2], axis=1) == moments.T - 1).all()


@pytest.mark.parametrize("matrix", [np.eye(3), np.zeros((3, 3))])
def test_ones_need_no_values(matrix):
    assert scaled_entries(matrix, (0, 3), np.zeros(3), np.ones(3))[2] is None


@pytest.mark.parametrize(("cell", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_cell_that_is_not_finite_is_named(cell, name):
    matrix = np.ones((9, 3))
    matrix[7, 1] = cell
    with pytest.raises(ValueError, match=rf"{name} at \[7, 1\]"):
        scaled_entries(matrix, (5, 9), np.zeros(3), np.ones(3))
    with pytest.raises(ValueError, match=rf"{name} at \[7, 1\]"):
        add_moments(matrix, (5, 9), np.zeros((3, 3)))
