"""Private copies of the most frequent features, which make lock-free threads pay.

Nearly every row writes to the same few features, so threads that shared them would spend their
time passing cache lines back and forth. Each thread gets its own copies, as extra features after
the real ones, and its rows are rewritten to use them; the training kernel knows nothing of it.
After each chunk a thread adds its share of what it changed to the real features, and starts
afresh from them.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.threads import run_all, split_range

MERGE_GAIN = 1.5
"""The threads' shares add up to this: at 1 copied features learn slowly, from 2 they overshoot."""
_LEAST_SHARE_OF_ROWS = 1 / 100
_MOST_COPIES = 2048


def hot_features(counts: np.ndarray, row_length: float) -> np.ndarray:
    n_rows = counts.sum() / max(1, row_length)
    hot = np.flatnonzero(counts >= max(2, _LEAST_SHARE_OF_ROWS * n_rows))
    return hot[np.argsort(-counts[hot], kind="stable")[:_MOST_COPIES]]


def rows_using_copies(rows: Rows, hot: np.ndarray, n_features: int, n_threads: int) -> Rows:
    """Point row r at the copies of thread `r % n_threads`."""
    ranks = np.full(n_features, -1, np.int16)
    ranks[hot] = np.arange(len(hot))
    features = np.empty_like(rows.features)

    def rewrite(span: tuple[int, int]) -> None:
        _rewrite(rows.starts, rows.features, *span, ranks, len(hot), n_threads, features)

    run_all(rewrite, split_range(rows.n_rows, 1 << 15), n_threads)
    return rows._replace(features=features)


@kernel
def _rewrite(
    starts: Any, old: Any, first: int, stop: int, ranks: Any, n_hot: int, n_threads: int, new: Any
) -> None:
    for row in range(first, stop):
        copies = len(ranks) + row % n_threads * n_hot
        for entry in range(starts[row], starts[row + 1]):
            feature = old[unsigned(entry)]
            rank = ranks[unsigned(feature)]
            new[unsigned(entry)] = feature if rank < 0 else copies + rank


class Replica:
    """One thread's copy of the rows `chosen` of a 2-D array."""

    def __init__(self, real: np.ndarray, chosen: np.ndarray, copy: np.ndarray) -> None:
        self.real, self.chosen, self.copy = real, chosen, copy
        copy[:] = real[chosen]
        self.start = copy.copy()

    def merge(self, share: float) -> None:
        _merge(self.real, self.chosen, self.copy, self.start, np.float32(share))


@kernel
def _merge(real: Any, chosen: Any, copy: Any, start: Any, share: Any) -> None:
    for row in range(len(chosen)):
        target = unsigned(chosen[row])
        for column in range(copy.shape[1]):
            merged = real[target, column] + share * (copy[row, column] - start[row, column])
            real[target, column] = copy[row, column] = start[row, column] = merged
