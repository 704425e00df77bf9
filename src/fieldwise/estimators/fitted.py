"""The attributes of a fitted estimator. With more than two classes, weights lead with that axis."""

from typing import Any

import numpy as np

from fieldwise.encoding.table_encoder import TableEncoder
from fieldwise.estimators.common import Estimator
from fieldwise.solvers.job import Fit


class FittedAttributes(Estimator[Fit]):
    def _public(self, name: str, exists: bool = True) -> Any:
        if not exists:
            raise AttributeError(f"a {self.model_} model has no {name.replace('_', ' ')}")
        by_output = getattr(self._fitted.model.public, name)
        return by_output[0] if len(by_output) == 1 else by_output

    @property
    def intercept_(self) -> Any:
        """w0, the score of an empty row."""
        return self._public("intercept")

    @property
    def linear_weights_(self) -> np.ndarray:
        """The linear weights w, of shape (features,)."""
        return self._public("linear")

    @property
    def factors_(self) -> np.ndarray:
        """The factors v, of shape (features, k), or (features, fields, k) for FFM; k may be 0."""
        return self._public("factors")

    @property
    def pair_weights_(self) -> Any:
        """wᵢⱼ for i < j, as a sparse (features, features) matrix or a list of one per class."""
        return self._public("pairs")

    @property
    def triples_(self) -> np.ndarray:
        """Features that have a weight when a row holds all three, of shape (triples, 3)."""
        return self._fitted.model.public.triples

    @property
    def triple_weights_(self) -> np.ndarray:
        """The weight of each of `triples_`."""
        return self._public("triple_weights")

    @property
    def field_weights_(self) -> np.ndarray:
        """FwFM's symmetric r, of shape (fields, fields)."""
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
        """The name of each field. In a table, a field is a column."""
        return list(self._fitted.model.encoder.field_names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns that a table to predict must have."""
        if not isinstance(self._fitted.model.encoder, TableEncoder):
            raise AttributeError("a model fitted on a matrix has no column names")
        return np.array(self._fitted.model.encoder.inputs.field_names, dtype=object)

    @property
    def n_features_in_(self) -> int:
        """The number of input columns."""
        return self._fitted.model.encoder.n_columns

    @property
    def model_(self) -> str:
        """The formula's name, such as "fm", or "fm+crosses" with weights for combinations too."""
        model = self._fitted.model
        return model.weights.kind + "+crosses" * bool(model.crosses)

    @property
    def solver_(self) -> str:
        """The solver that trained the model."""
        return self._fitted.solver

    @property
    def history_(self) -> list[dict[str, float]]:
        """Each epoch's `epoch`, `train_loss`, any validation figures, and `seconds`."""
        return self._fitted.history

    @property
    def n_iter_(self) -> int:
        """The number of epochs or sweeps."""
        return len(self.history_)

    @property
    def best_iteration_(self) -> int:
        """The epoch that the model stands at, counting from 1."""
        return self._fitted.best_iteration
