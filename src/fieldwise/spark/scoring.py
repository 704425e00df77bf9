"""Add a model's predictions to a data frame. Only the columns that it reads go to Python."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import SparkContext
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_type
from scipy import sparse

from fieldwise.encoding.sparse_rows import SparseRows
from fieldwise.files.sparse_text import PADDING, parse_block
from fieldwise.spark.frames import NUMBER_TYPES, get_column, get_field, get_input_column
from fieldwise.spark.transport import LargeBroadcast, require_task_memory, tag_user_errors
from fieldwise.training.job import Fit

type Input = tuple[list[Column], Callable[..., Any]]
"""The columns to send to Python, and a function that turns a batch of their cells into rows."""

_SCORES = "(fieldwise scores)"
_ENTRY_WITH_FIELD = re.compile(r"(?<!\S)\d+:\d+:")


class OutputNames(NamedTuple):
    """The names of the output columns. An empty name leaves a column out."""

    raw_prediction: str
    probability: str
    prediction: str


def broadcast_model(context: SparkContext, local: Any) -> LargeBroadcast[Any]:
    """Broadcast the model without its training state.

    Spark frees it with the last data frame that uses it.
    """
    broadcast = LargeBroadcast(context, local if _is_recommender(local) else local._fitted.model)
    require_task_memory(context, 3 * broadcast.n_bytes, "Scoring", "train a smaller model")
    return broadcast


def score_frame(
    frame: DataFrame,
    local: Any,
    broadcast: LargeBroadcast[Any],
    matrix_columns: list[str],
    names: OutputNames,
) -> DataFrame:
    """Score with the `local` estimator's `broadcast_model`. A table's model names its columns."""
    model, scores = local._fitted.model, sql.col(_SCORES)
    if _is_recommender(local):
        context = model.context.encoder.field_names if model.context else []
        context = [name for name in context if name in frame.columns]
        columns, read = _select_table(frame, [model.users.column, model.items.column, *context])
        udf = _create_udf(lambda *cells: pa.array(broadcast.value.predict(read(*cells))), "double")
        return _add_outputs(frame, udf(*columns), {names.prediction: scores})
    if (input_columns := model.encoder.input_columns) is not None:
        columns, read = _select_table(frame, input_columns)
    else:
        columns, read = _select_matrix(frame, matrix_columns)
    classes = local._task.classes

    def predict(*cells: pa.Array) -> pa.Array:
        return _predict_batch(broadcast.value, read(*cells), classes)

    schema, outputs = "double", {names.prediction: scores}
    if classes is not None:
        label_type = from_arrow_type(_as_labels(classes).type).simpleString()
        schema = f"raw array<double>, probability array<double>, label {label_type}"
        outputs = {
            names.raw_prediction: array_to_vector(scores.raw),
            names.probability: array_to_vector(scores.probability),
            names.prediction: scores.label,
        }
    return _add_outputs(frame, _create_udf(predict, schema)(*columns), outputs)


def _is_recommender(local: Any) -> bool:
    return not isinstance(local._fitted, Fit)


def _predict_batch(model: Any, rows: Any, classes: np.ndarray | None) -> pa.Array:
    scores = model.scores(model.encoder.prepare(rows), 1)
    predictions = model.link.predictions(scores)
    if classes is None:
        return pa.array(predictions)
    raw = model.link.raw_scores(scores)
    raw = raw * [-1, 1] if raw.shape[1] == 1 else raw  # as Spark's classifiers have it
    arrays = [_as_lists(raw), _as_lists(predictions), _as_labels(classes).take(raw.argmax(axis=1))]
    return pa.StructArray.from_arrays(arrays, ["raw", "probability", "label"])


def _create_udf(predict: Callable[..., pa.Array], schema: str) -> Callable[..., Column]:
    def fieldwise_scores(*cells: pa.Array) -> pa.Array:
        with tag_user_errors():
            return predict(*cells)

    return sql.arrow_udf(fieldwise_scores, schema)  # type: ignore[call-overload]


def _add_outputs(frame: DataFrame, scores: Column, outputs: dict[str, Column]) -> DataFrame:
    """`outputs` are expressions of the column `_SCORES`, so that `scores` is computed once."""
    outputs.pop("", None)
    taken = {name.lower() for name in frame.columns}
    if clashes := [name for name in outputs if name.lower() in taken]:
        raise ValueError(f"the data frame already has the output column {clashes[0]!r}")
    return frame.withColumn(_SCORES, scores).withColumns(outputs).drop(_SCORES)


def _as_lists(matrix: np.ndarray) -> pa.Array:
    offsets = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def _as_labels(classes: np.ndarray) -> pa.Array:
    """Spark's evaluators take only doubles, so numbers become those unless they would change."""
    if classes.dtype.kind in "iu" and np.abs(classes).max() > 2**53:
        return pa.array(classes, pa.int64())
    if classes.dtype.kind in "iuf":
        return pa.array(classes.astype(np.float64))
    return pa.array(classes if classes.dtype == bool else classes.astype(str))


# Inputs


def _select_table(frame: DataFrame, names: list[str]) -> Input:
    columns = [get_input_column(frame, name) for name in names]
    return columns, lambda *cells: pa.table(list(cells), names)


def _select_matrix(frame: DataFrame, names: list[str]) -> Input:
    """For a model of matrices, or of libsvm or libffm files."""
    dtypes = [get_field(frame, name).dataType for name in names]
    columns = [get_column(frame, name) for name in names]
    if all(isinstance(dtype, NUMBER_TYPES) for dtype in dtypes):
        return [sql.array(*(column.cast("double") for column in columns))], _read_arrays
    match dtypes:
        case [VectorUDT()]:
            vector = sql.unwrap_udt(columns[0])
            return [vector["size"], vector["indices"], vector["values"]], _read_vectors
        case [types.ArrayType()]:
            return [columns[0].cast("array<double>")], _read_arrays
        case [types.StringType()]:
            return columns, _read_lines
    type_names = ", ".join(dtype.simpleString() for dtype in dtypes)
    raise TypeError(
        "this model reads real features: inputCols must be numeric columns, or one column of "
        f"vectors, arrays or libsvm or libffm lines, not {type_names}"
    )


def _read_arrays(arrays: pa.Array) -> np.ndarray:
    width = _require_one_width(pc.list_value_length(arrays))
    return arrays.flatten().to_numpy(zero_copy_only=False).reshape(len(arrays), width)


def _read_vectors(sizes: pa.Array, indices: pa.Array, values: pa.Array) -> sparse.csr_array:
    """A dense vector has neither size nor indices."""
    width = _require_one_width(pc.coalesce(sizes, pc.list_value_length(values)))
    lengths = pc.list_value_length(values).to_numpy()
    starts = np.append(0, np.cumsum(lengths))
    columns = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    is_sparse = np.repeat(sizes.is_valid().to_numpy(zero_copy_only=False), lengths)
    columns[is_sparse] = indices.flatten().to_numpy()
    data = values.flatten().to_numpy(zero_copy_only=False).copy()
    return sparse.csr_array((data, columns, starts), (len(values), width))


def _require_one_width(widths: pa.Array) -> int:
    if widths.null_count or len(distinct := pc.unique(widths)) != 1:
        raise ValueError("every row of inputCols needs a vector or an array, all of one length")
    return distinct[0].as_py()


def _read_lines(lines: pa.Array) -> SparseRows:
    text = "\n".join(lines.fill_null("").to_pylist()) + "\n"
    has_fields = bool(_ENTRY_WITH_FIELD.search(text))
    padded = np.frombuffer(bytearray(text.encode()) + bytes(PADDING), np.uint8)
    block = parse_block(padded, has_fields, has_fields)
    if block.problem or block.rows.n_rows != len(lines):
        problem = block.problem or "a cell does not hold exactly one row"
        raise ValueError(f"the lines of inputCols: {problem}")
    return SparseRows([block.rows], has_fields)
