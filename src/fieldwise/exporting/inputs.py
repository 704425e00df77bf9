"""What a graph's inputs are, and users' rows in that form."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from fieldwise.encoding.column_encoders import CategoricalEncoder, NumericEncoder
from fieldwise.encoding.sparse_encoder import SparseEncoder
from fieldwise.encoding.sparse_rows import INDEX_BITS, MAX_INDEX, SparseRows
from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.encoding.tables import as_contiguous, as_numbers, as_seconds
from fieldwise.explaining.shapley import get_default_grouping
from fieldwise.model.model import Model

NO_DATE = np.iinfo(np.int64).min
"""NumPy's NaT."""


class Input(NamedTuple):
    name: str
    kind: str
    """"ids", "lists", "dates" or "numbers"."""


def table_inputs(encoder: TableEncoder) -> dict[str, Input]:
    """By column."""
    kinds: dict[str, set[str]] = {name: set() for name in encoder.inputs.field_names}
    for part in encoder.inputs.column_encoders:
        if isinstance(part, CategoricalEncoder):
            kinds[part.column].add("lists" if part.is_list else "ids")
        elif isinstance(part, NumericEncoder):
            kinds[part.column].add("numbers" if part.reading == "number" else "dates")
    unnamed = "unnamed"  # ONNX reads an empty name as no input
    while unnamed in kinds:
        unnamed += "_"
    precedence = ["lists", "ids", "dates", "numbers"]
    return {
        column: Input(column or unnamed, min(own, key=precedence.index))
        for column, own in kinds.items()
    }


def takes_lists(model: Model, sparse: bool) -> bool:
    return sparse or isinstance(model.encoder, SparseEncoder)


def takes_fields(model: Model) -> bool:
    return get_default_grouping(model) == "field"


def build_feeds(model: Model, prepared: Any, sparse: bool) -> dict[str, np.ndarray]:
    encoder = model.encoder
    if isinstance(encoder, TableEncoder):
        return {
            own.name: _column(encoder, column, own.kind, as_contiguous(prepared[column]))
            for column, own in table_inputs(encoder).items()
        }
    if not takes_lists(model, sparse):
        return {
            "X": np.asarray(
                prepared if isinstance(prepared, np.ndarray) else prepared.toarray(), "f8"
            )
        }
    if isinstance(prepared, SparseRows):
        starts, keys, values, _ = prepared.span(0, len(prepared))
        if takes_fields(model) and not prepared.has_fields:
            raise ValueError("the graph needs each entry's field: give a libffm file")
    else:
        matrix = csr_array(prepared)
        starts, keys, values = matrix.indptr, matrix.indices.astype(np.int64), matrix.data
    lengths = np.diff(starts)
    arrays = {
        "indices": _padded(keys & MAX_INDEX, lengths, -1),
        "values": _padded(
            np.ones(len(keys)) if values is None else values.astype("f8"), lengths, 0
        ),
    }
    return arrays | (
        {"fields": _padded(keys >> INDEX_BITS, lengths, 0)} if takes_fields(model) else {}
    )


def _column(encoder: TableEncoder, column: str, kind: str, cells: pa.Array) -> np.ndarray:
    if kind == "numbers":
        return as_numbers(cells, column)
    if kind == "dates":
        micros = np.round(as_seconds(cells, column) * 1e6)
        return np.where(np.isnan(micros), NO_DATE, np.nan_to_num(micros).astype(np.int64))
    part = next(
        one
        for one in encoder.column_encoders
        if one.column == column and isinstance(one, CategoricalEncoder)
    )
    ids, lengths = part.ids_in(cells)
    texts = ids.cast(pa.large_string()).fill_null("").to_numpy(zero_copy_only=False)
    if kind == "ids":
        return texts
    return texts[:, None] if lengths is None else _padded(texts, lengths, "")


def _padded(items: np.ndarray, lengths: np.ndarray, filler: Any) -> np.ndarray:
    rows = np.full((len(lengths), lengths.max(initial=1)), filler, items.dtype)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = items
    return rows
