"""Encode one row for a model of matrices, or of libsvm and libffm files."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.matrix_encoder import as_float32
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.serving.table_rows import EncodedRow

_FEATURE_NAME = re.compile(r"(?:x|(\d+):)?(\d+)", re.ASCII)


class MatrixRowEncoder:
    """Takes a dict from indices to values, a sequence of numbers, or a sparse matrix of one row."""

    has_values = True

    def __init__(self, encoder: Encoder, with_fields: bool) -> None:
        self._encoder, self._with_fields = encoder, with_fields
        self._find_features: Callable[[Rows, bool], Rows] = (
            encoder.find_features if isinstance(encoder, SparseEncoder) else self._find_columns
        )
        centred = encoder.centred.tolist()
        self._centred_zeros = dict(zip(centred, (-encoder.centres[centred]).tolist(), strict=True))

    def encode(self, row: Any) -> EncodedRow:
        encoder = self._encoder
        keys, values, has_fields = self._parse(row)
        rows = Rows(np.array([0, len(keys)]), keys, values, NO_FIELDS)
        if encoder.is_imported:
            rows = encoder.encode_span(SparseRows([rows], has_fields), (0, 1), self._with_fields)
            return rows.features, rows.values, rows.fields
        rows = self._find_features(rows, has_fields)
        assert rows.values is not None
        sums = self._centred_zeros.copy()
        for feature, value in zip(rows.features.tolist(), rows.values.tolist(), strict=True):
            sums[feature] = sums.get(feature, 0.0) + value
        features = np.fromiter(sums, np.int32, len(sums))
        scaled = np.fromiter(sums.values(), np.float64, len(sums)) * encoder.multipliers[features]
        fields = encoder.fields[features] if self._with_fields else NO_FIELDS
        return features, as_float32(scaled), fields

    def _find_columns(self, rows: Rows, has_fields: bool) -> Rows:
        """Take indices as columns. As in files, those past the last column are dropped."""
        assert rows.values is not None
        columns = rows.features & MAX_INDEX
        is_known = columns < self._encoder.n_features
        return rows._replace(features=columns[is_known], values=rows.values[is_known])

    def _parse(self, row: Any) -> tuple[np.ndarray, np.ndarray, bool]:
        """Return the keys as `SparseRows` has them, the values, and whether keys hold fields."""
        if sparse.issparse(row):
            row = _as_dict(row)
        if isinstance(row, Mapping):
            entries = [_parse_feature(name) for name in row]
            has_field = {field is not None for field, _ in entries}
            if len(has_field) > 1:
                raise ValueError("either every entry of a row has a field, or none")
            keys = np.array([(field or 0) << INDEX_BITS | index for field, index in entries], "i8")
            values, has_fields = np.array(list(row.values()), np.float64), True in has_field
        else:
            values, has_fields = np.array(row, np.float64), False
            width = self._encoder.n_features
            if values.ndim != 1 or (self._encoder.has_fixed_width and len(values) != width):
                raise ValueError(
                    f"a row is a dict of indices and values, or {width:,} numbers; this one has "
                    f"the shape {values.shape}"
                )
            keys = np.flatnonzero(values)
            values = values[keys]
        if values.ndim != 1 or not all(map(math.isfinite, values.tolist())):
            raise ValueError("each value of the row must be a finite number")
        return keys, values, has_fields


def _as_dict(row: Any) -> dict[int, float]:
    if row.shape[:-1] not in ((), (1,)):
        raise ValueError(f"expected one row, and got {row.shape[0]:,}")
    entries = sparse.coo_array(row, copy=True)
    entries.sum_duplicates()
    return dict(zip(entries.coords[-1].tolist(), entries.data.tolist(), strict=True))


def _parse_feature(name: Any) -> tuple[int | None, int]:
    """Return the field, if it is given, and the index."""
    field, index = None, -1
    if isinstance(name, str):
        if match := _FEATURE_NAME.fullmatch(name):
            field, index = None if match[1] is None else int(match[1]), int(match[2])
    elif isinstance(name, tuple):
        field, index = map(operator.index, name) if len(name) == 2 else (None, -1)
    else:
        index = operator.index(name)
    if not (0 <= index <= MAX_INDEX and 0 <= (field or 0) <= MAX_FIELDS):
        raise ValueError(
            f"{name!r} names no feature: use an index such as 3 or 'x3', or with its field, "
            "(1, 3) or '1:3'"
        )
    return field, index
