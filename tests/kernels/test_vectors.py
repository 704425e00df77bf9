import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from fieldwise.kernels.memory import aligned_zeros
from fieldwise.kernels.vectors import (
    broadcast,
    load,
    padded_width,
    prefetch,
    soft_threshold,
    store,
    sum_lanes,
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
        return sum_lanes(b)

    numbers = np.random.default_rng(0).normal(size=2 * width + 1).astype(np.float32)
    a, b = numbers[1:].reshape(2, width)
    out = np.full(2 * width + 1, 7, np.float32)
    assert compute(numbers, out) == pytest.approx(b.sum(), abs=1e-5)
    assert_allclose(out[:width], a * b - 2 * a + 3, atol=1e-6)
    assert_array_equal(out[width:-1], np.sign(a) * np.maximum(np.abs(a) - 0.5, 0))
    assert out[-1] == 7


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
