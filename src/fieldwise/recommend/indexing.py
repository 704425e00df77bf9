"""From a caller's tables to sparse matrices: check the columns, index the ids, and edit CSR.

In error messages, `subject` names the argument at fault. An index of -1 marks an unknown id.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from fieldwise.encoding.column_encoders import FIRST_ID, Vocabulary
from fieldwise.encoding.ids import IdCounts, as_ids, to_keys
from fieldwise.encoding.tables import (
    CellError,
    as_contiguous,
    as_table,
    format_names,
    has_column_names,
    is_list,
)
from fieldwise.kernels.key_index import KeyIndex

# Arguments and tables


def check_count(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return int(value)


def as_named_table(data: Any, subject: str, required: Sequence[str] = ()) -> pa.Table:
    if not has_column_names(data):
        raise TypeError(f"{subject} must be a table with named columns, not {type(data).__name__}")
    table = as_table(data)
    require_columns(table, required, subject)
    return table


def require_columns(table: pa.Table, names: Sequence[str], subject: str) -> None:
    if missing := [name for name in names if name not in table.column_names]:
        present = format_names(table.column_names)
        raise ValueError(f"{subject} has no column {format_names(missing)}; it has {present}")


def read_ids(table: pa.Table, name: str) -> pa.Array:
    """Read a column that must hold exactly one id in each row."""
    if is_list(table[name].type):
        raise TypeError(f"column {name!r} holds lists: give each id a row of its own")
    ids = as_ids(as_contiguous(table[name]), name)
    if not (is_present := to_keys(ids)[1]).all():
        raise CellError(name, int(np.argmin(is_present)), "the id is missing")
    return ids


# Ids as indices


def factorize_ids(ids: pa.Array, name: str) -> tuple[Vocabulary, np.ndarray]:
    """Return the distinct `ids`, the most frequent first, and each row's index among them."""
    value_counts, keys = IdCounts(), to_keys(ids)[0]
    value_counts.add(keys, ids=ids)
    order = np.argsort(-value_counts.counts, kind="stable")
    indices = np.argsort(order).astype(np.int32)[value_counts.index.find(keys)]
    return Vocabulary(name, False, value_counts.ids.take(order)), indices


def look_up_ids(vocabulary: Vocabulary, ids: pa.Array) -> np.ndarray:
    """Return each id's index in the vocabulary, or -1."""
    return np.maximum(vocabulary.encode(ids).codes - FIRST_ID, -1)


def locate_ids(distinct_ids: pa.Array, ids: pa.Array) -> np.ndarray:
    """Return the index of each of `ids` in `distinct_ids`, or -1. A null matches nothing."""
    (distinct_keys, is_listed), (keys, is_present) = to_keys(distinct_ids), to_keys(ids)
    index = KeyIndex()
    codes = index.insert(keys)
    positions = np.full(index.n_keys + 1, -1, np.int32)  # the last takes the writes to -1
    positions[np.where(is_listed, index.find(distinct_keys), -1)] = np.arange(len(distinct_keys))
    return np.where(is_present, positions[codes], -1)


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return where each distinct key first occurs, in ascending order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(KeyIndex().insert(keys)), prepend=-1))


def factorize_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Group equal rows of int32 columns. Return each row's group, and each group's first row."""
    groups = np.zeros(len(columns[0]), np.int32)
    for codes in columns:
        groups = KeyIndex().insert(groups.astype(np.int64) << 32 | codes.astype(np.uint32))
    return groups, find_first_occurrences(groups.astype(np.int64))


# Sparse matrices


def build_matrix(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], values: np.ndarray | None = None
) -> sparse.csr_array:
    """Build a canonical CSR matrix from coordinates, summing duplicates and skipping any -1."""
    values = np.ones(len(rows), np.float32) if values is None else values
    if not (is_known := (rows >= 0) & (columns >= 0)).all():
        rows, columns, values = rows[is_known], columns[is_known], values[is_known]
    # Two transpositions are counting sorts, several times as fast as SciPy's sort of each row.
    indptr = np.arange(len(rows) + 1, dtype=np.int32 if len(rows) < 2**31 - 1 else np.int64)
    by_column = sparse.csr_array((values, columns, indptr), (len(rows), shape[1])).tocsc()
    arrays = (by_column.data, rows[by_column.indices], by_column.indptr)
    matrix = sparse.csc_array(arrays, shape).tocsr()
    matrix.sum_duplicates()
    return matrix


def to_row_indices(matrix: sparse.csr_array) -> np.ndarray:
    """The row of each stored entry, as in the COO format."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def replace_values(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def filter_entries(matrix: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
    """Keep the stored entries for which `mask` is true."""
    entries = np.flatnonzero(mask)
    indptr = np.searchsorted(entries, matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[entries], matrix.indices[entries], indptr), matrix.shape)


def take_rows(matrix: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
    """Return `matrix[rows]`, with an empty row for each -1."""
    known = matrix[rows[rows >= 0]]
    indptr = known.indptr[np.append(0, np.cumsum(rows >= 0))]
    return sparse.csr_array((known.data, known.indices, indptr), (len(rows), matrix.shape[1]))


def take_values(matrix: sparse.csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(rows) == 0:  # SciPy would return a sparse array
        return np.zeros(0, matrix.dtype)
    return matrix[rows, columns]
