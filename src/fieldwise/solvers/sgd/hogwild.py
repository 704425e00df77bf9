"""Hogwild: threads that update one model without locks, with replicas of its hot features.

Nearly every row writes to the same few features, so threads that shared them would spend their
time passing cache lines back and forth. Each thread therefore gets its own replicas, as extra
features after the real ones, and its rows are rewritten to use them; the training kernel cannot
tell. After each chunk of rows, a thread adds a share of its changes to the real features, and
copies those afresh. Row r belongs to thread `r % n_threads`.
"""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.threads import run_all, split_range

MERGE_GAIN = 1.5
"""The threads' shares add up to this: at 1 hot features learn slowly, and from 2 they overshoot."""
_MIN_HOT_FREQUENCY = 1 / 100
_MAX_HOT_FEATURES = 2048


def select_thread_rows(order: np.ndarray, thread: int, n_threads: int) -> np.ndarray:
    """Return the rows of `order` that belong to `thread`. NumPy's filter is far slower."""
    if n_threads == 1:
        return order
    selected = np.empty(len(order), np.int64)
    return selected[: _select_rows(order, thread, n_threads, selected)]


@kernel
def _select_rows(order: Any, thread: int, n_threads: int, selected: Any) -> int:
    count = 0
    for row in order:
        selected[unsigned(count)] = row
        count += row % n_threads == thread
    return count


def find_hot_features(counts: np.ndarray, row_length: float) -> np.ndarray:
    """Return the features that are worth replicating, the most frequent first."""
    n_rows = counts.sum() / max(1, row_length)
    hot = np.flatnonzero(counts >= max(2, _MIN_HOT_FREQUENCY * n_rows))
    return hot[np.argsort(-counts[hot], kind="stable")[:_MAX_HOT_FEATURES]]


def redirect_to_replicas(rows: Rows, hot: np.ndarray, n_features: int, n_threads: int) -> Rows:
    """Return the rows with each `hot` feature replaced by the replica of the row's thread."""
    ranks = np.full(n_features, -1, np.int16)
    ranks[hot] = np.arange(len(hot))
    features = np.empty_like(rows.features)

    def redirect(span: tuple[int, int]) -> None:
        _redirect(rows.starts, rows.features, *span, ranks, len(hot), n_threads, features)

    run_all(redirect, split_range(rows.n_rows, 1 << 15), n_threads)
    return rows._replace(features=features)


@kernel
def _redirect(
    starts: Any, old: Any, first: int, stop: int, ranks: Any, n_hot: int, n_threads: int, new: Any
) -> None:
    for row in range(first, stop):
        first_replica = len(ranks) + row % n_threads * n_hot
        for entry in range(starts[row], starts[row + 1]):
            feature = old[unsigned(entry)]
            rank = ranks[unsigned(feature)]
            new[unsigned(entry)] = feature if rank < 0 else first_replica + rank


class Replica:
    """One thread's `copy` of the rows `indices` of the 2-D array `original`."""

    def __init__(self, original: np.ndarray, indices: np.ndarray, copy: np.ndarray) -> None:
        self.original, self.indices, self.copy = original, indices, copy
        copy[:] = original[indices]
        self._last_merged = copy.copy()

    def merge(self, share: float) -> None:
        """Add `share` of the copy's change to the original, and copy that afresh."""
        _merge(self.original, self.indices, self.copy, self._last_merged, np.float32(share))


@kernel
def _merge(original: Any, indices: Any, copy: Any, last: Any, share: Any) -> None:
    for row in range(len(indices)):
        target = unsigned(indices[row])
        for column in range(copy.shape[1]):
            merged = original[target, column] + share * (copy[row, column] - last[row, column])
            original[target, column] = copy[row, column] = last[row, column] = merged
