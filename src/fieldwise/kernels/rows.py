"""Encoded rows: the one form of data that every solver and scorer reads."""

from typing import Any, NamedTuple

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece

MAX_FEATURES = 2**31 - 2**24
"""Feature numbers are int32, with room left for the solvers' working copies."""
MAX_FIELDS = 2**15 - 1


class Rows(NamedTuple):
    """Sparse rows. Row r holds the entries from `starts[r]` up to `starts[r + 1]`.

    A feature occurs at most once in a row. Kernels trust these arrays.
    """

    starts: np.ndarray
    """int64, one more than there are rows."""
    features: np.ndarray
    """int32, each entry's feature."""
    values: np.ndarray | None
    """float32, each entry's value; None if all are 1, for which kernels compile a faster path."""
    fields: np.ndarray
    """int16, each entry's field. Empty if each row has one entry per field, in field order, or
    if the model does not ask for fields."""

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array, field_of: np.ndarray | None = None) -> "Rows":
        """The reverse of `to_matrix`. `field_of` has each feature's, if the rows must tell them."""
        return cls(
            matrix.indptr.astype(np.int64, copy=False),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
            NO_FIELDS if field_of is None else field_of[matrix.indices],
        )

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def take(self, chosen: np.ndarray) -> "Rows":
        """A copy of the chosen rows, in that order."""
        starts = np.zeros(len(chosen) + 1, np.int64)
        np.cumsum(self.starts[chosen + 1] - self.starts[chosen], out=starts[1:])
        sources = self.starts[chosen]

        def gathered(entries: np.ndarray) -> np.ndarray:
            out = np.empty(starts[-1], entries.dtype)
            _gather(entries.view(np.int16), entries.itemsize // 2, sources, starts, out.view("i2"))
            return out

        values = None if self.values is None else gathered(self.values)
        fields = gathered(self.fields) if len(self.fields) else self.fields
        return Rows(starts, gathered(self.features), values, fields)

    def to_matrix(self, n_features: int) -> sparse.csr_array:
        values = np.ones(len(self.features), np.float32) if self.values is None else self.values
        return sparse.csr_array((values, self.features, self.starts), (self.n_rows, n_features))


NO_FIELDS = np.empty(0, np.int16)


@piece
def value_at(values: Any, entry: int) -> Any:
    if values is None:
        return float32(1)
    return values[unsigned(entry)]


@piece
def field_at(fields: Any, entry: int, row_start: int) -> int:
    return fields[unsigned(entry)] if len(fields) else entry - row_start


@piece
def feature_at(features: Any, entry: int) -> Any:
    return np.int64(features[unsigned(entry)])


unsigned = np.uint64
"""Indexing with an unsigned number spares Numba's test for negative indices."""


@kernel
def _gather(halves: Any, per_entry: int, sources: Any, starts: Any, out: Any) -> None:
    """Copy rows as 16-bit halves, so that one compiled kernel serves every array of `Rows`."""
    for row in range(len(sources)):
        source, target = sources[row] * per_entry, starts[row] * per_entry
        for offset in range(starts[row + 1] * per_entry - target):
            out[unsigned(target + offset)] = halves[unsigned(source + offset)]


def stacked(chunks: list[Rows]) -> Rows:
    """The rows of all `chunks`, which agree on whether they have values and fields."""
    if len(chunks) == 1:
        return chunks[0]
    lengths = np.concatenate([[0], *(np.diff(chunk.starts) for chunk in chunks)])
    features = np.concatenate([chunk.features for chunk in chunks])
    values = [chunk.values for chunk in chunks if chunk.values is not None]
    fields = np.concatenate([chunk.fields for chunk in chunks])
    return Rows(np.cumsum(lengths), features, np.concatenate(values) if values else None, fields)


@kernel
def count_features(features: Any, counts: Any) -> None:
    """Add each feature's occurrences to `counts`, without `np.bincount`'s int64 copy."""
    for entry in range(len(features)):
        counts[unsigned(features[entry])] += 1
