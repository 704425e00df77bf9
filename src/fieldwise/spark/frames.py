"""Read a Spark data frame: select its raw columns, and check and summarise labels and weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from fieldwise.encoding.roles import SAMPLE_ROWS, EncodingSettings
from fieldwise.encoding.tables import format_names
from fieldwise.solvers.sgd.rounds import ShuffleKeyGenerator
from fieldwise.spark.transport import map_and_shuffle
from fieldwise.training.outliers import find_fences, find_weight_cap
from fieldwise.training.settings import Settings
from fieldwise.training.task import MAX_CLASSES, Task, apply_class_weights, compute_class_weights

LABEL, WEIGHT, IS_VALIDATION = "(label)", "(weight)", "(is validation)"
NUMBER_TYPES = (types.NumericType, types.BooleanType)
_CELL_TYPES = (
    *NUMBER_TYPES,
    types.StringType,
    types.CharType,
    types.VarcharType,
    types.BinaryType,
    types.DateType,
    types.TimestampType,
    types.TimestampNTZType,
    types.DayTimeIntervalType,
    types.NullType,
)


def get_field(frame: DataFrame, name: str) -> types.StructField:
    """Return a column's field. As in Spark, the name may be in another letter case."""
    fields = frame.schema.fields
    matches = [field for field in fields if field.name == name]
    matches = matches or [field for field in fields if field.name.lower() == name.lower()]
    if len(matches) != 1:
        problem = "more than one column" if matches else "no column"
        raise ValueError(
            f"the data frame has {problem} {name!r}; it has {format_names(frame.columns)}"
        )
    return matches[0]


def get_column(frame: DataFrame, name: str) -> Column:
    """Return a column, with dots and backticks in its name taken literally."""
    return sql.col("`" + get_field(frame, name).name.replace("`", "``") + "`")


def get_input_column(frame: DataFrame, name: str) -> Column:
    """Return a column as the table encoder takes it."""
    dtype, column = get_field(frame, name).dataType, get_column(frame, name)
    cell_type = dtype.elementType if isinstance(dtype, types.ArrayType) else dtype
    if not isinstance(cell_type, _CELL_TYPES):
        raise TypeError(
            f"column {name!r} has the type {dtype.simpleString()}: give fieldwise raw ids, "
            "numbers, dates and arrays of ids, or leave the column out of inputCols"
        )
    if isinstance(dtype, types.TimestampType):
        # As the session shows it, which is also how `toPandas` and a CSV file give it.
        column = column.cast("timestamp_ntz")
    return column.alias(name)


class ColumnNames(NamedTuple):
    """The user's columns, by their role."""

    inputs: list[str]
    label: str
    weight: str | None
    is_validation: str | None


@dataclass(frozen=True)
class LabelEncoder:
    """Turns labels and weights into the targets and sample weights of `Examples`."""

    task: Task
    class_weights: np.ndarray | None
    mean_weight: float

    def encode(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        targets = self.task.encode_targets(table[LABEL].to_numpy())
        sample_weight = table[WEIGHT].to_numpy() / self.mean_weight
        return targets, apply_class_weights(sample_weight, self.class_weights, targets)


class LabelledFrame(NamedTuple):
    frame: DataFrame
    """The rows whose weight is not zero: the inputs, `LABEL`, `WEIGHT` and `IS_VALIDATION`."""
    inputs: list[str]
    label_encoder: LabelEncoder
    n_rows: int
    """The training rows."""
    n_validation_rows: int
    row_length: float
    """An estimate of the features in a row."""

    @property
    def training(self) -> DataFrame:
        return self.frame.where(~get_column(self.frame, IS_VALIDATION))


def read_labelled_frame(frame: DataFrame, names: ColumnNames, settings: Settings) -> LabelledFrame:
    """Check the labels and weights, bound their outliers, and find the task."""
    is_regression = settings.loss is not None
    frame = _select_columns(frame, names, is_regression)
    groups = _aggregate_groups(frame, names, settings)
    if (bounded := _bound_outliers(frame, groups, is_regression)) is not frame:
        frame, groups = bounded, _aggregate_groups(bounded, names, settings)
    is_training, weights, class_weights = ~groups["is_validation"], groups["weight_sum"], None
    if not len(is_training):
        raise ValueError("the data frame is empty: it has no rows")
    if not is_training.any() or (names.is_validation and is_training.all()):
        raise ValueError(f"column {names.is_validation!r} must be true in some rows, not in all")
    _require_weight(weights[is_training], "training")
    try:
        task = _create_task(groups, is_training, settings.loss)
    except ValueError as error:
        raise ValueError(f"column {names.label!r}: {error}") from None
    if not is_regression:
        targets = task.encode_targets(groups["label"])
        class_weights = compute_class_weights(
            settings.class_weight, task.classes, targets[is_training], weights[is_training]
        )
        weights = apply_class_weights(weights, class_weights, targets)
        _require_weight(weights[is_training], "training")
    if names.is_validation:
        _require_weight(weights[~is_training], "validation")

    frame = frame.where(get_column(frame, WEIGHT) > 0)
    if class_weights is not None and not class_weights.all():
        frame = frame.where(get_column(frame, LABEL).isin(groups["label"][weights > 0].tolist()))
    counts = groups["n_weighted_rows"] * (weights > 0)
    n_rows, n_validation_rows = int(counts[is_training].sum()), int(counts[~is_training].sum())
    mean_weight = float(weights[is_training].sum() / n_rows)
    label_encoder = LabelEncoder(replace(task, target=names.label), class_weights, mean_weight)
    row_length = len(names.inputs) + groups["n_list_items"].sum() / groups["n_rows"].sum()
    return LabelledFrame(frame, names.inputs, label_encoder, n_rows, n_validation_rows, row_length)


def _select_columns(frame: DataFrame, names: ColumnNames, is_regression: bool) -> DataFrame:
    def check_type(name: str, allowed: Any, description: str) -> Column:
        if not isinstance(dtype := get_field(frame, name).dataType, allowed):
            raise TypeError(f"column {name!r} must hold {description}, not {dtype.simpleString()}")
        return get_column(frame, name)

    if is_regression:
        label = check_type(names.label, NUMBER_TYPES, "numbers").cast("double")
    else:
        label_types = (*NUMBER_TYPES, types.StringType)
        label = check_type(names.label, label_types, "numbers, booleans or text")
        if isinstance(get_field(frame, names.label).dataType, types.FractionalType):
            label = label.cast("double")
    weight = check_type(names.weight, NUMBER_TYPES, "numbers") if names.weight else sql.lit(1)
    inputs, flag = [get_input_column(frame, name) for name in names.inputs], sql.lit(False)
    if names.is_validation:
        flag = check_type(names.is_validation, types.BooleanType, "booleans")
    return frame.select(
        *inputs, label.alias(LABEL), weight.cast("double").alias(WEIGHT), flag.alias(IS_VALIDATION)
    )


def _aggregate_groups(
    frame: DataFrame, names: ColumnNames, settings: Settings
) -> dict[str, np.ndarray]:
    """Sum over the training and the validation rows; for a classifier, over each class's.

    Raises `ValueError` if a label, weight or validation flag is invalid.
    """
    label, weight, flag = (get_column(frame, name) for name in (LABEL, WEIGHT, IS_VALIDATION))
    loss, is_real = settings.loss, isinstance(frame.schema[LABEL].dataType, types.DoubleType)
    checks = [
        (names.label, label.isNotNull(), "a missing label"),
        (names.label, sql.abs(label) < math.inf if is_real else sql.lit(True), "NaN or infinity"),
        (names.label, label >= 0 if loss == "poisson" else sql.lit(True), "a negative count"),
        (names.weight, (weight >= 0) & (weight < math.inf), "no finite weight of 0 or more"),
        (names.is_validation, flag.isNotNull(), "a missing value"),
    ]
    sums = {
        f"n_invalid{at}": sql.count(sql.when(is_valid, None).otherwise(1))
        for at, (_, is_valid, _) in enumerate(checks)
    }
    sums |= {
        "n_rows": sql.count("*"),
        "n_weighted_rows": sql.count_if(weight > 0),
        "weight_sum": sql.sum(weight),
        "weight_min": sql.min(weight),
        "weight_max": sql.max(weight),
        "n_list_items": sql.sum(_count_list_items(frame, names.inputs, settings.encoding)),
    }
    if loss:
        sums["label_min"], sums["label_max"] = sql.min(label), sql.max(label)
        sums["label_sum"] = sql.sum(weight * label)
        sums["label_std"] = sql.stddev_pop(sql.when(weight > 0, label))
    keys = [flag.alias("is_validation"), *([] if loss else [label.alias("label")])]
    grouped = frame.groupBy(*keys).agg(*(total.alias(name) for name, total in sums.items()))
    rows = grouped.limit(2 * MAX_CLASSES + 2).collect()
    for at, (name, _, problem) in enumerate(checks):
        if n_invalid := sum(row[f"n_invalid{at}"] for row in rows):
            raise ValueError(f"column {name!r} has {problem} in {n_invalid:,} of its rows")
    rows.sort()
    return {
        name: np.array([row[name] for row in rows], bool if name == "is_validation" else None)
        for name in grouped.columns
    }


def _bound_outliers(
    frame: DataFrame, groups: dict[str, np.ndarray], is_regression: bool
) -> DataFrame:
    """Cap the training rows' weights, and give outliers none. Returns `frame` if it has neither."""
    label, weight, flag = (get_column(frame, name) for name in (LABEL, WEIGHT, IS_VALIDATION))
    sums = {name: values[~groups["is_validation"]] for name, values in groups.items()}
    if not (n_rows := int(sums["n_weighted_rows"].sum())):
        return frame
    training, bounded = frame.where(~flag & (weight > 0)), weight
    if sums["weight_min"].min() < (max_weight := sums["weight_max"].max()):
        bins = training.groupBy(sql.floor(sql.log2(weight))).agg(sql.avg(weight), sql.count("*"))
        _, means, counts = np.array(sorted(bins.collect())).T
        if (cap := find_weight_cap(means, counts)) < max_weight:
            bounded = sql.least(weight, sql.lit(cap))
    if is_regression:
        low, high = _find_fences(training.select(label), n_rows)
        if sums["label_min"].min() < low or sums["label_max"].max() > high:
            bounded = sql.when(label.between(low, high), bounded).otherwise(0.0)
    if bounded is weight:
        return frame
    return frame.withColumn(WEIGHT, sql.when(flag, weight).otherwise(bounded))


def _find_fences(labels: DataFrame, n_rows: int) -> tuple[float, float]:
    """One executor finds them on a uniform sample."""

    def sample(tables: Iterator[pa.Table], partition: int) -> Iterator[tuple[int, np.ndarray]]:
        generator = ShuffleKeyGenerator(0, partition)
        for table in tables:
            y = table[LABEL].to_numpy()
            yield 0, y[generator.draw(y.view(np.int64).copy()) < SAMPLE_ROWS / n_rows]

    def find(samples: Iterable[np.ndarray]) -> Iterator[tuple[float, float]]:
        yield find_fences(np.concatenate(list(samples)))

    [fences] = map_and_shuffle(labels, sample, 1).mapPartitions(find).collect()
    return fences


def _count_list_items(frame: DataFrame, inputs: list[str], encoding: EncodingSettings) -> Column:
    total, zero = sql.lit(0).cast("long"), sql.lit(0)
    for name in inputs:
        if isinstance(dtype := frame.schema[name].dataType, types.ArrayType):
            total += sql.greatest(sql.size(get_column(frame, name)), zero)
        elif name in encoding.lists and isinstance(dtype, types.StringType):
            total += sql.greatest(sql.regexp_count(get_column(frame, name), sql.lit("[|,;]")), zero)
    return total


def _create_task(groups: dict[str, np.ndarray], is_training: np.ndarray, loss: str | None) -> Task:
    training = {name: sums[is_training] for name, sums in groups.items()}
    if loss:  # the link needs only a mean and a standard deviation, so two targets stand in
        mean = training["label_sum"][0] / training["weight_sum"][0]
        std = training["label_std"][0] * (loss == "squared")
        return Task.regression(loss, np.array([mean - std, mean + std]), np.ones(2))
    task = Task.classification(training["label"])
    if unknown := set(groups["label"].tolist()) - set(training["label"].tolist()):
        raise ValueError(f"only validation rows hold the label {min(unknown)!r}")
    return task


def _require_weight(weights: np.ndarray, role: str) -> None:
    if not weights.any():
        raise ValueError(f"every {role} row has a weight of zero")
