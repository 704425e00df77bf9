"""Weights for the combinations of values that two or three columns of a table take together.

A *cross* names parts of the encoder that have one feature in every row. A combination that has no
weight adds nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.model.cross_index import CrossIndex

MAX_ARITY = 3


@dataclass(frozen=True, eq=False)
class Crosses:
    parts: np.ndarray
    """int32 (crosses, 3): each cross's parts, ascending, padded with -1."""
    members: np.ndarray
    """int32 (combinations, 3): each combination's features, likewise."""
    weights: np.ndarray
    """float32 (combinations, outputs)"""

    @cached_property
    def index(self) -> CrossIndex:
        """It holds the weights of the first output, which must not change once it is built."""
        return CrossIndex.of(self.members, self.weights[:, 0])

    def add_to(self, sums: np.ndarray, rows: Rows, offsets: np.ndarray, table: np.ndarray) -> None:
        """Add each row's entries of `table`, which is shaped like `weights`.

        `offsets` has each part's first feature.
        """
        features = features_by_part(rows, offsets)
        if table is self.weights and sums.shape[1] == 1:
            self.index.add_weights(self.parts, features, sums[:, 0])
        else:
            _add_rows(self.index.find(self.parts, features), as_readonly(table), sums)

    def crosses_of(self, members: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """For each of the combinations `members`, its position in `parts`, or -1."""
        lows = np.where(self.parts < 0, -1, offsets[self.parts])
        numbers = np.empty(len(members), np.int32)
        _find_crosses(lows, offsets[self.parts + 1], as_readonly(members), numbers)
        return numbers


def features_by_part(rows: Rows, offsets: np.ndarray) -> np.ndarray:
    """int32 (parts + 1, rows): each row's feature in each part, then the -1 that padding picks."""
    features = np.zeros((len(offsets), rows.n_rows), np.int32)
    features[-1] = -1
    _spread_by_part(rows.starts, rows.features, offsets, features)
    return features


@piece
def spread_row(entries: Any, start: int, stop: int, offsets: Any, features: Any) -> None:
    """A row's features ascend, so one walk finds the part of each."""
    part = 0
    for entry in range(start, stop):
        while entries[unsigned(entry)] >= offsets[unsigned(part + 1)]:
            part += 1
        features[unsigned(part)] = entries[unsigned(entry)]


@kernel
def _spread_by_part(starts: Any, entries: Any, offsets: Any, features: Any) -> None:
    for row in range(len(starts) - 1):
        spread_row(entries, starts[row], starts[row + 1], offsets, features[:, row])


@kernel
def _add_rows(numbers: Any, table: Any, sums: Any) -> None:
    for found in numbers:
        for row in range(len(sums)):
            for output in range(sums.shape[1]):
                sums[row, output] += table[max(found[row], 0), output] * (found[row] >= 0)


@kernel
def _find_crosses(lows: Any, ends: Any, members: Any, numbers: Any) -> None:
    """The search starts at the cross last found, since a cross's combinations come together."""
    cross = 0
    for at in range(len(members)):
        numbers[at] = -1
        for _ in range(len(lows)):
            n_inside = 0
            for place in range(MAX_ARITY):
                n_inside += lows[cross, place] <= members[at, place] < ends[cross, place]
            if n_inside == MAX_ARITY:
                numbers[at] = cross
                break
            cross = (cross + 1) % len(lows)
