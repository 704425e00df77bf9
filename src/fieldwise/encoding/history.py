"""A user's history as features (Rendle 2010): the items rated, the last of them, and the time.

The first two are side tables keyed by user, built from the training rows' ids and times and never
from their targets. Every row is joined with its user's whole history, so that training rows look
as new ones do. With `past_only`, a training row gets only the items that came before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    MISSING,
    NumericEncoder,
    ScaleEncoder,
    Vocabulary,
    read_numbers,
)
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.roles import ROLES, EncodingSettings, holds_unix_times
from fieldwise.encoding.side_tables import HISTORY, LAST, JoinedEncoder, SideTable
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, format_names, is_date, is_list
from fieldwise.kernels.rows import Rows

MAX_JOINED_ITEMS = 50
"""Where each row carries a copy of its user's history, only this many of the latest items count."""


@dataclass(frozen=True)
class UserHistory:
    """The estimators' `user_history` parameter: three column names and a mode."""

    user: str
    item: str
    time: str | None = None
    past_only: bool = False

    @classmethod
    def parse(cls, parameter: Any) -> Self:
        options = dict(parameter) if isinstance(parameter, Mapping) else {}
        is_sequence = isinstance(parameter, Sequence) and not isinstance(parameter, str)
        if is_sequence and len(parameter) <= 3:
            options = dict(zip(("user", "item", "time"), parameter, strict=False))
        past_only = options.pop("past_only", False)
        names = {role: str(name) for role, name in options.items() if name is not None}
        has_roles = {"user", "item"} <= names.keys() <= {"user", "item", "time"}
        if not has_roles or len(set(names.values())) < len(names) or type(past_only) is not bool:
            raise ValueError(
                "user_history must name different columns as (user, item), (user, item, time), or "
                f"a dict with those keys and 'past_only', not {parameter!r}"
            )
        return cls(**names, past_only=past_only)

    def declare_roles(self, table: Any, settings: EncodingSettings) -> EncodingSettings:
        """Check the table, and declare its user and item categorical and its time numeric."""
        if not isinstance(table, pa.Table) or settings.hash_size:
            raise ValueError("user_history needs a table, with exact ids: no matrix or hash_size")
        for name in filter(None, (self.user, self.item, self.time)):
            if name not in table.column_names:
                columns = format_names(table.column_names)
                raise ValueError(f"user_history names {name!r}; the columns are {columns}")
            if is_list(table[name].type):
                raise ValueError(f"user_history cannot use {name!r}, a column of lists")
        settings = replace(settings, categorical=(*settings.categorical, self.user, self.item))
        is_declared = any(self.time in getattr(settings, role) for role in ROLES)
        if not self.time or is_declared:
            return settings
        times = table[self.time]
        if pa.types.is_temporal(times.type) or holds_unix_times(self.time, times):
            return settings  # a declared role would cost them their calendar units
        return replace(settings, numeric=(*settings.numeric, self.time))


class _Interactions(NamedTuple):
    """All known interactions, sorted by their keys: the user's code << 32 | the rank in time."""

    items: np.ndarray
    keys: np.ndarray
    user_starts: np.ndarray
    """For each code of the user column, its first interaction; then the number of interactions."""
    row_keys: np.ndarray
    """The keys of the table's rows, in the table's order."""


def add_history(
    encoder: Encoder, table: pa.Table, history: UserHistory, is_joined: bool
) -> tuple[JoinedEncoder, list[sparse.csr_array]]:
    """Add the table's interactions to the encoder's histories, which it need not have yet.

    With `past_only`, also return a matrix for each history side table, in which each of the
    table's rows has only its past. `is_joined` says that rows will carry copies of the histories.
    """
    stored = [side for side in encoder.sides if side.is_history]
    sides = [side for side in encoder.sides if not side.is_history]
    inputs = TableEncoder(list(encoder.inputs.column_encoders))
    if not stored:
        inputs = _add_real_time(inputs, table, history.time)
    users = _find_vocabulary(inputs, history.user)
    items = (
        _find_vocabulary(stored[0].encoder) if stored else _find_vocabulary(inputs, history.item)
    )
    items = replace(items, column=history.item, is_list=False)
    times = _rank_times(table, inputs, history.time)
    interactions = _sort_interactions(table, times, users, items, stored)

    max_lengths = {HISTORY: MAX_JOINED_ITEMS if is_joined else len(interactions.items)}
    if history.time:
        max_lengths[LAST] = 1

    def encode_ranges(starts: np.ndarray, stops: np.ndarray) -> list[sparse.csr_array]:
        return [
            _encode_latest(interactions.items, starts, stops, max_length, items.n_features)
            for max_length in max_lengths.values()
        ]

    # A side table starts with a row for unknown ids. The rare code's empty range supplies it.
    bounds = interactions.user_starts[FIRST_ID - 1 :]
    for name, matrix in zip(max_lengths, encode_ranges(bounds[:-1], bounds[1:]), strict=True):
        vocabulary = replace(items, column=f"{history.user}.{name}", is_list=name == HISTORY)
        sides.append(SideTable(users, TableEncoder([vocabulary]), _as_rows(matrix)))
    joined = JoinedEncoder.from_sides(inputs, sides)
    if not history.past_only:
        return joined, []
    starts = interactions.user_starts[interactions.row_keys >> 32]
    return joined, encode_ranges(starts, np.searchsorted(interactions.keys, interactions.row_keys))


def append_past_histories(
    rows: Rows, histories: list[sparse.csr_array], encoder: Encoder, with_fields: bool
) -> Rows:
    """Append the matrices from `add_history` to rows that were encoded without the histories."""
    n_other_features = encoder.n_features - sum(history.shape[1] for history in histories)
    matrix = sparse.hstack([rows.to_matrix(n_other_features), *histories], format="csr")
    return _as_rows(matrix, encoder.fields if with_fields else None)


def _as_rows(matrix: sparse.csr_array, fields: np.ndarray | None = None) -> Rows:
    rows = Rows.from_matrix(matrix, fields)
    return rows._replace(values=None) if (matrix.data == 1).all() else rows


def _find_vocabulary(inputs: TableEncoder, column: str | None = None) -> Vocabulary:
    """Find the vocabulary of `column`, or the first of any column."""
    for encoder in inputs.column_encoders:
        if isinstance(encoder, Vocabulary) and column in (None, encoder.column):
            return encoder
    raise ValueError(f"the model has no column of ids {column!r} for user_history: use fit")


def _add_real_time(inputs: TableEncoder, table: pa.Table, time: str | None) -> TableEncoder:
    """Give the time column a real-valued feature, unless it has one."""
    encoders = inputs.column_encoders
    positions = [position for position, encoder in enumerate(encoders) if encoder.column == time]
    if not time or any(isinstance(encoders[position], ScaleEncoder) for position in positions):
        return inputs
    cells, end = as_contiguous(table[time]), positions[-1] + 1
    reading = "time" if is_date(cells.type) else "number"
    if isinstance(first := encoders[positions[0]], NumericEncoder):
        reading = first.reading
    times = read_numbers(reading, cells, time)
    real_time = ScaleEncoder.fit(time, reading, times[np.isfinite(times)])
    return TableEncoder([*encoders[:end], real_time, *encoders[end:]])


def _rank_times(table: pa.Table, inputs: TableEncoder, time: str | None) -> np.ndarray:
    """Rank the rows by time, missing times last; without a time column, by their order."""
    for encoder in inputs.column_encoders:
        if isinstance(encoder, ScaleEncoder) and encoder.column == time:
            times = encoder.read_numbers(as_contiguous(table[time]))
            return np.unique(times, return_inverse=True)[1]
    return np.arange(table.num_rows)


def _sort_interactions(
    table: pa.Table,
    times: np.ndarray,
    users: Vocabulary,
    items: Vocabulary,
    stored: list[SideTable],
) -> _Interactions:
    """Merge the table's interactions with the stored ones.

    In time, a stored history comes first, then the stored last item, then all rows of the table.
    """
    row_users = users.encode(as_contiguous(table[users.column])).codes
    row_items = items.encode(as_contiguous(table[items.column])).codes
    sources = [(row_users, row_items, times + len(stored))]
    for rank, side in enumerate(stored):
        codes = np.repeat(np.arange(side.rows.n_rows) + FIRST_ID - 1, np.diff(side.rows.starts))
        sources.append((codes, side.rows.features, np.full(len(codes), rank)))
    all_users, all_items, ranks = map(np.concatenate, zip(*sources, strict=True))
    keys = all_users.astype(np.int64) << 32 | ranks
    order = np.flatnonzero((all_users >= FIRST_ID) & (all_items != MISSING))
    order = order[np.argsort(keys[order], kind="stable")]
    user_starts = np.searchsorted(all_users[order], np.arange(users.n_features + 1))
    return _Interactions(all_items[order], keys[order], user_starts, keys[: table.num_rows])


def _encode_latest(
    items: np.ndarray, starts: np.ndarray, stops: np.ndarray, max_length: int, n_features: int
) -> sparse.csr_array:
    """Multi-hot encode the last `max_length` of each range of `items`, as a row of unit norm.

    An empty range gets the missing feature.
    """
    lengths = np.minimum(stops - starts, max_length)
    sizes = np.maximum(lengths, 1)
    indptr = np.append(0, np.cumsum(sizes))
    positions = np.repeat(stops - lengths - indptr[:-1], sizes) + np.arange(indptr[-1])
    codes = np.append(items, MISSING)[np.where(np.repeat(lengths, sizes) > 0, positions, -1)]
    matrix = sparse.csr_array((np.ones(len(codes), "f4"), codes, indptr), (len(stops), n_features))
    matrix.sum_duplicates()
    n_distinct = np.diff(matrix.indptr)
    matrix.data[:] = np.repeat(n_distinct**-0.5, n_distinct)
    return matrix
