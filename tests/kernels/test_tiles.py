import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_array_equal

from fieldwise.kernels import vectors
from fieldwise.kernels.vectors import store


@pytest.mark.parametrize("width", [4, 8, 16, 32])
def test_tile_operations_equal_numpys(width):
    side = vectors.tile_side(width)
    lanes = side * width

    @njit
    def compute(matrix, order, addresses, out):
        for row in range(side):
            addresses[row] = vectors.row_address(matrix, order[row] * 2 * lanes, 2 * lanes)
        tile = vectors.load_tile(addresses, 0, lanes, width)
        store(out[0], 0, tile)
        store(out[1], 0, vectors.transpose_tile(tile, width))
        store(out[2], 0, vectors.transpose_off_diagonal(tile, width))
        store(out[3], 0, vectors.broadcast_rows(matrix, 1, width))
        vectors.store_tile(addresses, 0, 0, width, tile * 2)

    matrix = np.random.default_rng(0).normal(size=(side, 2, side, width)).astype(np.float32)
    before, order = matrix.copy(), np.arange(side)[::-1].copy()
    out = np.empty((4, side, side, width), np.float32)
    compute(matrix, order, np.empty(side, np.int64), out)
    tile = before[order, 1]
    assert_array_equal(out[0], tile)
    assert_array_equal(out[1], tile.swapaxes(0, 1))
    assert_array_equal(out[2], tile.swapaxes(0, 1) * (1 - np.eye(side))[..., None])
    assert_array_equal(out[3].ravel(), np.repeat(before.ravel()[1 : 1 + side], lanes))
    assert_array_equal(matrix, before[:, [1, 1]] * np.array([2, 1])[:, None, None])
