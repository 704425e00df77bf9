"""Encode NumPy and SciPy matrices: each column is one real feature.

Columns are brought to unit size, so that training is stable whatever their units. The public
weights have that scaling folded back in.


Read a dense matrix in one pass over its cells, where NumPy would take eight."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from fieldwise.encoding.tables import as_table, has_column_names
from fieldwise.kernels.compiling import kernel
from fieldwise.kernels.memory import as_readonly
from fieldwise.kernels.rows import (
    MAX_FEATURES,
    MAX_FIELDS,
    NO_FIELDS,
    Rows,
    count_features,
    unsigned,
)
from fieldwise.kernels.threads import split_range

Matrix: TypeAlias = np.ndarray | sparse.csr_array | sparse.csr_matrix
_MOST_CENTRED = 2048
"""Folding centres into the weights takes the square of this in memory."""


def as_matrix(data: Any) -> Matrix:
    """`data` as a dense or CSR matrix of floats, with no copy if it is one."""
    from sklearn.utils import check_array  # slow to import, and files do without it

    if has_column_names(data):
        data = np.column_stack([column.to_numpy() for column in as_table(data).columns])
    if sparse.issparse(data):
        require_whole(data)
    matrix = check_array(
        data, accept_sparse="csr", dtype=["f8", "f4"], ensure_all_finite=False, input_name="X"
    )
    if matrix.shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {matrix.shape[1]:,} columns, and the limit is {MAX_FEATURES:,}")
    return matrix


def require_whole(matrix: Any) -> None:
    """SciPy checks little when it builds a matrix, and its conversions trust the indices.

    The columns of a CSR matrix are left to `_survey`, which reads them anyway.
    """
    try:
        if matrix.format == "csr":
            starts, n_entries = matrix.indptr, min(len(matrix.indices), len(matrix.data))
            n_rows = matrix.shape[0] if matrix.ndim == 2 else 1
            is_whole = starts.shape == (n_rows + 1,) and starts[0] == 0 and starts[-1] <= n_entries
            if not is_whole or (starts[1:] < starts[:-1]).any():
                raise ValueError("its indptr does not fit its entries")
        elif matrix.format in ("csc", "bsr"):
            copy(matrix).check_format(full_check=True)  # it may replace the arrays
            if (np.diff(matrix.indptr) < 0).any():  # which SciPy skips if there are no entries
                raise ValueError("its indptr does not fit its entries")
        elif matrix.format == "coo":
            sparse.coo_array((matrix.data, matrix.coords), matrix.shape)
    except ValueError as error:
        raise ValueError(f"X is a damaged sparse matrix: {error}") from None


@dataclass(frozen=True, eq=False)
class MatrixEncoder:
    """Feature i is (column i - `centres[i]`) / `scales[i]`, in the field `fields[i]`."""

    fields: np.ndarray
    field_names: list[str]
    centres: np.ndarray
    scales: np.ndarray
    """0 marks a column that has held only zeros so far, and counts as 1."""

    input_columns = None
    column_encoders = sides = ()
    has_fields = is_imported = False

    @classmethod
    def fit(cls, matrix: Matrix, fields: Any, centre: bool) -> "MatrixEncoder":
        """`centre` allows shifting columns, which only linear terms can make up for."""
        n_columns = matrix.shape[1]
        if fields is None and (sparse.issparse(matrix) or n_columns > MAX_FIELDS):
            labels, numbers = ["x"], np.zeros(n_columns, np.intp)
        elif fields is None:
            labels, numbers = [f"x{column}" for column in range(n_columns)], np.arange(n_columns)
        elif np.shape(fields) != (n_columns,):
            raise ValueError(
                f"fields has {np.size(fields):,} items, but X has {n_columns:,} columns"
            )
        else:
            distinct = np.unique(fields)
            labels, numbers = list(map(str, distinct.tolist())), np.searchsorted(distinct, fields)
        if len(labels) > MAX_FIELDS:
            raise ValueError(f"there are {len(labels):,} fields, and the limit is {MAX_FIELDS:,}")
        zeros = np.zeros(n_columns)
        return cls(numbers.astype(np.int16), labels, zeros, zeros)._scaled_for(matrix, centre)

    def grow(self, matrix: Matrix, settings: object) -> tuple["MatrixEncoder", np.ndarray]:
        """An encoder that has scales for the columns first used in `matrix`."""
        return self._scaled_for(matrix, centre=False), np.arange(self.n_features)

    def _scaled_for(self, matrix: Matrix, centre: bool) -> "MatrixEncoder":
        moments, ones = np.zeros((self.n_features, 3)), np.zeros(self.n_features, np.int64)
        for span in split_range(matrix.shape[0], self.chunk_rows(matrix)):
            if isinstance(matrix, np.ndarray):
                add_moments(matrix, span, moments)
                continue
            _, columns, values = _entries(matrix, span)
            if values is None:
                count_features(as_readonly(columns), ones)
            else:
                _add_moments(as_readonly(columns), as_readonly(values), moments)
        counts, sums, squares = moments.T + ones
        scales = np.sqrt(squares / np.maximum(1, counts))
        if not np.isfinite(scales).all():
            raise ValueError(f"column {np.argmax(scales)} of X holds numbers too large to square")
        centres = self.centres.copy()
        # Sparse columns stay sparse; the rest train far better around their means.
        filled = np.flatnonzero((counts >= 0.9 * matrix.shape[0]) & (counts != sums) & centre)
        if 0 < len(filled) <= _MOST_CENTRED:
            step = -(-matrix.shape[0] // 20_000)
            cells = matrix[::step][:, filled].astype(np.float64)
            cells = cells if isinstance(cells, np.ndarray) else cells.toarray()
            means = sums[filled] / matrix.shape[0]
            # A sample, since the sums of squares lose the spread of a column such as a time stamp.
            spreads = np.sqrt(np.mean((cells - means) ** 2, axis=0))
            shifted = (np.abs(means) > 0.3 * spreads) & (spreads > 1e-12 * scales[filled])
            shifted &= np.ptp(cells, axis=0) > 0
            centres[filled[shifted]], scales[filled[shifted]] = means[shifted], spreads[shifted]
        return replace(self, centres=centres, scales=np.where(self.scales > 0, self.scales, scales))

    @property
    def n_features(self) -> int:
        return len(self.fields)

    @property
    def n_columns(self) -> int:
        return len(self.fields)

    @cached_property
    def multipliers(self) -> np.ndarray:
        return 1 / np.where(self.scales > 0, self.scales, 1)

    @cached_property
    def centred(self) -> np.ndarray:
        return np.flatnonzero(self.centres)

    @cached_property
    def _is_identity(self) -> bool:
        return bool((self.multipliers == 1).all())

    @property
    def file_width(self) -> int:
        return self.n_features

    @property
    def inputs(self) -> "MatrixEncoder":
        return self

    @property
    def offsets(self) -> np.ndarray:
        return np.zeros(1, np.int64)

    @property
    def column_encoder_fields(self) -> np.ndarray:
        return np.zeros(0, np.int16)

    @property
    def field_sources(self) -> np.ndarray:
        return np.arange(len(self.field_names))

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        return self.feature_names(), np.arange(self.n_features)

    def names(self) -> list[str]:
        return self.feature_names()

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        columns = range(self.n_features) if features is None else features.tolist()
        return [f"x{column}" for column in columns]

    def feature_labels(self, field: str) -> list[Any]:
        return self.feature_names(np.flatnonzero(self.fields == self.field_names.index(field)))

    def with_side_tables(self, side_tables: Any) -> "MatrixEncoder":
        raise ValueError("side_tables can only replace those that the model was fitted with")

    def to_matrix(self, data: Any) -> sparse.csr_array:
        return sparse.csr_array(data)

    def describe(self) -> dict[str, str]:
        counts = np.bincount(self.fields, minlength=len(self.field_names)).tolist()
        readings = [f"{count:,} real values" if count != 1 else "a real value" for count in counts]
        return dict(zip(self.field_names, readings, strict=True))

    def prepare(self, data: Any) -> Matrix:
        return as_matrix(data)

    def encode(self, matrix: Matrix, with_fields: bool, n_threads: int = 1) -> Rows:
        return self.encode_span(matrix, (0, matrix.shape[0]), with_fields)

    def encode_span(self, matrix: Matrix, span: tuple[int, int], with_fields: bool) -> Rows:
        starts, features, values = self._scaled_entries(matrix, span)
        fields = NO_FIELDS
        if with_fields and not _is_regular(starts, features, self.fields, len(self.field_names)):
            fields = self.fields[features]
        return Rows(starts, features, values, fields)

    def _scaled_entries(
        self, matrix: Matrix, span: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        if isinstance(matrix, np.ndarray):
            return scaled_entries(matrix, span, self.centres, self.multipliers)
        starts, features, values = _entries(matrix, span, self.centres, self.centred)
        if not self._is_identity:
            values = self.multipliers[features] * (1 if values is None else values)
        if values is not None:
            with np.errstate(over="ignore"):  # an infinite value gives a score that is refused
                values = values.astype(np.float32)
        return starts, np.require(features, np.int32, ["C", "W"]), values

    def chunk_rows(self, matrix: Matrix) -> int:
        """Rows whose entries stay in the cache between checking and scoring."""
        per_row = matrix.size / matrix.shape[0]  # a sparse matrix counts only its entries
        return int((1 << 18) / max(1, per_row))


def _entries(
    matrix: sparse.csr_array | sparse.csr_matrix,
    span: tuple[int, int],
    centres: np.ndarray | None = None,
    centred: np.ndarray | tuple[()] = (),
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The checked (starts, columns, values) of some rows; values are None if all are 1."""
    first, stop = span
    entries = slice(matrix.indptr[first], matrix.indptr[stop])
    starts = matrix.indptr[first : stop + 1].astype(np.int64) - entries.start
    columns, values = matrix.indices[entries], matrix.data[entries]
    n_outside, n_unsorted, n_not_one = _survey(
        starts, as_readonly(columns), as_readonly(values), matrix.shape[1]
    )
    if n_outside:
        raise ValueError("X is a damaged sparse matrix: an index lies outside its columns")
    if n_not_one and not np.isfinite(values).all():
        entry = np.argmin(np.isfinite(values))
        row = first + int(np.searchsorted(starts, entry, "right")) - 1
        raise not_finite(values[entry], row, columns[entry])
    if n_unsorted or len(centred):
        shape = (stop - first, matrix.shape[1])
        tidy = sparse.csr_array((values, columns, starts), shape, dtype=np.float64, copy=True)
        tidy.sum_duplicates()
        if len(centred):
            tidy = tidy - sparse.csr_array(np.ones((shape[0], 1))) @ sparse.csr_array([centres])
        return tidy.indptr.astype(np.int64), tidy.indices, tidy.data
    return starts, columns, values if n_not_one else None


@kernel
def _survey(starts: Any, columns: Any, values: Any, n_columns: int) -> tuple[int, int, int]:
    """Count entries out of range, out of order or repeated, and other than 1, at memory speed."""
    n_outside = n_unsorted = n_not_one = 0
    for entry in range(len(columns)):
        n_outside += bool(unsigned(columns[entry]) >= unsigned(n_columns))
        n_not_one += values[entry] != 1
    for entry in range(len(columns) - 1):
        n_unsorted += columns[entry] >= columns[entry + 1]
    for row in range(1, len(starts) - 1):
        if starts[row - 1] < starts[row] < len(columns):
            n_unsorted -= columns[starts[row] - 1] >= columns[starts[row]]
    return n_outside, n_unsorted, n_not_one


@kernel
def _is_regular(starts: Any, features: Any, fields: Any, n_fields: int) -> bool:
    for row in range(len(starts) - 1):
        if starts[row + 1] - starts[row] != n_fields:
            return False
        for field in range(n_fields):
            if fields[unsigned(features[unsigned(starts[row] + field)])] != field:
                return False
    return True


@kernel
def _add_moments(columns: Any, values: Any, moments: Any) -> None:
    for entry in range(len(columns)):
        column, value = unsigned(columns[entry]), np.float64(values[entry])
        moments[column, 0] += value != 0
        moments[column, 1] += value
        moments[column, 2] += value * value


def not_finite(value: float, row: int, column: int) -> ValueError:
    return ValueError(
        f"X holds {'NaN' if np.isnan(value) else 'infinity'} at [{row}, {column}]. A matrix "
        "must be finite; a table with named columns may have missing cells"
    )


def scaled_entries(
    matrix: np.ndarray, span: tuple[int, int], centres: np.ndarray, multipliers: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """(starts, columns, values) of the cells off their centres; values are None if all are 1."""
    cells = as_readonly(matrix[slice(*span)])
    starts = np.zeros(len(cells) + 1, np.int64)
    # Room that stays unused costs no memory.
    columns, values = np.empty(cells.size, np.int32), np.empty(cells.size, np.float32)
    _scale_dense(cells, as_readonly(centres), as_readonly(multipliers), starts, columns, values)
    columns, values = columns[: starts[-1]], values[: starts[-1]]
    low, high = values.min(initial=1), values.max(initial=1)
    if not (np.isfinite(low) and np.isfinite(high)):
        _require_finite(cells, span[0])  # a cell that only overflows gives a score that is refused
    return starts, columns, None if low == high else values


def add_moments(matrix: np.ndarray, span: tuple[int, int], moments: np.ndarray) -> None:
    """`moments` has a row for each column: its count of non-zeros, sum and sum of squares."""
    cells = as_readonly(matrix[slice(*span)])
    _add_dense_moments(cells, moments)
    if not np.isfinite(moments).all():
        _require_finite(cells, span[0])


def _require_finite(cells: np.ndarray, first_row: int) -> None:
    for row, column in np.argwhere(~np.isfinite(cells))[:1].tolist():
        raise not_finite(cells[row, column], first_row + row, column)


@kernel
def _scale_dense(
    cells: Any, centres: Any, multipliers: Any, starts: Any, columns: Any, values: Any
) -> None:
    entry = 0
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = cells[row, column] - centres[column]
            columns[unsigned(entry)], values[unsigned(entry)] = column, value * multipliers[column]
            entry += value != 0
        starts[row + 1] = entry


@kernel
def _add_dense_moments(cells: Any, moments: Any) -> None:
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = np.float64(cells[row, column])
            moments[column, 0] += value != 0
            moments[column, 1] += value
            moments[column, 2] += value * value
