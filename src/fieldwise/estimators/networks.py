"""FNN (Zhang et al. 2016) and DeepFM (Guo et al. 2017), as classifiers and regressors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from fieldwise.estimators.base import Columns
from fieldwise.estimators.classifier import FMClassifier, most_probable
from fieldwise.estimators.network_base import NetworkEstimator
from fieldwise.estimators.regressor import FMRegressor


class _NetworkClassifier(ClassifierMixin, NetworkEstimator):
    _fm_type = FMClassifier

    def __init__(
        self,
        fm: Any = None,
        *,
        n_factors: int | None = None,
        hidden_layers: Sequence[int] = (128, 64),
        freeze_embeddings: bool = False,
        pretrain: bool = True,
        dropout: float | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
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
        embed_linear: bool = True,
        device: Any = "cpu",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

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

    def predict(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The most probable label of each row."""
        return self.classes_[most_probable(self._scores(X, side_tables))]


class _NetworkRegressor(RegressorMixin, NetworkEstimator):
    _fm_type = FMRegressor
    loss: str

    def __init__(
        self,
        fm: Any = None,
        *,
        n_factors: int | None = None,
        hidden_layers: Sequence[int] = (128, 64),
        freeze_embeddings: bool = False,
        pretrain: bool = True,
        dropout: float | None = None,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_iter: int | None = None,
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
        embed_linear: bool = True,
        device: Any = "cpu",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def predict(self, X: Any, *, side_tables: Any = None) -> np.ndarray:
        """The expected value of each row."""
        return self._fitted.model.link.predictions(self._scores(X, side_tables))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags


class FNNClassifier(_NetworkClassifier):
    """A perceptron on the embeddings of an FM. `NetworkEstimator` lists the parameters.

    >>> table = {"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FNNClassifier(random_state=0).fit(table, liked).predict({"user": ["bob"], "film": ["it"]})
    array(['yes'], dtype='<U3')
    """

    _adds_fm = False


class FNNRegressor(_NetworkRegressor):
    """A perceptron on the embeddings of an FM. `NetworkEstimator` lists the parameters."""

    _adds_fm = False


class DeepFMClassifier(_NetworkClassifier):
    """An FM's score plus that of a perceptron on its embeddings: see `NetworkEstimator`."""

    _adds_fm = True


class DeepFMRegressor(_NetworkRegressor):
    """An FM's score plus that of a perceptron on its embeddings: see `NetworkEstimator`."""

    _adds_fm = True


NETWORKS: dict[str, Any] = {
    kind.__name__: kind for kind in (FNNClassifier, FNNRegressor, DeepFMClassifier, DeepFMRegressor)
}
