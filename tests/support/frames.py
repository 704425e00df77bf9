"""Spark data frames, and estimators that are quick on them."""

import numpy as np
import pyarrow as pa

from fieldwise.spark import SparkFMClassifier, SparkFMRegressor
from support import samples

IN_ROUNDS = {"n_workers": 2, "rounds_per_epoch": 2, "max_iter": 2, "early_stopping": False}


def classifier(**params):
    return SparkFMClassifier(**samples.QUICK | params)


def regressor(**params):
    return SparkFMRegressor(**samples.QUICK | params)


def frame_of(spark, table, y=None, **columns):
    table = table.assign(**columns, **({} if y is None else {"label": y}))
    return spark.createDataFrame(pa.Table.from_pandas(table, preserve_index=False))


def column(frame, name):
    return np.array([row[0] for row in frame.select(name).collect()])
