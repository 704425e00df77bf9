"""Encode tables: each column is a field, made of one or more parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import (
    RARE,
    ColumnEncoder,
    EncodedColumn,
    EncodingSettings,
    Vocabulary,
    fit_column,
)
from fieldwise.encoding.tables import CellError, as_contiguous, as_table
from fieldwise.kernels.rows import MAX_FEATURES, MAX_FIELDS, NO_FIELDS, Rows, concatenate_rows
from fieldwise.kernels.threads import map_in_order, run_all, split_range

_CHUNK_ROWS = 1 << 15


def check_column_count(n_columns: int) -> None:
    if not 0 < n_columns <= MAX_FIELDS:
        raise ValueError(f"the table has {n_columns:,} columns, not 1 to {MAX_FIELDS:,}")


@dataclass(frozen=True, eq=False)
class TableEncoder:
    column_encoders: list[ColumnEncoder]
    """In the order of their features, with a column's parts side by side."""
    sides: Sequence[Any] = field(default=(), init=False)

    has_fields = is_imported = False

    @property
    def parts(self) -> list[ColumnEncoder]:
        return self.column_encoders

    def __post_init__(self) -> None:
        if self.n_features > MAX_FEATURES:
            raise ValueError(
                f"the columns give {self.n_features:,} features, and the limit is "
                f"{MAX_FEATURES:,}: raise min_frequency or lower hash_size"
            )

    @classmethod
    def fit(
        cls, table: pa.Table, targets: np.ndarray, settings: EncodingSettings, n_threads: int
    ) -> "TableEncoder":
        check_column_count(table.num_columns)
        roles = settings.declared_roles(table.column_names)

        def plan(name: str) -> list[ColumnEncoder]:
            typed_role = "categorical" if pa.types.is_dictionary(table[name].type) else None
            role = roles.get(name, typed_role)
            return fit_column(name, as_contiguous(table[name]), role, targets, settings)

        return cls(
            [part for parts in run_all(plan, table.column_names, n_threads) for part in parts]
        )

    def grow(
        self, table: pa.Table, settings: EncodingSettings
    ) -> tuple["TableEncoder", np.ndarray]:
        """An encoder that knows the new ids too, and the old feature that each of its own was."""
        parts = [
            part.grow(as_contiguous(table[part.column]), settings.min_frequency)
            if isinstance(part, Vocabulary)
            else part
            for part in self.column_encoders
        ]
        return self.with_parts(parts)

    def with_parts(self, parts: list[ColumnEncoder]) -> tuple["TableEncoder", np.ndarray]:
        """As `extended`, given the grown parts."""
        new_to_old = []
        for old, new, offset in zip(self.column_encoders, parts, self.offsets, strict=False):
            codes = np.arange(new.n_features)
            new_to_old.append(offset + np.where(codes < old.n_features, codes, RARE))
        return TableEncoder(parts), np.concatenate(new_to_old)

    @property
    def inputs(self) -> "TableEncoder":
        """The encoder of the columns that rows must bring: all, but for side tables."""
        return self

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each part's first feature, then the number of features."""
        return np.cumsum([0, *(part.n_features for part in self.column_encoders)])

    @property
    def n_features(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def field_names(self) -> list[str]:
        return list(dict.fromkeys(part.column for part in self.column_encoders))

    @property
    def n_columns(self) -> int:
        return len(self.field_names)

    @cached_property
    def column_encoder_fields(self) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(self.field_names)}
        return np.array([numbers[part.column] for part in self.column_encoders], np.int16)

    @property
    def fields(self) -> np.ndarray:
        """Each feature's field."""
        return np.repeat(self.column_encoder_fields, np.diff(self.offsets))

    @property
    def input_columns(self) -> list[str]:
        return self.inputs.field_names

    @property
    def file_width(self) -> int:
        return self.n_columns

    @property
    def field_sources(self) -> np.ndarray:
        keys = {name: side.key for side in self.sides for name in side.encoder.field_names}
        positions = {name: position for position, name in enumerate(self.input_columns)}
        return np.array([positions[keys.get(name, name)] for name in self.field_names], np.int32)

    @property
    def centres(self) -> np.ndarray:
        return np.broadcast_to(0.0, self.n_features)

    @property
    def multipliers(self) -> np.ndarray:
        return np.broadcast_to(1.0, self.n_features)

    @property
    def centred(self) -> np.ndarray:
        return np.zeros(0, np.intp)

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        return self.input_columns, self.field_sources[self.fields]

    def names(self) -> list[str]:
        return self.feature_names()

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        if features is None:
            return [name for encoder in self.column_encoders for name in encoder.names()]
        names = np.empty(len(features), object)
        positions = self.offsets.searchsorted(features, "right") - 1
        for position in np.unique(positions):
            places = np.flatnonzero(positions == position)
            codes = features[places] - self.offsets[position]
            names[places] = self.column_encoders[position].names_at(codes)
        return names.tolist()

    def feature_labels(self, field: str) -> list[Any]:
        encoders = [encoder for encoder in self.column_encoders if encoder.column == field]
        return [label for encoder in encoders for label in encoder.labels()]

    def with_side_tables(self, side_tables: Any) -> "TableEncoder":
        raise ValueError("side_tables can only replace those that the model was fitted with")

    def to_matrix(self, table: pa.Table) -> sparse.csr_array:
        return self.encode(table, with_fields=False).to_matrix(self.n_features)

    def describe(self) -> dict[str, str]:
        """How each column is read."""
        readings: dict[str, list[str]] = {name: [] for name in self.field_names}
        for part in self.column_encoders:
            readings[part.column].append(part.describe())
        return {name: ", ".join(texts) for name, texts in readings.items()}

    def prepare(self, data: Any) -> pa.Table:
        """Check users' data, and give it the form that `encode` takes."""
        return as_table(data, self.field_names)

    def chunk_rows(self, table: pa.Table) -> int:
        return _CHUNK_ROWS

    def encode(self, table: pa.Table, with_fields: bool, n_threads: int = 1) -> Rows:
        def encode_chunk(span: tuple[int, int]) -> Rows:
            return self.encode_span(table, span, with_fields)

        chunks = split_range(table.num_rows, _CHUNK_ROWS) or [(0, 0)]
        return concatenate_rows(map_in_order(encode_chunk, chunks, n_threads), table.num_rows)

    def encode_span(self, table: pa.Table, span: tuple[int, int], with_fields: bool) -> Rows:
        start, stop = span
        columns = {name: as_contiguous(table[name][start:stop]) for name in self.field_names}
        try:
            entries = [part.encode(columns[part.column]) for part in self.column_encoders]
        except CellError as error:
            raise CellError(error.column, error.row + start, error.problem) from None
        is_regular = len(self.column_encoders) == self.n_columns and all(
            part.lengths is None for part in entries
        )
        return self._interleaved(entries, stop - start, with_fields and not is_regular)

    def _interleaved(self, entries: list[EncodedColumn], n_rows: int, with_fields: bool) -> Rows:
        """Turn the parts' columns of entries into rows."""
        lengths = np.zeros(n_rows + 1, np.int64)
        lengths[1:] = sum(1 if part.lengths is None else part.lengths for part in entries)
        starts = np.cumsum(lengths)
        features = np.empty(starts[-1], np.int32)
        has_values = any(part.values is not None for part in entries)
        values = np.ones(len(features), np.float32) if has_values else None
        fields = np.empty(len(features), np.int16) if with_fields else NO_FIELDS
        cursors = starts[:-1].copy()
        has_lists = any(part.lengths is not None for part in entries)
        for index, part in enumerate(entries):
            places: Any = slice(index, None, len(entries))
            if part.lengths is not None:
                firsts = np.cumsum(part.lengths) - part.lengths
                places = np.repeat(cursors - firsts, part.lengths) + np.arange(len(part.codes))
                cursors = cursors + part.lengths
            elif has_lists:
                places, cursors = cursors, cursors + 1
            features[places] = part.codes + int(self.offsets[index])
            if values is not None and part.values is not None:
                values[places] = part.values
            if with_fields:
                fields[places] = self.column_encoder_fields[index]
        return Rows(starts, features, values, fields)
