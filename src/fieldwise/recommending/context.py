"""The context of an interaction: which columns hold it, and how it moves a user's vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.ids import as_ids, to_keys
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, is_text
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.ranking.pairs import rows_at

_MOST_VALUES, _LEAST_ROWS_PER_VALUE = 1_000, 10


def guessed_columns(table: pa.Table, owners: Sequence[np.ndarray]) -> list[str]:
    """The columns of categories that recur, and that follow neither the user nor the item.

    `owners` has each row's user, and each row's item. Numbers and dates are left out: they are more
    often a rating, a price or a log's time than something that a request could state.
    """

    def is_context(name: str) -> bool:
        kind = table[name].type
        if not (is_text(kind) or pa.types.is_boolean(kind) or pa.types.is_dictionary(kind)):
            return False
        keys, present = to_keys(as_ids(as_contiguous(table[name]), name))
        values = np.where(present, KeyIndex().insert(keys), -1)
        if values.max() >= min(_MOST_VALUES, max(8, len(values) / _LEAST_ROWS_PER_VALUE)):
            return False
        return not any(_follows(values, codes) for codes in owners)

    return list(filter(is_context, table.column_names))


def _follows(values: np.ndarray, codes: np.ndarray) -> bool:
    one_of_each = np.empty(codes.max() + 1, values.dtype)
    one_of_each[codes] = values
    return bool((one_of_each[codes] == values).all())


@dataclass(frozen=True, eq=False)
class Context:
    encoder: TableEncoder
    """Each part has one feature in every row."""
    vectors: np.ndarray
    """float32 (features, k)"""
    habits: sparse.csr_array
    """float32 (users, features): the share of each user's interactions that had the feature."""

    @cached_property
    def _usual(self) -> np.ndarray:
        return (self.habits.sum(axis=0) / self.habits.shape[0]).astype(np.float32)

    def shifts(self, places: np.ndarray, table: pa.Table) -> np.ndarray:
        """What the contexts in `table` add to the vectors of users, which hold their habits.

        A column that is left out, or a value that training never saw, leaves the habit in place.
        Users at place -1 have everyone's habits.
        """
        shifts = np.zeros((len(places), self.vectors.shape[1]), np.float32)
        habits = rows_at(self.habits, places)
        for part, first in zip(self.encoder.column_encoders, self.encoder.offsets, strict=False):
            if part.column in table.column_names:
                own = slice(first, first + part.n_features)
                features = first + part.encode(as_contiguous(table[part.column])).codes
                usual = habits[:, own] @ self.vectors[own]
                usual[places < 0] = (self._usual[own, None] * self.vectors[own]).sum(axis=0)
                shifts += (self.vectors[features] - usual) * (self._usual[features, None] > 0)
        return shifts
