"""Check a table of interactions, and turn weights into strengths."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.tables import CellError, as_contiguous, as_numbers
from fieldwise.kernels.threads import run_all
from fieldwise.ranking.columns import checked_ids, numbered, require_columns
from fieldwise.ranking.pairs import pair_matrix, with_values

_LARGEST = 1e30


class Interactions(NamedTuple):
    """Rows of weight 0 are left out."""

    table: pa.Table
    users: Vocabulary
    items: Vocabulary
    user_places: np.ndarray
    item_places: np.ndarray
    weights: np.ndarray | None
    kept: np.ndarray | None
    """Which of the given rows these are."""

    @classmethod
    def of(
        cls, table: pa.Table, names: list[str], weight: str | None, subject: str, n_threads: int
    ) -> "Interactions":
        """`names` are those of the users' and the items' columns."""
        require_columns(table, [*names, *([] if weight is None else [weight])], subject)
        ids = {name: checked_ids(table[name], name) for name in names}
        weights = None if weight is None else _checked_weights(table[weight], weight)
        kept = None if weights is None or weights.all() else weights > 0
        if weights is not None and kept is not None:
            table, weights = table.filter(kept), weights[kept]
            ids = {name: cells.filter(kept) for name, cells in ids.items()}
        n_threads = n_threads if table.num_rows > 50_000 else 1
        users, items = run_all(lambda name: numbered(ids[name], name), names, n_threads)
        return cls(table, users[0], items[0], users[1], items[1], weights, kept)

    def counts(self, unit: float) -> np.ndarray:
        """Each row's weight over `unit`."""
        if self.weights is None:
            return np.ones(self.table.num_rows, np.float32)
        with np.errstate(over="ignore"):
            return (self.weights / unit).clip(1 / _LARGEST, _LARGEST).astype(np.float32)

    def pairs(self, unit: float) -> sparse.csr_array:
        """(users, items): the summed `counts`."""
        shape = (len(self.users.ids), len(self.items.ids))
        return pair_matrix(self.user_places, self.item_places, shape, self.counts(unit))


def _checked_weights(cells: pa.ChunkedArray, name: str) -> np.ndarray:
    weights = as_numbers(as_contiguous(cells), name)
    for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1].tolist():
        value = weights[row]
        problem = "missing" if np.isnan(value) else f"{'negative' if value < 0 else 'not finite'}"
        raise CellError(name, row, f"the weight is {problem}; it must be a number of 0 or more")
    return weights


class Weighting(NamedTuple):
    """A pair's strength is `scale` · log(1 + its summed weight / `unit`) to the `power`."""

    unit: float
    power: float
    scale: float

    @classmethod
    def over(cls, counts: sparse.csr_array, unit: float, power: float = 1.0) -> "Weighting":
        """That under which the strengths of `counts` have a mean of 1."""
        mean = cls(unit, power, 1.0).strengths(counts).data.mean(dtype=np.float64)
        return cls(unit, power, 1 / float(mean))

    def strengths(self, counts: sparse.csr_array) -> sparse.csr_array:
        """`counts` are weights over `unit`."""
        logs = np.log1p(np.minimum(counts.data, _LARGEST))
        return with_values(counts, logs**self.power * self.scale)
