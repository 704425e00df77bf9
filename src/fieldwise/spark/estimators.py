"""The `pyspark.ml` estimators. Their columns have Spark's names, and their settings fieldwise's.

Saved pipelines name the estimators by their module, so they must stay here.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pyspark.ml import Estimator
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasLabelCol, HasValidationIndicatorCol, HasWeightCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

import fieldwise
from fieldwise.spark.frames import ColumnNames, get_field
from fieldwise.spark.model import OutputParams, SparkFMModel, create_setter
from fieldwise.spark.training import fit_on_spark
from fieldwise.spark.transport import get_context


def _to_json_value(value: Any) -> Any:
    """Params are saved as JSON. A dict becomes pairs, since its keys would turn into text."""
    if isinstance(value, Mapping):
        return _to_json_value(list(value.items()))
    if isinstance(value, list | tuple | set | np.ndarray):
        return [_to_json_value(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _param(name: str, description: str) -> Param:
    return Param(Params._dummy(), name, description, _to_json_value)


class TrainingParams(OutputParams, HasLabelCol, HasWeightCol, HasValidationIndicatorCol):
    model = _param("model", '"linear", "fm", "ffm" or "fwfm"; "auto" is "fm"')
    solver = _param("solver", '"adagrad" or "ftrl"; "auto" is "ftrl" only with l1')
    n_factors = _param("n_factors", "the length of a factor vector")
    max_iter = _param("max_iter", "the maximum number of epochs")
    learning_rate = _param("learning_rate", "the learning rate at the start of an epoch")
    l1 = _param("l1", "FTRL's L1 penalty on the summed loss")
    l2 = _param("l2", "the L2 penalty on the summed loss")
    fit_linear = _param("fit_linear", "whether features have linear weights")
    early_stopping = _param("early_stopping", "whether to keep the best epoch")
    validation_fraction = _param("validation_fraction", "the share of rows held out for that")
    eval_metric = _param("eval_metric", 'what early stopping goes by: "loss" or "auc"')
    categorical = _param("categorical", "columns to read as ids")
    numeric = _param("numeric", "columns to read as quantities, and not as ids")
    continuous = _param("continuous", "columns to read as one real value")
    lists = _param("lists", "columns of text to read as lists of ids")
    min_frequency = _param("min_frequency", "ids in fewer rows share one feature")
    hash_size = _param("hash_size", "hash each column's ids into this many features")
    random_state = _param("random_state", "a whole number that makes a fit repeat")
    verbose = _param("verbose", "whether to show progress on the driver's standard error")
    n_workers = _param("n_workers", "how many tasks train in parallel")
    rounds_per_epoch = _param("rounds_per_epoch", "how often in an epoch the workers merge")

    setLabelCol = create_setter("labelCol")
    setWeightCol = create_setter("weightCol")
    setValidationIndicatorCol = create_setter("validationIndicatorCol")


class _SparkFM(Estimator, TrainingParams, DefaultParamsReadable, DefaultParamsWritable):
    _local_name: ClassVar[str]
    """The local estimator, looked up late: executors import this module, but not scikit-learn."""

    def __init__(self, model: str = "auto", **params: Any) -> None:
        super().__init__()
        self.setParams(model=model, **params)

    def _fit(self, dataset: DataFrame) -> SparkFMModel:
        get_context(dataset)  # refuses other tables
        local = getattr(fieldwise, self._local_name)()
        values = {param.name: value for param, value in self.extractParamMap().items()}
        params = {name: values[name] for name in local.get_params() if values.get(name) is not None}
        if isinstance(params.get("class_weight"), list):
            params["class_weight"] = dict(params["class_weight"])
        n_workers, n_rounds = self._get_count("n_workers"), self._get_count("rounds_per_epoch")
        names = self._get_column_names(dataset)
        fit_on_spark(local.set_params(**params), dataset, names, n_workers, n_rounds)
        return self._copyValues(SparkFMModel(local))._resetUid(self.uid)

    def _get_count(self, name: str) -> int | None:
        value = self.get_or_none(name)
        if value is not None and not (isinstance(value, int) and 1 <= value <= 10_000):
            raise ValueError(f"{name} must be a whole number from 1 to 10,000, not {value!r}")
        return value

    def _get_column_names(self, frame: DataFrame) -> ColumnNames:
        roles = map(self.get_or_none, ("labelCol", "weightCol", "validationIndicatorCol"))
        label, weight, flag = (name and get_field(frame, name).name for name in roles)
        if (inputs := self.get_or_none("inputCols")) is None:
            inputs = [name for name in frame.columns if name not in (label, weight, flag)]
        inputs = list(dict.fromkeys(get_field(frame, name).name for name in inputs))
        if label in inputs:
            raise ValueError(f"inputCols holds the label, {label!r}")
        return ColumnNames(inputs, label, weight, flag)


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
    class_weight = _param("class_weight", 'a dict of weights by label, or "balanced"')


class SparkFMRegressor(_SparkFM):
    """`FMRegressor` for a Spark data frame of raw columns. `fit` gives a `SparkFMModel`.

    Args:
        model: "linear", "fm", "ffm" or "fwfm". "auto" is "fm".
        **params: As for `SparkFMClassifier`, with `loss` for `class_weight`.
    """

    _local_name = "FMRegressor"
    loss = _param("loss", '"squared", or "poisson" for counts')
