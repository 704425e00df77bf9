"""Encode one row of a table, given as a dict."""

from collections.abc import Mapping
from operator import getitem
from typing import Any

import numpy as np

from fieldwise.encoding.column_encoders import FIRST_ID
from fieldwise.encoding.side_tables import JoinedEncoder
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.kernels.rows import NO_FIELDS
from fieldwise.serving.cells import IdFeatures, adder, feature_finder

Entries = tuple[np.ndarray, np.ndarray | None, np.ndarray]
"""A row's int32 features, float32 values and int16 fields, as in `Rows`."""


class TableRowEncoder:
    def __init__(self, encoder: TableEncoder, with_fields: bool) -> None:
        own = encoder.inputs
        placed = list(zip(own.column_encoders, own.offsets.tolist(), strict=False))
        self._encoder, self._columns = encoder, [part.column for part in own.column_encoders]
        self._finders: list[Any] = [feature_finder(*pair) for pair in placed]
        self._adders = [
            adder(*pair) if finder is None else None
            for pair, finder in zip(placed, self._finders, strict=True)
        ]
        self._sides, first = [], own.n_features
        for side in encoder.sides if isinstance(encoder, JoinedEncoder) else []:
            self._sides.append((side, IdFeatures(side.ids, 1 - FIRST_ID), first))
            first += side.encoder.n_features
        self.has_values = any(self._adders) or bool(self._sides)
        self._fields = encoder.fields if with_fields else None

    def encode(self, row: Any) -> Entries:
        try:
            cells = map(row.__getitem__, self._columns)
            if self.has_values:
                features, values = self._with_values(row, cells)
            else:
                features, values = np.fromiter(map(getitem, self._finders, cells), np.int32), None
        except AttributeError, IndexError, KeyError, TypeError:
            features, values = self._as_table(row)
        return features, values, NO_FIELDS if self._fields is None else self._fields.take(features)

    def _with_values(self, row: Any, cells: Any) -> tuple[np.ndarray, np.ndarray | None]:
        own_features: list[int] = []
        own_values: list[float] = []
        for finder, add, cell in zip(self._finders, self._adders, cells, strict=True):
            if add:
                add(cell, own_features, own_values)
            else:
                own_features.append(finder[cell])
                own_values.append(1.0)
        features, values = [np.array(own_features, np.int32)], [np.array(own_values, np.float32)]
        if not self._sides:
            return features[0], values[0]
        for side, finder, first in self._sides:
            rows, number = side.rows, max(finder[row[side.key]], 0)
            entries = slice(*rows.starts[number : number + 2].tolist())
            features.append(rows.features[entries] + first)
            ones = rows.values is None
            values.append(np.ones(len(features[-1]), "f4") if ones else rows.values[entries])  # type: ignore[index]
        return np.concatenate(features, dtype=np.int32), np.concatenate(values, dtype=np.float32)

    def _as_table(self, row: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The batch path reads odd rows too, and tells what is wrong with bad ones."""
        if not (isinstance(row, Mapping) or hasattr(row, "keys")):
            raise TypeError(
                f"a row is a dict from column names to cells, not a {type(row).__name__}"
            ) from None
        try:
            rows = self._encoder.encode_span(self._encoder.prepare([dict(row)]), (0, 1), False)
        except (TypeError, ValueError) as error:
            raise error from None
        values = np.ones(len(rows.features), np.float32) if rows.values is None else rows.values
        return rows.features, values if self.has_values else None
