"""Sort a job's features into columns, their side features, and loose features."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    BinEncoder,
    CategoricalEncoder,
    ColumnEncoder,
    ScaleEncoder,
    Vocabulary,
)
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import Rows, unsigned, value_at
from fieldwise.solvers.bayes import parents as parent_groups
from fieldwise.solvers.bayes.parents import Group, Parents
from fieldwise.solvers.crosses.keys import Keys, group_rows_by_key

_MOST_DENSE = 200
_LEAST_KEYS_FOR_COUNTS = 20


class Departures(NamedTuple):
    """How rows differ from their id's side features, as when a user has moved."""

    features: np.ndarray
    matrix: sparse.csc_array
    """(rows, those features): the row's value less the id's."""


@dataclass(eq=False)
class Column:
    """A part that has exactly one feature, of value 1, in every row."""

    part: int
    keys: Keys
    side: sparse.csr_array | None = None
    """(keys, all features): what each key brings with it."""
    profile: np.ndarray | None = None
    """(keys, a few): the company that each key keeps."""
    departures: Departures | None = None
    has_factors: bool = True

    @cached_property
    def by_key(self) -> sparse.csc_array:
        return group_rows_by_key(self.keys)


@dataclass
class Design:
    n_rows: int
    part_of: np.ndarray
    """int32: each feature's part. Features of one part share a prior."""
    parts: list[ColumnEncoder]
    """The encoder's, if it has any."""
    columns: list[Column]
    loose: sparse.csc_array
    """(rows, loose features), with the dense ones first and the rest by part."""
    loose_features: np.ndarray
    n_dense: int
    pairs: KeyIndex = field(default_factory=KeyIndex)
    """For Poly2: pair p is one more feature, after the encoder's."""
    dependents: dict[int, list[int]] = field(default_factory=dict)
    """The parts that are side features of each part."""
    absorbed: list[Column] = field(default_factory=list)
    """Columns that are side features of another; they still take part in crosses."""

    @classmethod
    def of(
        cls,
        rows: Rows,
        part_of: np.ndarray,
        parts: list[ColumnEncoder],
        is_one_hot: np.ndarray,
        earlier: dict[int, Keys],
    ) -> Design:
        """`earlier` has the keys, by part, that the columns had in earlier training."""
        slots = np.where(is_one_hot, np.cumsum(is_one_hot) - 1, -1).astype(np.int32)
        features = np.empty((int(is_one_hot.sum()), rows.n_rows), np.int32)
        starts, is_loose = np.zeros(rows.n_rows + 1, np.int64), np.empty(len(rows.features), bool)
        _take_columns(rows, slots[part_of], features, starts, is_loose)
        columns = [
            Column(part, Keys.from_features([column], earlier.get(part)))
            for part, column in zip(np.flatnonzero(is_one_hot).tolist(), features, strict=True)
        ]
        values = None if rows.values is None else rows.values[is_loose]
        loose = Rows(starts, rows.features[is_loose], values, rows.fields).to_matrix(len(part_of))
        return cls(rows.n_rows, part_of, parts, columns, loose.tocsc(), np.arange(len(part_of)), 0)

    @property
    def one_hot(self) -> list[Column]:
        return self.columns + self.absorbed

    @property
    def factored(self) -> list[Column]:
        return [column for column in self.columns if column.has_factors]

    def cross_keys(self, parts: tuple[int, ...], earlier: Keys | None = None) -> Keys:
        by_part = {column.part: column.keys for column in self.one_hot}
        return Keys.from_features(
            [by_part[part].features.take(by_part[part].codes) for part in parts], earlier
        )

    @cached_property
    def _by_part(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.part_of, kind="stable")
        return order, self.part_of[order]

    def features_of(self, part: int) -> np.ndarray:
        order, parts = self._by_part
        return order[slice(*np.searchsorted(parts, np.array([part, part + 1], np.int32)))]

    def keep_loose(self, features: np.ndarray, dense: np.ndarray) -> None:
        """Keep only these loose features; the matrix must still have all."""
        rest = np.setdiff1d(features, dense)
        self.loose_features = np.concatenate(
            [dense, rest[np.argsort(self.part_of[rest], kind="stable")]]
        )
        self.loose, self.n_dense = self.loose[:, self.loose_features], len(dense)

    def dense_candidates(self) -> np.ndarray:
        """The fullest of the real-valued loose features."""
        filled = np.diff(self.loose.indptr)
        for number, part in enumerate(self.parts):
            if isinstance(part, CategoricalEncoder):
                filled[self.features_of(number)] = 0
        full = np.flatnonzero(filled >= 0.25 * self.n_rows)
        return np.sort(full[np.argsort(-filled[full], kind="stable")[:_MOST_DENSE]])

    def sparse_group_sizes(self) -> np.ndarray:
        return np.unique(self.part_of[self.loose_features[self.n_dense :]], return_counts=True)[1]

    def parents(self, column: Column, with_trends: bool) -> Parents:
        keys, groups = column.keys, [parent_groups.constant(column.keys, 1.0)]
        part = self.parts[column.part] if column.part < len(self.parts) else None
        if (
            with_trends
            and not isinstance(part, BinEncoder)
            and keys.n_keys >= _LEAST_KEYS_FOR_COUNTS
        ):
            groups.append(parent_groups.count_trend(keys))
        if with_trends and (values := self._values(column, part)) is not None:
            groups.append(parent_groups.value_trend(keys, values, self._slope(column)))
        if with_trends and column.profile is not None:
            groups += parent_groups.profile_groups(column.profile)
        if column.side is not None:
            groups += self._side_groups(column.side)
        return Parents(groups, has_fixed_priors=not with_trends)

    def _slope(self, column: Column) -> np.ndarray | None:
        """For bins, each one's mean of the number's real value, if the bins follow it closely."""
        following = column.part + 1
        if not isinstance(self.parts[min(following, len(self.parts) - 1)], ScaleEncoder):
            return None
        is_same = self.parts[following].column == self.parts[column.part].column
        place = np.flatnonzero(self.loose_features == self.features_of(following)[-1])
        if not (is_same and len(place)):
            return None
        codes, values = column.keys.codes, self.loose[:, place].toarray()[:, 0]
        counts = np.bincount(codes, minlength=column.keys.n_keys)
        means = np.bincount(codes, values, len(counts)) / np.maximum(counts, 1)
        return means if means[codes].var() > 0.8 * values.var() > 0 else None

    def _values(self, column: Column, part: ColumnEncoder | None) -> np.ndarray | None:
        """Each key's place on a scale, if the keys have one."""
        codes = column.keys.members[:, 0] - self.features_of(column.part)[0]
        if isinstance(part, BinEncoder):
            return np.where(codes > 0, codes, np.nan)
        if isinstance(part, Vocabulary) and part.ids.type == pa.int64():
            # Whole numbers read as ids may yet be quantities.
            return np.concatenate([np.full(FIRST_ID, np.nan), part.ids.to_numpy()])[codes]
        return None

    def _side_groups(self, side: sparse.csr_array) -> list[Group]:
        matrix = sparse.vstack([side, sparse.csr_array((1, side.shape[1]))], format="csc")
        used = np.flatnonzero(np.diff(matrix.indptr))
        by_part = np.split(used, np.flatnonzero(np.diff(self.part_of[used])) + 1)
        return [Group(matrix[:, features], 0.02, features=features) for features in by_part]


def one_hot_parts(rows: Rows, part_of: np.ndarray) -> np.ndarray:
    """Whether each part has exactly one feature, of value 1, in every row."""
    next_rows = np.zeros(part_of.max(initial=0) + 1, np.int64)
    _follow_parts(rows, part_of, next_rows)
    return next_rows == rows.n_rows


@kernel
def _follow_parts(rows: Any, part_of: Any, next_rows: Any) -> None:
    for row in range(len(rows.starts) - 1):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            part = unsigned(part_of[unsigned(rows.features[unsigned(entry)])])
            in_step = next_rows[part] == row and value_at(rows.values, entry) == 1
            next_rows[part] = row + 1 if in_step else -1


@kernel
def _take_columns(rows: Any, slots: Any, features: Any, starts: Any, is_loose: Any) -> None:
    n_loose = 0
    for row in range(len(rows.starts) - 1):
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            feature = rows.features[unsigned(entry)]
            slot = slots[unsigned(feature)]
            is_loose[unsigned(entry)] = slot < 0
            if slot < 0:
                n_loose += 1
            else:
                features[unsigned(slot), row] = feature
        starts[row + 1] = n_loose
