"""`fieldwise inspect`."""

from pathlib import Path
from typing import Any

from fieldwise.cli.options import AsJson, ModelPath
from fieldwise.cli.outputs import print_json
from fieldwise.cli.train_recommender import description as recommender_description


def inspect(model: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's settings, fields and size."""
    from fieldwise import load
    from fieldwise.estimators.summary import aligned

    estimator = load(model)
    is_recommender = hasattr(estimator, "similar_items")
    facts = (recommender_description if is_recommender else description)(estimator, model)
    if as_json:
        print_json(facts)
        return
    settings = {name: f"{value!r:.80}" for name, value in facts["settings"].items()}
    sizes = {"weights": f"{facts['n_weights']:,}", "file": f"{facts['file_bytes']:,} bytes"}
    print(estimator.summary(), "Size", *aligned(sizes), sep="\n")
    if settings:
        print("Settings", *aligned(settings), sep="\n")


def description(estimator: Any, path: Path) -> dict[str, Any]:
    """What `--json` says of a model. Its settings are those that are not the defaults."""
    fit, task = estimator._fitted, estimator._task
    layers = getattr(fit.model, "layers", [])  # a network's
    weights, defaults = estimator._embedding_model.weights, type(estimator)().get_params()
    sizes = [weights.intercept, weights.linear, weights.factors, weights.pair_weights]
    sizes += [array for layer in layers for array in layer]
    return {
        "task": "regression" if task.classes is None else "classification",
        "target": task.target,
        "classes": task.classes,
        "loss": task.link.loss,
        "model": estimator.model_ if layers else weights.kind,
        "solver": fit.solver,
        "n_factors": weights.n_factors,
        "n_features": weights.n_features,
        "n_weights": sum(array.size for array in sizes),
        "file_bytes": path.stat().st_size,
        "settings": {
            name: value
            for name, value in estimator.get_params().items()
            if repr(value) != repr(defaults[name])
        },
        "fields": fit.model.encoder.describe(),
        "best_iteration": fit.best_iteration,
        "history": fit.history,
    }
