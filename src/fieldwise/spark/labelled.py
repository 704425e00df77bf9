"""Check a data frame's labels and weights, and sum them up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from fieldwise.encoding.column_encoders import EncodingSettings
from fieldwise.spark.columns import column_of, field_of, raw_column
from fieldwise.training.settings import Settings
from fieldwise.training.task import MAX_CLASSES, Task, compute_class_weights

LABEL, WEIGHT, IS_VALIDATION = "(label)", "(weight)", "(is validation)"
_NUMBERS = (types.NumericType, types.BooleanType)


class Names(NamedTuple):
    """Of the user's columns."""

    inputs: list[str]
    label: str
    weight: str | None
    is_validation: str | None


@dataclass(frozen=True)
class Targets:
    """Turns the labels and weights of some rows into the kernels'."""

    task: Task
    by_class: np.ndarray | None
    mean_weight: float

    def of(self, table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        targets = self.task.encode_targets(table[LABEL].to_numpy())
        sample_weight = table[WEIGHT].to_numpy() / self.mean_weight
        if self.by_class is not None:
            sample_weight *= self.by_class[targets.astype(np.intp)]
        return targets, sample_weight


class Labelled(NamedTuple):
    frame: DataFrame
    """The rows whose weight is not zero: the inputs, `LABEL`, `WEIGHT` and `IS_VALIDATION`."""
    inputs: list[str]
    targets: Targets
    n_rows: int
    n_validation_rows: int
    row_length: float

    @property
    def training(self) -> DataFrame:
        return self.frame.where(~column_of(self.frame, IS_VALIDATION))


def labelled(frame: DataFrame, names: Names, settings: Settings) -> Labelled:
    loss = settings.loss  # a classifier has none
    frame = _selected(frame, names, is_regression=loss is not None)
    groups = _groups(frame, names, settings.encoding, loss)
    is_training = ~groups["is_validation"]
    if not len(is_training):
        raise ValueError("the data frame is empty: it has no rows")
    if not is_training.any() or (names.is_validation and is_training.all()):
        raise ValueError(f"column {names.is_validation!r} must be true in some rows, not in all")
    totals, by_class = groups["total"], None
    with _blaming(names.label):
        if not totals[is_training].any():
            task = None
        elif loss:
            task = _regression(loss, {name: one[is_training][0] for name, one in groups.items()})
        else:
            task = Task.classification(groups["label"][is_training])
            if unknown := set(groups["label"].tolist()) - set(task.classes.tolist()):  # type: ignore[union-attr]
                raise ValueError(f"only validation rows hold the label {min(unknown)!r}")
    if task and not loss:
        numbers = task.encode_targets(groups["label"]).astype(np.intp)
        weighed = settings.class_weight, task.classes
        by_class = compute_class_weights(*weighed, numbers[is_training], totals[is_training])
        totals = totals if by_class is None else totals * by_class[numbers]
    if task is None or not totals[is_training].any():
        raise ValueError("every training row has a weight of zero")
    if names.is_validation and not totals[~is_training].any():
        raise ValueError("every validation row has a weight of zero")
    frame = frame.where(column_of(frame, WEIGHT) > 0)
    if by_class is not None and not by_class.all():
        frame = frame.where(column_of(frame, LABEL).isin(groups["label"][totals > 0].tolist()))
    counts = groups["n_weighted"] * (totals > 0)
    n_rows = int(counts[is_training].sum())
    mean_weight = float(totals[is_training].sum() / n_rows)
    targets = Targets(replace(task, target=names.label), by_class, mean_weight)
    length = len(names.inputs) + groups["n_list_items"].sum() / groups["n_rows"].sum()
    return Labelled(frame, names.inputs, targets, n_rows, int(counts.sum()) - n_rows, length)


def _selected(frame: DataFrame, names: Names, is_regression: bool) -> DataFrame:
    def typed(name: str, kinds: Any, expected: str) -> Column:
        if not isinstance(kind := field_of(frame, name).dataType, kinds):
            raise TypeError(f"column {name!r} must hold {expected}, not {kind.simpleString()}")
        return column_of(frame, name)

    if is_regression:
        label = typed(names.label, _NUMBERS, "numbers").cast("double")
    else:
        label = typed(names.label, (*_NUMBERS, types.StringType), "numbers, booleans or text")
        if isinstance(field_of(frame, names.label).dataType, types.FractionalType):
            label = label.cast("double")
    weight = typed(names.weight, _NUMBERS, "numbers") if names.weight else sql.lit(1)
    flag = names.is_validation
    return frame.select(
        *(raw_column(frame, name) for name in names.inputs),
        label.alias(LABEL),
        weight.cast("double").alias(WEIGHT),
        (typed(flag, types.BooleanType, "booleans") if flag else sql.lit(False)).alias(
            IS_VALIDATION
        ),
    )


def _groups(
    frame: DataFrame, names: Names, settings: EncodingSettings, loss: str | None
) -> dict[str, np.ndarray]:
    """Sums over the training and the validation rows; for a classifier, over each class's."""
    label, weight, flag = (column_of(frame, name) for name in (LABEL, WEIGHT, IS_VALIDATION))
    is_real = isinstance(frame.schema[LABEL].dataType, types.DoubleType)
    rules = [
        (names.label, label.isNotNull(), "a missing label"),
        (names.label, sql.abs(label) < math.inf if is_real else sql.lit(True), "NaN or infinity"),
        (names.label, label >= 0 if loss == "poisson" else sql.lit(True), "a negative count"),
        (names.weight, (weight >= 0) & (weight < math.inf), "no finite weight of 0 or more"),
        (names.is_validation, flag.isNotNull(), "a missing value"),
    ]
    sums = {
        f"fault{at}": sql.count(sql.when(rule[1], None).otherwise(1))
        for at, rule in enumerate(rules)
    }
    sums |= {
        "n_rows": sql.count("*"),
        "n_weighted": sql.count_if(weight > 0),
        "total": sql.sum(weight),
        "n_list_items": sql.sum(_n_list_items(frame, names.inputs, settings)),
    }
    if loss:
        sums |= {
            "moment": sql.sum(weight * label),
            "spread": sql.stddev_pop(sql.when(weight > 0, label)),
        }
    keys = [flag.alias("is_validation"), *([] if loss else [label.alias("label")])]
    grouped = frame.groupBy(*keys).agg(*(total.alias(name) for name, total in sums.items()))
    rows = grouped.limit(2 * MAX_CLASSES + 2).collect()
    for at, (name, _, problem) in enumerate(rules):
        if n_faults := sum(row[f"fault{at}"] for row in rows):
            raise ValueError(f"column {name!r} has {problem} in {n_faults:,} of its rows")
    return {
        name: np.array(
            [row[name] for row in sorted(rows)], bool if name == "is_validation" else None
        )
        for name in grouped.columns
    }


def _n_list_items(frame: DataFrame, inputs: list[str], settings: EncodingSettings) -> Column:
    total = sql.lit(0).cast("long")
    for name in inputs:
        if isinstance(kind := frame.schema[name].dataType, types.ArrayType):
            total += sql.greatest(sql.size(column_of(frame, name)), sql.lit(0))
        elif name in settings.lists and isinstance(kind, types.StringType):
            total += sql.greatest(
                sql.regexp_count(column_of(frame, name), sql.lit("[|,;]")), sql.lit(0)
            )
    return total


def _regression(loss: str, sums: dict[str, Any]) -> Task:
    """Two targets with the rows' mean and spread give the rows' link."""
    mean, spread = sums["moment"] / sums["total"], sums["spread"] * (loss == "squared")
    return Task.regression(loss, np.array([mean - spread, mean + spread]), np.ones(2))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"column {name!r}: {error}") from None
