"""Check the tables that a caller passes, and map their columns of ids to matrix indices.

In error messages, `subject` names the argument at fault. An index of -1 marks an unknown id.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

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


def check_count(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return int(value)


def as_named_table(data: Any, subject: str) -> pa.Table:
    if not has_column_names(data):
        raise TypeError(f"{subject} must be a table with named columns, not {type(data).__name__}")
    return as_table(data)


def require_columns(table: pa.Table, names: Sequence[str], subject: str) -> None:
    if missing := [name for name in names if name not in table.column_names]:
        present = format_names(table.column_names)
        raise ValueError(f"{subject} has no column {format_names(missing)}; it has {present}")


def select_columns(data: Any, names: Sequence[str], subject: str) -> pa.Table:
    table = as_named_table(data, subject)
    require_columns(table, names, subject)
    return table.select(names)


def read_ids(table: pa.Table, name: str) -> pa.Array:
    """Read a column that must hold exactly one id in each row."""
    if is_list(table[name].type):
        raise TypeError(f"column {name!r} holds lists: give each id a row of its own")
    ids = as_ids(as_contiguous(table[name]), name)
    if not (is_present := to_keys(ids)[1]).all():
        raise CellError(name, int(np.argmin(is_present)), "the id is missing")
    return ids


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
