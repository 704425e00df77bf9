"""One side of a recommender: the vectors of users, or of items, by id and by features."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import Vocabulary
from fieldwise.encoding.ids import to_keys
from fieldwise.encoding.side_tables import SideTable
from fieldwise.encoding.tables import is_text
from fieldwise.kernels.rows import Rows
from fieldwise.ranking.columns import places_in
from fieldwise.ranking.pairs import rows_at

NUMBERS_AS_TEXT = ("uint64", "float", "double")
"""Arrow's names for the numbers that a vocabulary may have to keep as text."""


class Asked(NamedTuple):
    """The users or items of a call."""

    ids: pa.Array
    """Null for one that is known by its features alone."""
    features: sparse.csr_array | None = None
    """A row for each, which is empty unless the call brought its features."""


class Found(NamedTuple):
    places: np.ndarray
    """Among the ids that were trained on, or -1."""
    vectors: np.ndarray
    is_unknown: np.ndarray
    """Whether there are neither interactions nor features; the vector is then zero."""


def feature_rows(rows: Rows, n_features: int) -> sparse.csr_array:
    """The rows of a side table, with a constant as the last feature."""
    ones = np.ones((rows.n_rows, 1), np.float32)
    return sparse.hstack([rows.to_matrix(n_features), sparse.csr_array(ones)], format="csr")


def side_rows(side: SideTable, numbers: np.ndarray) -> sparse.csr_array:
    return feature_rows(side.rows.take(numbers), side.encoder.n_features)


def described_by(side: SideTable | None, ids: pa.Array) -> Asked:
    """The ids, with the features of those that a call's side table has."""
    if side is None:
        return Asked(ids)
    numbers = side.find_rows(ids)
    is_listed = numbers > 0
    rows = side_rows(side, numbers[is_listed])
    return Asked(ids, rows_at(rows, np.where(is_listed, np.cumsum(is_listed) - 1, -1)))


@dataclass(frozen=True, eq=False)
class Tower:
    ids: Vocabulary
    """Those that were trained on, the most frequent first."""
    vectors: np.ndarray
    """float32 (ids, k), with the part that their features give."""
    side: SideTable | None = None
    feature_vectors: np.ndarray | None = None
    """float32 (the side's features and the constant, k)"""
    id_type: str | None = None
    """One of `NUMBERS_AS_TEXT`, if the ids came as such numbers."""

    @property
    def column(self) -> str:
        return self.ids.column

    @cached_property
    def all_ids(self) -> pa.Array:
        """Those that were trained on, then those that only the side table has."""
        return with_further_ids(self.ids.ids, self.side)

    @cached_property
    def shown_ids(self) -> pa.Array:
        return self.as_given(self.all_ids)

    def as_given(self, ids: pa.Array) -> pa.Array:
        """Ids in the type that they were trained in, unless a side table added others."""
        with suppress(pa.ArrowInvalid):
            return ids.cast(self.id_type) if self.id_type and is_text(ids.type) else ids
        return ids

    def found(self, asked: Asked) -> Found:
        places = places_in(self.ids, asked.ids)
        vectors, is_new = self.vectors[places], places < 0
        vectors[is_new] = 0
        if self.side is None:
            return Found(places, vectors, is_new)
        stored = self.side.find_rows(asked.ids)
        is_given = np.zeros_like(is_new) if asked.features is None else _is_given(asked.features)
        # Take the stored features out where others replace them, and add them to an id without.
        signs = (is_new & ~is_given & (stored > 0)).astype(np.float32) - (~is_new & is_given)
        if (changed := np.flatnonzero(signs)).size:
            part = side_rows(self.side, stored[changed]) @ self.feature_vectors
            vectors[changed] += signs[changed, None] * part
        if asked.features is not None:
            vectors += asked.features @ self.feature_vectors
        return Found(places, vectors, is_new & ~is_given & (stored == 0))

    def expected(self, asked: Asked, chosen: np.ndarray) -> np.ndarray:
        """What the features alone say of the chosen ones."""
        if self.side is None:
            return np.zeros((len(chosen), self.vectors.shape[1]), np.float32)
        numbers = self.side.find_rows(asked.ids.take(chosen))
        vectors = side_rows(self.side, numbers) @ self.feature_vectors
        if asked.features is not None:
            given = asked.features[chosen]
            vectors[_is_given(given)] = (given @ self.feature_vectors)[_is_given(given)]
        return vectors


def _is_given(features: sparse.csr_array) -> np.ndarray:
    return np.diff(features.indptr) > 0


def with_further_ids(ids: pa.Array, side: SideTable | None) -> pa.Array:
    """`ids`, then the others that `side` has, as text only if they are not all whole numbers."""
    if side is None:
        return ids
    is_further = np.ones(len(side.ids.ids) + 1, bool)
    is_further[side.find_rows(ids)] = False
    further = side.ids.ids.filter(is_further[1:])
    if further.type != ids.type == pa.int64():
        numbers = pa.array(to_keys(further)[0])
        if numbers.cast(further.type).equals(further):
            further = numbers
    kind = ids.type if further.type == ids.type else pa.large_string()
    return pa.concat_arrays([ids.cast(kind), further.cast(kind)])
