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
from fieldwise.recommend.indexing import (
    build_matrix,
    factorize_ids,
    read_ids,
    replace_values,
    require_columns,
)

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
