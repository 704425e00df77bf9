"""What the network estimators share. PyTorch is imported only to train, or to use a device."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone

from fieldwise.encoding.column_encoders import ROLES
from fieldwise.estimators.base import Predictor
from fieldwise.estimators.exchange import fm_estimator
from fieldwise.estimators.fm import FMEstimator
from fieldwise.estimators.summary import Summary, summarise
from fieldwise.nn import require_torch

_SHAPE_PARAMETERS = ("n_factors", "fields", *ROLES, "min_frequency", "hash_size")
"""Those that a given `fm` settles."""
_RUN_PARAMETERS = ("loss", "class_weight", "eval_metric", "n_jobs", "random_state", "verbose")


class NetworkEstimator(Predictor):
    """The methods that the FNN and DeepFM estimators share."""

    _adds_fm: ClassVar[bool]
    _fm_type: ClassVar[Any]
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

        Without an `eval_set`, rows are held out from both the network and its FM, or a twin of it.
        """
        require_torch()
        from fieldwise.nn.fitting import fit_network

        parameters = self._check_params()
        fm = self._fm(parameters)
        if parameters.get("class_weight", ()) is None:
            parameters["class_weight"] = fm.get_params()["class_weight"]
        self._fit, self._task, self._start = fit_network(
            fm, self._adds_fm, parameters, X, y, sample_weight, eval_set, side_tables
        )
        return self

    def _fm(self, parameters: dict[str, Any]) -> FMEstimator:
        """The fitted FM that was given, or a new one to fit."""
        run = {name: parameters[name] for name in _RUN_PARAMETERS if name in parameters}
        if parameters["fm"] is None:
            shape = {name: parameters[name] for name in _SHAPE_PARAMETERS}
            if parameters["pretrain"]:
                return self._fm_type("fm", solver="adagrad", **shape, **run)
            # It only settles the encoding and the dropout.
            brief = {"max_iter": 1, "learning_rate": 0.1, "l2": 1, "early_stopping": False}
            return self._fm_type("linear", solver="adagrad", **brief, **shape, **run)
        fm = fm_estimator(parameters["fm"])
        if not isinstance(fm, self._fm_type):
            raise TypeError(f"fm must be an {self._fm_type.__name__}, not {type(fm).__name__}")
        for name in _SHAPE_PARAMETERS:
            if parameters[name] is not None:
                raise ValueError(f"fm settles {name}: set it there, and not on the network")
        if not parameters["pretrain"]:
            raise ValueError("pretrain=False starts from random embeddings, and so takes no fm")
        own = fm.get_params()
        if run.get("loss") != own.get("loss"):
            raise ValueError(f"fm has loss={own['loss']!r}, but the network {run['loss']!r}")
        if fm.__sklearn_is_fitted__():
            return fm
        unset = {name: value for name, value in run.items() if own[name] is None}
        model = "fm" if own["model"] == "auto" else own["model"]
        return clone(fm).set_params(**unset, model=model, verbose=run["verbose"])

    def _score_rows(self, X: Any, side_tables: Any = None) -> np.ndarray:
        if str(self.device) == "cpu":
            return super()._score_rows(X, side_tables)
        from fieldwise.nn.on_device import encode, network_scores

        rows = encode(self, X, self.device, side_tables=side_tables)
        return network_scores(self._fitted.model, rows)  # type: ignore[arg-type]

    @property
    def fm_(self) -> FMEstimator:
        """The FM that the embeddings started from. A model file does not hold it."""
        if self._fitted and not (hasattr(self, "_start") and self._start.factors_.size):
            raise AttributeError("this network was loaded from a file, or started from no FM")
        return self._start

    @property
    def model_(self) -> str:
        """Either "fnn" or "deepfm"."""
        return "deepfm" if self._fitted and self._adds_fm else "fnn"

    def summary(self) -> Summary:
        """What was fitted, how each column was read, and the validation figures."""
        network: Any = self._fitted.model
        sizes = [len(network.layers[0].weights), *(len(layer.biases) for layer in network.layers)]
        facts = {"network": f"{self.model_}, layers of {', '.join(map(str, sizes))}"}
        if network.fm_share:
            facts["network"] += f", plus {network.fm_share:.3g} times the FM's score"
        return summarise(
            type(self).__name__, replace(self._fit, model=network.fm), self._task, **facts
        )
