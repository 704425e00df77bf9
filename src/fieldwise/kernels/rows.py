"""Encoded rows in compressed sparse row (CSR) form, which every solver and scorer reads."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numba import float32
from scipy import sparse

from fieldwise.kernels.compiling import kernel, piece

MAX_FEATURES = 2**31 - 2**24
"""Feature indices are int32, with room left for the solvers' working copies."""
MAX_FIELDS = 2**15 - 1
NO_FIELDS = np.empty(0, np.int16)

unsigned = np.uint64
"""Indexing with an unsigned number spares Numba's test for negative indices."""


class Rows(NamedTuple):
    """Sparse rows. Row r holds the entries from `starts[r]` up to `starts[r + 1]`.

    A feature occurs at most once in a row. Kernels do not check these arrays.
    """

    starts: np.ndarray
    """int64, one more than there are rows: CSR's `indptr`."""
    features: np.ndarray
    """int32, each entry's feature."""
    values: np.ndarray | None
    """float32, each entry's value; None if all are 1, for which kernels compile a faster path."""
    fields: np.ndarray
    """int16, each entry's field. Empty if each row has one entry per field, in field order, or
    if the model does not use fields."""

    @classmethod
    def empty(cls) -> Self:
        """Zero rows."""
        return cls(np.zeros(1, np.int64), np.zeros(0, np.int32), None, NO_FIELDS)

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array, field_of: np.ndarray | None = None) -> Self:
        """The inverse of `to_matrix`. `field_of` has each feature's field, if fields are needed."""
        return cls(
            matrix.indptr.astype(np.int64, copy=False),
            matrix.indices.astype(np.int32, copy=False),
            matrix.data.astype(np.float32, copy=False),
            NO_FIELDS if field_of is None else field_of[matrix.indices],
        )

    def to_matrix(self, n_features: int) -> sparse.csr_array:
        values = np.ones(len(self.features), np.float32) if self.values is None else self.values
        return sparse.csr_array((values, self.features, self.starts), (self.n_rows, n_features))

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    def sum_of_squares(self) -> float:
        """The sum of all squared values: a float32, or an int if all values are 1."""
        return len(self.features) if self.values is None else np.vdot(self.values, self.values)

    def slice(self, start: int, stop: int) -> Rows:
        """A view of the rows from `start` up to `stop`."""
        entries = slice(self.starts[start], self.starts[stop])
        values = None if self.values is None else self.values[entries]
        starts = self.starts[start : stop + 1] - entries.start
        return Rows(starts, self.features[entries], values, self.fields[entries])

    def take(self, indices: np.ndarray) -> Rows:
        """A copy of the rows at `indices`, in that order."""
        sources = self.starts[indices]
        starts = np.zeros(len(indices) + 1, np.int64)
        np.cumsum(self.starts[indices + 1] - sources, out=starts[1:])

        def gather(entries: np.ndarray) -> np.ndarray:
            out = np.empty(starts[-1], entries.dtype)
            _gather(entries.view(np.int16), entries.itemsize // 2, sources, starts, out.view("i2"))
            return out

        values = None if self.values is None else gather(self.values)
        fields = gather(self.fields) if len(self.fields) else self.fields
        return Rows(starts, gather(self.features), values, fields)


def concatenate_rows(chunks: Iterable[Rows], n_rows: int | None = None) -> Rows:
    """The rows of all `chunks`, of which only some may have values, and only some fields.

    Given their total `n_rows`, it copies each chunk as it comes, so that the rows are never all
    in memory twice.
    """
    if n_rows is None:
        chunks = list(chunks)
        n_rows = sum(chunk.n_rows for chunk in chunks)
    starts = np.zeros(n_rows + 1, np.int64)
    buffers: dict[str, np.ndarray] = {}
    row = n_fields = 0
    for chunk in chunks:
        if chunk.n_rows == n_rows:
            return chunk
        start, stop = starts[row], starts[row] + len(chunk.features)
        starts[row + 1 : row + 1 + chunk.n_rows] = start + chunk.starts[1:]
        row += chunk.n_rows
        if len(chunk.fields) < len(chunk.features):  # one entry per field, in order
            n_fields = int(chunk.starts[1])
        for name in ("features", "values", "fields"):
            entries, buffer = getattr(chunk, name), buffers.get(name)
            if entries is None or len(entries) == 0:
                if buffer is None:
                    continue
                entries = _make_implied_entries(name, stop - start, n_fields)
            elif buffer is None:
                buffer = _make_implied_entries(name, start, n_fields).astype(entries.dtype)
            if len(buffer) < stop:  # pages that stay untouched cost no memory
                larger = np.empty(int(1.2 * stop * n_rows / row), buffer.dtype)
                larger[:start] = buffer[:start]
                buffer = larger
            buffer[start:stop] = entries
            buffers[name] = buffer
    arrays = {name: buffer[: starts[-1]] for name, buffer in buffers.items()}
    features = arrays.get("features", chunk.features)
    return Rows(starts, features, arrays.get("values"), arrays.get("fields", NO_FIELDS))


def _make_implied_entries(name: str, n_entries: int, n_fields: int) -> np.ndarray:
    """What an array that a chunk leaves out stands for: the fields in order, or values of 1."""
    return np.resize(np.arange(n_fields) if name == "fields" else 1, n_entries)


@piece
def feature_at(features: Any, entry: int) -> Any:
    return np.int64(features[unsigned(entry)])


@piece
def value_at(values: Any, entry: int) -> Any:
    if values is None:
        return float32(1)
    return values[unsigned(entry)]


@piece
def field_at(fields: Any, entry: int, row_start: int) -> int:
    return fields[unsigned(entry)] if len(fields) else entry - row_start


@kernel
def count_features(features: np.ndarray, counts: np.ndarray) -> None:
    """Add each feature's occurrences to `counts`, without `np.bincount`'s int64 copy."""
    for entry in range(len(features)):
        counts[unsigned(features[entry])] += 1


@kernel
def _gather(
    words: np.ndarray, per_entry: int, sources: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> None:
    """Copy rows as 16-bit words, so that one compiled kernel serves every array of `Rows`."""
    for row in range(len(sources)):
        source, target = sources[row] * per_entry, starts[row] * per_entry
        for offset in range(starts[row + 1] * per_entry - target):
            out[unsigned(target + offset)] = words[unsigned(source + offset)]
