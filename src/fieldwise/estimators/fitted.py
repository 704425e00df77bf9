"""The attributes of a fitted estimator. With more than two classes, weights lead with that axis."""

from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.solvers.job import Fit


class FittedAttributes:
    _fit: Fit

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    @property
    def _fitted(self) -> Fit:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self._fit

    def _public(self, name: str, exists: bool = True) -> Any:
        if not exists:
            raise AttributeError(f"a {self.model_} model has no {name.replace('_', ' ')}")
        by_output = getattr(self._fitted.model.public, name)
        return by_output[0] if len(by_output) == 1 else by_output

    @property
    def intercept_(self) -> Any:
        """w0."""
        return self._public("intercept")

    @property
    def linear_weights_(self) -> np.ndarray:
        """w: (features,)."""
        return self._public("linear")

    @property
    def factors_(self) -> np.ndarray:
        """v: (features, k), or (features, fields, k) for FFM; k is 0 for linear and Poly2."""
        return self._public("factors")

    @property
    def pair_weights_(self) -> Any:
        """wᵢⱼ for i < j: a sparse (features, features) matrix, or a list of one per class."""
        return self._public("pairs")

    @property
    def triples_(self) -> np.ndarray:
        """(triples, 3): features that have a weight when a row holds all three."""
        return self._fitted.model.public.triples

    @property
    def triple_weights_(self) -> np.ndarray:
        """(triples,)"""
        return self._public("triple_weights")

    @property
    def field_weights_(self) -> np.ndarray:
        """FwFM's symmetric r: (fields, fields)."""
        return self._public("field_weights", self._fitted.model.weights.shared.size > 0)

    @property
    def encoded_names_(self) -> np.ndarray:
        """The name of each feature, such as `city=Oslo`."""
        return self._fitted.model.encoded_names

    @property
    def encoded_fields_(self) -> np.ndarray:
        """The field of each feature, as a position in `field_names_`."""
        return self._fitted.model.encoder.fields.astype(np.intp)

    @property
    def field_names_(self) -> list[str]:
        return list(self._fitted.model.encoder.field_names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not isinstance(self._fitted.model.encoder, TableEncoder):
            raise AttributeError("a model fitted on a matrix has no column names")
        return np.array(self._fitted.model.encoder.inputs.field_names, dtype=object)

    @property
    def n_features_in_(self) -> int:
        return self._fitted.model.encoder.n_columns

    @property
    def model_(self) -> str:
        """The formula's name, such as "fm", or "fm+crosses" with weights for combinations too."""
        model = self._fitted.model
        return model.weights.kind + "+crosses" * bool(model.crosses)

    @property
    def solver_(self) -> str:
        return self._fitted.solver

    @property
    def history_(self) -> list[dict[str, float]]:
        """For each epoch: `epoch`, `train_loss`, any validation figures, and `seconds`."""
        return self._fitted.history

    @property
    def n_iter_(self) -> int:
        return len(self.history_)

    @property
    def best_iteration_(self) -> int:
        """The epoch that the model stands at, counting from 1."""
        return self._fitted.best_iteration
