"""Encode tables: each column is a field, made of one or more parts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from fieldwise.encoding.numbers import CellError
from fieldwise.encoding.parts import RARE, Entries, Part, Vocabulary
from fieldwise.encoding.roles import EncodingSettings, plan_column
from fieldwise.encoding.tables import as_table, contiguous
from fieldwise.kernels.rows import MAX_FEATURES, MAX_FIELDS, NO_FIELDS, Rows, concatenate_rows
from fieldwise.kernels.threads import map_in_order, run_all, split_range

_CHUNK_ROWS = 1 << 15


@dataclass(frozen=True, eq=False)
class TableEncoder:
    parts: list[Part]
    """In the order of their features, with a column's parts side by side."""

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
        if not 0 < table.num_columns <= MAX_FIELDS:
            raise ValueError(
                f"the table has {table.num_columns:,} columns, not 1 to {MAX_FIELDS:,}"
            )
        roles = settings.declared_roles(table.column_names)

        def plan(name: str) -> list[Part]:
            typed_role = "categorical" if pa.types.is_dictionary(table[name].type) else None
            role = roles.get(name, typed_role)
            return plan_column(name, contiguous(table[name]), role, targets, settings)

        return cls(
            [part for parts in run_all(plan, table.column_names, n_threads) for part in parts]
        )

    def extended(
        self, table: pa.Table, settings: EncodingSettings
    ) -> tuple["TableEncoder", np.ndarray]:
        """An encoder that knows the new ids too, and the old feature that each of its own was."""
        parts = [
            part.extended(contiguous(table[part.column]), settings.min_frequency)
            if isinstance(part, Vocabulary)
            else part
            for part in self.parts
        ]
        return self.with_parts(parts)

    def with_parts(self, parts: list[Part]) -> tuple["TableEncoder", np.ndarray]:
        """As `extended`, given the grown parts."""
        new_to_old = []
        for old, new, offset in zip(self.parts, parts, self.offsets, strict=False):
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
        return np.cumsum([0, *(part.n_features for part in self.parts)])

    @property
    def n_features(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def field_names(self) -> list[str]:
        return list(dict.fromkeys(part.column for part in self.parts))

    @property
    def n_columns(self) -> int:
        return len(self.field_names)

    @cached_property
    def part_fields(self) -> np.ndarray:
        numbers = {name: number for number, name in enumerate(self.field_names)}
        return np.array([numbers[part.column] for part in self.parts], np.int16)

    @property
    def fields(self) -> np.ndarray:
        """Each feature's field."""
        return np.repeat(self.part_fields, np.diff(self.offsets))

    def names(self) -> list[str]:
        return [name for part in self.parts for name in part.names()]

    def describe(self) -> dict[str, str]:
        """How each column is read."""
        readings: dict[str, list[str]] = {name: [] for name in self.field_names}
        for part in self.parts:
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
        columns = {name: contiguous(table[name][start:stop]) for name in self.field_names}
        try:
            entries = [part.encode(columns[part.column]) for part in self.parts]
        except CellError as error:
            raise CellError(error.column, error.row + start, error.problem) from None
        is_regular = len(self.parts) == self.n_columns and all(
            part.lengths is None for part in entries
        )
        return self._interleaved(entries, stop - start, with_fields and not is_regular)

    def _interleaved(self, entries: list[Entries], n_rows: int, with_fields: bool) -> Rows:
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
                fields[places] = self.part_fields[index]
        return Rows(starts, features, values, fields)
