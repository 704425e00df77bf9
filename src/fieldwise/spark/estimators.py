"""The `pyspark.ml` estimators."""

from typing import Any, ClassVar

from pyspark.ml import Estimator
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

import fieldwise
from fieldwise.spark.columns import field_of
from fieldwise.spark.labelled import Names
from fieldwise.spark.model import SparkFMModel
from fieldwise.spark.params import TrainingParams, setting
from fieldwise.spark.training import fit_on_spark
from fieldwise.spark.transport import context_of


class _SparkFM(Estimator, TrainingParams, DefaultParamsReadable, DefaultParamsWritable):
    _local_name: ClassVar[str]
    """Looked up late: executors import this module, and do without scikit-learn."""

    def __init__(self, model: str = "auto", **params: Any) -> None:
        super().__init__()
        self.setParams(model=model, **params)

    def _fit(self, dataset: DataFrame) -> SparkFMModel:
        context_of(dataset)
        local = getattr(fieldwise, self._local_name)()
        shared = [name for name in local.get_params() if self.hasParam(name)]
        settings = {name: self.given(name) for name in shared if self.given(name) is not None}
        if isinstance(settings.get("class_weight"), list):
            settings["class_weight"] = dict(settings["class_weight"])
        counts = [self._count(name) for name in ("n_workers", "rounds_per_epoch")]
        fit_on_spark(local.set_params(**settings), dataset, self._names(dataset), *counts)
        return self._copyValues(SparkFMModel(local))._resetUid(self.uid)

    def _count(self, name: str) -> int | None:
        value = self.given(name)
        if value is not None and not (isinstance(value, int) and 1 <= value <= 10_000):
            raise ValueError(f"{name} must be a whole number from 1 to 10,000, not {value!r}")
        return value

    def _names(self, frame: DataFrame) -> Names:
        label, weight, flag = others = [
            self.given(name) and field_of(frame, self.given(name)).name
            for name in ("labelCol", "weightCol", "validationIndicatorCol")
        ]
        if (inputs := self.given("inputCols")) is None:
            inputs = [name for name in frame.columns if name not in others]
        inputs = list(dict.fromkeys(field_of(frame, name).name for name in inputs))
        if label in inputs:
            raise ValueError(f"inputCols holds the label, {label!r}")
        return Names(inputs, label, weight, flag)


class SparkFMClassifier(_SparkFM):
    """`FMClassifier` for a Spark data frame of raw columns. `fit` gives a `SparkFMModel`.

    Args:
        model: "linear", "fm", "ffm" or "fwfm". "auto" is "fm".
        **params: `labelCol`, `weightCol`, `validationIndicatorCol`, `inputCols` (by default, all
            other columns), the names of the output columns, `n_workers`, `rounds_per_epoch`, and
            `FMClassifier`'s settings for gradient solvers and for columns. `explainParams` lists
            them.
    """

    _local_name = "FMClassifier"
    class_weight = setting("class_weight", 'a dict of weights by label, or "balanced"')


class SparkFMRegressor(_SparkFM):
    """`FMRegressor` for a Spark data frame of raw columns. `fit` gives a `SparkFMModel`.

    Args:
        model: "linear", "fm", "ffm" or "fwfm". "auto" is "fm".
        **params: As for `SparkFMClassifier`, with `loss` for `class_weight`.
    """

    _local_name = "FMRegressor"
    loss = setting("loss", '"squared", or "poisson" for counts')
