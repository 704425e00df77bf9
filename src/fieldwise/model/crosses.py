"""Weights for the combinations of values that two or three columns of a table take together.

A *cross* names parts of the encoder that have one feature in every row. A combination that has no
weight adds nothing.


Find combinations of two or three features, among millions, at one cache miss each.

A *bucket* is one cache line: four 64-bit keys, their four numbers counting from 1 (0 is a free
lane), and a weight for each. All four keys are compared without a branch. A full bucket spills
into the next one.

A key is a linear form of the features. Its multipliers keep the keys of a model with up to a
million features distinct; past that they act as a hash.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import Rows, unsigned
from fieldwise.kernels.vectors import prefetch

MAX_ARITY = 3
NO_COMBINATIONS = np.zeros((0, MAX_ARITY), np.int32)


@dataclass(frozen=True, eq=False)
class Crosses:
    columns: np.ndarray
    """int32 (crosses, 3): each cross's parts, ascending, padded with -1."""
    members: np.ndarray
    """int32 (combinations, 3): each combination's features, likewise."""
    weights: np.ndarray
    """float32 (combinations, outputs)"""

    @cached_property
    def index(self) -> CrossIndex:
        """It holds the weights of the first output, which must not change once it is built."""
        return CrossIndex.build(self.members, self.weights[:, 0])

    def add_to(self, sums: np.ndarray, rows: Rows, offsets: np.ndarray, table: np.ndarray) -> None:
        """Add each row's entries of `table`, which is shaped like `weights`.

        `offsets` has each part's first feature.
        """
        features = features_by_column(rows, offsets)
        if table is self.weights and sums.shape[1] == 1:
            self.index.add_weights(self.columns, features, sums[:, 0])
        else:
            _add_rows(self.index.find(self.columns, features), as_readonly(table), sums)

    def find_crosses(self, members: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """For each of the combinations `members`, its position in `parts`, or -1."""
        lows = np.where(self.columns < 0, -1, offsets[self.columns])
        numbers = np.empty(len(members), np.int32)
        _find_crosses(lows, offsets[self.columns + 1], as_readonly(members), numbers)
        return numbers


def features_by_column(rows: Rows, offsets: np.ndarray) -> np.ndarray:
    """int32 (parts + 1, rows): each row's feature in each part, then the -1 that padding picks."""
    features = np.zeros((len(offsets), rows.n_rows), np.int32)
    features[-1] = -1
    _spread_by_part(rows.starts, rows.features, offsets, features)
    return features


@piece
def scatter_row(entries: Any, start: int, stop: int, offsets: Any, features: Any) -> None:
    """A row's features ascend, so one walk finds the part of each."""
    part = 0
    for entry in range(start, stop):
        while entries[unsigned(entry)] >= offsets[unsigned(part + 1)]:
            part += 1
        features[unsigned(part)] = entries[unsigned(entry)]


@kernel
def _spread_by_part(starts: Any, entries: Any, offsets: Any, features: Any) -> None:
    for row in range(len(starts) - 1):
        scatter_row(entries, starts[row], starts[row + 1], offsets, features[:, row])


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


_LANES, _FILL = 4, 2
_NUMBERS, _WEIGHTS = 8, 12
"""Where they start in a bucket, in 32-bit words."""
_AHEAD = 32
_MULTIPLIERS = (0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F, 0x165667B19E3779F9)


class CrossIndex(NamedTuple):
    """Three flat views of the same buckets."""

    keys: np.ndarray
    numbers: np.ndarray
    weights: np.ndarray

    @classmethod
    def build(cls, members: np.ndarray, weights: np.ndarray) -> "CrossIndex":
        """`members` is int32 (combinations, 3), padded with -1; `weights` has a number for each."""
        buckets = aligned_zeros(((len(members) // _FILL + 1) * LINE_FLOATS,))
        index = cls(buckets.view(np.int64), buckets.view(np.int32), buckets)
        _fill(index, as_readonly(members), as_readonly(weights))
        return index

    def find(self, parts: np.ndarray, features: np.ndarray) -> np.ndarray:
        """int32 (crosses, rows): the number of each row's combination in each cross, or -1.

        `features` is int32 (parts, rows), and `parts` has each cross's rows of it.
        """
        numbers = np.empty((len(parts), features.shape[1]), np.int32)
        _find(self, as_readonly(parts), features, *_scratch(features), numbers)
        return numbers

    def find_combinations(self, members: np.ndarray) -> np.ndarray:
        """The number of each of the combinations `members`, or -1."""
        return self.find(np.array([[0, 1, 2]], np.int32), members.T.copy())[0]

    def add_weights(self, parts: np.ndarray, features: np.ndarray, sums: np.ndarray) -> None:
        """Add the weights of each row's combinations to `sums`, which is float32 (rows,)."""
        _add_weights(self, as_readonly(parts), features, *_scratch(features), sums)


def _scratch(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(features.shape[1], np.int64), np.zeros(features.shape[1] + _AHEAD, np.int64)


@piece
def combination_key(first: int, second: int, third: int) -> Any:
    return first * _MULTIPLIERS[0] + second * _MULTIPLIERS[1] + third * _MULTIPLIERS[2]


@piece
def home_bucket(index: Any, key: int) -> Any:
    """The first word of the bucket where the search for `key` starts."""
    half = np.uint64(32)
    bits = (np.uint64(key) ^ np.uint64(key) >> half) * np.uint64(0xD6E8FEB86659FD93)
    return (
        np.int64((bits >> half) * np.uint64(len(index.numbers) // LINE_FLOATS) >> half)
        * LINE_FLOATS
    )


@piece
def _after(index: Any, bucket: int) -> int:
    return bucket + LINE_FLOATS if bucket + LINE_FLOATS < len(index.numbers) else 0


@piece
def _place_of(index: Any, key: int, bucket: int) -> Any:
    """The key's bucket plus its lane, and whether it is there at all."""
    while True:
        matches = np.int64(0)
        for lane in range(_LANES):
            matches |= np.int64(index.keys[unsigned((bucket >> 1) + lane)] == key) << lane
        # One test, which rarely fails, where `or` would make two that are hard to predict.
        if matches + np.int64(index.numbers[unsigned(bucket + _NUMBERS + _LANES - 1)] == 0):
            lowest = matches & -matches
            return bucket + (lowest >> 1) - (lowest >> 3), matches != 0
        bucket = _after(index, bucket)


@piece
def look_up_position(index: Any, key: int, home: int) -> Any:
    place, is_found = _place_of(index, key, home)
    return index.numbers[unsigned(place + _NUMBERS)] * is_found - 1


@piece
def look_up_weight(index: Any, key: int, home: int) -> Any:
    place, is_found = _place_of(index, key, home)
    return index.weights[unsigned(place + _WEIGHTS)] * float32(is_found)


@kernel
def _fill(index: Any, members: Any, weights: Any) -> None:
    for number in range(len(members)):
        coming = members[min(number + _AHEAD, len(members) - 1)]
        prefetch(
            index.numbers, home_bucket(index, combination_key(coming[0], coming[1], coming[2]))
        )
        key = combination_key(members[number, 0], members[number, 1], members[number, 2])
        bucket = home_bucket(index, key)
        while index.numbers[unsigned(bucket + _NUMBERS + _LANES - 1)]:
            bucket = _after(index, bucket)
        free = 0
        for lane in range(_LANES):
            free += index.numbers[unsigned(bucket + _NUMBERS + lane)] != 0
        index.keys[unsigned((bucket >> 1) + free)] = key
        index.numbers[unsigned(bucket + _NUMBERS + free)] = number + 1
        index.weights[unsigned(bucket + _WEIGHTS + free)] = weights[number]


@piece
def _locate(index: Any, cross: Any, features: Any, keys: Any, homes: Any) -> None:
    """A loop of its own, which vectorises."""
    first, second, third = features[cross[0]], features[cross[1]], features[cross[2]]
    for row in range(len(keys)):
        keys[row] = combination_key(first[row], second[row], third[row])
        homes[row] = home_bucket(index, keys[row])
    for row in range(_AHEAD):
        prefetch(index.numbers, homes[row])


@kernel
def _find(index: Any, parts: Any, features: Any, keys: Any, homes: Any, numbers: Any) -> None:
    for cross in range(len(parts)):
        _locate(index, parts[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.numbers, homes[unsigned(row + _AHEAD)])
            numbers[cross, row] = look_up_position(index, keys[row], homes[row])


@kernel
def _add_weights(index: Any, parts: Any, features: Any, keys: Any, homes: Any, sums: Any) -> None:
    for cross in range(len(parts)):
        _locate(index, parts[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.numbers, homes[unsigned(row + _AHEAD)])
            sums[row] += look_up_weight(index, keys[row], homes[row])
