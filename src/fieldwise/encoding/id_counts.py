"""Count ids over many batches, in memory that does not grow with the rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import count_features


class IdCounts:
    """How often each key came, in the order in which they first came."""

    def __init__(self) -> None:
        self.index = KeyIndex()
        self._counts = np.zeros(0, np.int64)
        self._excess_squares = np.zeros(0)
        self._spellings: list[pa.Array] = []

    def __len__(self) -> int:
        return self.index.n_keys

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: len(self)]

    @property
    def mean_squares(self) -> np.ndarray:
        """Of each key's values."""
        return 1 + self._excess_squares[: len(self)] / self.counts

    @property
    def ids(self) -> pa.Array:
        """Each key's first spelling."""
        is_text = any(part.type != pa.int64() for part in self._spellings if len(part))
        kind = pa.large_string() if is_text else pa.int64()
        return pa.concat_arrays([pa.array([], kind), *(ids.cast(kind) for ids in self._spellings)])

    def add(
        self,
        keys: np.ndarray,
        values: np.ndarray | None = None,
        ids: pa.Array | None = None,
        times: np.ndarray | None = None,
    ) -> None:
        """Count `keys`, each once or `times`; give `ids`, their spellings, always or never."""
        n_known, numbers = len(self), self.index.insert(keys)
        if len(self) > len(self._counts):
            padding = (0, 3 * len(self) // 2 - len(self._counts))
            self._counts = np.pad(self._counts, padding)
            self._excess_squares = np.pad(self._excess_squares, padding)
        if times is None:
            count_features(as_readonly(numbers), self._counts)
        else:
            np.add.at(self._counts, numbers, times)
        if values is not None:
            np.add.at(self._excess_squares, numbers, values * values - 1)
        if ids is not None and len(self) > n_known:
            places = np.empty(len(self) - n_known, np.int64)
            _find_firsts(numbers, n_known, places)
            self._spellings.append(ids.take(places))

    def forget_rarest(self) -> None:
        """Keep at most the more frequent half. An id that comes again is counted from zero."""
        kept = np.flatnonzero(self.counts > np.median(self.counts))
        self._spellings = [self.ids.take(kept)] if self._spellings else []
        self._counts, self._excess_squares = self._counts[kept], self._excess_squares[kept]
        self.index = KeyIndex(self.index.keys()[kept])


@kernel
def _find_firsts(numbers: Any, first: int, places: Any) -> None:
    """Where each number from `first` on first occurs; they first occur in order."""
    n_found = 0
    for place in range(len(numbers)):
        if numbers[place] == first + n_found:
            places[n_found] = place
            n_found += 1
