import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

from fieldwise.kernels.elementary import approx_rsqrt, exp, log, trailing_zeros

POSITIVE = np.concatenate([np.logspace(-37, 38, 2001), np.linspace(0.5, 2, 1501)])


@pytest.mark.parametrize(
    ("function", "twin", "numbers", "tolerance"),
    [
        (exp, np.exp, np.linspace(-87, 87, 5001), 2e-5),
        (log, np.log, POSITIVE, 2e-6),
        (approx_rsqrt, lambda x: x**-0.5, POSITIVE, 4e-4),
    ],
)
def test_single_precision_functions_are_near_numpys(function, twin, numbers, tolerance):
    compiled, numbers = njit(lambda x: function(x)), numbers.astype(np.float32)
    assert_allclose(list(map(compiled, numbers)), twin(numbers.astype(np.float64)), tolerance)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_trailing_zeros_finds_the_lowest_set_bit(dtype):
    compiled = njit(lambda bits: trailing_zeros(bits))
    assert [compiled(dtype(bits)) for bits in (1, 12, 2**62, 0)] == [0, 2, 62, 64]
