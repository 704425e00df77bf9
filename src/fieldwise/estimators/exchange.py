"""Hand a fitted model's weights and rows to PyTorch or Keras, and take weights back."""

from collections.abc import Collection
from typing import Any

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from fieldwise.encoding.tables import format_names
from fieldwise.estimators.fm import FMEstimator
from fieldwise.kernels.rows import Rows
from fieldwise.kernels.threads import resolve_n_jobs
from fieldwise.model.embedding import attach_fields
from fieldwise.model.model import Model
from fieldwise.model.network import embedding_model
from fieldwise.model.weights import Weights
from fieldwise.training.job import IMPORTED, Fit


def unfrozen(estimator: Any) -> Any:
    return estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator


def fm_estimator(estimator: Any) -> FMEstimator:
    if not isinstance(estimator := unfrozen(estimator), FMEstimator):
        raise TypeError(f"expected an FMClassifier or FMRegressor, not {type(estimator).__name__}")
    return estimator


def factor_model(estimator: Any, kinds: Collection[str]) -> Model:
    """The estimator's model, if the formula of one of `kinds` gives its whole score."""
    estimator = fm_estimator(estimator)
    if estimator.model_ not in kinds:
        raise ValueError(
            f"the model is {estimator.model_!r}, and only {format_names(list(kinds))} can be reproduced "
            "here: fit it with model='fm'"
        )
    return estimator._fitted.model


def raw_weights(model: Model) -> Weights:
    """Weights that give raw scores on the encoder's rows."""
    weights = model.weights.rescale(model.link.scale)
    weights.intercept[:] = model.link.raw_scores(model.weights.intercept)
    return weights


def estimator_with(raw: Weights, like: Any) -> Any:
    """A fitted estimator that reads rows as `like` does, and scores them by `raw` weights."""
    like = fm_estimator(like)
    model = like._fitted.model
    shape, wanted = (
        f"{one.n_features:,} features in {one.n_fields:,} fields and {one.n_outputs:,} outputs"
        for one in (raw, model.weights)
    )
    if shape != wanted:
        raise ValueError(f"the module has {shape}, but the model has {wanted}")
    weights = raw.rescale(1 / model.link.scale)
    weights.intercept[:] = (raw.intercept.astype(float) - model.link.offset) / model.link.scale
    if not weights.are_finite():
        raise ValueError("the module holds weights that are NaN or huge: its training diverged")
    estimator = clone(like).set_params(model=raw.kind, n_factors=raw.n_factors or None)
    if estimator.solver in ("mcmc", "als"):  # they cannot go on from weights alone
        estimator.set_params(solver="auto")
    estimator._fit = Fit(Model(model.encoder, weights, model.link), IMPORTED, [], 0)
    estimator._task = like._task
    return estimator


def encoded_rows(model: Model, prepared: Any, n_threads: int) -> Rows:
    """Rows whose `fields` are empty only if each row has one entry per field, in order."""
    if prepared.shape[0] == 0:
        return Rows.empty()
    rows = model.encoder.encode(prepared, model.weights.term.uses_fields, n_threads)
    return attach_fields(model, rows)


def rows_for(estimator: Any, X: Any, side_tables: Any = None) -> Rows:
    """`encoded_rows` of users' data."""
    estimator = unfrozen(estimator)
    model = embedding_model(estimator._get_model(side_tables))
    prepared = estimator._prepare_rows(X)
    return encoded_rows(model, prepared, resolve_n_jobs(estimator.n_jobs))
