"""The classifier."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from fieldwise.estimators import uncertainty
from fieldwise.estimators.base import Columns, FMEstimator
from fieldwise.estimators.serving import ClassifierServingMethods
from fieldwise.estimators.tasks import Task


class FMClassifier(ClassifierMixin, FMEstimator, ClassifierServingMethods):
    """A factorization machine for two classes (logistic) or more (softmax), of any label type.

    `FMEstimator` lists the parameters. The classifier adds `class_weight`: a dict of weights by
    label, or "balanced". Its `eval_metric` may also be "auc".

    >>> table = {"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FMClassifier(random_state=0).fit(table, liked).predict({"user": ["bob"], "film": ["it"]})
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

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        return np.asarray(self._fitted and self._task.classes)

    def predict_proba(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """(rows, classes) probabilities, in the order of `classes_`."""
        return self._fitted.model.link.predictions(self._scores(X, side_tables))

    def decision_function(self, X: Any) -> np.ndarray:
        """The same as `raw_score`."""
        return self.raw_score(X)

    def predict(self, X: Any, return_std: bool = False, *, side_tables: Any = None) -> Any:
        """The most probable label of each row.

        `return_std` adds the standard deviation of that label's probability. `side_tables` replace
        the model's for this call.
        """
        if not return_std:
            return self.classes_[most_probable(self._scores(X, side_tables))]
        scores, variances = self._scores_and_variances(X, side_tables)
        numbers, spreads = (
            most_probable(scores),
            uncertainty.spread(self._fitted.model.link, scores, variances),
        )
        return self.classes_[numbers], spreads if spreads.ndim == 1 else spreads[
            np.arange(len(numbers)), numbers
        ]


def most_probable(scores: np.ndarray) -> np.ndarray:
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
