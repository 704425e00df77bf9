"""A user's history as features (Rendle 2010): the items rated, the last of them, and the time.

The first two are side tables by user, made from the training rows' ids and times and never from
their targets. Every row gets its user's, so that training rows look as new ones do; with
`past_only`, a training row gets only what came before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    ROLES,
    EncodingSettings,
    ScaleEncoder,
    Vocabulary,
    fit_column,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.side_tables import HISTORY, LAST, JoinedEncoder, SideTable
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, format_names, is_list
from fieldwise.kernels.rows import Rows

MOST_JOINED_ITEMS = 50
"""Where each row carries its history, only this many of the latest items count."""


@dataclass(frozen=True)
class UserHistory:
    user: str
    item: str
    time: str | None = None
    past_only: bool = False

    @classmethod
    def parse(cls, option: Any) -> "UserHistory":
        """From the estimators' `user_history`."""
        given = dict(option) if isinstance(option, Mapping) else {}
        if isinstance(option, Sequence) and not isinstance(option, str) and len(option) <= 3:
            given = dict(zip(("user", "item", "time"), option, strict=False))
        past_only = given.pop("past_only", False)
        names = {role: str(name) for role, name in given.items() if name is not None}
        is_whole = {"user", "item"} <= names.keys() <= {"user", "item", "time"}
        if not is_whole or len(set(names.values())) < len(names) or type(past_only) is not bool:
            raise ValueError(
                "user_history must name different columns as (user, item), (user, item, time), or "
                f"a dict with those keys and 'past_only', not {option!r}"
            )
        return cls(**names, past_only=past_only)

    def settings_for(self, table: Any, settings: EncodingSettings) -> EncodingSettings:
        """Check the table, and have its user and item read as ids and its time as a quantity."""
        if not isinstance(table, pa.Table) or settings.hash_size:
            raise ValueError("user_history needs a table, with exact ids: no matrix or hash_size")
        for name in filter(None, (self.user, self.item, self.time)):
            if name not in table.column_names:
                columns = format_names(table.column_names)
                raise ValueError(f"user_history names {name!r}; the columns are {columns}")
            if is_list(table[name].type):
                raise ValueError(f"user_history cannot use {name!r}, a column of lists")
        settings = replace(settings, categorical=(*settings.categorical, self.user, self.item))
        is_open = self.time and not any(self.time in getattr(settings, role) for role in ROLES)
        if self.time and is_open and not pa.types.is_temporal(table[self.time].type):
            return replace(settings, numeric=(*settings.numeric, self.time))
        return settings


class _Events(NamedTuple):
    items: np.ndarray
    """Of the ratings, in the order of their users, then of their times."""
    user_starts: np.ndarray
    """Where the events of each of the user column's features start, and the last end."""
    keys: np.ndarray
    """Of the events: the user, then the place in time, in 32 bits each."""
    row_keys: np.ndarray
    """The same of the table's rows."""


def add_history(
    encoder: Encoder, table: pa.Table, history: UserHistory, is_joined: bool
) -> tuple[JoinedEncoder, list[sparse.csr_array]]:
    """The encoder with the table's ratings added to its histories; and with `past_only`, what the
    table's rows have in the place of each. `is_joined` caps a history's length."""
    assert isinstance(encoder, TableEncoder)
    sides = encoder.sides
    earlier, tables = ([side for side in sides if side.is_history is it] for it in (True, False))
    own = encoder.inputs if earlier else _with_time(encoder.inputs, table, history)
    users = _vocabulary(own, history.user)
    items = _vocabulary(earlier[0].encoder) if earlier else _vocabulary(own, history.item)
    items = replace(items, column=history.item, is_list=False)
    events = _events(table, _ranks(table, own, history.time), users, items, earlier)
    lengths = {HISTORY: MOST_JOINED_ITEMS if is_joined else len(events.items)}
    lengths |= {LAST: 1} if history.time else {}
    histories, pasts = [], []
    for label, length in lengths.items():
        part = replace(items, column=f"{history.user}.{label}", is_list=label == HISTORY)
        starts, ends = events.user_starts[FIRST_ID - 1 : -1], events.user_starts[FIRST_ID:]
        matrix = _windows(events.items, starts, ends, length, part.n_features)
        histories.append(SideTable(users, TableEncoder([part]), _rows_of(matrix)))
        if history.past_only:
            starts = events.user_starts[events.row_keys >> 32]
            ends = np.searchsorted(events.keys, events.row_keys)
            pasts.append(_windows(events.items, starts, ends, length, part.n_features))
    return JoinedEncoder.from_sides(own, tables + histories), pasts


def append_past_histories(
    rows: Rows, pasts: list[sparse.csr_array], encoder: Encoder, with_fields: bool
) -> Rows:
    """`rows` lack the histories, whose features are the encoder's last."""
    own = rows.to_matrix(encoder.n_features - sum(past.shape[1] for past in pasts))
    matrix = sparse.hstack([own, *pasts], format="csr")
    return _rows_of(matrix, encoder.fields if with_fields else None)


def _rows_of(matrix: sparse.csr_array, field_of: np.ndarray | None = None) -> Rows:
    rows = Rows.from_matrix(matrix, field_of)
    return rows._replace(values=None) if (matrix.data == 1).all() else rows


def _vocabulary(encoder: TableEncoder, column: str | None = None) -> Vocabulary:
    for part in encoder.column_encoders:
        if isinstance(part, Vocabulary) and column in (None, part.column):
            return part
    raise ValueError(f"the model has no column of ids {column!r} for user_history: use fit")


def _with_time(encoder: TableEncoder, table: pa.Table, history: UserHistory) -> TableEncoder:
    """Give the time column a real value too."""
    places = [at for at, part in enumerate(encoder.column_encoders) if part.column == history.time]
    if not history.time or any(
        isinstance(encoder.column_encoders[at], ScaleEncoder) for at in places
    ):
        return encoder
    cells, after = as_contiguous(table[history.time]), places[-1] + 1
    value = fit_column(history.time, cells, "continuous", np.zeros(0), EncodingSettings())
    return TableEncoder(
        [*encoder.column_encoders[:after], *value, *encoder.column_encoders[after:]]
    )


def _ranks(table: pa.Table, encoder: TableEncoder, time: str | None) -> np.ndarray:
    """Each row's place in time. A missing time is last; without times, rows are in order."""
    for part in encoder.column_encoders:
        if isinstance(part, ScaleEncoder) and part.column == time:
            return np.unique(part.numbers_in(as_contiguous(table[time])), return_inverse=True)[1]
    return np.arange(table.num_rows)


def _events(
    table: pa.Table,
    times: np.ndarray,
    users: Vocabulary,
    items: Vocabulary,
    earlier: list[SideTable],
) -> _Events:
    """Stored items come before all rows, the last one last."""
    row_users, row_items = (
        part.encode(as_contiguous(table[part.column])).codes for part in (users, items)
    )
    columns = [(row_users, row_items, times + len(earlier))]
    for rank, side in enumerate(earlier):
        owners = np.repeat(np.arange(side.rows.n_rows) + FIRST_ID - 1, np.diff(side.rows.starts))
        columns.append((owners, side.rows.features, np.full(len(owners), rank)))
    all_users, all_items, ranks = (np.concatenate(part) for part in zip(*columns, strict=True))
    keys = all_users.astype(np.int64) << 32 | ranks
    order = np.flatnonzero((all_users >= FIRST_ID) & (all_items != MISSING))
    order = order[np.argsort(keys[order], kind="stable")]
    user_starts = np.searchsorted(all_users[order], np.arange(users.n_features + 1))
    return _Events(all_items[order], user_starts, keys[order], keys[: table.num_rows])


def _windows(
    items: np.ndarray, starts: np.ndarray, ends: np.ndarray, most: int, n_features: int
) -> sparse.csr_array:
    """A row for each stretch of `items`, with the `most` last; n distinct ones are 1/√n each."""
    lengths = np.minimum(ends - starts, most)
    sizes = np.maximum(lengths, 1)
    offsets = np.append(0, np.cumsum(sizes))
    places = np.repeat(ends - lengths - offsets[:-1], sizes) + np.arange(offsets[-1])
    codes = np.append(items, MISSING)[np.where(np.repeat(lengths, sizes) > 0, places, -1)]
    matrix = sparse.csr_array((np.ones(len(codes), "f4"), codes, offsets), (len(ends), n_features))
    matrix.sum_duplicates()
    sizes = np.diff(matrix.indptr)
    matrix.data[:] = np.repeat(sizes**-0.5, sizes)
    return matrix
