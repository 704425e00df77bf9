"""Encode one row for a model of matrices or of libsvm and libffm files."""

import math
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_encoder import ImportedEncoder, SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.kernels.rows import MAX_FIELDS, NO_FIELDS, Rows
from fieldwise.serving.table_rows import Entries

_NAME = re.compile(r"(?:x|(\d+):)?(\d+)", re.ASCII)


class MatrixRowEncoder:
    has_values = True

    def __init__(self, encoder: Encoder, with_fields: bool) -> None:
        self._encoder, self._with_fields = encoder, with_fields
        centred = encoder.centred
        self._shifts = dict(
            zip(centred.tolist(), (-encoder.centres[centred]).tolist(), strict=True)
        )

    def encode(self, row: Any) -> Entries:
        encoder = self._encoder
        keys, values, has_fields = self._parsed(row)
        rows = Rows(np.array([0, len(keys)]), keys, values, NO_FIELDS)
        if isinstance(encoder, ImportedEncoder):
            rows = encoder.encode_span(SparseRows([rows], has_fields), (0, 1), self._with_fields)
            return rows.features, rows.values, rows.fields
        if isinstance(encoder, SparseEncoder):
            rows = encoder.known(rows, has_fields)
        else:  # as in files, indices past the last column are left out
            columns = keys & MAX_INDEX
            is_known = columns < encoder.n_features
            rows = rows._replace(features=columns[is_known], values=values[is_known])
        assert rows.values is not None
        sums = self._shifts.copy()
        for feature, value in zip(rows.features.tolist(), rows.values.tolist(), strict=True):
            sums[feature] = sums.get(feature, 0.0) + value
        features = np.fromiter(sums, np.int32, len(sums))
        scaled = np.fromiter(sums.values(), np.float64, len(sums)) * encoder.multipliers[features]
        with np.errstate(over="ignore"):  # an infinite value gives a score that is refused
            scaled = scaled.astype(np.float32)
        return features, scaled, encoder.fields[features] if self._with_fields else NO_FIELDS

    def _parsed(self, row: Any) -> tuple[np.ndarray, np.ndarray, bool]:
        """Keys as `SparseRows` has them, values, and whether the keys hold fields."""
        if sparse.issparse(row):
            row = _as_dict(row)
        if isinstance(row, Mapping):
            entries = [_entry(name) for name in row]
            with_field = {field is not None for field, _ in entries}
            if len(with_field) > 1:
                raise ValueError("either every entry of a row has a field, or none")
            keys = np.array([(field or 0) << INDEX_BITS | at for field, at in entries], np.int64)
            values, has_fields = np.array(list(row.values()), np.float64), True in with_field
        else:
            values, has_fields = np.array(row, np.float64), False
            is_fixed = not isinstance(self._encoder, SparseEncoder)
            if values.ndim != 1 or (is_fixed and len(values) != self._encoder.n_features):
                raise ValueError(
                    f"a row is a dict of indices and values, or {self._encoder.n_features:,} "
                    f"numbers; this one has the shape {values.shape}"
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


def _entry(name: Any) -> tuple[int | None, int]:
    """The field, if any, and the index."""
    field, index = None, -1
    if isinstance(name, str):
        if match := _NAME.fullmatch(name):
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
