"""FNN (Zhang et al. 2016) and DeepFM (Guo et al. 2017), as classifiers and regressors.

PyTorch is imported only to train, or to predict on another device than the CPU.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier

from fieldwise.encoding.roles import ROLES
from fieldwise.estimators.base import Columns, Predictor, is_fitted, store_params
from fieldwise.estimators.docstrings import CLASSIFIER, NETWORK, REGRESSOR, ROWS, format_section
from fieldwise.estimators.exchange import as_fm_estimator
from fieldwise.estimators.fm import FMClassifier, FMEstimator, FMRegressor
from fieldwise.estimators.summary import Summary, summarise
from fieldwise.nn.dependencies import require_torch
from fieldwise.training.inputs import FitArguments

_SHAPE_PARAMS = ("n_factors", "fields", *ROLES, "min_frequency", "hash_size")
"""They configure the default FM, so they must stay unset if the user passes an `fm`."""
_SHARED_PARAMS = ("loss", "class_weight", "eval_metric", "n_jobs", "random_state", "verbose")
"""They apply to the network and to an FM that it trains."""


class NetworkEstimator(Predictor):
    """What the FNN and DeepFM estimators share."""

    _is_deepfm: ClassVar[bool] = False
    device: Any

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        eval_set: Any = None,
        *,
        side_tables: Any = None,
    ) -> Self:
        """Train from scratch. The arguments are those of `FMClassifier.fit`.

        Without an `eval_set`, rows are held out from both the network and its FM. If `fm` is fitted
        already, a second FM stands in for it while the epochs are chosen.
        """
        require_torch()
        from fieldwise.nn.fitting import fit_network
        from fieldwise.nn.network_training import NetworkSettings

        params = self._check_params()
        fm = _resolve_fm(params, FMClassifier if is_classifier(self) else FMRegressor)
        settings = NetworkSettings.from_params(params, self._is_deepfm)
        arguments = FitArguments(X, y, sample_weight, eval_set, side_tables)
        self._fit, self._task = fit_network(fm, arguments, settings)
        self._fm = fm
        return self

    def summary(self) -> Summary:
        """What was fitted, how each column was read, and the validation figures."""
        network: Any = self._fitted.model
        sizes = [len(network.layers[0].weights), *(len(layer.biases) for layer in network.layers)]
        description = f"{self.model_}, layers of {', '.join(map(str, sizes))}"
        if network.fm_share:
            description += f", plus {network.fm_share:.3g} times the FM's score"
        fit = replace(self._fit, model=network.fm)
        return summarise(type(self).__name__, fit, self._task, network=description)

    @property
    def fm_(self) -> FMEstimator:
        """The FM that the embeddings started from. A model file does not hold it."""
        if self._fitted and not (hasattr(self, "_fm") and self._fm.factors_.size):
            raise AttributeError("this network was loaded from a file, or started from no FM")
        return self._fm

    @property
    def model_(self) -> str:
        """Either "fnn" or "deepfm"."""
        return "deepfm" if self._fitted and self._is_deepfm else "fnn"

    def _score_rows(self, X: Any, side_tables: Any = None) -> np.ndarray:
        if str(self.device) == "cpu":
            return super()._score_rows(X, side_tables)
        from fieldwise.nn.data import encode
        from fieldwise.nn.modules import score_on_device

        rows = encode(self, X, self.device, side_tables=side_tables)
        return score_on_device(self._fitted.model, rows)  # type: ignore[arg-type]


def _resolve_fm(params: dict[str, Any], fm_type: type[FMClassifier | FMRegressor]) -> FMEstimator:
    """The FM for a network with these parameters: the user's fitted one, or a new one to fit."""
    shared = {name: params[name] for name in _SHARED_PARAMS if name in params}
    shape = {name: params[name] for name in _SHAPE_PARAMS}
    if params["fm"] is None:
        fm: FMEstimator = fm_type("fm", solver="adagrad", **shape, **shared)
        if not params["pretrain"]:  # then it serves only for the encoding and the default dropout
            fm.set_params(model="linear", max_iter=1, learning_rate=0.1, l2=1, early_stopping=False)
        return fm
    fm = as_fm_estimator(params["fm"])
    if not isinstance(fm, fm_type):
        raise TypeError(f"fm must be an {fm_type.__name__}, not {type(fm).__name__}")
    for name, value in shape.items():
        if value is not None:
            raise ValueError(f"fm settles {name}: set it there, and not on the network")
    if not params["pretrain"]:
        raise ValueError("pretrain=False starts from random embeddings, and so takes no fm")
    fm_params = fm.get_params()
    if shared.get("loss") != fm_params.get("loss"):
        raise ValueError(f"fm has loss={fm_params['loss']!r}, but the network {shared['loss']!r}")
    if is_fitted(fm):
        return fm
    inherited = {name: value for name, value in shared.items() if fm_params[name] is None}
    model = "fm" if fm_params["model"] == "auto" else fm_params["model"]
    return clone(fm).set_params(**inherited, model=model, verbose=shared["verbose"])


class FNNClassifier(NetworkEstimator, ClassifierMixin, BaseEstimator):
    __doc__ = f"""A classifier whose score is a multilayer perceptron's, on an FM's embeddings.

    {format_section(NETWORK, CLASSIFIER, ROWS)}

    Examples
    --------
    >>> table = {{"user": ["ann", "ann", "bob", "bob"] * 20, "film": ["up", "it"] * 40}}
    >>> liked = ["yes", "no", "no", "yes"] * 20
    >>> FNNClassifier(random_state=0).fit(table, liked).predict({{"user": ["bob"], "film": ["it"]}})
    array(['yes'], dtype='<U3')
    """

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


class FNNRegressor(NetworkEstimator, RegressorMixin, BaseEstimator):
    __doc__ = f"""A regressor whose score is a multilayer perceptron's, on an FM's embeddings.

    {format_section(NETWORK, REGRESSOR, ROWS)}
    """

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


class DeepFMClassifier(NetworkEstimator, ClassifierMixin, BaseEstimator):
    __doc__ = f"""A classifier whose score is an FM's plus a perceptron's on that FM's embeddings.

    {format_section(NETWORK, CLASSIFIER, ROWS)}
    """

    _is_deepfm = True
    __init__ = FNNClassifier.__init__


class DeepFMRegressor(NetworkEstimator, RegressorMixin, BaseEstimator):
    __doc__ = f"""A regressor whose score is an FM's plus a perceptron's on that FM's embeddings.

    {format_section(NETWORK, REGRESSOR, ROWS)}
    """

    _is_deepfm = True
    __init__ = FNNRegressor.__init__


NETWORKS: dict[str, Any] = {
    kind.__name__: kind for kind in (FNNClassifier, FNNRegressor, DeepFMClassifier, DeepFMRegressor)
}
