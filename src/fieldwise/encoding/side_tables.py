"""Encode a table together with side tables, which describe its ids and are kept in the model.

A side table is encoded once. Its columns become further fields, named like `movie.genre`, and each
row of the main table is joined with the side row of its id. An id without one gets missing values.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import FIRST_ID, Vocabulary
from fieldwise.encoding.ids import to_keys
from fieldwise.encoding.roles import ROLES, EncodingSettings
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, as_table, format_names, is_list
from fieldwise.kernels.key_index import KeyIndex
from fieldwise.kernels.rows import Rows, concatenate_rows

HISTORY, LAST = "(history)", "(last)"
"""The column names of the side tables that hold a user's history and last item."""
_CHUNK_ENTRIES = 1 << 21


@dataclass(frozen=True, eq=False)
class SideTable:
    """An encoded side table."""

    ids: Vocabulary
    """The ids of its rows. The vocabulary's column is the one that the table joins."""
    encoder: TableEncoder
    rows: Rows
    """A row of missing values, then one for each id."""

    @classmethod
    def from_table(cls, key: str, table: pa.Table, encoder: TableEncoder) -> Self:
        columns = table.select(encoder.field_names)
        missing = pa.table({name: pa.nulls(1, columns[name].type) for name in columns.column_names})
        chunks = [encoder.encode(chunk, with_fields=False) for chunk in (missing, columns)]
        return cls(_read_unique_ids(key, table), encoder, concatenate_rows(chunks))

    @property
    def key(self) -> str:
        """The column that the table joins."""
        return self.ids.column

    @property
    def is_history(self) -> bool:
        return self.encoder.field_names[0] in (f"{self.key}.{HISTORY}", f"{self.key}.{LAST}")

    @property
    def name(self) -> str:
        """A name that is unique among a model's side tables."""
        return self.encoder.field_names[0] if self.is_history else self.key

    def find_rows(self, cells: pa.Array) -> np.ndarray:
        """Return each id's position in `rows`, which is 0 for a missing or unknown id."""
        return _find_rows(self.ids, cells)


@dataclass(frozen=True, eq=False)
class JoinedEncoder(TableEncoder):
    """The `Encoder` of a table with side tables, whose column encoders follow the table's."""

    sides: list[SideTable] = field()
    left_out: tuple[str, ...] = ()
    """The names of side tables that `encode` skips, for a solver that joins them itself."""

    @classmethod
    def from_sides(cls, inputs: TableEncoder, sides: list[SideTable]) -> Self:
        joined = [encoder for side in sides for encoder in side.encoder.column_encoders]
        return cls([*inputs.column_encoders, *joined], sides)

    @classmethod
    def fit_joined(
        cls,
        table: pa.Table,
        side_tables: Any,
        targets: np.ndarray,
        settings: EncodingSettings,
        n_threads: int,
    ) -> Self:
        """Fit the encoders of `table` and of the user's `side_tables`."""
        side_tables = check_side_table_keys(side_tables, table.column_names)
        side_tables = {key: _as_side_table(key, data) for key, data in side_tables.items()}
        side_columns = [
            name for key, side in side_tables.items() for name in side.column_names if name != key
        ]
        if clashes := sorted(set(side_columns) & set(table.column_names)):
            raise ValueError(
                f"the table has a column named like a side table's: {format_names(clashes)}"
            )
        settings.check_roles(table.column_names + side_columns)
        main_settings = restrict_roles(settings, table.column_names)
        main_settings = replace(
            main_settings, categorical=(*main_settings.categorical, *side_tables)
        )
        inputs = TableEncoder.fit(table, targets, main_settings, n_threads)
        sides = [
            _fit_side_table(key, side, table[key], targets, settings, n_threads)
            for key, side in side_tables.items()
        ]
        return cls.from_sides(inputs, sides)

    def grow(self, table: pa.Table, settings: EncodingSettings) -> tuple[Self, np.ndarray]:
        inputs, new_to_old = self.inputs.grow(table, settings)
        side_features = np.arange(self.inputs.n_features, self.n_features)
        return self.from_sides(inputs, self.sides), np.concatenate([new_to_old, side_features])

    def with_side_tables(self, side_tables: Any) -> Self:
        keys = [side.key for side in self.sides if not side.is_history]
        side_tables, sides = check_side_table_keys(side_tables, keys), list(self.sides)
        for position, side in enumerate(self.sides):
            if side.name in side_tables:
                table = _as_side_table(side.key, side_tables[side.key], side.encoder.field_names)
                sides[position] = SideTable.from_table(side.key, table, side.encoder)
        return replace(self, sides=sides)

    @cached_property
    def inputs(self) -> TableEncoder:
        n_joined = sum(len(side.encoder.column_encoders) for side in self.sides)
        return TableEncoder(self.column_encoders[: len(self.column_encoders) - n_joined])

    @cached_property
    def _cached_fields(self) -> np.ndarray:
        return self.fields

    def chunk_rows(self, table: pa.Table) -> int:
        entries_per_row = sum(len(side.rows.features) / side.rows.n_rows for side in self.sides)
        return min(super().chunk_rows(table), max(1, int(_CHUNK_ENTRIES / entries_per_row)))

    def encode_span(self, table: pa.Table, span: tuple[int, int], with_fields: bool) -> Rows:
        main = self.inputs.encode_span(table, span, with_fields=False)
        blocks, has_values = [main.to_matrix(self.inputs.n_features)], main.values is not None
        for side in self.sides:
            if side.name in self.left_out:
                blocks.append(sparse.csr_array((main.n_rows, side.encoder.n_features), dtype="f4"))
                continue
            rows = side.rows.take(side.find_rows(as_contiguous(table[side.key][slice(*span)])))
            blocks.append(rows.to_matrix(side.encoder.n_features))
            has_values |= rows.values is not None
        joined = sparse.hstack(blocks, format="csr")
        rows = Rows.from_matrix(joined, self._cached_fields if with_fields else None)
        return rows if has_values else rows._replace(values=None)


def _fit_side_table(
    key: str,
    table: pa.Table,
    key_cells: pa.ChunkedArray,
    targets: np.ndarray,
    settings: EncodingSettings,
    n_threads: int,
) -> SideTable:
    """Fit and encode a side table. `key_cells` and `targets` belong to the main table's rows."""
    if is_list(key_cells.type):
        raise ValueError(f"side table {key!r} cannot join a column of lists")
    # Each id's smoothed mean target serves to infer the roles of the side table's columns.
    rows = _find_rows(_read_unique_ids(key, table), as_contiguous(key_cells))
    sums, counts = (
        np.bincount(rows, weights, table.num_rows + 1)[1:] for weights in (targets, None)
    )
    mean_targets = (sums + targets.mean()) / (counts + 1)
    columns = table.drop_columns(key)
    # The default frequency pools values that occur in one side row, and so only repeat its id.
    settings = replace(
        restrict_roles(settings, columns.column_names), min_frequency=None, keeps_rare_ids=False
    )
    encoder = TableEncoder.fit(columns, mean_targets, settings, n_threads)
    return SideTable.from_table(key, table, encoder)


def _find_rows(ids: Vocabulary, cells: pa.Array) -> np.ndarray:
    return np.maximum(ids.encode(cells).codes - (FIRST_ID - 1), 0).astype(np.int64)


def restrict_roles(settings: EncodingSettings, columns: list[str]) -> EncodingSettings:
    """Keep only the roles that are declared for `columns`."""
    roles: Any = {
        role: tuple(name for name in getattr(settings, role) if name in columns) for role in ROLES
    }
    return replace(settings, **roles)


def check_side_table_keys(side_tables: Any, allowed: list[str]) -> dict[str, Any]:
    """Check the user's dict of side tables, and return it with its keys as text."""
    if not isinstance(side_tables, Mapping):
        raise TypeError("side_tables must be a dict from a column's name to the table of its ids")
    if unknown := [key for key in side_tables if str(key) not in allowed]:
        raise ValueError(
            f"side_tables names {format_names(unknown)}, but only {format_names(allowed)} can "
            "have one"
        )
    return {str(key): data for key, data in side_tables.items()}


def _as_side_table(key: str, data: Any, field_names: list[str] | None = None) -> pa.Table:
    """Convert the columns of some fields, or all columns, and name them `key.column`."""
    index_name = getattr(getattr(data, "index", None), "name", None)
    if key not in getattr(data, "columns", [key]) and index_name == key:
        data = data.reset_index()  # a pandas frame that is indexed by the id
    names = field_names and [key, *(name.removeprefix(f"{key}.") for name in field_names)]
    try:
        table = as_table(data, names)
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


def _read_unique_ids(key: str, table: pa.Table) -> Vocabulary:
    """Read a side table's ids, and check that each row has a different one."""
    empty = Vocabulary.empty(key, is_list=False)
    ids, _ = empty.read_ids(as_contiguous(table[key]))
    keys, is_present = to_keys(ids)
    if not is_present.all():
        raise ValueError(
            f"side table {key!r} has no id in row {np.argmin(is_present) + 1:,} (counting from 1)"
        )
    if (repeats := np.flatnonzero(KeyIndex().insert(keys) != np.arange(len(keys)))).size:
        raise ValueError(
            f"side table {key!r} has the id {ids[repeats[0]].as_py()!r} again in row "
            f"{repeats[0] + 1:,} (counting from 1); each id needs one row"
        )
    return replace(empty, ids=ids)
