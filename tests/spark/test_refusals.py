"""Bad frames, bad settings and models that are too large."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as sql
from support import samples
from support.frames import classifier, frame_of, regressor

from fieldwise.spark import transport


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *samples.clicks(200)).withColumnRenamed("label", "click")


def spoiled(value):
    return sql.when(sql.col("item") == 3, value).otherwise(sql.col("click"))


@pytest.mark.parametrize(
    ("estimator", "label", "message"),
    [
        (classifier, lambda: spoiled(None), r"column 'click' has a missing label in \d+ of its"),
        (regressor, lambda: spoiled(np.nan), "column 'click' has NaN or infinity"),
        (classifier, lambda: spoiled(-np.inf), "column 'click' has NaN or infinity"),
        (classifier, lambda: sql.lit(1), "column 'click': y holds only one class"),
        (classifier, lambda: sql.col("price"), "column 'click': .* is continuous"),
        (regressor, lambda: sql.col("city"), "column 'click' must hold numbers, not string"),
        (lambda **params: regressor(loss="poisson", **params), lambda: spoiled(-1), "negative"),
    ],
)
def test_a_bad_label_names_its_column(frame, estimator, label, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator(labelCol="click").fit(frame.withColumn("click", label()))


@pytest.mark.parametrize(
    ("params", "extra", "message"),
    [
        ({"labelCol": "clicked"}, "1", "no column 'clicked'; it has 'user', 'item'"),
        ({"inputCols": ["user", "CLICK"]}, "1", "inputCols holds the label"),
        ({"weightCol": "extra"}, "item - 1", "column 'extra' has no finite weight of 0 or more"),
        ({"weightCol": "extra"}, "0", "every training row has a weight of zero"),
        ({"validationIndicatorCol": "extra"}, "false", "must be true in some rows"),
        ({"validationIndicatorCol": "extra"}, "item", "must hold booleans"),
        ({}, "map(1, 2)", "column 'extra' has the type map<int,int>"),
        ({"numeric": "extra"}, "'lots'", "^column 'extra': 'lots' is not a number$"),
        ({"numeric": "cost"}, "1", "numeric names 'cost'"),
        ({"solver": "mcmc"}, "1", "on Spark, solver is"),
        ({"model": "poly2"}, "1", "on Spark, model is"),
        ({"n_factors": 0}, "1", "n_factors must be"),
        ({"n_workers": 0}, "1", "n_workers must be"),
    ],
)
def test_bad_columns_and_settings_are_named(frame, params, extra, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier(**{"labelCol": "click"} | params).fit(frame.withColumn("extra", sql.expr(extra)))


def test_other_mistakes(frame):
    with pytest.raises(ValueError, match="it has no rows"):
        classifier(labelCol="click").fit(frame.limit(0))
    with pytest.raises(TypeError, match="expected a Spark data frame"):
        classifier().fit(pd.DataFrame())
    with pytest.raises(TypeError, match=r"has no 'factorSize'; it takes .*n_factors"):
        classifier(factorSize=8)


def test_a_model_too_large_for_the_driver_is_refused_with_its_bytes(spark):
    frame = spark.range(9).select(*(sql.lit("a").alias(f"f{at}") for at in range(90)), "id")
    estimator = classifier(model="ffm", n_factors=64)
    with pytest.raises(MemoryError, match=r"needs [\d,]{15,} bytes"):
        estimator.setParams(labelCol="id", hash_size=600_000).fit(frame)


@pytest.mark.parametrize("n_workers", [1, 2])
def test_a_model_too_large_for_the_executors_is_refused_with_its_bytes(
    frame, monkeypatch, n_workers
):
    monkeypatch.setattr(transport, "_UNCHECKED_TASK_BYTES", 0)
    monkeypatch.setattr(transport, "read_size_setting", lambda *_, **__: 12_000)
    estimator = classifier(labelCol="click", inputCols=["user", "item"], n_factors=256)
    with pytest.raises(
        MemoryError, match=r"[Tt]raining.* needs [\d,]+ bytes .* executor's 2 tasks"
    ):
        estimator.setParams(n_workers=n_workers, rounds_per_epoch=1).fit(frame)


def test_the_executors_are_asked_for_their_memory(spark):
    transport.require_task_memory(spark.sparkContext, 100 << 20, "This", "stop")
    with pytest.raises(MemoryError, match="This needs 1,125,899,906,842,624 bytes"):
        transport.require_task_memory(spark.sparkContext, 1 << 50, "This", "stop")
