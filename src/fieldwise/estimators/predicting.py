"""What classifiers share, and what regressors share, whether they are FMs or networks."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from fieldwise.estimators.labelled import with_columns_taken
from fieldwise.estimators.scoring import RowScorer
from fieldwise.files.source import is_files


class ClassifierMethods(ClassifierMixin, RowScorer):
    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted."""
        return np.asarray(self._fitted and self._task.classes)

    def predict(self, X: Any, *, side_tables: Any = None) -> Any:
        """The most probable label of each row. `side_tables` replace the model's for this call."""
        return self.classes_[most_probable(self._scores(X, side_tables))]

    def predict_proba(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """Probabilities of shape (rows, classes), in the order of `classes_`."""
        return self._fitted.model.link.predictions(self._scores(X, side_tables))

    def decision_function(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The same as `raw_score`."""
        return self.raw_score(X, side_tables=side_tables)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy, for scikit-learn's model selection. It takes what `evaluate` does."""
        if is_files(X) or y is None:
            return self.evaluate(X, y, sample_weight)["accuracy"]
        # A fold may hold a label that training lacked, which `evaluate` refuses.
        return super().score(*with_columns_taken(X, y, sample_weight))


class RegressorMethods(RegressorMixin, RowScorer):
    loss: str

    def predict(self, X: Any, *, side_tables: Any = None) -> Any:
        """The expected value of each row. `side_tables` replace the model's for this call."""
        return self._fitted.model.link.predictions(self._scores(X, side_tables))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R², for scikit-learn's model selection. It takes what `evaluate` does."""
        return self.evaluate(X, y, sample_weight)["r2"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags


def most_probable(scores: np.ndarray) -> np.ndarray:
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)
