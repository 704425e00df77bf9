"""The estimators' and the model's `Param`s. Columns have Spark's names, settings fieldwise's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import (
    HasInputCols,
    HasLabelCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
    HasValidationIndicatorCol,
    HasWeightCol,
)


def _plain(value: Any) -> Any:
    """As JSON keeps it. A dict becomes pairs, since its keys would turn into text."""
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple | set | np.ndarray):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def setting(name: str, description: str) -> Param:
    return Param(Params._dummy(), name, description, _plain)


def _setter(name: str) -> Callable[..., Any]:
    def set_column(self: Any, value: Any) -> Any:
        return self.setParams(**{name: value})

    set_column.__doc__ = f"Set `{name}`."
    return set_column


class OutputParams(HasInputCols, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    def setParams(self, **values: Any) -> Any:
        """Set any `Param`s by name."""
        if unknown := [name for name in values if not self.hasParam(name)]:
            names = ", ".join(param.name for param in self.params)
            raise TypeError(f"{type(self).__name__} has no {unknown[0]!r}; it takes {names}")
        return self._set(**values)

    def given(self, name: str) -> Any:
        """The value of a `Param`, or None."""
        return self.getOrDefault(name) if self.isDefined(name) else None

    setInputCols = _setter("inputCols")
    setPredictionCol = _setter("predictionCol")
    setProbabilityCol = _setter("probabilityCol")
    setRawPredictionCol = _setter("rawPredictionCol")


class TrainingParams(OutputParams, HasLabelCol, HasWeightCol, HasValidationIndicatorCol):
    model = setting("model", '"linear", "fm", "ffm" or "fwfm"; "auto" is "fm"')
    solver = setting("solver", '"adagrad" or "ftrl"; "auto" is "ftrl" only with l1')
    n_factors = setting("n_factors", "the length of a factor vector")
    max_iter = setting("max_iter", "the most epochs")
    learning_rate = setting("learning_rate", "the step at the start of an epoch")
    l1 = setting("l1", "FTRL's L1 penalty on the summed loss")
    l2 = setting("l2", "the L2 penalty on the summed loss")
    fit_linear = setting("fit_linear", "whether features have linear weights")
    early_stopping = setting("early_stopping", "whether to keep the best epoch")
    validation_fraction = setting("validation_fraction", "the share of rows held out for that")
    eval_metric = setting("eval_metric", 'what early stopping goes by: "loss" or "auc"')
    categorical = setting("categorical", "columns to read as ids")
    numeric = setting("numeric", "columns to read as numbers in bins")
    continuous = setting("continuous", "columns to read as one real value")
    lists = setting("lists", "columns of text to read as lists of ids")
    min_frequency = setting("min_frequency", "ids in fewer rows share one feature")
    hash_size = setting("hash_size", "hash each column's ids into this many features")
    random_state = setting("random_state", "a whole number that makes a fit repeat")
    verbose = setting("verbose", "whether to show progress on the driver's standard error")
    n_workers = setting("n_workers", "how many tasks train side by side")
    rounds_per_epoch = setting("rounds_per_epoch", "how often in an epoch the workers merge")

    setLabelCol = _setter("labelCol")
    setWeightCol = _setter("weightCol")
    setValidationIndicatorCol = _setter("validationIndicatorCol")
