"""Group rows by their value in a one-hot column, or by their values in a cross of such columns.

A *key* is one distinct value, or one combination of values: a level of a categorical variable.
Keys are numbered from 0. Arrays by key often have one more entry at the end, for all unseen keys.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from fieldwise.kernels.key_index import KeyIndex
from fieldwise.model.crosses import MAX_ARITY, Crosses
from fieldwise.training.holdout import RowStructure

type Cross = tuple[int, ...]
"""The indices of two or three column encoders, ascending."""


@dataclass(frozen=True, eq=False)
class Keys:
    """A column or cross, coded as integers."""

    codes: np.ndarray
    """int32: each row's key."""
    members: np.ndarray
    """int32 (keys, columns): the feature that each key has in each column."""
    counts: np.ndarray
    """The observations of each key, those of earlier calls of `partial_fit` included."""
    n_previous: int = 0
    """The keys of those calls, which come first."""

    @classmethod
    def from_features(
        cls,
        features: list[np.ndarray],
        previous: Keys | None = None,
        shares: np.ndarray | None = None,
    ) -> Self:
        """`features` has each column's feature in each row. `previous` keys keep their numbers.

        `shares` has the share of an observation that each row is, if some are copies.
        """
        n_previous = previous.n_keys if previous else 0
        if previous:
            pairs = zip(previous.members.T, features, strict=True)
            features = [np.concatenate(pair) for pair in pairs]
        codes = _number_distinct_rows(features)
        counts = np.bincount(codes[n_previous:], minlength=n_previous)
        if shares is not None:
            observations = np.bincount(codes[n_previous:], shares, n_previous)
            counts = np.maximum(np.rint(observations).astype(np.int64), counts > 0)
        example_rows = np.empty(len(counts), np.int64)
        example_rows[codes] = np.arange(len(codes))
        if previous:
            counts[:n_previous] += previous.counts
        members = np.column_stack([column[example_rows] for column in features]).astype(np.int32)
        return cls(codes[n_previous:], members, counts, n_previous)

    @property
    def n_keys(self) -> int:
        return len(self.counts)

    @property
    def features(self) -> np.ndarray:
        """Each key's feature, for the keys of a single column."""
        return self.members[:, 0]

    def count_others(self, structure: RowStructure) -> np.ndarray:
        """For each key, how many observations a training row of it knows, if it is like a new row.

        That is all but the row itself. In a forecast, it is on average those of other
        periods: all rows of a session come at once, and so the session is new to each of them.
        """
        if (periods := structure.periods) is None:
            return self.counts - 1
        n_periods = int(periods.max()) + 1
        cells = self.codes.astype(np.int64) * n_periods + periods
        by_cell = np.bincount(cells, structure.shares, self.n_keys * n_periods)
        by_period = by_cell.reshape(-1, n_periods)
        in_own_period = np.square(by_period).sum(axis=1) / np.maximum(by_period.sum(axis=1), 1)
        return np.rint(self.counts - in_own_period.clip(1, self.counts)).astype(np.int64)


def group_rows_by_key(keys: Keys) -> sparse.csc_array:
    """The (rows, keys + 1) indicator matrix, whose columns list the rows of each key."""
    n_rows = len(keys.codes)
    entries = (np.ones(n_rows, bool), keys.codes, np.arange(n_rows + 1, dtype=keys.codes.dtype))
    return sparse.csr_array(entries, (n_rows, keys.n_keys + 1)).tocsc()


def pad_members(members: np.ndarray) -> np.ndarray:
    """Rows of up to three features or columns, as `Crosses` has them."""
    padding = ((0, 0), (0, MAX_ARITY - members.shape[1]))
    return np.pad(members.astype(np.int32), padding, constant_values=-1)


def build_crosses(cross_keys: dict[Cross, Keys], weights: np.ndarray) -> Crosses:
    columns = np.concatenate([pad_members(np.array([cross])) for cross in cross_keys])
    members = np.concatenate([pad_members(keys.members) for keys in cross_keys.values()])
    return Crosses(columns, members, weights)


def _number_distinct_rows(columns: list[np.ndarray]) -> np.ndarray:
    """Number the distinct rows of int32 `columns`, in the order in which they first appear."""
    keys = columns[0].astype(np.int64)
    for position, column in enumerate(columns[1:]):
        keys = (KeyIndex().insert(keys).astype(np.int64) if position else keys) << 32 | column
    return KeyIndex().insert(keys)
