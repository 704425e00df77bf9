"""Feature crosses: a weight for each combination of values of two or three columns of a table.

A *cross* is two or three column encoders that each give exactly one feature per row. A
*combination* is one feature of each. A combination that has no weight adds nothing to the score.

`CrossIndex` finds a combination among millions at the cost of one cache miss. It is a hash table
with linear probing over *buckets* of one cache line: four 64-bit keys, their four positions
counting from 1 (0 marks a free lane), and their four weights. All four keys are compared without a
branch. A combination's hash key is a linear form of its features, whose multipliers keep the keys
of a model with up to a million features distinct; past that they may collide.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.vectors import prefetch

MAX_ARITY = 3
NO_COMBINATIONS = np.zeros((0, MAX_ARITY), np.int32)

_LANES = 4
_MEAN_KEYS_PER_BUCKET = 2
_POSITIONS, _WEIGHTS = 8, 12
"""Where the positions and the weights start in a bucket, in 32-bit words."""
_PREFETCH_DISTANCE = 32
_MULTIPLIERS = (0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F, 0x165667B19E3779F9)


@dataclass(frozen=True, eq=False)
class Crosses:
    """The crosses of a model. In its methods, `offsets` has each column encoder's first feature."""

    columns: np.ndarray
    """int32 (crosses, 3): each cross's column encoders, ascending and padded with -1."""
    members: np.ndarray
    """int32 (combinations, 3): each combination's features, ascending and padded with -1."""
    weights: np.ndarray
    """float32 (combinations, outputs)"""

    @cached_property
    def index(self) -> CrossIndex:
        """It copies the weights of the first output, so they must not change once it is built."""
        return CrossIndex.build(self.members, self.weights[:, 0])

    def add_to(self, sums: np.ndarray, rows: Rows, offsets: np.ndarray, table: np.ndarray) -> None:
        """Add to each row's `sums` its combinations' entries of `table`, shaped like `weights`."""
        features = features_by_column(rows, offsets)
        if table is self.weights and sums.shape[1] == 1:
            self.index.add_weights(self.columns, features, sums[:, 0])
        else:
            _add_table_rows(self.index.find(self.columns, features), as_readonly(table), sums)

    def add(self, other: Crosses) -> Crosses:
        """The crosses of the summed weights. Those combinations that are new follow these."""
        positions = self.index.find_combinations(other.members)
        is_new, weights = positions < 0, self.weights.copy()
        weights[positions[~is_new]] += other.weights[~is_new]
        known = set(map(tuple, self.columns.tolist()))
        is_new_cross = [tuple(cross) not in known for cross in other.columns.tolist()]
        return Crosses(
            np.concatenate([self.columns, other.columns[is_new_cross]]),
            np.concatenate([self.members, other.members[is_new]]),
            np.concatenate([weights, other.weights[is_new]]),
        )

    def find_crosses(self, members: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the cross that each of the combinations `members` belongs to, or -1."""
        starts = np.where(self.columns < 0, -1, offsets[self.columns])
        crosses = np.empty(len(members), np.int32)
        _find_crosses(starts, offsets[self.columns + 1], as_readonly(members), crosses)
        return crosses


def features_by_column(rows: Rows, offsets: np.ndarray) -> np.ndarray:
    """int32 (column encoders + 1, rows): each row's feature in each column encoder.

    The last line is all -1, so that a cross's padding of -1 selects a feature of -1.
    """
    features = np.zeros((len(offsets), rows.n_rows), np.int32)
    features[-1] = -1
    _scatter_rows(rows.starts, rows.features, offsets, features)
    return features


@piece
def scatter_row(entries: Any, start: int, stop: int, offsets: Any, features: Any) -> None:
    """Write a row's feature of each column encoder. Features ascend, so one pass is enough."""
    column = 0
    for entry in range(start, stop):
        while entries[unsigned(entry)] >= offsets[unsigned(column + 1)]:
            column += 1
        features[unsigned(column)] = entries[unsigned(entry)]


@kernel
def _scatter_rows(starts: Any, entries: Any, offsets: Any, features: Any) -> None:
    for row in range(len(starts) - 1):
        scatter_row(entries, starts[row], starts[row + 1], offsets, features[:, row])


@kernel
def _add_table_rows(positions_by_cross: Any, table: Any, sums: Any) -> None:
    for positions in positions_by_cross:
        for row in range(len(sums)):
            for output in range(sums.shape[1]):
                sums[row, output] += table[max(positions[row], 0), output] * (positions[row] >= 0)


@kernel
def _find_crosses(starts: Any, stops: Any, members: Any, crosses: Any) -> None:
    """Each search starts at the cross last found, since a cross's combinations are adjacent."""
    cross = 0
    for at in range(len(members)):
        crosses[at] = -1
        for _ in range(len(starts)):
            n_inside = 0
            for axis in range(MAX_ARITY):
                n_inside += starts[cross, axis] <= members[at, axis] < stops[cross, axis]
            if n_inside == MAX_ARITY:
                crosses[at] = cross
                break
            cross = (cross + 1) % len(starts)


class CrossIndex(NamedTuple):
    """A hash table from combinations to their positions and weights: three views of its buckets.

    Its methods take `features`, int32 (column encoders, rows), as from `features_by_column`, and
    `columns`, which has each cross's lines of `features`.
    """

    keys: np.ndarray
    positions: np.ndarray
    weights: np.ndarray

    @classmethod
    def build(cls, members: np.ndarray, weights: np.ndarray) -> Self:
        """Index `members`, int32 (combinations, 3) padded with -1, with one weight for each."""
        buckets = aligned_zeros(((len(members) // _MEAN_KEYS_PER_BUCKET + 1) * LINE_FLOATS,))
        index = cls(buckets.view(np.int64), buckets.view(np.int32), buckets)
        _insert(index, as_readonly(members), as_readonly(weights))
        return index

    def find(self, columns: np.ndarray, features: np.ndarray) -> np.ndarray:
        """int32 (crosses, rows): the position of each row's combination in each cross, or -1."""
        positions = np.empty((len(columns), features.shape[1]), np.int32)
        _find(self, as_readonly(columns), features, *_new_scratch(features), positions)
        return positions

    def find_combinations(self, members: np.ndarray) -> np.ndarray:
        """Return the position of each of the combinations `members`, or -1."""
        return self.find(np.array([[0, 1, 2]], np.int32), members.T.copy())[0]

    def add_weights(self, columns: np.ndarray, features: np.ndarray, sums: np.ndarray) -> None:
        """Add the weights of each row's combinations to `sums`, which is float32 (rows,)."""
        _add_weights(self, as_readonly(columns), features, *_new_scratch(features), sums)


def _new_scratch(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Buffers for each row's key and home bucket. The second is padded for prefetching."""
    n_rows = features.shape[1]
    return np.empty(n_rows, np.int64), np.zeros(n_rows + _PREFETCH_DISTANCE, np.int64)


@piece
def combination_key(first: int, second: int, third: int) -> Any:
    return first * _MULTIPLIERS[0] + second * _MULTIPLIERS[1] + third * _MULTIPLIERS[2]


@piece
def home_bucket(index: Any, key: int) -> Any:
    """The first word of the bucket where the search for `key` starts."""
    half, n_buckets = np.uint64(32), np.uint64(len(index.positions) // LINE_FLOATS)
    bits = (np.uint64(key) ^ np.uint64(key) >> half) * np.uint64(0xD6E8FEB86659FD93)
    return np.int64((bits >> half) * n_buckets >> half) * LINE_FLOATS


@piece
def _next_bucket(index: Any, bucket: int) -> int:
    return bucket + LINE_FLOATS if bucket + LINE_FLOATS < len(index.positions) else 0


@piece
def _probe(index: Any, key: int, bucket: int) -> Any:
    """Return the key's slot, which is its bucket plus its lane, and whether it was found."""
    while True:
        matches = np.int64(0)
        for lane in range(_LANES):
            matches |= np.int64(index.keys[unsigned((bucket >> 1) + lane)] == key) << lane
        # Stop at a match or a free lane. A sum is one predictable branch; `or` would be two.
        if matches + np.int64(index.positions[unsigned(bucket + _POSITIONS + _LANES - 1)] == 0):
            lowest = matches & -matches
            return bucket + (lowest >> 1) - (lowest >> 3), matches != 0
        bucket = _next_bucket(index, bucket)


@piece
def look_up_position(index: Any, key: int, home: int) -> Any:
    """The position of a key's combination, or -1."""
    slot, is_found = _probe(index, key, home)
    return index.positions[unsigned(slot + _POSITIONS)] * is_found - 1


@piece
def look_up_weight(index: Any, key: int, home: int) -> Any:
    """The weight of a key's combination, or 0."""
    slot, is_found = _probe(index, key, home)
    return index.weights[unsigned(slot + _WEIGHTS)] * float32(is_found)


@kernel
def _insert(index: Any, members: Any, weights: Any) -> None:
    for position in range(len(members)):
        ahead = members[min(position + _PREFETCH_DISTANCE, len(members) - 1)]
        prefetch(index.positions, home_bucket(index, combination_key(ahead[0], ahead[1], ahead[2])))
        key = combination_key(members[position, 0], members[position, 1], members[position, 2])
        bucket = home_bucket(index, key)
        while index.positions[unsigned(bucket + _POSITIONS + _LANES - 1)]:
            bucket = _next_bucket(index, bucket)
        n_used = 0
        for lane in range(_LANES):
            n_used += index.positions[unsigned(bucket + _POSITIONS + lane)] != 0
        index.keys[unsigned((bucket >> 1) + n_used)] = key
        index.positions[unsigned(bucket + _POSITIONS + n_used)] = position + 1
        index.weights[unsigned(bucket + _WEIGHTS + n_used)] = weights[position]


@piece
def _hash_rows(index: Any, cross: Any, features: Any, keys: Any, homes: Any) -> None:
    """Compute each row's key and home bucket, apart from probing so that the loop vectorises."""
    first, second, third = features[cross[0]], features[cross[1]], features[cross[2]]
    for row in range(len(keys)):
        keys[row] = combination_key(first[row], second[row], third[row])
        homes[row] = home_bucket(index, keys[row])
    for row in range(_PREFETCH_DISTANCE):
        prefetch(index.positions, homes[row])


@kernel
def _find(index: Any, columns: Any, features: Any, keys: Any, homes: Any, positions: Any) -> None:
    for cross in range(len(columns)):
        _hash_rows(index, columns[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.positions, homes[unsigned(row + _PREFETCH_DISTANCE)])
            positions[cross, row] = look_up_position(index, keys[row], homes[row])


@kernel
def _add_weights(index: Any, columns: Any, features: Any, keys: Any, homes: Any, sums: Any) -> None:
    for cross in range(len(columns)):
        _hash_rows(index, columns[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.positions, homes[unsigned(row + _PREFETCH_DISTANCE)])
            sums[row] += look_up_weight(index, keys[row], homes[row])
