"""Read the columns and ids that users pass to the ranking functions."""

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


def positive_count(value: Any, name: str) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return int(value)


def table_of(data: Any, subject: str) -> pa.Table:
    if not has_column_names(data):
        raise TypeError(f"{subject} must be a table with named columns, not {type(data).__name__}")
    return as_table(data)


def require_columns(table: pa.Table, names: Sequence[str], subject: str) -> None:
    if missing := [name for name in names if name not in table.column_names]:
        raise ValueError(
            f"{subject} has no column {format_names(missing)}; it has {format_names(table.column_names)}"
        )


def columns_of(data: Any, names: Sequence[str], subject: str) -> pa.Table:
    table = table_of(data, subject)
    require_columns(table, names, subject)
    return table.select(names)


def checked_ids(cells: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """The cells as `as_ids` gives them. Each must hold one id."""
    if is_list(cells.type):
        raise TypeError(f"column {name!r} holds lists: give each id a row of its own")
    ids = as_ids(as_contiguous(cells), name)
    if not (present := to_keys(ids)[1]).all():
        raise CellError(name, int(np.argmin(present)), "the id is missing")
    return ids


def places_in(vocabulary: Vocabulary, cells: pa.Array) -> np.ndarray:
    """The position of each cell among the vocabulary's ids, or -1."""
    return np.maximum(vocabulary.encode(cells).codes - FIRST_ID, -1)


def positions_among(ids: pa.Array, wanted: pa.Array) -> np.ndarray:
    """Where each of `wanted` is among the distinct `ids`, or -1. A null is nowhere."""
    (keys, present), (wanted_keys, are_wanted) = to_keys(ids), to_keys(wanted)
    index = KeyIndex()
    numbers = index.insert(wanted_keys)
    positions = np.full(index.n_keys + 1, -1, np.int32)
    positions[np.where(present, index.find(keys), -1)] = np.arange(len(keys))
    return np.where(are_wanted, positions[numbers], -1)


def numbered(ids: pa.Array, name: str) -> tuple[Vocabulary, np.ndarray]:
    """The distinct ones of `checked_ids`, the most frequent first, and each cell's position."""
    counted, keys = IdCounts(), to_keys(ids)[0]
    counted.add(keys, ids=ids)
    order = np.argsort(-counted.counts, kind="stable")
    places = np.argsort(order).astype(np.int32)[counted.index.find(keys)]
    return Vocabulary(name, False, counted.ids.take(order)), places


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """Where each distinct key first occurs."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(KeyIndex().insert(keys)), prepend=-1))


def distinct_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct rows of int32 columns: each row's number, and each number's first row."""
    numbers = np.zeros(len(columns[0]), np.int32)
    for codes in columns:
        numbers = KeyIndex().insert(numbers.astype(np.int64) << 32 | codes.astype(np.uint32))
    return numbers, first_of_each(numbers.astype(np.int64))
