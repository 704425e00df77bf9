"""Find combinations of two or three features, among millions, at one cache miss each.

A *bucket* is one cache line: four 64-bit keys, their four numbers counting from 1 (0 is a free
lane), and a weight for each. All four keys are compared without a branch. A full bucket spills
into the next one.

A key is a linear form of the features. Its multipliers keep the keys of a model with up to a
million features distinct; past that they act as a hash.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32

from fieldwise.kernels.compiling import kernel, piece
from fieldwise.kernels.memory import LINE_FLOATS, aligned_zeros, as_readonly
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.vectors import prefetch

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
    def of(cls, members: np.ndarray, weights: np.ndarray) -> "CrossIndex":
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

    def numbers_of(self, members: np.ndarray) -> np.ndarray:
        """The number of each of the combinations `members`, or -1."""
        return self.find(np.array([[0, 1, 2]], np.int32), members.T.copy())[0]

    def add_weights(self, parts: np.ndarray, features: np.ndarray, sums: np.ndarray) -> None:
        """Add the weights of each row's combinations to `sums`, which is float32 (rows,)."""
        _add_weights(self, as_readonly(parts), features, *_scratch(features), sums)


def _scratch(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.empty(features.shape[1], np.int64), np.zeros(features.shape[1] + _AHEAD, np.int64)


@piece
def key_of(first: int, second: int, third: int) -> Any:
    return first * _MULTIPLIERS[0] + second * _MULTIPLIERS[1] + third * _MULTIPLIERS[2]


@piece
def home_of(index: Any, key: int) -> Any:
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
def number_at(index: Any, key: int, home: int) -> Any:
    place, is_found = _place_of(index, key, home)
    return index.numbers[unsigned(place + _NUMBERS)] * is_found - 1


@piece
def weight_at(index: Any, key: int, home: int) -> Any:
    place, is_found = _place_of(index, key, home)
    return index.weights[unsigned(place + _WEIGHTS)] * float32(is_found)


@kernel
def _fill(index: Any, members: Any, weights: Any) -> None:
    for number in range(len(members)):
        coming = members[min(number + _AHEAD, len(members) - 1)]
        prefetch(index.numbers, home_of(index, key_of(coming[0], coming[1], coming[2])))
        key = key_of(members[number, 0], members[number, 1], members[number, 2])
        bucket = home_of(index, key)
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
        keys[row] = key_of(first[row], second[row], third[row])
        homes[row] = home_of(index, keys[row])
    for row in range(_AHEAD):
        prefetch(index.numbers, homes[row])


@kernel
def _find(index: Any, parts: Any, features: Any, keys: Any, homes: Any, numbers: Any) -> None:
    for cross in range(len(parts)):
        _locate(index, parts[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.numbers, homes[unsigned(row + _AHEAD)])
            numbers[cross, row] = number_at(index, keys[row], homes[row])


@kernel
def _add_weights(index: Any, parts: Any, features: Any, keys: Any, homes: Any, sums: Any) -> None:
    for cross in range(len(parts)):
        _locate(index, parts[cross], features, keys, homes)
        for row in range(len(keys)):
            prefetch(index.numbers, homes[unsigned(row + _AHEAD)])
            sums[row] += weight_at(index, keys[row], homes[row])
