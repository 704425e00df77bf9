"""FNN (Zhang et al. 2016) and DeepFM (Guo et al. 2017), as classifiers and regressors."""

from collections.abc import Sequence
from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from fieldwise.estimators import docstrings
from fieldwise.estimators.base import Columns, store_params
from fieldwise.estimators.fm import FMClassifier, FMRegressor
from fieldwise.nn.estimator_base import NetworkEstimator

_CLASSIFIER = docstrings.format_section(docstrings.NETWORK, docstrings.CLASSIFIER, docstrings.ROWS)
_REGRESSOR = docstrings.format_section(docstrings.NETWORK, docstrings.REGRESSOR, docstrings.ROWS)


class _NetworkClassifier(NetworkEstimator, ClassifierMixin, BaseEstimator):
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
        store_params(self, locals())


class _NetworkRegressor(NetworkEstimator, RegressorMixin, BaseEstimator):
    _fm_type = FMRegressor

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
        store_params(self, locals())


class FNNClassifier(_NetworkClassifier):
    __doc__ = f"""A classifier whose score is a perceptron's, on the embeddings of an FM.

    {_CLASSIFIER}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FNNClassifier(random_state=0).fit(table, liked).predict({{"user": ["bob"], "film": ["it"]}})
    array(['yes'], dtype='<U3')
    """

    _adds_fm = False


class FNNRegressor(_NetworkRegressor):
    __doc__ = f"""A regressor whose score is a perceptron's, on the embeddings of an FM.

    {_REGRESSOR}
    """

    _adds_fm = False


class DeepFMClassifier(_NetworkClassifier):
    __doc__ = f"""A classifier whose score is an FM's plus a perceptron's on that FM's embeddings.

    {_CLASSIFIER}
    """

    _adds_fm = True


class DeepFMRegressor(_NetworkRegressor):
    __doc__ = f"""A regressor whose score is an FM's plus a perceptron's on that FM's embeddings.

    {_REGRESSOR}
    """

    _adds_fm = True


NETWORKS: dict[str, Any] = {
    kind.__name__: kind for kind in (FNNClassifier, FNNRegressor, DeepFMClassifier, DeepFMRegressor)
}
