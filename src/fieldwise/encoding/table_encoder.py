"""Encode tables: each column is a field, whose features come from one or more column encoders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import RARE, ColumnEncoder, EncodedColumn, Vocabulary
from fieldwise.encoding.roles import EncodingSettings, fit_column, grow_vocabulary
from fieldwise.encoding.tables import CellError, as_contiguous, as_table
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import (
    MAX_FEATURES,
    MAX_FIELDS,
    NO_FIELDS,
    Rows,
    concatenate_rows,
    unsigned,
)
from fieldwise.kernels.threads import map_in_order, run_all, split_range

_CHUNK_ROWS = 1 << 15
_NO_VALUES, _NO_LENGTHS = np.zeros(0, np.float32), np.zeros(0, np.int64)


def check_column_count(n_columns: int) -> None:
    if not 0 < n_columns <= MAX_FIELDS:
        raise ValueError(f"the table has {n_columns:,} columns, not 1 to {MAX_FIELDS:,}")


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """The `Encoder` of tables. That protocol documents its members."""

    column_encoders: list[ColumnEncoder]
    """In the order of their features; those of one column are adjacent."""
    sides: Sequence[Any] = field(default=(), init=False)
    """Only a `JoinedEncoder` has side tables."""

    has_fixed_width = True
    has_fields = is_imported = False
    centred = np.zeros(0, np.intp)

    def __post_init__(self) -> None:
        if self.n_features > MAX_FEATURES:
            raise ValueError(
                f"the columns give {self.n_features:,} features, and the limit is "
                f"{MAX_FEATURES:,}: raise min_frequency or lower hash_size"
            )

    # Fitting

    @staticmethod
    def fit(
        table: pa.Table, targets: np.ndarray, settings: EncodingSettings, n_threads: int
    ) -> TableEncoder:
        """Fit the encoders of each column; `fit_column` says what `targets` are for."""
        check_column_count(table.num_columns)
        roles = settings.check_roles(table.column_names)
        settings = settings.adapt_to(table.schema, table.num_rows)

        def fit_named(name: str) -> list[ColumnEncoder]:
            default_role = "categorical" if pa.types.is_dictionary(table[name].type) else None
            role = roles.get(name, default_role)
            return fit_column(name, as_contiguous(table[name]), role, targets, settings)

        by_column = run_all(fit_named, table.column_names, n_threads)
        return TableEncoder([encoder for encoders in by_column for encoder in encoders])

    def grow(self, table: pa.Table, settings: EncodingSettings) -> tuple[TableEncoder, np.ndarray]:
        grown = [
            grow_vocabulary(encoder, as_contiguous(table[encoder.column]), settings)
            if isinstance(encoder, Vocabulary)
            else encoder
            for encoder in self.column_encoders
        ]
        return self.with_grown(grown)

    def with_grown(self, grown: list[ColumnEncoder]) -> tuple[TableEncoder, np.ndarray]:
        """Return the encoder of the `grown` column encoders, and its `new_to_old` map.

        A new id maps to the rare feature of its column, which encoded it so far.
        """
        new_to_old = []
        for old, new, offset in zip(self.column_encoders, grown, self.offsets, strict=False):
            codes = np.arange(new.n_features)
            new_to_old.append(offset + np.where(codes < old.n_features, codes, RARE))
        return TableEncoder(grown), np.concatenate(new_to_old)

    def with_side_tables(self, side_tables: Any) -> TableEncoder:
        raise ValueError("side_tables can only replace those that the model was fitted with")

    # Encoding

    def prepare(self, data: Any) -> pa.Table:
        return as_table(data, self.input_columns)

    def chunk_rows(self, table: pa.Table) -> int:
        return _CHUNK_ROWS

    def to_matrix(self, table: pa.Table) -> sparse.csr_array:
        return self.encode(table, with_fields=False).to_matrix(self.n_features)

    def encode(self, table: pa.Table, with_fields: bool, n_threads: int = 1) -> Rows:
        encode_chunk = partial(self.encode_span, table, with_fields=with_fields)
        spans = split_range(table.num_rows, _CHUNK_ROWS) or [(0, 0)]
        return concatenate_rows(map_in_order(encode_chunk, spans, n_threads), table.num_rows)

    def encode_span(self, table: pa.Table, span: tuple[int, int], with_fields: bool) -> Rows:
        start, stop = span
        cells = {name: as_contiguous(table[name][start:stop]) for name in self.field_names}
        try:
            columns = [encoder.encode(cells[encoder.column]) for encoder in self.column_encoders]
        except CellError as error:
            raise CellError(error.column, error.row + start, error.problem) from None
        return self._interleave(columns, stop - start, with_fields)

    def _interleave(self, columns: list[EncodedColumn], n_rows: int, with_fields: bool) -> Rows:
        """Transpose encoded columns into rows."""
        has_lengths = any(column.lengths is not None for column in columns)
        has_values = any(column.values is not None for column in columns)
        # Rows with one entry per field need no array of fields.
        with_fields = with_fields and (has_lengths or len(columns) != self.n_columns)
        lengths = np.zeros(n_rows + 1, np.int64)
        lengths[1:] = sum(1 if column.lengths is None else column.lengths for column in columns)
        starts = np.cumsum(lengths)
        features = np.empty(starts[-1], np.int32)
        values = np.ones(len(features), np.float32) if has_values else None
        fields = np.empty(len(features), np.int16) if with_fields else NO_FIELDS
        cursors = starts[:-1].copy()  # each row's next free entry
        out_values = _NO_VALUES if values is None else values
        layout = self.offsets.tolist(), self.column_encoder_fields.tolist()
        for column, offset, field_number in zip(columns, *layout, strict=False):
            _append_column(
                as_readonly(column.codes.astype(np.int32, copy=False)),
                as_readonly(_NO_VALUES if column.values is None else column.values),
                as_readonly(_NO_LENGTHS if column.lengths is None else column.lengths),
                offset,
                field_number,
                Rows(cursors, features, out_values, fields),
            )
        return Rows(starts, features, values, fields)

    # Features and fields

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *(encoder.n_features for encoder in self.column_encoders)])

    @property
    def n_features(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def field_names(self) -> list[str]:
        return list(dict.fromkeys(encoder.column for encoder in self.column_encoders))

    @cached_property
    def column_encoder_fields(self) -> np.ndarray:
        fields = {name: position for position, name in enumerate(self.field_names)}
        return np.array([fields[encoder.column] for encoder in self.column_encoders], np.int16)

    @property
    def fields(self) -> np.ndarray:
        return np.repeat(self.column_encoder_fields, np.diff(self.offsets))

    @property
    def centres(self) -> np.ndarray:
        return np.broadcast_to(0.0, self.n_features)

    @property
    def multipliers(self) -> np.ndarray:
        return np.broadcast_to(1.0, self.n_features)

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        if features is None:
            return [name for encoder in self.column_encoders for name in encoder.feature_names()]
        names = np.empty(len(features), object)
        positions = self.offsets.searchsorted(features, "right") - 1
        for position in np.unique(positions):
            selected = np.flatnonzero(positions == position)
            codes = features[selected] - self.offsets[position]
            names[selected] = self.column_encoders[position].name_codes(codes)
        return names.tolist()

    def feature_labels(self, field: str) -> list[Any]:
        encoders = [encoder for encoder in self.column_encoders if encoder.column == field]
        return [label for encoder in encoders for label in encoder.feature_labels()]

    def describe(self) -> dict[str, str]:
        descriptions: dict[str, list[str]] = {name: [] for name in self.field_names}
        for encoder in self.column_encoders:
            descriptions[encoder.column].append(encoder.describe())
        return {name: ", ".join(texts) for name, texts in descriptions.items()}

    # The input

    @property
    def inputs(self) -> TableEncoder:
        return self

    @property
    def input_columns(self) -> list[str]:
        return self.inputs.field_names

    @property
    def n_columns(self) -> int:
        return len(self.input_columns)

    file_width = n_columns

    @property
    def field_sources(self) -> np.ndarray:
        keys = {name: side.key for side in self.sides for name in side.encoder.field_names}
        positions = {name: position for position, name in enumerate(self.input_columns)}
        return np.array([positions[keys.get(name, name)] for name in self.field_names], np.int32)

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        return self.input_columns, self.field_sources[self.fields]


@kernel
def _append_column(
    codes: Any, values: Any, lengths: Any, offset: int, field: int, out: Any
) -> None:
    """Append an `EncodedColumn` to the rows `out`, whose `starts` are cursors that move on.

    An empty array stands for None.
    """
    source = 0
    for row in range(len(out.starts)):
        first = out.starts[row]
        stop = out.starts[row] = first + (lengths[row] if len(lengths) else 1)
        for target in range(first, stop):
            out.features[unsigned(target)] = offset + codes[unsigned(source)]
            if len(values):
                out.values[unsigned(target)] = values[unsigned(source)]
            if len(out.fields):
                out.fields[unsigned(target)] = field
            source += 1
