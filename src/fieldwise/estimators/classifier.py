"""The classifier."""

from typing import Any

import numpy as np

from fieldwise.estimators import parameters, uncertainty
from fieldwise.estimators.base import FMEstimator
from fieldwise.estimators.common import Columns
from fieldwise.estimators.predicting import ClassifierMethods, most_probable
from fieldwise.estimators.tasks import Task


class FMClassifier(ClassifierMethods, FMEstimator):
    __doc__ = f"""A factorization machine for two classes (logistic) or more (softmax).

    {parameters.section(parameters.MODEL, parameters.CLASSIFIER, parameters.ROWS)}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FMClassifier(random_state=0).fit(table, liked).predict({{"user": ["bob"], "film": ["it"]}})
    array(['yes'], dtype='<U3')
    """

    _metrics = ("loss", "auc")

    def __init__(
        self,
        model: str = "auto",
        *,
        solver: str = "auto",
        n_factors: int | None = None,
        max_iter: int | None = None,
        learning_rate: float | None = None,
        l1: float = 0.0,
        l2: float | None = None,
        fit_linear: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        early_stopping: bool | None = None,
        validation_fraction: float | None = None,
        eval_metric: str = "loss",
        fields: Any = None,
        categorical: Columns = None,
        numeric: Columns = None,
        continuous: Columns = None,
        lists: Columns = None,
        min_frequency: int | None = None,
        hash_size: int | None = None,
        user_history: Any = None,
        embed_linear: bool = True,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def _new_task(self, y: np.ndarray, weights: np.ndarray, classes: Any) -> Task:
        return Task.classification(y if classes is None else np.asarray(classes))

    def predict(self, X: Any, return_std: bool = False, *, side_tables: Any = None) -> Any:
        """The most probable label of each row.

        `return_std` adds the standard deviation of that label's probability. `side_tables` replace
        the model's for this call.
        """
        if not return_std:
            return super().predict(X, side_tables=side_tables)
        scores, variances = self._scores_and_variances(X, side_tables)
        numbers = most_probable(scores)
        spreads = uncertainty.spread(self._fitted.model.link, scores, variances)
        if spreads.ndim > 1:
            spreads = spreads[np.arange(len(numbers)), numbers]
        return self.classes_[numbers], spreads

    def predict_proba_one(self, row: Any) -> np.ndarray:
        """What `predict_proba` gives for one row, which is as `predict_one` takes it."""
        return self._scorer().predict_proba_one(row)
