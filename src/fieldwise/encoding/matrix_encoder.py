"""Encode NumPy and SciPy matrices: each column is one real feature.

Columns are scaled to a root mean square of 1, and dense ones are centred, so that training is
stable whatever their units. The public weights have that transform folded back in.

*Moments* are an array with a row for each column: its count of non-zeros, sum and sum of squares.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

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

type CsrMatrix = sparse.csr_array | sparse.csr_matrix
type Matrix = np.ndarray | CsrMatrix

CHUNK_ENTRIES = 1 << 18
"""This many entries stay in the CPU's cache between checking and scoring."""
_MAX_CENTRED = 2048
"""Folding the centres into the weights takes memory in the square of their number."""
_SAMPLE_ROWS = 20_000
_MIN_ROWS_FOR_CONSTANTS = 100


@dataclass(frozen=True, eq=False)
class MatrixEncoder:
    """The `Encoder` of matrices: feature i is (column i - `centres[i]`) / `scales[i]`."""

    fields: np.ndarray
    field_names: list[str]
    centres: np.ndarray
    scales: np.ndarray
    """0 marks a column that has held only zeros so far, and counts as 1."""

    input_columns = None
    column_encoders = sides = ()
    offsets = np.zeros(1, np.int64)
    column_encoder_fields = NO_FIELDS
    has_fixed_width = True
    has_fields = is_imported = False

    # Fitting

    @classmethod
    def fit(cls, matrix: Matrix, fields: Any, centre: bool) -> Self:
        """Fit the scales, and with `centre` the centres, which need a model with linear terms.

        `fields` labels each column's field. By default each dense column is a field of its own.
        """
        n_columns = matrix.shape[1]
        if fields is None and (sparse.issparse(matrix) or n_columns > MAX_FIELDS):
            names, numbers = ["x"], np.zeros(n_columns, np.intp)
        elif fields is None:
            names, numbers = [f"x{column}" for column in range(n_columns)], np.arange(n_columns)
        elif np.shape(fields) != (n_columns,):
            raise ValueError(
                f"fields has {np.size(fields):,} items, but X has {n_columns:,} columns"
            )
        else:
            labels = np.unique(fields)
            names, numbers = list(map(str, labels.tolist())), np.searchsorted(labels, fields)
        if len(names) > MAX_FIELDS:
            raise ValueError(f"there are {len(names):,} fields, and the limit is {MAX_FIELDS:,}")
        zeros = np.zeros(n_columns)
        return cls(numbers.astype(np.int16), names, zeros, zeros).fit_scales(matrix, centre)

    def grow(self, matrix: Any, settings: Any) -> tuple[Self, np.ndarray]:
        return self.fit_scales(matrix, centre=False), np.arange(self.n_features)

    def fit_scales(self, matrix: Any, centre: bool) -> Self:
        """Return an encoder with scales for the columns that have none yet."""
        counts, sums, squares = _compute_moments(matrix).T
        scales = np.sqrt(squares / np.maximum(1, counts))
        if not np.isfinite(scales).all():
            raise ValueError(f"column {np.argmax(scales)} of X holds numbers too large to square")
        n_rows, centres = matrix.shape[0], self.centres.copy()
        # Sparse and binary columns stay as they are; the rest train far better when centred.
        is_dense = (counts >= 0.9 * n_rows) & (counts != sums)
        is_full = (counts == n_rows) & (n_rows >= _MIN_ROWS_FOR_CONSTANTS)
        dense = np.flatnonzero((is_dense | is_full) & centre)
        if 0 < len(dense) <= _MAX_CENTRED:
            # Sums of squares lose the variance of a column such as a time stamp: use a sample.
            sample = matrix[:: -(-n_rows // _SAMPLE_ROWS)][:, dense].astype(np.float64)
            sample = sample if isinstance(sample, np.ndarray) else sample.toarray()
            means = sums[dense] / n_rows
            stds = np.sqrt(np.mean((sample - means) ** 2, axis=0))
            is_centred = (np.abs(means) > 0.3 * stds) & (stds > 1e-12 * scales[dense])
            is_varied = np.ptp(sample, axis=0) > 0
            is_centred &= is_varied
            centres[dense[is_centred]] = means[is_centred]
            scales[dense[is_centred]] = stds[is_centred]
            # A constant becomes 0 and so learns no weight: a later change in it moves nothing.
            is_constant = ~is_varied & is_full[dense]
            centres[dense[is_constant]] = sample[0, is_constant]
        return replace(self, centres=centres, scales=np.where(self.scales > 0, self.scales, scales))

    def with_side_tables(self, side_tables: Any) -> Self:
        raise ValueError("side_tables can only replace those that the model was fitted with")

    # Encoding

    def prepare(self, data: Any) -> Matrix:
        return as_matrix(data)

    def chunk_rows(self, matrix: Any) -> int:
        return _count_chunk_rows(matrix)

    def to_matrix(self, matrix: Any) -> sparse.csr_array:
        return sparse.csr_array(matrix)

    def encode(self, matrix: Any, with_fields: bool, n_threads: int = 1) -> Rows:
        return self.encode_span(matrix, (0, matrix.shape[0]), with_fields)

    def encode_span(self, matrix: Any, span: tuple[int, int], with_fields: bool) -> Rows:
        if isinstance(matrix, np.ndarray):
            rows = encode_dense(matrix, span, self.centres, self.multipliers)
        else:
            rows = self._encode_sparse(matrix, span)
        starts, features, n_fields = rows.starts, rows.features, len(self.field_names)
        if with_fields and not _has_one_per_field(starts, features, self.fields, n_fields):
            return rows._replace(fields=self.fields[features])
        return rows

    def _encode_sparse(self, matrix: CsrMatrix, span: tuple[int, int]) -> Rows:
        centres = self.centres if len(self.centred) else None
        starts, features, values = _read_entries(matrix, span, centres)
        if self._is_scaled:
            values = self.multipliers[features] * (1 if values is None else values)
        features = np.require(features, np.int32, ["C", "W"])
        return Rows(starts, features, as_float32(values), NO_FIELDS)

    @cached_property
    def multipliers(self) -> np.ndarray:
        return 1 / np.where(self.scales > 0, self.scales, 1)

    @cached_property
    def centred(self) -> np.ndarray:
        return np.flatnonzero(self.centres)

    @cached_property
    def _is_scaled(self) -> bool:
        return bool((self.multipliers != 1).any())

    # Features and the input

    @property
    def n_features(self) -> int:
        return len(self.fields)

    n_columns = file_width = n_features

    @property
    def inputs(self) -> Self:
        return self

    @property
    def field_sources(self) -> np.ndarray:
        return np.arange(len(self.field_names))

    def feature_sources(self) -> tuple[list[str], np.ndarray]:
        return self.feature_names(), np.arange(self.n_features)

    def feature_names(self, features: np.ndarray | None = None) -> list[str]:
        columns = range(self.n_features) if features is None else features.tolist()
        return [f"x{column}" for column in columns]

    def feature_labels(self, field: str) -> list[Any]:
        return self.feature_names(np.flatnonzero(self.fields == self.field_names.index(field)))

    def describe(self) -> dict[str, str]:
        counts = np.bincount(self.fields, minlength=len(self.field_names)).tolist()
        texts = [f"{count:,} real values" if count != 1 else "a real value" for count in counts]
        return dict(zip(self.field_names, texts, strict=True))


def as_matrix(data: Any) -> Matrix:
    """Convert `data` to a dense or CSR matrix of floats, with no copy if it is one."""
    from sklearn.utils import check_array  # slow to import, and not needed for files

    if has_column_names(data):
        data = np.column_stack([column.to_numpy() for column in as_table(data).columns])
    if sparse.issparse(data):
        _check_sparse_structure(data)
    matrix = check_array(
        data, accept_sparse="csr", dtype=["f8", "f4"], ensure_all_finite=False, input_name="X"
    )
    if matrix.shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {matrix.shape[1]:,} columns, and the limit is {MAX_FEATURES:,}")
    return matrix


def as_float32(values: np.ndarray | None) -> np.ndarray | None:
    """Cast with no warning on overflow: an infinite value gives a score that is refused."""
    if values is None:
        return None
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _count_chunk_rows(matrix: Matrix) -> int:
    entries_per_row = matrix.size / matrix.shape[0]  # a sparse matrix's size counts its entries
    return int(CHUNK_ENTRIES / max(1, entries_per_row))


def _compute_moments(matrix: Matrix) -> np.ndarray:
    n_rows, n_columns = matrix.shape
    moments, n_ones = np.zeros((n_columns, 3)), np.zeros(n_columns, np.int64)
    for span in split_range(n_rows, _count_chunk_rows(matrix)):
        if isinstance(matrix, np.ndarray):
            add_dense_moments(matrix, span, moments)
            continue
        _, columns, values = _read_entries(matrix, span)
        if values is None:
            count_features(as_readonly(columns), n_ones)
        else:
            _add_sparse_moments(as_readonly(columns), as_readonly(values), moments)
    return moments + n_ones[:, None]


def _make_non_finite_error(value: float, row: int, column: int) -> ValueError:
    return ValueError(
        f"X holds {'NaN' if np.isnan(value) else 'infinity'} at [{row}, {column}]. A matrix "
        "must be finite; a table with named columns may have missing cells"
    )


@kernel
def _has_one_per_field(
    starts: np.ndarray, features: np.ndarray, fields: np.ndarray, n_fields: int
) -> bool:
    """Whether every row has one entry for each field, in the order of the fields."""
    for row in range(len(starts) - 1):
        if starts[row + 1] - starts[row] != n_fields:
            return False
        for field in range(n_fields):
            if fields[unsigned(features[unsigned(starts[row] + field)])] != field:
                return False
    return True


# Sparse matrices


def _check_sparse_structure(matrix: Any) -> None:
    """Check the index arrays: SciPy barely does when it builds a matrix, and then trusts them.

    The columns of a CSR matrix are left to `_read_entries`, which has to read them anyway.
    """
    try:
        if matrix.format == "csr":
            starts, n_entries = matrix.indptr, min(len(matrix.indices), len(matrix.data))
            n_rows = matrix.shape[0] if matrix.ndim == 2 else 1
            fits = starts.shape == (n_rows + 1,) and starts[0] == 0 and starts[-1] <= n_entries
            if not fits or (starts[1:] < starts[:-1]).any():
                raise ValueError("its indptr does not fit its entries")
        elif matrix.format in ("csc", "bsr"):
            copy(matrix).check_format(full_check=True)  # it may replace the arrays
            if (np.diff(matrix.indptr) < 0).any():  # which SciPy skips if there are no entries
                raise ValueError("its indptr does not fit its entries")
        elif matrix.format == "coo":
            sparse.coo_array((matrix.data, matrix.coords), matrix.shape)
    except ValueError as error:
        raise ValueError(f"X is a damaged sparse matrix: {error}") from None


def _read_entries(
    matrix: CsrMatrix, span: tuple[int, int], centres: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Check some rows, subtract `centres`, and return canonical CSR (starts, columns, values).

    The values may be None if all are 1.
    """
    start, stop = span
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    starts = matrix.indptr[start : stop + 1].astype(np.int64) - entries.start
    columns, values = matrix.indices[entries], matrix.data[entries]
    n_outside, n_unsorted, n_not_one = _count_irregular_entries(
        starts, as_readonly(columns), as_readonly(values), matrix.shape[1]
    )
    if n_outside:
        raise ValueError("X is a damaged sparse matrix: an index lies outside its columns")
    if n_not_one and not np.isfinite(values).all():
        entry = np.argmin(np.isfinite(values))
        row = start + int(np.searchsorted(starts, entry, "right")) - 1
        raise _make_non_finite_error(values[entry], row, columns[entry])
    if n_unsorted or centres is not None:
        shape = (stop - start, matrix.shape[1])
        chunk = sparse.csr_array((values, columns, starts), shape, dtype=np.float64, copy=True)
        chunk.sum_duplicates()
        if centres is not None:
            chunk = chunk - sparse.csr_array(np.ones((shape[0], 1))) @ sparse.csr_array([centres])
        return chunk.indptr.astype(np.int64), chunk.indices, chunk.data
    return starts, columns, values if n_not_one else None


@kernel
def _count_irregular_entries(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, n_columns: int
) -> tuple[int, int, int]:
    """Count the entries that are out of range; out of order or repeated; and other than 1."""
    n_outside = n_unsorted = n_not_one = 0
    for entry in range(len(columns)):
        n_outside += bool(unsigned(columns[entry]) >= unsigned(n_columns))
        n_not_one += values[entry] != 1
    # Flat loops run at the speed of memory: compare all neighbours, then discount row boundaries.
    for entry in range(len(columns) - 1):
        n_unsorted += columns[entry] >= columns[entry + 1]
    for row in range(1, len(starts) - 1):
        if starts[row - 1] < starts[row] < len(columns):
            n_unsorted -= columns[starts[row] - 1] >= columns[starts[row]]
    return n_outside, n_unsorted, n_not_one


@kernel
def _add_sparse_moments(columns: np.ndarray, values: np.ndarray, moments: np.ndarray) -> None:
    for entry in range(len(columns)):
        column, value = unsigned(columns[entry]), np.float64(values[entry])
        moments[column, 0] += value != 0
        moments[column, 1] += value
        moments[column, 2] += value * value


# Dense matrices, in one pass over the cells where NumPy would take eight


def encode_dense(
    matrix: np.ndarray, span: tuple[int, int], centres: np.ndarray, multipliers: np.ndarray
) -> Rows:
    """Centre and scale some rows, and keep the cells that are then not zero."""
    cells = as_readonly(matrix[slice(*span)])
    starts = np.zeros(len(cells) + 1, np.int64)
    # Pages that stay untouched cost no memory.
    columns, values = np.empty(cells.size, np.int32), np.empty(cells.size, np.float32)
    _scale_cells(cells, as_readonly(centres), as_readonly(multipliers), starts, columns, values)
    columns, values = columns[: starts[-1]], values[: starts[-1]]
    low, high = values.min(initial=1), values.max(initial=1)
    if not (np.isfinite(low) and np.isfinite(high)):
        _check_finite(cells, span[0])  # a cell that only overflows gives a score that is refused
    return Rows(starts, columns, None if low == high else values, NO_FIELDS)


def add_dense_moments(matrix: np.ndarray, span: tuple[int, int], moments: np.ndarray) -> None:
    cells = as_readonly(matrix[slice(*span)])
    _add_cell_moments(cells, moments)
    if not np.isfinite(moments).all():
        _check_finite(cells, span[0])


def _check_finite(cells: np.ndarray, first_row: int) -> None:
    if len(bad_cells := np.argwhere(~np.isfinite(cells))):
        row, column = bad_cells[0].tolist()
        raise _make_non_finite_error(cells[row, column], first_row + row, column)


@kernel
def _scale_cells(
    cells: np.ndarray,
    centres: np.ndarray,
    multipliers: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    entry = 0
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = cells[row, column] - centres[column]
            columns[unsigned(entry)], values[unsigned(entry)] = column, value * multipliers[column]
            entry += value != 0
        starts[row + 1] = entry


@kernel
def _add_cell_moments(cells: np.ndarray, moments: np.ndarray) -> None:
    for row in range(cells.shape[0]):
        for column in range(cells.shape[1]):
            value = np.float64(cells[row, column])
            moments[column, 0] += value != 0
            moments[column, 1] += value
            moments[column, 2] += value * value
