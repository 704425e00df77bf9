"""Read Spark columns as the rows of a model of matrices, or of libsvm or libffm files."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql
from scipy import sparse

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.files.sparse_text import PADDING, parse_block
from fieldwise.spark.columns import column_of, field_of

_ENTRY_WITH_FIELD = re.compile(r"(?<!\S)\d+:\d+:")


def matrix_input(frame: DataFrame, names: list[str]) -> tuple[list[Column], Callable[..., Any]]:
    """The columns to send, and what turns a batch of their cells into rows."""
    kinds = [field_of(frame, name).dataType for name in names]
    columns = [column_of(frame, name) for name in names]
    if all(isinstance(kind, types.NumericType | types.BooleanType) for kind in kinds):
        return [sql.array(*(column.cast("double") for column in columns))], _from_arrays
    if len(names) == 1 and isinstance(kinds[0], VectorUDT):
        parts = sql.unwrap_udt(columns[0])
        return [parts["size"], parts["indices"], parts["values"]], _from_vectors
    if len(names) == 1 and isinstance(kinds[0], types.ArrayType):
        return [columns[0].cast("array<double>")], _from_arrays
    if len(names) == 1 and isinstance(kinds[0], types.StringType):
        return columns, _from_lines
    found = ", ".join(kind.simpleString() for kind in kinds)
    raise TypeError(
        "this model reads real features: inputCols must be numeric columns, or one column of "
        f"vectors, arrays or libsvm or libffm lines, not {found}"
    )


def _from_arrays(arrays: pa.Array) -> np.ndarray:
    width = _one_width(pc.list_value_length(arrays))
    return arrays.flatten().to_numpy(zero_copy_only=False).reshape(len(arrays), width)


def _from_vectors(sizes: pa.Array, indices: pa.Array, values: pa.Array) -> sparse.csr_array:
    """A dense vector has neither size nor indices."""
    width = _one_width(pc.coalesce(sizes, lengths := pc.list_value_length(values)))
    starts = np.append(0, np.cumsum(lengths := lengths.to_numpy()))
    columns = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    is_sparse = np.repeat(sizes.is_valid().to_numpy(zero_copy_only=False), lengths)
    columns[is_sparse] = indices.flatten().to_numpy()
    numbers = values.flatten().to_numpy(zero_copy_only=False).copy()
    return sparse.csr_array((numbers, columns, starts), (len(values), width))


def _one_width(widths: pa.Array) -> int:
    if widths.null_count or len(distinct := pc.unique(widths)) != 1:
        raise ValueError("every row of inputCols needs a vector or an array, all of one length")
    return distinct[0].as_py()


def _from_lines(lines: pa.Array) -> SparseRows:
    text = "\n".join(lines.fill_null("").to_pylist()) + "\n"
    has_fields = bool(_ENTRY_WITH_FIELD.search(text))
    block = parse_block(
        np.frombuffer(bytearray(text.encode()) + bytes(PADDING), np.uint8), has_fields, has_fields
    )
    if block.problem or block.rows.n_rows != len(lines):
        problem = block.problem or "a cell does not hold exactly one row"
        raise ValueError(f"the lines of inputCols: {problem}")
    return SparseRows([block.rows], has_fields)
