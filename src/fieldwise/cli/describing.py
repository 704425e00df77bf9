"""Describe a model, in text or as JSON."""

from pathlib import Path
from typing import Any

from fieldwise.cli.outputs import print_json


def print_model(estimator: Any, path: Path, as_json: bool) -> None:
    if as_json:
        print_json(description(estimator, path))
    else:
        print(estimator.summary())


def description(estimator: Any, path: Path) -> dict[str, Any]:
    """What `--json` says of a model. Its settings are those that are not the defaults."""
    defaults = type(estimator)().get_params()
    facts = _of_recommender if hasattr(estimator, "similar_items") else _of_predictor
    return facts(estimator) | {
        "file_bytes": path.stat().st_size,
        "settings": {
            name: value
            for name, value in estimator.get_params(deep=False).items()
            if repr(value) != repr(defaults[name])
        },
        "history": estimator.history_,
    }


def _of_predictor(estimator: Any) -> dict[str, Any]:
    fit, task, model = estimator._fitted, estimator._task, estimator._embedding_model
    weights = model.weights
    arrays = [weights.intercept, weights.linear, weights.factors, weights.pair_weights]
    arrays += [model.crosses.weights] if model.crosses else []
    arrays += [array for layer in getattr(fit.model, "layers", []) for array in layer]
    return {
        "task": "regression" if task.classes is None else "classification",
        "target": task.target,
        "classes": task.classes,
        "loss": task.link.loss,
        "model": estimator.model_,
        "solver": fit.solver,
        "n_factors": weights.n_factors,
        "n_features": weights.n_features,
        "n_weights": sum(array.size for array in arrays),
        "fields": fit.model.encoder.describe(),
        "best_iteration": fit.best_iteration,
    }


def _of_recommender(recommender: Any) -> dict[str, Any]:
    fit = recommender._fitted
    return {
        "task": "recommendation",
        **fit.sizes,
        "chosen": fit.settings,
        "fields": fit.columns,
    }
