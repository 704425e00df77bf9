"""Encode a table together with side tables, which describe its ids and stay in the model.

A side table is encoded once. Its columns are further fields, named like `movie.genre`, and a row
gets the entries of its id's side row. An id without one gets missing values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    FIRST_ID,
    ROLES,
    ColumnEncoder,
    EncodingSettings,
    Vocabulary,
)
from fieldwise.encoding.ids import to_keys
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, as_table, format_names, is_list
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import Rows, concatenate_rows

HISTORY, LAST = "(history)", "(last)"
"""The columns of the sides that `history.py` makes."""


@dataclass(frozen=True, eq=False)
class SideTable:
    ids: Vocabulary
    """Of the side rows, under the name of the column that they join."""
    encoder: TableEncoder
    rows: Rows
    """A row of missing values, then one for each id."""

    @classmethod
    def from_table(cls, key: str, table: pa.Table, encoder: TableEncoder) -> "SideTable":
        columns = table.select(encoder.field_names)
        missing = pa.table({name: pa.nulls(1, columns[name].type) for name in columns.column_names})
        rows = concatenate_rows(
            [encoder.encode(part, with_fields=False) for part in (missing, columns)]
        )
        return cls(_checked_ids(key, table), encoder, rows)

    @property
    def key(self) -> str:
        return self.ids.column

    @property
    def is_history(self) -> bool:
        return self.encoder.field_names[0] in (f"{self.key}.{HISTORY}", f"{self.key}.{LAST}")

    @property
    def name(self) -> str:
        """Unique among a model's sides."""
        return self.encoder.field_names[0] if self.is_history else self.key

    def find_rows(self, cells: pa.Array) -> np.ndarray:
        return np.maximum(self.ids.encode(cells).codes - (FIRST_ID - 1), 0).astype(np.int64)


def _side_table(key: str, data: Any, encoder: TableEncoder | None) -> pa.Table:
    """The side table, with its columns under their fields' names."""
    if (
        key not in getattr(data, "columns", [key])
        and getattr(getattr(data, "index", None), "name", None) == key
    ):
        data = data.reset_index()  # pandas, indexed by the id
    try:
        known = encoder.field_names if encoder else []
        names = [key, *(name.removeprefix(f"{key}.") for name in known)]
        table = as_table(data, names if known else None)
    except ValueError as error:
        raise ValueError(f"side table {key!r}: {error}") from None
    if key not in table.column_names or table.num_columns < 2:
        raise ValueError(
            f"side table {key!r} needs a column {key!r} of ids and at least one more; it has "
            f"{format_names(table.column_names)}"
        )
    return table.rename_columns(
        [name if name == key else f"{key}.{name}" for name in table.column_names]
    )


def _checked_ids(key: str, table: pa.Table) -> Vocabulary:
    blank = Vocabulary(key, False, pa.array([], pa.int64()))
    ids, _ = blank.ids_in(as_contiguous(table[key]))
    keys, present = to_keys(ids)
    if not present.all():
        raise ValueError(
            f"side table {key!r} has no id in row {np.argmin(present) + 1:,} (counting from 1)"
        )
    if (repeats := np.flatnonzero(KeyIndex().insert(keys) != np.arange(len(keys)))).size:
        raise ValueError(
            f"side table {key!r} has the id {ids[repeats[0]].as_py()!r} again in row "
            f"{repeats[0] + 1:,} (counting from 1); each id needs one row"
        )
    return replace(blank, ids=ids)


def _roles_of(settings: EncodingSettings, columns: list[str]) -> EncodingSettings:
    roles: Any = {
        role: tuple(name for name in getattr(settings, role) if name in columns) for role in ROLES
    }
    return replace(settings, **roles)


@dataclass(frozen=True, eq=False)
class JoinedEncoder(TableEncoder):
    """`parts` are the table's own, then each side's."""

    sides: list[SideTable] = field()
    left_out: tuple[str, ...] = ()
    """The names of sides that `encode` does not join, for a solver that reads them by id."""

    @classmethod
    def from_sides(cls, own: TableEncoder, sides: list[SideTable]) -> "JoinedEncoder":
        return cls(
            [
                part
                for encoder in (own, *(side.encoder for side in sides))
                for part in encoder.column_encoders
            ],
            sides,
        )

    @classmethod
    def fit_joined(
        cls,
        table: pa.Table,
        side_tables: Any,
        targets: np.ndarray,
        settings: EncodingSettings,
        n_threads: int,
    ) -> "JoinedEncoder":
        tables = {
            key: _side_table(key, data, None)
            for key, data in _checked_keys(side_tables, table.column_names)
        }
        side_names = [
            name for key, side in tables.items() for name in side.column_names if name != key
        ]
        if clashes := sorted(set(side_names) & set(table.column_names)):
            raise ValueError(
                f"the table has a column named like a side table's: {format_names(clashes)}"
            )
        settings.declared_roles(table.column_names + side_names)
        own_settings = _roles_of(settings, table.column_names)
        own = TableEncoder.fit(
            table,
            targets,
            replace(own_settings, categorical=(*own_settings.categorical, *tables)),
            n_threads,
        )
        sides = []
        for key, side in tables.items():
            if is_list(table[key].type):
                raise ValueError(f"side table {key!r} cannot join a column of lists")
            places = np.maximum(
                _checked_ids(key, side).encode(as_contiguous(table[key])).codes - 1, 0
            )
            sums, counts = (
                np.bincount(places, weights, side.num_rows + 1)[1:] for weights in (targets, None)
            )
            hints = (sums + targets.mean()) / (counts + 1)
            columns = side.drop_columns(key)
            # A value in one side row only would repeat its id.
            side_settings = replace(_roles_of(settings, columns.column_names), min_frequency=None)
            sides.append(
                SideTable.from_table(
                    key, side, TableEncoder.fit(columns, hints, side_settings, n_threads)
                )
            )
        return cls.from_sides(own, sides)

    @cached_property
    def inputs(self) -> TableEncoder:
        n_joined = sum(len(side.encoder.column_encoders) for side in self.sides)
        return TableEncoder(self.column_encoders[: len(self.column_encoders) - n_joined])

    @property
    def tables(self) -> list[SideTable]:
        """The sides that the user gave."""
        return [side for side in self.sides if not side.is_history]

    @property
    def n_columns(self) -> int:
        return self.inputs.n_columns

    def prepare(self, data: Any) -> pa.Table:
        return self.inputs.prepare(data)

    def with_side_tables(self, side_tables: Any) -> "JoinedEncoder":
        """The same features, with other side tables in the place of some."""
        given = dict(_checked_keys(side_tables, [side.key for side in self.tables]))
        sides = [
            SideTable.from_table(
                side.key, _side_table(side.key, given[side.key], side.encoder), side.encoder
            )
            if side.name in given
            else side
            for side in self.sides
        ]
        return replace(self, sides=sides)

    def grow(
        self, table: pa.Table, settings: EncodingSettings
    ) -> tuple["JoinedEncoder", np.ndarray]:
        own, new_to_old = self.inputs.grow(table, settings)
        joined = np.arange(self.inputs.n_features, self.n_features)
        return self.from_sides(own, self.sides), np.concatenate([new_to_old, joined])

    def key_part(self, side: SideTable) -> tuple[int, ColumnEncoder]:
        return next(
            (number, part)
            for number, part in enumerate(self.column_encoders)
            if part.column == side.key
        )

    def by_id(self, side: SideTable) -> sparse.csr_array:
        """For each feature of the side's key, which must be a vocabulary, its side features."""
        vocabulary = self.key_part(side)[1]
        assert isinstance(vocabulary, Vocabulary)
        rows = side.rows.take(np.append([0] * FIRST_ID, side.find_rows(vocabulary.ids)))
        earlier = self.sides[: self.sides.index(side)]
        first = self.inputs.n_features + sum(other.encoder.n_features for other in earlier)
        return rows._replace(features=rows.features + first).to_matrix(self.n_features)

    def encode_span(self, table: pa.Table, span: tuple[int, int], with_fields: bool) -> Rows:
        own = self.inputs.encode_span(table, span, with_fields=False)
        blocks, has_values = [own.to_matrix(self.inputs.n_features)], own.values is not None
        for side in self.sides:
            if side.name in self.left_out:
                blocks.append(sparse.csr_array((own.n_rows, side.encoder.n_features), dtype="f4"))
                continue
            rows = side.rows.take(side.find_rows(as_contiguous(table[side.key][slice(*span)])))
            blocks.append(rows.to_matrix(side.encoder.n_features))
            has_values |= rows.values is not None
        joined = sparse.hstack(blocks, format="csr")
        rows = Rows.from_matrix(joined, self._fields if with_fields else None)
        return rows if has_values else rows._replace(values=None)

    @cached_property
    def _fields(self) -> np.ndarray:
        return self.fields

    def chunk_rows(self, table: pa.Table) -> int:
        joined = sum(len(side.rows.features) / side.rows.n_rows for side in self.sides)
        return min(super().chunk_rows(table), max(1, int((1 << 21) / joined)))


def _checked_keys(side_tables: Any, known: list[str]) -> list[tuple[str, Any]]:
    if not isinstance(side_tables, Mapping):
        raise TypeError("side_tables must be a dict from a column's name to the table of its ids")
    if unknown := [key for key in side_tables if str(key) not in known]:
        raise ValueError(
            f"side_tables names {format_names(unknown)}, but only {format_names(known)} can have one"
        )
    return [(str(key), data) for key, data in side_tables.items()]
