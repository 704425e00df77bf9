"""Sums over the rows of each combination that a cross takes, gathered window by window."""

from typing import Any

import numpy as np

from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import unsigned
from fieldwise.kernels.vectors import prefetch
from fieldwise.model.crosses import MAX_ARITY, combination_key
from fieldwise.solvers.crosses.target_encoding import ALL_INPUTS, encode_target

ROWS, TARGETS, SLOPES, CURVATURES = range(N_SUMS := 4)
_AHEAD = 16


class Tally:
    def __init__(
        self,
        parts: np.ndarray,
        most_keys: int,
        members: np.ndarray | None = None,
        sums: np.ndarray | None = None,
    ) -> None:
        """`parts` and `members` are as in `Crosses`; a lone column is a cross of one part."""
        self.parts, self.most_keys = parts, most_keys
        self.members = np.zeros((0, MAX_ARITY), np.int32) if members is None else members
        self.sums = np.zeros((0, N_SUMS)) if sums is None else sums.astype(float)
        self._index = KeyIndex(_keys(*self.members.T))
        if self.sums.shape != (self._index.n_keys, N_SUMS):
            raise ValueError("a tally's sums do not fit its combinations")

    def add(self, features: np.ndarray, rows: np.ndarray) -> None:
        """`features` is as `features_by_part` gives, and `rows` is float64 (rows, sums).

        Once it is full it takes no new combination. Rows come shuffled, so it has the common ones.
        """
        keys, n_before = _keys(*(features[part] for part in self.parts)), len(self.sums)
        numbers, done = np.empty(len(keys), np.int32), 0
        while done < len(keys) and (room := self.most_keys - self._index.n_keys) > 0:
            stop = done + max(room, 4096)
            numbers[done:stop], done = self._index.insert(keys[done:stop]), stop
        numbers[done:] = self._index.find(keys[done:])
        if n_new := self._index.n_keys - n_before:
            examples, is_new = np.empty(n_new, np.int64), np.flatnonzero(numbers >= n_before)
            examples[numbers[is_new] - n_before] = is_new
            self.members = np.vstack([self.members, features[self.parts[None], examples[:, None]]])
            self.sums = np.vstack([self.sums, np.zeros((n_new, N_SUMS))])
        _add_rows(numbers, rows, self.sums)

    def sums_of(self, features: np.ndarray) -> np.ndarray:
        numbers = self._index.find(_keys(*(features[part] for part in self.parts)))
        return self.sums[numbers] * (numbers >= 0)[:, None]


def inputs_of(sums: np.ndarray, base_rate: float | None) -> np.ndarray:
    """What a regression is told of each combination; all 0 for an unseen one.

    `base_rate` is the share of positive rows, or None for a real target.
    """
    sums = sums.astype(np.float32)
    rows = sums[:, ROWS]
    steps = [sums[:, SLOPES] / (sums[:, CURVATURES] + ridge) for ridge in (1, 10)]
    if base_rate is not None:
        return np.column_stack([*steps, encode_target(sums, rows, base_rate, ALL_INPUTS)])
    means = [sums[:, TARGETS] / (rows + prior) for prior in (1, 12)]
    return np.column_stack([*steps, *means, np.log1p(rows) * 0.7, rows > 0])


def _keys(*columns: np.ndarray) -> np.ndarray:
    keys = np.empty(len(columns[0]), np.int64)
    _fill_keys(*map(as_readonly, columns), keys)
    return keys


@kernel
def _fill_keys(first: Any, second: Any, third: Any, keys: Any) -> None:
    for row in range(len(keys)):
        keys[row] = combination_key(first[row], second[row], third[row])


@kernel
def _add_rows(numbers: Any, rows: Any, sums: Any) -> None:
    for row in range(len(numbers)):
        prefetch(sums, N_SUMS * np.int64(max(0, numbers[min(row + _AHEAD, len(numbers) - 1)])))
        if numbers[row] >= 0:
            for slot in range(N_SUMS):
                sums[unsigned(numbers[row]), slot] += rows[row, slot]
