"""Interactions: the checked table, its sparse user-item matrix, and their strengths.

An interaction is a row of the table. A *pair* is a distinct user and item, and so a stored entry of
the matrix. Its *count* is the sum of its rows' weights, in units of the median weight, and its
*strength* is that count on a log scale, which multiplies the pair's confidence in the loss.
"""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.tables import CellError, as_contiguous, as_numbers
from fieldwise.kernels.threads import run_all
from fieldwise.recommend.columns import factorize_ids, read_ids, require_columns

_MAX_COUNT = 1e30
_MAX_ROWS_FOR_ONE_THREAD = 50_000


class Interactions(NamedTuple):
    """A table of interactions with its ids factorized, less the rows of weight 0."""

    table: pa.Table
    users: Vocabulary
    items: Vocabulary
    user_indices: np.ndarray
    item_indices: np.ndarray
    weights: np.ndarray | None
    is_kept: np.ndarray | None
    """A mask over the rows of the caller's table, or None if all were kept."""

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        id_columns: list[str],
        weight_column: str | None,
        subject: str,
        n_threads: int,
    ) -> Self:
        """`id_columns` are the users' column and the items'."""
        required = id_columns if weight_column is None else [*id_columns, weight_column]
        require_columns(table, required, subject)
        ids = {name: read_ids(table, name) for name in id_columns}
        weights = None if weight_column is None else _read_weights(table, weight_column)
        is_kept = None
        if weights is not None and not weights.all():
            is_kept = weights > 0
            table, weights = table.filter(is_kept), weights[is_kept]
            ids = {name: cells.filter(is_kept) for name, cells in ids.items()}
        (users, user_indices), (items, item_indices) = run_all(
            lambda name: factorize_ids(ids[name], name),
            id_columns,
            n_threads if table.num_rows > _MAX_ROWS_FOR_ONE_THREAD else 1,
        )
        return cls(table, users, items, user_indices, item_indices, weights, is_kept)

    @property
    def median_weight(self) -> float:
        if self.weights is None:
            return 1.0
        return float(np.quantile(self.weights, 0.5, method="lower"))

    def to_counts(self, unit: float) -> np.ndarray:
        """Each row's weight in multiples of `unit`, as float32."""
        if self.weights is None:
            return np.ones(self.table.num_rows, np.float32)
        with np.errstate(over="ignore"):
            return (self.weights / unit).clip(1 / _MAX_COUNT, _MAX_COUNT).astype(np.float32)

    def to_matrix(self, unit: float) -> sparse.csr_array:
        """The (users, items) matrix of counts."""
        shape = (len(self.users.ids), len(self.items.ids))
        return build_matrix(self.user_indices, self.item_indices, shape, self.to_counts(unit))


def _read_weights(table: pa.Table, name: str) -> np.ndarray:
    weights = as_numbers(as_contiguous(table[name]), name)
    if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        row = int(np.argmin(is_valid))
        weight = weights[row]
        problem = "missing" if np.isnan(weight) else "negative" if weight < 0 else "not finite"
        raise CellError(name, row, f"the weight is {problem}; it must be a number of 0 or more")
    return weights


class Weighting(NamedTuple):
    """Log scaling: strength = `scale` · log(1 + summed weight / `unit`) ^ `power`."""

    unit: float
    power: float
    scale: float

    @classmethod
    def fit(cls, counts: sparse.csr_array, unit: float, power: float = 1.0) -> Self:
        """Choose the scale that gives the strengths of `counts` a mean of 1."""
        mean = cls(unit, power, 1.0).to_strengths(counts).data.mean(dtype=np.float64)
        return cls(unit, power, 1 / float(mean))

    def to_strengths(self, counts: sparse.csr_array) -> sparse.csr_array:
        """`counts` are already in multiples of `unit`."""
        logs = np.log1p(np.minimum(counts.data, _MAX_COUNT))
        return replace_values(counts, logs**self.power * self.scale)


def build_matrix(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], values: np.ndarray | None = None
) -> sparse.csr_array:
    """Build a canonical CSR matrix from coordinates, summing duplicates and skipping any -1."""
    values = np.ones(len(rows), np.float32) if values is None else values
    if not (is_known := (rows >= 0) & (columns >= 0)).all():
        rows, columns, values = rows[is_known], columns[is_known], values[is_known]
    # Two transpositions are counting sorts, several times as fast as SciPy's sort of each row.
    indptr = np.arange(len(rows) + 1, dtype=np.int32 if len(rows) < 2**31 - 1 else np.int64)
    by_column = sparse.csr_array((values, columns, indptr), (len(rows), shape[1])).tocsc()
    arrays = (by_column.data, rows[by_column.indices], by_column.indptr)
    matrix = sparse.csc_array(arrays, shape).tocsr()
    matrix.sum_duplicates()
    return matrix


def to_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry, as in the COO format."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def replace_values(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def filter_entries(matrix: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
    """Keep the stored entries for which `mask` is true."""
    entries = np.flatnonzero(mask)
    indptr = np.searchsorted(entries, matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[entries], matrix.indices[entries], indptr), matrix.shape)


def take_rows(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """Return `matrix[rows]`, with an empty row for each -1."""
    known = matrix[rows[rows >= 0]]
    indptr = known.indptr[np.append(0, np.cumsum(rows >= 0))]
    return sparse.csr_array((known.data, known.indices, indptr), (len(rows), matrix.shape[1]))


def take_values(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(rows) == 0:  # SciPy would return a sparse array
        return np.zeros(0, matrix.dtype)
    return matrix[rows, columns]
