"""Hand a fitted estimator's weights and rows to PyTorch or Keras, and take weights back."""

from collections.abc import Collection
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from fieldwise.encoding.tables import format_names
from fieldwise.estimators.base import get_fit, is_fitted
from fieldwise.estimators.fm import FMEstimator
from fieldwise.kernels.rows import Rows
from fieldwise.model.embedding import attach_fields
from fieldwise.model.model import Model
from fieldwise.model.network import get_embedding_model
from fieldwise.model.weights import Weights
from fieldwise.training.inputs import Data
from fieldwise.training.job import IMPORTED, Fit, WarmStart
from fieldwise.training.settings import GIBBS_SOLVERS


def _unfreeze(estimator: Any) -> Any:
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def as_fm_estimator(estimator: Any) -> FMEstimator:
    """The `FMClassifier` or `FMRegressor` itself, out of any `FrozenEstimator`."""
    if not isinstance(estimator := _unfreeze(estimator), FMEstimator):
        raise TypeError(f"expected an FMClassifier or FMRegressor, not {type(estimator).__name__}")
    return estimator


def get_warm_start(estimator: FMEstimator) -> WarmStart | None:
    """The estimator's fit and task, or None if it is not fitted."""
    return WarmStart(estimator._fit, estimator._task) if is_fitted(estimator) else None


def require_model(estimator: Any, kinds: Collection[str]) -> Model:
    """The estimator's model. It must be exactly one of `kinds`, with no crosses or trees."""
    estimator = as_fm_estimator(estimator)
    if estimator.model_ not in kinds:
        raise ValueError(
            f"the model is {estimator.model_!r}, and only {format_names(list(kinds))} can be "
            "reproduced here: fit it with model='fm'"
        )
    return get_fit(estimator).model


def to_raw_weights(model: Model) -> Weights:
    """The weights with the target's scale and offset folded in, so that they give raw scores."""
    weights = model.weights.rescale(model.link.scale)
    weights.intercept[:] = model.link.raw_scores(model.weights.intercept)
    return weights


def build_estimator(raw_weights: Weights, like: Any) -> FMEstimator:
    """A fitted estimator with the encoder and task of `like`. It undoes `to_raw_weights`."""
    like = as_fm_estimator(like)
    model = get_fit(like).model
    shape, expected_shape = _describe_shape(raw_weights), _describe_shape(model.weights)
    if shape != expected_shape:
        raise ValueError(f"the module has {shape}, but the model has {expected_shape}")
    link = model.link
    weights = raw_weights.rescale(1 / link.scale)
    weights.intercept[:] = (raw_weights.intercept.astype(float) - link.offset) / link.scale
    if not weights.are_finite():
        raise ValueError("the module holds weights that are NaN or huge: its training diverged")
    estimator = clone(like).set_params(model=weights.kind, n_factors=weights.n_factors or None)
    if estimator.solver in GIBBS_SOLVERS:  # they cannot warm-start from weights alone
        estimator.set_params(solver="auto")
    estimator._fit = Fit(Model(model.encoder, weights, link), IMPORTED, [], 0)
    estimator._task = like._task
    return estimator


def _describe_shape(weights: Weights) -> str:
    return (
        f"{weights.n_features:,} features in {weights.n_fields:,} fields and "
        f"{weights.n_outputs:,} outputs"
    )


def encode_with_fields(model: Model, data: Data, n_threads: int) -> Rows:
    """Encode `data`. `fields` is empty only if each row has one entry per field, in order."""
    if data.shape[0] == 0:
        return Rows.empty()
    rows = model.encoder.encode(data, model.weights.term.uses_fields, n_threads)
    return attach_fields(model, rows)


def encode_input(estimator: Any, X: Any, side_tables: Any = None) -> Rows:
    """Encode a table, a matrix or files as a fitted FM or network does, with their fields."""
    estimator = _unfreeze(estimator)
    model = get_embedding_model(estimator._get_model(side_tables))
    return encode_with_fields(model, estimator._prepare_rows(X), estimator._n_threads)
