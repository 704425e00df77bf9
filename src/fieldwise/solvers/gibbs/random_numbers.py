"""Counter-based random numbers for kernels.

Number i of a seed is a hash of both, so a draw does not depend on which thread makes it, and loops
of draws vectorise.
"""

import math
from typing import Any

import numpy as np
from numba import float32, int32

from fieldwise.kernels.compiling import piece
from fieldwise.kernels.elementary import log
from fieldwise.kernels.key_index import mix64


def draw_kernel_seed(rng: np.random.Generator | None) -> int:
    """A seed for one call of a kernel. ALS has no `rng`, and its kernels ignore the seed."""
    return 0 if rng is None else int(rng.integers(2**62))


@piece
def _hash(seed: int, index: int) -> Any:
    return mix64(np.uint64(seed + index) * np.uint64(0x9E3779B97F4A7C15))


@piece
def _to_uniform(bits: Any, position: int) -> Any:
    """A uniform number in (0, 1) from the 21 bits at `position` 0, 1 or 2."""
    integer = int32(bits >> np.uint64(21 * position) & np.uint64(2**21 - 1))
    return (float32(integer) + float32(0.5)) * float32(2**-21)


@piece
def uniform(seed: int, index: int) -> Any:
    """A uniform draw in (0, 1), independent of `normal(seed, index)`."""
    return _to_uniform(_hash(seed, index), 2)


@piece
def normal(seed: int, index: int) -> Any:
    """A standard normal draw by the Box-Muller transform, with the sine as a polynomial."""
    bits = _hash(seed, index)
    angle = (_to_uniform(bits, 1) - float32(0.5)) * float32(math.pi)
    square = angle * angle
    sine = float32(1 / 120) + square * (float32(-1 / 5040) + square * float32(1 / 362880))
    sine = angle * (float32(1) + square * (float32(-1 / 6) + square * sine))
    return math.sqrt(abs(float32(2) * log(_to_uniform(bits, 0)))) * sine


@piece
def gamma_3(seed: int, index: int) -> Any:
    """A Gamma draw of shape 3 and rate 1: the sum of three exponential draws."""
    bits = _hash(seed, index)
    return -log(_to_uniform(bits, 0) * _to_uniform(bits, 1) * _to_uniform(bits, 2))


@piece
def gamma(shape: float, seed: int, index: int) -> float:
    """A Gamma draw of rate 1 and `shape` 1 or more, by the Wilson-Hilferty approximation."""
    root = 1 - 1 / (9 * shape) + normal(seed, index) / math.sqrt(9 * shape)
    return shape * max(root, 0.1) ** 3
