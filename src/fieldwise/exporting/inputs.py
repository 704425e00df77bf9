"""The inputs of an exported graph, and users' rows as feeds for them. This needs no `onnx`.

A model of tables takes one input per column. A model of matrices takes a dense `X`, or padded
lists of `indices`, `values` and perhaps `fields`.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from fieldwise.encoding.column_encoders import CategoricalEncoder, NumericEncoder
from fieldwise.encoding.encoder import Encoder
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.encoding.tables import (
    TICKS_PER_SECOND,
    as_contiguous,
    as_numbers,
    as_seconds,
    is_date,
)
from fieldwise.model.model import Model, count_feature_slots

type InputKind = Literal["lists", "ids", "dates", "numbers"]

NO_DATE = np.iinfo(np.int64).min
"""NumPy's NaT."""
_PRECEDENCE = ["lists", "ids", "dates", "numbers"]
"""A column that is encoded in several ways comes in as the first of their kinds."""


class ColumnInput(NamedTuple):
    name: str
    kind: InputKind


def plan_table_inputs(encoder: Encoder) -> dict[str, ColumnInput]:
    """Return the graph's input for each of a table's columns."""
    kinds: dict[str, set[InputKind]] = {name: set() for name in encoder.inputs.field_names}
    for column_encoder in encoder.inputs.column_encoders:
        match column_encoder:
            case CategoricalEncoder(column=column, is_list=is_list):
                kinds[column].add("lists" if is_list else "ids")
            case NumericEncoder(column=column, takes_dates=takes_dates):
                kinds[column].add("dates" if takes_dates else "numbers")
    unnamed = "unnamed"  # ONNX reads an empty name as no input
    while unnamed in kinds:
        unnamed += "_"
    return {
        column: ColumnInput(column or unnamed, min(kinds[column], key=_PRECEDENCE.index))
        for column in kinds
    }


def takes_lists(model: Model, sparse: bool) -> bool:
    """Whether a graph that takes no table takes lists of entries, and not a dense matrix."""
    return sparse or not model.encoder.has_fixed_width


def takes_fields(model: Model) -> bool:
    """Whether the lists of entries include their fields."""
    return model.encoder.has_fields or count_feature_slots(model.encoder, model.weights) > 1


def build_feeds(model: Model, prepared: Any, sparse: bool) -> dict[str, np.ndarray]:
    """Convert the result of `Encoder.prepare` to the graph's arrays, by input name."""
    encoder = model.encoder
    if encoder.input_columns is not None:
        return {
            name: _convert_column(encoder, column, kind, as_contiguous(prepared[column]))
            for column, (name, kind) in plan_table_inputs(encoder).items()
        }
    if takes_lists(model, sparse):
        return _convert_entries(prepared, takes_fields(model))
    dense = prepared if isinstance(prepared, np.ndarray) else prepared.toarray()
    return {"X": np.asarray(dense, "f8")}


def _convert_column(encoder: Encoder, column: str, kind: InputKind, cells: pa.Array) -> np.ndarray:
    first = next(found for found in encoder.column_encoders if found.column == column)
    if kind == "numbers":
        assert isinstance(first, NumericEncoder)
        # Dates are read as seconds, and Unix times may have another unit.
        scale = TICKS_PER_SECOND.get(first.source, 1) if is_date(cells.type) else 1
        return as_numbers(cells, column) * scale
    if kind == "dates":
        micros = np.round(as_seconds(cells, column) * 1e6)
        return np.where(np.isnan(micros), NO_DATE, np.nan_to_num(micros).astype(np.int64))
    assert isinstance(first, CategoricalEncoder)
    ids, lengths = first.read_ids(cells)
    texts = ids.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)
    if kind == "ids":
        return texts
    return texts[:, None] if lengths is None else _pad_lists(texts, lengths, "")


def _convert_entries(prepared: Any, with_fields: bool) -> dict[str, np.ndarray]:
    if isinstance(prepared, SparseRows):
        if with_fields and not prepared.has_fields:
            raise ValueError("the graph needs each entry's field: give a libffm file")
        starts, keys, values, _ = prepared.span(0, len(prepared))
    else:
        matrix = csr_array(prepared)
        starts, keys, values = matrix.indptr, matrix.indices.astype(np.int64), matrix.data
    lengths = np.diff(starts)
    values = np.ones(len(keys)) if values is None else values.astype("f8")
    feeds = {
        "indices": _pad_lists(keys & MAX_INDEX, lengths, -1),
        "values": _pad_lists(values, lengths, 0),
    }
    if with_fields:
        feeds["fields"] = _pad_lists(keys >> INDEX_BITS, lengths, 0)
    return feeds


def _pad_lists(items: np.ndarray, lengths: np.ndarray, padding: Any) -> np.ndarray:
    """Lay consecutive lists of the given `lengths` out as the rows of a matrix."""
    rows = np.full((len(lengths), lengths.max(initial=1)), padding, items.dtype)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = items
    return rows
