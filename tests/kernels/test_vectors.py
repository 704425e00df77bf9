import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.vectors import (
    broadcast,
    broadcast_rows,
    load,
    load_tile,
    mask_above,
    padded_width,
    prefetch,
    row_address,
    soft_threshold,
    store,
    store_tile,
    sum_lanes,
    tile_side,
    transpose_off_diagonal,
    transpose_tile,
)


@pytest.mark.parametrize("width", [1, 4, 8, 48])
def test_vector_operations_equal_numpys(width):
    @njit
    def compute(numbers, out):
        prefetch(numbers, 10**9)
        a = load(numbers, 1, width)
        b = load(numbers, 1 + width, a)
        mixed = a * b - 2 * a
        mixed += broadcast(3, width)
        store(out, 0, mixed)
        store(out, width, soft_threshold(a, 0.5))
        return sum_lanes(b), mask_above(a, 0.25)

    numbers = np.random.default_rng(0).normal(size=2 * width + 1).astype(np.float32)
    a, b = numbers[1:].reshape(2, width)
    out = np.full(2 * width + 1, 7, np.float32)
    total, mask = compute(numbers, out)
    assert total == pytest.approx(b.sum(), abs=1e-5)
    assert [bool(mask >> lane & 1) for lane in range(width)] == (a > 0.25).tolist()
    assert_allclose(out[:width], a * b - 2 * a + 3, atol=1e-6)
    assert_array_equal(out[width:-1], np.sign(a) * np.maximum(np.abs(a) - 0.5, 0))
    assert out[-1] == 7


@pytest.mark.parametrize("width", [4, 8, 16, 32])
def test_tile_operations_equal_numpys(width):
    side = tile_side(width)
    lanes = side * width

    @njit
    def compute(matrix, order, addresses, out):
        for row in range(side):
            addresses[row] = row_address(matrix, order[row] * 2 * lanes, 2 * lanes)
        tile = load_tile(addresses, 0, lanes, width)
        store(out[0], 0, tile)
        store(out[1], 0, transpose_tile(tile, width))
        store(out[2], 0, transpose_off_diagonal(tile, width))
        store(out[3], 0, broadcast_rows(matrix, 1, width))
        store_tile(addresses, 0, 0, width, tile * 2)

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


@pytest.mark.parametrize("position", [-1, 5])
def test_bounds_checks_cover_vectors(position):
    @njit(boundscheck=True)
    def read(numbers, position):
        return sum_lanes(load(numbers, position, 4))

    with pytest.raises(IndexError):
        read(np.zeros(8, np.float32), position)


def test_widths_divide_cache_lines_or_fill_them():
    assert [padded_width(k) for k in (1, 4, 5, 8, 9, 16, 17, 33)] == [4, 4, 8, 8, 16, 16, 32, 48]


def test_aligned_arrays_start_on_a_cache_line():
    arrays = [aligned_zeros((n_rows, 3)) for n_rows in range(1, 20)]
    assert {array.ctypes.data % 64 for array in arrays} == {0}
    assert not any(array.any() for array in arrays)
