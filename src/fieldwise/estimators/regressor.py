"""The regressor."""

from typing import Any

import numpy as np

from fieldwise.estimators import parameters, uncertainty
from fieldwise.estimators.base import FMEstimator
from fieldwise.estimators.common import Columns
from fieldwise.estimators.predicting import RegressorMethods
from fieldwise.estimators.tasks import Task


class FMRegressor(RegressorMethods, FMEstimator):
    __doc__ = f"""A factorization machine for numbers and counts.

    {parameters.section(parameters.MODEL, parameters.REGRESSOR, parameters.ROWS)}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> model = FMRegressor(random_state=0).fit(table, [5, 1, 2, 4] * 20)
    >>> model.predict({{"user": ["bob"], "film": ["it"]}}).round()
    array([4.])
    """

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
        loss: str = "squared",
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
        return Task.regression(self.loss, y, weights)

    def predict(self, X: Any, return_std: bool = False, *, side_tables: Any = None) -> Any:
        """The expected value of each row.

        `return_std` adds the standard deviation of the row's target around it: noise and the
        model's own doubt together. `side_tables` replace the model's for this call.
        """
        if not return_std:
            return super().predict(X, side_tables=side_tables)
        link = self._fitted.model.link
        scores, variances = self._scores_and_variances(X, side_tables)
        return link.predictions(scores), uncertainty.spread(link, scores, variances)
