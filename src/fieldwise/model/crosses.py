"""Weights for the combinations of values that two or three columns of a table take together.

A *cross* names parts of the encoder that have one feature in every row. A combination that has no
weight adds nothing. Combinations are found by a 64-bit key made from their features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.key_index import KeyIndex, mixed, number_of, prefetch_key
from fieldwise.kernels.rows import Rows, unsigned

MAX_ARITY = 3
_AHEAD = 16


@dataclass(frozen=True, eq=False)
class Crosses:
    parts: np.ndarray
    """int32 (crosses, 3): each cross's parts, ascending, padded with -1."""
    members: np.ndarray
    """int32 (combinations, 3): each combination's features, likewise."""
    weights: np.ndarray
    """float32 (combinations, outputs)"""

    @cached_property
    def _index(self) -> KeyIndex:
        keys = np.empty(len(self.members), np.int64)
        _write_keys(self.members, keys)
        return KeyIndex(keys)

    def add_to(self, sums: np.ndarray, rows: Rows, offsets: np.ndarray, table: np.ndarray) -> None:
        """Add each row's entries of `table`, which is shaped like `weights`.

        `offsets` has each part's first feature.
        """
        features = np.zeros((len(offsets), rows.n_rows), np.int32)
        features[-1] = -1  # what the padding picks
        _spread_by_part(rows.starts, rows.features, offsets, features)
        keys = np.empty(rows.n_rows + _AHEAD, np.int64)
        _add(self.parts, features, self._index.slots, table, keys, sums)

    def __reduce__(self) -> tuple[Any, ...]:
        return Crosses, (self.parts.copy(), self.members.copy(), self.weights.copy())


@piece
def _key(first: int, second: int, third: int) -> Any:
    pair = np.int64(first) << 32 | second
    return pair if third < 0 else np.int64(mixed(pair)) + third


@kernel
def _write_keys(members: Any, keys: Any) -> None:
    for at in range(len(keys)):
        keys[at] = _key(members[at, 0], members[at, 1], members[at, 2])


@kernel
def _spread_by_part(starts: Any, entries: Any, offsets: Any, features: Any) -> None:
    """A row's features ascend, so one walk finds the part of each."""
    for row in range(len(starts) - 1):
        part = 0
        for entry in range(starts[row], starts[row + 1]):
            while entries[unsigned(entry)] >= offsets[unsigned(part + 1)]:
                part += 1
            features[unsigned(part), row] = entries[unsigned(entry)]


@kernel
def _add(parts: Any, features: Any, slots: Any, table: Any, keys: Any, sums: Any) -> None:
    for cross in range(len(parts)):
        first, second, third = (
            features[parts[cross, 0]],
            features[parts[cross, 1]],
            features[parts[cross, 2]],
        )
        for row in range(len(sums)):
            keys[row] = _key(first[row], second[row], third[row])
        for row in range(len(sums)):
            prefetch_key(slots, keys[row + _AHEAD])
            keys[row] = number_of(slots, keys[row])
        for row in range(len(sums)):
            for output in range(sums.shape[1] if keys[row] >= 0 else 0):
                sums[row, output] += table[unsigned(keys[row]), output]
