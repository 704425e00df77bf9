"""Add a model's predictions to a data frame. Only the columns that it reads go to Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import SparkContext
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_type

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.spark.capacity import require_task_memory
from fieldwise.spark.columns import raw_column
from fieldwise.spark.errors import marking_refusals
from fieldwise.spark.matrices import matrix_input
from fieldwise.spark.params import OutputParams
from fieldwise.spark.transport import Shipment

_SCORES = "(fieldwise scores)"


def shipped_model(context: SparkContext, local: Any) -> Shipment:
    """Without its training state. Spark frees it with the last data frame that uses it."""
    shipment = Shipment(context, local if _is_recommender(local) else local._fitted.model)
    require_task_memory(context, 3 * shipment.n_bytes, "Scoring", "train a smaller model")
    return shipment


def scored(frame: DataFrame, local: Any, model: Shipment, params: OutputParams) -> DataFrame:
    if _is_recommender(local):
        request = local._request(None)
        names = request.names + [name for name in request.context_columns if name in frame.columns]
        columns, read = _table_input(frame, names)
        scores = _computed(lambda *cells: pa.array(model.item.predict(read(*cells))), "double")
        return _with_columns(frame, scores(*columns), {params.getPredictionCol(): lambda own: own})
    encoder, classes = local._fitted.model.encoder, local._task.classes
    if isinstance(encoder, TableEncoder):
        columns, read = _table_input(frame, encoder.inputs.field_names)
    else:
        columns, read = matrix_input(frame, params.given("inputCols") or ["features"])

    def predict(*cells: pa.Array) -> pa.Array:
        own = model.item
        scores = own.scores(own.encoder.prepare(read(*cells)), 1)
        if classes is None:
            return pa.array(own.link.predictions(scores))
        raw = own.link.raw_scores(scores)
        raw = raw * [-1, 1] if raw.shape[1] == 1 else raw  # as Spark's classifiers have it
        arrays = [_as_lists(raw), _as_lists(own.link.predictions(scores))]
        labels = _as_labels(classes).take(raw.argmax(axis=1))
        return pa.StructArray.from_arrays([*arrays, labels], ["raw", "probability", "label"])

    outputs: dict[str, Callable[[Column], Column]] = {params.getPredictionCol(): lambda own: own}
    kind = "double"
    if classes is not None:
        label = from_arrow_type(_as_labels(classes).type).simpleString()
        kind = f"raw array<double>, probability array<double>, label {label}"
        outputs = {
            params.getRawPredictionCol(): lambda own: array_to_vector(own.raw),
            params.getProbabilityCol(): lambda own: array_to_vector(own.probability),
            params.getPredictionCol(): lambda own: own.label,
        }
    return _with_columns(frame, _computed(predict, kind)(*columns), outputs)


def _is_recommender(local: Any) -> bool:
    return hasattr(local._fitted, "ranker")


def _table_input(frame: DataFrame, names: list[str]) -> tuple[list[Column], Callable[..., Any]]:
    return [raw_column(frame, name) for name in names], lambda *cells: pa.table(list(cells), names)


def _computed(compute: Callable[..., pa.Array], kind: str) -> Callable[..., Column]:
    def fieldwise_scores(*cells: pa.Array) -> pa.Array:
        with marking_refusals():
            return compute(*cells)

    return sql.arrow_udf(fieldwise_scores, kind)  # type: ignore[call-overload]


def _with_columns(
    frame: DataFrame, scores: Column, outputs: dict[str, Callable[[Column], Column]]
) -> DataFrame:
    outputs.pop("", None)
    taken = {name.lower() for name in frame.columns}
    if clashes := [name for name in outputs if name.lower() in taken]:
        raise ValueError(f"the data frame already has the output column {clashes[0]!r}")
    columns = {name: part_of(sql.col(_SCORES)) for name, part_of in outputs.items()}
    return frame.withColumn(_SCORES, scores).withColumns(columns).drop(_SCORES)


def _as_lists(numbers: np.ndarray) -> pa.Array:
    offsets = np.arange(0, numbers.size + 1, numbers.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, numbers.ravel())


def _as_labels(classes: np.ndarray) -> pa.Array:
    """Spark's evaluators take only doubles, so numbers become those unless they would change."""
    if classes.dtype.kind in "iu" and np.abs(classes).max() > 2**53:
        return pa.array(classes, pa.int64())
    if classes.dtype.kind in "iuf":
        return pa.array(classes.astype(np.float64))
    return pa.array(classes if classes.dtype == bool else classes.astype(str))
