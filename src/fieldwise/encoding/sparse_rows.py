"""Rows as libsvm and libffm files hold them: real values under a field and an index.

An entry's *key* is `field << INDEX_BITS | index`; libsvm entries are all in field 0.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fieldwise.kernels.rows import Rows, concatenate_rows

INDEX_BITS = 48
MAX_INDEX = 2**INDEX_BITS - 1


@dataclass(frozen=True, eq=False)
class SparseRows:
    chunks: list[Rows]
    """With int64 keys as features, in order within each row, and float64 values."""
    has_fields: bool

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each chunk's first row, then the number of rows."""
        return np.cumsum([0, *(chunk.n_rows for chunk in self.chunks)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @property
    def shape(self) -> tuple[int, None]:
        """The rows have no width: any index may come."""
        return len(self), None

    @property
    def has_values(self) -> bool:
        """Whether any value may be other than 1."""
        return any(chunk.values is not None for chunk in self.chunks)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for chunk in self.chunks for array in chunk if array is not None)

    def span(self, start: int, stop: int) -> Rows:
        """Some consecutive rows; a view if one chunk holds them."""
        first = min(int(np.searchsorted(self.offsets, start, "right")), len(self.chunks)) - 1
        last = max(int(np.searchsorted(self.offsets, stop, "left")), first + 1)
        pairs = zip(self.chunks[first:last], self.offsets[first:last], strict=True)
        parts = (
            sliced(chunk, max(0, start - at), min(chunk.n_rows, stop - at)) for chunk, at in pairs
        )
        return concatenate_rows(parts, stop - start)

    def filter(self, kept: np.ndarray) -> "SparseRows":
        masks = np.split(kept, self.offsets[1:-1])
        pairs = zip(self.chunks, masks, strict=True)
        return replace(self, chunks=[chunk.take(np.flatnonzero(mask)) for chunk, mask in pairs])


def sliced(rows: Rows, start: int, stop: int) -> Rows:
    """A view of the rows from `start` up to `stop`."""
    entries = slice(rows.starts[start], rows.starts[stop])
    values = None if rows.values is None else rows.values[entries]
    starts = rows.starts[start : stop + 1] - entries.start
    return Rows(starts, rows.features[entries], values, rows.fields[entries])


def kept_entries(rows: Rows, kept: np.ndarray) -> Rows:
    starts = np.concatenate([[0], np.cumsum(kept)])[rows.starts]
    values = None if rows.values is None else rows.values[kept]
    fields = rows.fields[kept] if len(rows.fields) else rows.fields
    return Rows(starts, rows.features[kept], values, fields)
