"""Put rows in order for an epoch. With short rows NumPy's ways would take a fifth of its time."""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import mix64
from fieldwise.kernels.rows import unsigned


def shuffled(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    order = np.empty(len(rows), np.int64)
    _shuffle_into(rows, int(rng.integers(2**62)), order)
    return order


def rows_of_thread(order: np.ndarray, thread: int, n_threads: int) -> np.ndarray:
    """The rows r of `order` with `r % n_threads == thread`."""
    if n_threads == 1:
        return order
    own = np.empty(len(order), np.int64)
    return own[: _select(order, thread, n_threads, own)]


@kernel
def _shuffle_into(rows: Any, seed: int, order: Any) -> None:
    for at in range(len(rows)):
        other = (mix64(seed + at) >> unsigned(32)) * unsigned(at + 1) >> unsigned(32)
        order[at] = order[other]
        order[other] = rows[at]


@kernel
def _select(order: Any, thread: int, n_threads: int, own: Any) -> int:
    count = 0
    for row in order:
        own[unsigned(count)] = row
        count += row % n_threads == thread
    return count
