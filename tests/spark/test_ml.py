"""The estimators among Spark's own."""

from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import SQLTransformer
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder
from support import samples
from support.fitted import products
from support.frames import classifier, column, frame_of
from support.quality import loss_of

from fieldwise import ModelFileError
from fieldwise.spark import SparkFMClassifier, SparkFMModel


@pytest.fixture(scope="module")
def frame(spark):
    return frame_of(spark, *samples.clicks(1500))


def test_a_pipeline_is_saved_before_and_after_fitting(frame, tmp_path):
    cheap = SQLTransformer(statement="select *, price < 200 as cheap from __THIS__")
    estimator = classifier(class_weight={1: 2}, n_factors=np.int64(3), probabilityCol="proba")
    Pipeline(stages=[cheap, estimator]).save(str(tmp_path / "blank"))
    fitted = Pipeline.load(str(tmp_path / "blank")).fit(frame)
    fitted.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))
    local = loaded.stages[1].to_local()
    assert (local.class_weight, local.field_names_[-1]) == ({0: 1, 1: 2}, "cheap")
    probabilities = [column(model.transform(frame), "proba") for model in (fitted, loaded)]
    np.testing.assert_array_equal(*probabilities)


def test_cross_validation_finds_the_interaction(spark, tmp_path):
    rows = products("logistic", 1000, seed=0)
    estimator, frame = classifier(), frame_of(spark, rows[0], rows[1].astype(int))
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.model, ["linear", "fm"]).build(),
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
        parallelism=2,
        seed=0,
    )
    validator.fit(frame).save(str(tmp_path / "search"))
    best = CrossValidatorModel.load(str(tmp_path / "search")).bestModel
    assert best.to_local().model_ == "fm"
    loss = MulticlassClassificationEvaluator(metricName="logLoss").evaluate(best.transform(frame))
    assert loss == pytest.approx(loss_of(best.to_local(), *rows))


def test_a_failed_overwrite_leaves_the_old_model(spark, tmp_path, monkeypatch):
    table, y = samples.clicks()
    old = samples.classifier(max_iter=1, hash_size=5000).fit(table, y)
    SparkFMModel(old).save(path := str(tmp_path / "model"))
    new = SparkFMModel(samples.classifier(max_iter=1).fit(table, 1 - y))
    with pytest.raises(FileExistsError):
        new.save(path)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(new.to_local(), "save", None)
        new.write().overwrite().save(path)
    assert (SparkFMModel.load(path).to_local().raw_score(table) == old.raw_score(table)).all()
    assert [child.name for child in tmp_path.iterdir()] == ["model"]
    next(Path(path, "data/piece=1").glob("*.parquet")).unlink()
    with pytest.raises(ModelFileError, match=f"{path} is damaged"):
        SparkFMModel.load(path)
    new.write().overwrite().save(path)
    assert SparkFMModel.load(path).to_local().hash_size is None


def test_a_released_model_loads(frame):
    model = SparkFMModel.load(str(Path(__file__).parent / "saved_model"))
    area = BinaryClassificationEvaluator().evaluate(model.transform(frame))
    assert area == pytest.approx(0.85942, abs=1e-4)


def test_params_are_explained():
    assert "n_workers: how many tasks" in SparkFMClassifier().setLabelCol("click").explainParams()
