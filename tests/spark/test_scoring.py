import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors
from support import interactions, samples, zoo
from support.frames import column, frame_of

from fieldwise import load
from fieldwise.spark import SparkFMModel

SAVED = Path(__file__).parents[1] / "saved_models" / "format_1"


def as_frame(spark, data):
    if isinstance(data, Path):
        return spark.read.text(str(data)).toDF("features")
    if isinstance(data, pd.DataFrame):
        return frame_of(spark, data)
    return spark.createDataFrame([(row,) for row in data.tolist()], ["features"])


@pytest.mark.parametrize(
    "name",
    [
        *("ffm table", "fm table", "fwfm history", "default", "hashed table", "fm dense"),
        *("fm libsvm", "ffm libffm", "libffm", "libfm probit", "libfm clipped", "fm trees"),
    ],
)
def test_any_model_scores_as_on_one_machine(spark, name):
    estimator, _, new = zoo.case(name)
    scored = SparkFMModel(estimator).transform(as_frame(spark, new))
    if hasattr(estimator, "classes_"):
        np.testing.assert_allclose(column(scored, "probability"), estimator.predict_proba(new))
        assert column(scored, "prediction").tolist() == estimator.predict(new).tolist()
    else:
        np.testing.assert_allclose(column(scored, "prediction"), estimator.predict(new))


def test_vectors_and_plain_columns_are_a_matrix(spark):
    estimator, _, new = zoo.case("fwfm sparse")
    dense, expected = new.toarray(), estimator.predict(new)
    vectors = [Vectors.sparse(5, np.flatnonzero(row), row[row != 0]) for row in dense]
    vectors[::3] = map(Vectors.dense, dense[::3])
    rows = [(vector, *row) for vector, row in zip(vectors, dense.tolist(), strict=True)]
    frame = spark.createDataFrame(rows, ["features", *"abcde"])
    for params in ({}, {"inputCols": list("abcde")}):
        scored = SparkFMModel(estimator, **params).transform(frame)
        np.testing.assert_allclose(column(scored, "prediction"), expected, rtol=1e-5)


def test_a_network_scores(spark):
    network = load(SAVED / "deepfm.fm")
    table = pd.DataFrame(json.loads((SAVED / "deepfm.json").read_text())["rows"])
    table["user"] = table["user"].astype("string")
    scored = SparkFMModel(network).transform(frame_of(spark, table))
    name = "probability" if hasattr(network, "classes_") else "prediction"
    np.testing.assert_allclose(column(scored, name), zoo.predictions(network, table), rtol=1e-6)


def test_a_recommender_scores_pairs(spark):
    plays = interactions.plays()
    recommender = interactions.recommender().fit(plays)
    scored = SparkFMModel(recommender).transform(frame_of(spark, plays[:50]))
    np.testing.assert_allclose(column(scored, "prediction"), recommender.predict(plays[:50]), 1e-5)


def test_other_columns_stay_and_names_can_change(spark):
    table, y = samples.clicks(300)
    table["item"] = pd.array(table["item"] + 2**60, "Int64").copy()
    table.loc[0, "item"] = None
    estimator = samples.classifier(max_iter=2, categorical="item").fit(table, y)
    frame = frame_of(spark, table).selectExpr("map(1, 2) as kept", "*")
    frame = frame.withColumnRenamed("user", "USER")
    model = SparkFMModel(estimator, probabilityCol="", rawPredictionCol="raw")
    scored = model.transform(frame)
    assert scored.columns == [*frame.columns, "raw", "prediction"]
    np.testing.assert_allclose(column(scored, "raw"), np.outer(estimator.raw_score(table), [-1, 1]))
    with pytest.raises(ValueError, match="already has the output column 'raw'"):
        model.transform(scored)
    with pytest.raises(ValueError, match="no column 'city'"):
        model.transform(frame.drop("city"))
    estimator.partial_fit(table, 1 - y)
    np.testing.assert_allclose(
        column(model.transform(frame), "raw")[:, 1], estimator.raw_score(table)
    )
