"""Who took what, as a sparse matrix of users by items."""

import numpy as np
from scipy import sparse


def pair_matrix(
    users: np.ndarray, items: np.ndarray, shape: tuple[int, int], weights: np.ndarray | None = None
) -> sparse.csr_array:
    """The summed weight of each pair, with sorted indices. Pairs that hold a -1 are left out."""
    weights = np.ones(len(users), np.float32) if weights is None else weights
    if not (known := (users >= 0) & (items >= 0)).all():
        users, items, weights = users[known], items[known], weights[known]
    # Two transpositions are counting sorts, several times as fast as SciPy's sort of each row.
    starts = np.arange(len(users) + 1, dtype=np.int32 if len(users) < 2**31 - 1 else np.int64)
    by_item = sparse.csr_array((weights, items, starts), (len(users), shape[1])).tocsc()
    pairs = sparse.csc_array((by_item.data, users[by_item.indices], by_item.indptr), shape).tocsr()
    pairs.sum_duplicates()
    return pairs


def owners(pairs: sparse.csr_array) -> np.ndarray:
    """The row of each entry."""
    return np.repeat(np.arange(pairs.shape[0], dtype=np.int32), np.diff(pairs.indptr))


def with_values(pairs: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((values, pairs.indices, pairs.indptr), pairs.shape)


def entries_where(pairs: sparse.csr_array, kept: np.ndarray) -> sparse.csr_array:
    places = np.flatnonzero(kept)
    starts = np.searchsorted(places, pairs.indptr).astype(pairs.indptr.dtype)
    return sparse.csr_array((pairs.data[places], pairs.indices[places], starts), pairs.shape)


def rows_at(pairs: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """The given rows, with an empty one for each -1."""
    found = pairs[rows[rows >= 0]]
    starts = found.indptr[np.append(0, np.cumsum(rows >= 0))]
    return sparse.csr_array((found.data, found.indices, starts), (len(rows), pairs.shape[1]))


def values_at(pairs: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(rows) == 0:  # SciPy would return a sparse array
        return np.zeros(0, pairs.dtype)
    return pairs[rows, columns]
